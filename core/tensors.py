"""Moving tensors: to the device without making the host wait for it, and to a safetensors file."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]
Content = TypeVar("Content")

_ALIGNMENT = 16  # bytes; a GPU's vectorised kernels want their inputs to start at a multiple of this


def send(values: Tensor | Array, device: torch.device) -> Tensor:
    """Copy to the device through pinned memory, since an ordinary copy waits for the GPU's queued work."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take(source: Tensor, indices: Tensor | None) -> Tensor:
    """The given indices of a tensor's first dimension. None takes all of it, without a copy."""
    return source if indices is None else source.index_select(0, indices)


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


@dataclass(frozen=True)
class _Stored:
    """Where a tensor lies in a bundle's buffer."""

    span: slice
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Bundle(Tensors, Generic[Content]):
    """Many small tensors in one buffer, so that they reach another process or a device in one copy."""

    buffer: Tensor
    outline: Any  # the content, with a `_Stored` for each tensor

    @staticmethod
    def of(content: Content) -> "Bundle[Content]":
        """Bundle the tensors in nested tuples, which may be named. Other values stay as they are."""
        pieces, size = [np.empty(0, np.uint8)], 0

        def store(tensor: Tensor) -> _Stored:
            nonlocal size
            values, start = tensor.numpy().ravel().view(np.uint8), size
            gap = -len(values) % _ALIGNMENT
            pieces.extend([values, np.zeros(gap, np.uint8)])
            size += len(values) + gap
            return _Stored(slice(start, start + len(values)), tensor.dtype, tuple(tensor.shape))

        outline = _replaced(content, Tensor, store)
        return Bundle(torch.from_numpy(np.concatenate(pieces)), outline)

    @cached_property
    def content(self) -> Content:
        """The content, whose tensors are views of the buffer."""
        return _replaced(self.outline, _Stored, lambda at: self.buffer[at.span].view(at.dtype).view(at.shape))


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested tuples, with `change` applied to each value of this kind in them."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_replaced(part, kind, change) for part in value])
    return change(value) if isinstance(value, kind) else value


class Standardizing(nn.Module):
    """A module that reads features, and keeps their mean and standard deviation in the training data."""

    mean: Tensor

    def __init__(self, feature_width: int, applies: bool = True) -> None:
        """Without `applies`, the statistics are only kept, to recognise unfamiliar features."""
        super().__init__()
        self._applies = applies
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("spread", torch.ones(feature_width))  # the key of `std` in stored weights

    @property
    def std(self) -> Tensor:
        return self.get_buffer("spread")

    def set_statistics(self, mean: Array, std: Array) -> Self:
        self.mean.copy_(torch.from_numpy(mean))
        self.std.copy_(torch.from_numpy(std))
        return self

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std if self._applies else features


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write to the file directly. Serialising to bytes first would hold the GIL and stall training."""
    file.touch()
    mode = file.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from None
    with suppress(OSError):  # some file systems have no permissions to set
        file.chmod(mode)
