"""Precision: what the hardware is fast in, what `--precision auto` chooses, and autocast.

In training the weights stay in float32, and only the forward and backward passes are cast. DeepSpeed's own
modes are not used: at ZeRO 0 its bf16 keeps no float32 weights, and under ZeRO 1 to 3 its autocast clips
fp16 gradients before it unscales them.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, get_args

import torch
from torch import Tensor, nn

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.settings import Settings
from eventcap.core.types import InferencePrecision, Precision

LEAST_WIDTH_FOR_BF16 = 512  # on a CPU, a narrower network loses more to the casts than its products gain
FIRST_SCALE_POWER = 16  # this and the next two describe fp16's loss scaling
STEPS_TO_DOUBLE_SCALE = 1000
SMALLEST_SCALE = 1
_LARGEST_TIMED_MATRIX = 8192  # rows and columns


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 instructions. Emulated, bf16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_wide(network: nn.Module) -> bool:
    """Whether any of the network's matrices is large enough, in both directions, for a CPU's bf16."""
    return any(w.ndim == 2 and min(w.shape) >= LEAST_WIDTH_FOR_BF16 for w in network.parameters())


def choose_precision(device: torch.device, fast: bool | None, wide: bool) -> tuple[Precision, str]:
    """The precision in which `auto` trains, and the reason to tell the user.

    `fast` is whether all ranks have bf16 instructions, or None if that is unknown. `wide` is as in `is_wide`.
    """
    if fast is None:
        return "float32", "the cluster's hardware is unknown here (pass --precision bf16 if it has that)"
    if not fast:
        return "float32", "a processor of this job has no bf16 instructions"
    if device.type == "cpu" and not wide:
        return "float32", "on a CPU, bf16 would slow this network down"
    return "bf16", f"it is faster on this {'CPU' if device.type == 'cpu' else 'GPU'}"


def check_precision(precision: InferencePrecision, device: torch.device) -> None:
    """Check the `--precision` of `extract`, `predict` or `caption`."""
    if precision not in get_args(InferencePrecision):
        raise EventcapError(f"--precision should be auto, float32 or bf16, not {precision!r}.")
    if precision == "bf16" and not has_fast_bf16(device):
        if device.type == "cuda":
            raise EventcapError("This GPU has no bf16. Leave out --precision.")
        warn("This processor has no bf16 instructions, so --precision bf16 may be many times slower.")


def choose_dtype(
    precision: InferencePrecision, device: torch.device | str, is_large: bool = True
) -> torch.dtype:
    """For inference, `auto` is bf16 for a model that is large enough to gain, on hardware that has it."""
    if precision == "auto":
        precision = "bf16" if is_large and has_fast_bf16(torch.device(device)) else "float32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def captioning_in(
    precision: InferencePrecision, device: torch.device, width: int = 0
) -> AbstractContextManager[None]:
    """Run a captioner whose weights are float32. A transformer gives its `width`, for `auto`."""
    in_bf16 = choose_dtype(precision, device, width >= LEAST_WIDTH_FOR_BF16) == torch.bfloat16
    return computing_in("bf16" if in_bf16 else "float32", device)


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    if precision == "bf16" and device.type == "cuda" and not has_fast_bf16(device):
        raise EventcapError("This GPU has no bf16. Pass --precision fp16.")
    with ExitStack() as modes:
        if precision != "float32":
            dtype = torch.float16 if precision == "fp16" else torch.bfloat16
            modes.enter_context(torch.autocast(device.type, dtype))
            # Autocast hands LSTMs to oneDNN even in a precision that it cannot train in, and they fail.
            if device.type == "cpu" and (
                precision == "fp16" or not torch.ops.mkldnn._is_mkldnn_bf16_supported()
            ):
                modes.enter_context(without_onednn())
        yield


@contextmanager
def using_tf32(device: torch.device) -> Iterator[None]:
    """Let a GPU's tensor cores multiply float32 matrices, unless the user's program has decided on that."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or matmul.fp32_precision != "none":
        yield
        return
    # `allow_tf32` sets `fp32_precision` too. Setting only the latter would make them differ, which raises.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"


@contextmanager
def without_onednn() -> Iterator[None]:
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


class LossScale(Settings):
    """The factor on the loss in fp16 that keeps small gradients from underflowing. It halves on overflow."""

    value: float = 2.0**FIRST_SCALE_POWER
    steady_steps: int = 0

    def after(self, overflow: bool) -> "LossScale":
        if overflow:
            return LossScale(value=self.value / 2)
        if self.steady_steps + 1 == STEPS_TO_DOUBLE_SCALE:
            return LossScale(value=self.value * 2)
        return LossScale(value=self.value, steady_steps=self.steady_steps + 1)


class LSTM(nn.LSTM):
    """torch's LSTM, which stays in float32 where a GPU computes in bf16. Every network uses this one.

    Autocast runs cuDNN's LSTM in fp16 even when asked for bf16. Nothing scales the loss then, so nearly all
    of the LSTM's gradients would underflow.
    """

    def forward(self, inputs: Tensor, state: tuple[Tensor, Tensor] | None = None) -> Any:  # type: ignore[override]
        in_bf16 = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
        if not (inputs.is_cuda and in_bf16):
            return super().forward(inputs, state)
        with torch.autocast("cuda", enabled=False):
            return super().forward(inputs.float(), state and (state[0].float(), state[1].float()))


@cache
def matrix_rate(device: torch.device, precision: Precision, seconds: float = 0.02) -> float:
    """Measure peak FLOP/s, on square matrix products that grow until one takes about `seconds`."""
    best, side = 0.0, 128
    while True:
        # Fill with sines: a GPU multiplies constant matrices unrealistically fast, and torch.rand would
        # advance the run's random generator.
        matrix = torch.arange(side * side, device=device).sin().view(side, side)
        with computing_in(precision, device):
            matrix = matrix @ matrix / side  # this product also casts the matrix to the precision
        took = min(_seconds_to_square(matrix) for _ in range(3))
        best = max(best, 2 * side**3 / took)
        if 3 * took > seconds or side == _LARGEST_TIMED_MATRIX:
            return best
        side *= 2


def _seconds_to_square(matrix: Tensor) -> float:
    matrix[0, 0].item()  # waits for a GPU
    started = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    return time.perf_counter() - started
