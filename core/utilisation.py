"""How fast this machine multiplies matrices: the yardstick for a step's useful operations."""

import time
from functools import cache

import torch

from eventcap.core.precision import computing_in
from eventcap.core.settings import Precision

_LARGEST_SIDE = 8192


@cache
def matrix_rate(device: torch.device, precision: Precision, seconds: float = 0.02) -> float:
    """Operations a second: the best of square products that grow until one takes about `seconds`."""
    best, side = 0.0, 128
    while True:
        matrix = torch.ones(side, side, device=device)
        with computing_in(precision, device):
            matrix = matrix @ matrix / side  # which also casts it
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
