"""Writing and reading the weights and word lists of a model folder, with the checks that a copy needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.datasets.text import SPECIAL_TOKENS, Vocabulary

Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class ModelFiles:
    """The files of one network in a model folder. Their names all begin with `name`."""

    folder: Path
    name: str

    def part(self, name: str) -> "ModelFiles":
        return ModelFiles(self.folder, f"{self.name}.{name}")

    def write_weights(self, module: nn.Module) -> None:
        # Tensors are copied, since a GPU keeps an LSTM's weights in one buffer, which safetensors refuses.
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
        self._path("safetensors").write_bytes(safetensors.torch.save(weights))

    def read_weights(self, build: Callable[[], Network]) -> Network:
        """The network that `build` makes, with the stored weights, in evaluation mode."""
        file = self._path("safetensors")
        try:
            weights = safetensors.torch.load(file.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise EventcapError(f"Cannot read the weights {file}: {error}. Copy the model again.") from None
        try:
            with _AllocationLimit(2 * sum(tensor.numel() for tensor in weights.values())):
                module = build()
            module.load_state_dict(weights)
        except RuntimeError:
            raise EventcapError(
                f"{file} does not fit the sizes in the config.json and the vocabulary beside it. "
                "Copy the model again."
            ) from None
        return module.eval()

    def write_words(self, words: Sequence[str]) -> None:
        self._path("vocabulary.json").write_bytes(json_bytes(words, indent=0))

    def read_words(self, first: Sequence[str] = ()) -> tuple[str, ...]:
        """The stored list of words, which must begin with `first`."""
        words = read_json(file := self._path("vocabulary.json"))
        if not isinstance(words, list) or words[: len(first)] != list(first):
            raise EventcapError(f"{file} is not a vocabulary. Copy the model again.")
        return tuple(words)

    def write_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.write_words(vocabulary.tokens)
        if vocabulary.by_frequency != tuple(sorted(vocabulary.by_frequency)):
            self._path("frequency.json").write_bytes(json_bytes(vocabulary.by_frequency))

    def read_vocabulary(self) -> Vocabulary:
        """Where no order of frequency is stored, it is the order of the ids."""
        order = self._path("frequency.json")
        return Vocabulary(self.read_words(SPECIAL_TOKENS), read_json(order) if order.exists() else None)

    def _path(self, suffix: str) -> Path:
        return self.folder / f"{self.name}.{suffix}"


class _AllocationLimit(TorchFunctionMode):
    """Stops a constructor before it allocates more values than the weights could fill.

    Building on torch's meta device would find that too, but its first use takes seconds.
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
            raise RuntimeError("The network is larger than its weights.")
        return func(*args, **kwargs or {})
