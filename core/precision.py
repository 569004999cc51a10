"""Whether a device computes faster in bf16, which is what `--precision auto` asks."""

import torch

LEAST_WIDTH_FOR_BF16 = 512  # on a CPU, a narrower network loses more to the casts than its products gain


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 instructions. Emulated, bf16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
