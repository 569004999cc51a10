"""The model folder: all that passes between stages. It loads without pickle, DeepSpeed or MLflow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import Field

from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import json_bytes, new_folder, read_json
from eventcap.core.settings import Settings
from eventcap.core.types import FeatureSpace
from eventcap.datasets.vocabulary import SPECIAL_TOKENS, Vocabulary
from eventcap.models.settings import ModelSettings
from eventcap.models.uedvc import UEDVC

CONFIG_FILE = "config.json"
FORMAT_VERSION = 1

# What a network was trained for. A "joint" one both detects and captions.
Role = Literal["pretrained", "detector", "captioner", "joint"]


class ModelConfig(Settings):
    format_version: int = FORMAT_VERSION
    method: Literal["uedvc"] = "uedvc"
    preset: str
    feature_space: FeatureSpace
    networks: Annotated[dict[Role, ModelSettings], Field(min_length=1)]


@dataclass(frozen=True)
class Network:
    module: UEDVC
    vocabulary: Vocabulary


@dataclass(frozen=True)
class Model:
    preset: str
    feature_space: FeatureSpace
    networks: dict[Role, Network]

    @property
    def detector(self) -> Network | None:
        return self.networks.get("detector") or self.networks.get("joint")

    @property
    def captioner(self) -> Network | None:
        return self.networks.get("captioner") or self.networks.get("joint")

    def save(self, folder: Path) -> None:
        config = ModelConfig(
            preset=self.preset,
            feature_space=self.feature_space,
            networks={role: network.module.settings for role, network in self.networks.items()},
        )
        with new_folder(folder) as staging:
            for role, network in self.networks.items():
                weights, vocabulary = _files(staging, role)
                weights.write_bytes(safetensors.torch.save(network.module.state_dict()))
                vocabulary.write_bytes(json_bytes(network.vocabulary.tokens, indent=0))
            (staging / CONFIG_FILE).write_bytes(json_bytes(config.model_dump(mode="json"), indent=2))


def find_model(path: Path) -> Path:
    """A run folder stands for the model inside it."""
    for folder in (path, path / "model"):
        if (folder / CONFIG_FILE).is_file():
            return folder
    if not path.exists():
        raise EventcapError(f"The model {path} does not exist. Training writes one to RUN/model.")
    raise EventcapError(f"{path} is not a model folder: it has no {CONFIG_FILE}.")


def read_model_config(path: Path) -> ModelConfig:
    file = find_model(path) / CONFIG_FILE
    content = read_json(file)
    check_format_version(content, FORMAT_VERSION, file)
    return ModelConfig.parse(content, file)


def load_model(path: Path, device: torch.device | str = "cpu") -> Model:
    folder = find_model(path)
    config = read_model_config(folder)
    networks: dict[Role, Network] = {}
    for role, settings in config.networks.items():
        weights_file, vocabulary_file = _files(folder, role)
        tokens = read_json(vocabulary_file)
        if not isinstance(tokens, list) or tuple(tokens[: len(SPECIAL_TOKENS)]) != SPECIAL_TOKENS:
            raise EventcapError(f"{vocabulary_file} is not a vocabulary. Copy the model again.")
        module = UEDVC(settings, config.feature_space.width, len(tokens))
        try:
            weights = safetensors.torch.load(weights_file.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise EventcapError(
                f"Cannot read the weights {weights_file}: {error}. Copy the model again."
            ) from None
        try:
            module.load_state_dict(weights)
        except RuntimeError:
            raise EventcapError(
                f"{weights_file} does not fit the config and vocabulary beside it. Copy the model again."
            ) from None
        networks[role] = Network(module.to(device).eval(), Vocabulary(tokens))
    return Model(config.preset, config.feature_space, networks)


def _files(folder: Path, role: Role) -> tuple[Path, Path]:
    return folder / f"{role}.safetensors", folder / f"{role}.vocabulary.json"
