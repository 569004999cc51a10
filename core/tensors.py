"""Getting a batch from the host to the device, without making the host wait for the device."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def send(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device through pinned memory, since an ordinary copy waits for the GPU's queued work."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def pick(grid: Tensor, chosen: Tensor) -> Tensor:
    """`grid[chosen]` for a 2-D mask on the host, so that the result's size needs no wait for the GPU."""
    return grid.flatten(0, 1).index_select(0, send(chosen.flatten().nonzero()[:, 0], grid.device))


class Tensors:
    """The base of dataclasses whose fields are tensors, or other such dataclasses, that move together."""

    def to(self, device: torch.device) -> Self:
        return self._with_each(
            lambda part: send(part, device) if isinstance(part, Tensor) else part.to(device)
        )

    def pin_memory(self) -> Self:
        return self._with_each(
            lambda part: (part.contiguous() if isinstance(part, Tensor) else part).pin_memory()
        )

    def _with_each(self, change: Callable[[Any], Any]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        changed = {
            name: change(value) for name, value in values.items() if isinstance(value, Tensor | Tensors)
        }
        return replace(self, **changed)  # type: ignore[type-var]


class Standardizing(nn.Module):
    """A module that reads features, and keeps their mean and standard deviation in the training data."""

    mean: Tensor

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("spread", torch.ones(feature_width))  # the key of `std` in stored weights

    @property
    def std(self) -> Tensor:
        return self.get_buffer("spread")

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std
