"""What model folders of every method share: the common fields of config.json, and files of weights."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self, TypeVar

import safetensors.torch
import torch
from pydantic import Field
from torch import nn
from torch.overrides import TorchFunctionMode

from eventcap.core.errors import EventcapError, counted
from eventcap.core.migrations import current_version
from eventcap.core.settings import Settings
from eventcap.core.tensors import write_tensors
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.training.task import StateOf

Module = TypeVar("Module", bound=nn.Module)


class TrainingSet(Settings):
    name: str  # only the last part of its path, since models are shared and a full path is private
    videos: int
    checksum: str

    @classmethod
    def all_of(cls, train: Mixture) -> tuple[Self, ...]:
        return tuple(
            cls(
                name=PurePosixPath(source.shards.label).name,
                videos=len(source.shards),
                checksum=source.shards.checksum,
            )
            for source in train.sources
        )


def distinct(*histories: Sequence[TrainingSet]) -> tuple[TrainingSet, ...]:
    """Merge lists of training sets. The same shards count once, wherever they were kept."""
    return tuple({each.checksum: each for history in histories for each in history}.values())


def external_data(trained_on: Sequence[TrainingSet]) -> dict[str, Any]:
    """The ActivityNet challenge's `external_data` entry. More than one training set counts as external."""
    if not trained_on:
        return {"used": False, "details": "Unknown: the model folder does not record its training data."}
    names = ", ".join(f"{each.name} ({counted(each.videos, 'video')})" for each in trained_on)
    return {"used": len(trained_on) > 1, "details": f"Trained on {names}." if len(trained_on) > 1 else ""}


class ModelConfig(Settings):
    """The config.json of a model folder. Each method adds its own fields."""

    format_version: int = current_version("model")
    method: str
    trained_on: tuple[TrainingSet, ...] = ()
    sha256: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str] = Field(default_factory=dict)  # by file


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def write_weights(module: nn.Module, stem: Path, state_of: StateOf) -> None:
    # Tensors are copied, since a GPU keeps an LSTM's weights in one buffer, which safetensors refuses.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in state_of(module).items()}
    write_tensors(Path(f"{stem}.safetensors"), weights)


def read_weights(build: Callable[[], Module], stem: Path, spare_values: int = 0) -> Module:
    """The network that `build` makes, with the stored weights, in evaluation mode."""
    file = Path(f"{stem}.safetensors")
    try:
        weights = safetensors.torch.load(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise EventcapError(f"Cannot read the weights {file}: {error}. Copy the model again.") from None
    try:
        return with_weights(build, weights, spare_values).eval()
    except RuntimeError:
        raise EventcapError(
            f"{file} does not fit the sizes in the config.json and the vocabulary beside it. "
            "Copy the model again."
        ) from None


def with_weights(build: Callable[[], Module], weights: dict[str, torch.Tensor], spare_values: int) -> Module:
    """Build a network and load `weights` into it. It may allocate twice their size, and `spare_values`."""
    with _AllocationLimit(2 * sum(tensor.numel() for tensor in weights.values()) + spare_values):
        module = build()
    module.load_state_dict(weights)
    return module


class _AllocationLimit(TorchFunctionMode):
    """Stops a constructor before it allocates far more values than the stored weights could fill.

    Building on torch's meta device would catch wrong sizes too, but its first use takes seconds.
    """

    def __init__(self, values: int) -> None:
        super().__init__()
        self._left = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn, torch.arange) and args:
            self._left -= math.prod(args[0] if isinstance(args[0], Sequence) else args)
        elif func is torch.Tensor.clone:
            self._left -= args[0].numel()
        if self._left < 0:
            raise RuntimeError("it is far larger than its stored weights")
        return func(*args, **kwargs or {})
