"""A describer that `adapt` has taught. Its folder is also a LoRA adapter in PEFT's format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import safetensors.torch
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.tensors import write_tensors
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.describer.model import Describer, DescriberConfig
from eventcap.models.describer.question import Question
from eventcap.models.files import ModelConfig

if TYPE_CHECKING:
    from eventcap.models.describer.vision_language import VisionLanguageModel

SCALE = 2  # of an adapter's products, which is PEFT's lora_alpha divided by the rank

_WEIGHTS_FILE, _PEFT_FILE = "adapter_model.safetensors", "adapter_config.json"
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"  # of PEFT's keys

Adapter = dict[str, tuple[Tensor, Tensor]]  # the two matrices, A and B, by the name of the linear layer


class AdaptedConfig(DescriberConfig):
    prompt: str | None
    scale: PositiveFloat
    base_checksum: str  # of the pretrained weights that the adapter is for; empty without an adapter


@dataclass
class AdaptedDescriber(Describer):
    """Its question is the whole text that it was taught to answer. It has no adapter if none helped."""

    method = "adapted_describer"

    adapter: Adapter = field(default_factory=dict, repr=False, compare=False)
    scale: float = SCALE
    base_checksum: str = ""

    def _prepare(self, backend: "VisionLanguageModel", settings: DecodingSettings) -> None:
        """An adapted model answers as in training and in peft: to one picture, and without being packed."""
        if not self.adapter:
            super()._prepare(backend, settings)
        elif self.base_checksum == self._pretrained.checksum:
            backend.most_pictures = 1
            self._merge_into(backend.model)
        else:
            raise EventcapError(
                f"{self.source} is not the model that was adapted. Give --describer a copy of that."
            )

    @property
    def base(self) -> str:
        """The pretrained model's name, with its revision or its checksum."""
        return self._pretrained.record()

    def _merge_into(self, network: nn.Module) -> None:
        """Add the adapter to the weights. That needs no peft, whose config file can name code to import."""
        for name, (down, up) in self.adapter.items():
            try:
                weight = network.get_parameter(f"{name}.weight").data
                weight.copy_(torch.addmm(weight.float().cpu(), up, down, alpha=self.scale))
            except (AttributeError, RuntimeError):
                raise EventcapError(
                    f"The adapter does not fit {name}. Give --describer a copy of the model that was adapted."
                ) from None

    def describe(self) -> dict[str, Any]:
        size = sum(down.numel() + up.numel() for down, up in self.adapter.values())
        return super().describe() | {"prompt": self.question.prompt, "adapter_parameters": size}

    def save(self, folder: Path, state_of: object = None) -> ModelConfig:
        if self.adapter:
            self._write_adapter(folder)
        return AdaptedConfig(
            method=self.method,
            describer=self.base,
            detail=self.detail,
            prompt=self.question.prompt,
            scale=self.scale,
            base_checksum=self._pretrained.checksum if self.adapter else "",
        )

    def _write_adapter(self, folder: Path) -> None:
        weights = {
            _PREFIX + name + ending: matrix
            for name, pair in self.adapter.items()
            for ending, matrix in zip((_DOWN, _UP), pair, strict=True)
        }
        write_tensors(folder / _WEIGHTS_FILE, weights)
        rank = len(next(iter(weights.values())))
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": self.base.partition("@")[0],
            "revision": self._pretrained.revision,
            "r": rank,
            "lora_alpha": round(self.scale * rank),
            "target_modules": list(self.adapter),
        }
        (folder / _PEFT_FILE).write_bytes(json_bytes(config, indent=2))

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored = AdaptedConfig.parse(config, folder / CONFIG_FILE)
        try:
            weights = safetensors.torch.load_file(folder / _WEIGHTS_FILE) if stored.sha256 else {}
            names = [key.removesuffix(_DOWN) for key in weights if key.endswith(_DOWN)]
            adapter = {n.removeprefix(_PREFIX): (weights[n + _DOWN], weights[n + _UP]) for n in names}
        except (OSError, KeyError, safetensors.SafetensorError):
            raise EventcapError(
                f"{folder / _WEIGHTS_FILE} is no LoRA adapter. Copy the model again."
            ) from None
        return cls(
            stored.describer,
            stored.detail,
            device,
            Question(stored.prompt),
            adapter=adapter,
            scale=stored.scale,
            base_checksum=stored.base_checksum,
        )
