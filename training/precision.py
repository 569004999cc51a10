"""Half precision. The weights stay in float32, and only the forward and backward passes are cast.

DeepSpeed's own modes are not used: at ZeRO 0 its bf16 keeps no float32 weights, and under ZeRO 1 to 3 its
autocast clips fp16 gradients before it unscales them.
"""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from eventcap.core.errors import EventcapError
from eventcap.core.settings import Settings
from eventcap.training.settings import Precision

FIRST_SCALE_POWER = 16
STEPS_TO_DOUBLE_SCALE = 1000
SMALLEST_SCALE = 1
_ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY")
_CACHED_KERNELS = 256  # the default, 1,024, takes about 1 GB
_LARGEST_SIDE = 8192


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


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    if precision == "bf16" and on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise EventcapError("This GPU has no bf16. Pass --precision fp16.")
    with ExitStack() as modes:
        if precision != "float32":
            dtype = torch.float16 if precision == "fp16" else torch.bfloat16
            modes.enter_context(torch.autocast(device.type, dtype))
            if device.type == "cpu" and not _onednn_trains_in(precision):
                modes.enter_context(_without_onednn())
        yield


@contextmanager
def using_tf32(device: torch.device) -> Iterator[None]:
    """Let a GPU's tensor cores multiply float32 matrices, unless the user's program has decided on that."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or matmul.fp32_precision != "none":
        yield
        return
    # This older switch sets the newer one too, and torch refuses them if they differ.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"


def steady_memory(precision: Precision) -> AbstractContextManager[None]:
    """Keep memory from creeping while a CPU trains on batches of ever new shapes.

    oneDNN caches a kernel for each shape, and these small, lasting allocations fragment the heap. So float32
    switches oneDNN off. Half precision is too slow without it, and gets smaller caches instead. A user who
    has set the cache size is left with that.
    """
    if any(name in os.environ for name in _ONEDNN_CACHE_VARIABLES):
        return nullcontext()
    return _without_onednn() if precision == "float32" else _with_small_caches()


@contextmanager
def _with_small_caches() -> Iterator[None]:
    """Size oneDNN's cache and torch's own in front of it. Each reads its variable once, at its first use."""
    names = [name for name in (_ONEDNN_CACHE_VARIABLES[0], "LRU_CACHE_CAPACITY") if name not in os.environ]
    os.environ.update(dict.fromkeys(names, str(_CACHED_KERNELS)))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


@contextmanager
def _without_onednn() -> Iterator[None]:
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def _onednn_trains_in(precision: Precision) -> bool:
    """Whether oneDNN can train in this precision. Autocast hands it LSTMs even if not, and they fail."""
    return precision == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def matrix_rate(device: torch.device, precision: Precision, seconds: float = 0.02) -> float:
    """Measure peak FLOP/s, on square matrix products that grow until one takes about `seconds`."""
    best, side = 0.0, 128
    while True:
        # A GPU multiplies equal numbers faster than varied ones. The sines leave the random generator alone.
        matrix = torch.arange(side * side, device=device).sin().view(side, side)
        with computing_in(precision, device):
            matrix = matrix @ matrix / side  # this product also casts the matrix to the precision
        took = min(_seconds_to_square(matrix) for _ in range(3))
        best = max(best, 2 * side**3 / took)
        if 3 * took > seconds or side == _LARGEST_SIDE:
            return best
        side *= 2


def _seconds_to_square(matrix: torch.Tensor) -> float:
    matrix[0, 0].item()  # waits for a GPU
    started = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    return time.perf_counter() - started
