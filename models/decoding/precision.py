"""What `--precision` means when a model is applied, in `extract`, `predict` and `caption`."""

from contextlib import AbstractContextManager
from typing import get_args

import torch

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.precision import LEAST_WIDTH_FOR_BF16, has_fast_bf16
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.training.precision import computing_in


def check_precision(precision: InferencePrecision, device: torch.device) -> None:
    if precision not in get_args(InferencePrecision):
        raise EventcapError(f"--precision should be auto, float32 or bf16, not {precision!r}.")
    if precision == "bf16" and not has_fast_bf16(device):
        if device.type == "cuda":
            raise EventcapError("This GPU has no bf16. Leave out --precision.")
        warn("This processor has no bf16 instructions, so --precision bf16 may be many times slower.")


def choose_dtype(
    precision: InferencePrecision, device: torch.device | str, is_large: bool = True
) -> torch.dtype:
    """`auto` is bf16 for a model that is large enough to gain from it, on hardware that has it."""
    if precision == "auto":
        precision = "bf16" if is_large and has_fast_bf16(torch.device(device)) else "float32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def captioning_in(
    precision: InferencePrecision, device: torch.device, width: int = 0
) -> AbstractContextManager[None]:
    """Run a captioner whose weights are float32. A transformer gives its `width`, for `auto`."""
    in_bf16 = choose_dtype(precision, device, width >= LEAST_WIDTH_FOR_BF16) == torch.bfloat16
    return computing_in("bf16" if in_bf16 else "float32", device)
