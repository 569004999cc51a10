"""The rule behind `--precision auto`: bf16 where the hardware has it and it is faster."""

import torch
from torch import nn

from eventcap.core.precision import LEAST_WIDTH_FOR_BF16
from eventcap.training.deepspeed_config import disables_bf16, implied_settings
from eventcap.training.settings import LoopSettings, Precision


def choose_precision(
    settings: LoopSettings, device: torch.device, fast: bool | None, wide: bool
) -> tuple[Precision, str]:
    """A precision and its reason. `fast` is whether all ranks have bf16 instructions, or None if unknown."""
    if asked := implied_settings(settings.deepspeed).get("precision"):
        return asked, "the DeepSpeed config enables it"
    if disables_bf16(settings.deepspeed):
        return "float32", "the DeepSpeed config disables bf16"
    if fast is None:
        return "float32", "the cluster's hardware is unknown here (pass --precision bf16 if it has that)"
    if not fast:
        return "float32", "a processor of this job has no bf16 instructions"
    if device.type == "cpu" and not wide:
        return "float32", "on a CPU, bf16 would slow this network down"
    return "bf16", f"it is faster on this {'CPU' if device.type == 'cpu' else 'GPU'}"


def is_wide(network: nn.Module) -> bool:
    """Whether any of the network's matrices is large enough, in both directions, for a CPU's bf16."""
    return any(w.ndim == 2 and min(w.shape) >= LEAST_WIDTH_FOR_BF16 for w in network.parameters())
