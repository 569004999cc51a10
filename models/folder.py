"""The model folder: all that passes between stages. It loads without pickle, DeepSpeed or MLflow."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import new_folder
from eventcap.core.settings import Settings
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import CONFIG_FILE, file_checksum, model_files
from eventcap.core.types import FeatureSpace
from eventcap.models.concept_tagger import ConceptNetwork, ConceptNetworkSettings
from eventcap.models.ecsl.network import ECSL
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.models.files import ModelFiles
from eventcap.models.history import TrainingSet
from eventcap.models.model import ConceptModel, Model, Network, Role, WeakModel, input_widths
from eventcap.models.stored import look_up
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.settings import ModelSettings

FORMAT_VERSION = 2


class _Config(Settings):
    format_version: int = FORMAT_VERSION
    # Format 1 has neither of these.
    trained_on: tuple[TrainingSet, ...] = ()
    sha256: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str] = {}  # noqa: RUF012 - of each other file


class _Concepts(Settings):
    feature_space: FeatureSpace
    max_frames: PositiveInt
    settings: ConceptNetworkSettings


class _Network(Settings):
    feature_spaces: Annotated[list[FeatureSpace], Field(min_length=1)]
    settings: ModelSettings
    concepts: _Concepts | None = None


class ModelConfig(_Config):
    method: Literal["uedvc"] = "uedvc"
    preset: str
    training_duration: PositiveFloat
    networks: Annotated[dict[Role, _Network], Field(min_length=1)]


class ConceptConfig(_Config):
    method: Literal["concepts"] = "concepts"
    concepts: _Concepts


class WeakConfig(_Config):
    method: Literal["ecsl"] = "ecsl"
    preset: str
    training_duration: PositiveFloat
    feature_space: FeatureSpace
    settings: EcslSettings


def save_model(model: Model | WeakModel | ConceptModel, folder: Path) -> None:
    config: Settings
    with new_folder(folder, model_files) as staging:
        if isinstance(model, ConceptModel):
            config = ConceptConfig(concepts=_write_concepts(model, ModelFiles(staging, "concepts")))
        elif isinstance(model, WeakModel):
            config = _write_weak(model, ModelFiles(staging, "ecsl"))
        else:
            config = ModelConfig(
                preset=model.preset,
                training_duration=model.training_duration,
                networks={
                    role: _write_network(each, ModelFiles(staging, role))
                    for role, each in model.networks.items()
                },
            )
        sha256 = {file.name: file_checksum(file) for file in sorted(staging.glob("[!.]*"))}
        config = config.model_copy(update={"trained_on": model.trained_on, "sha256": sha256})
        (staging / CONFIG_FILE).write_bytes(json_bytes(config.model_dump(mode="json"), indent=2))


def load_any_model(path: Path, device: torch.device | str = "cpu") -> Model | WeakModel:
    """A model to predict with, by either method."""
    folder = find_model(path)  # once, since an alias may move between two look-ups
    config = read_any_config(folder)
    if not isinstance(config, WeakConfig):
        return _read_model(_for_uedvc(config, path), folder, device)
    _verify(config, folder)
    model = _read_weak(config, ModelFiles(folder, "ecsl"))
    model.module.to(device)
    return model


def load_model(path: Path, device: torch.device | str = "cpu") -> Model:
    folder = find_model(path)
    return _read_model(_for_uedvc(read_any_config(folder), path), folder, device)


def load_concept_model(path: Path) -> ConceptModel:
    folder = find_model(path)
    config = read_any_config(folder)
    if not isinstance(config, ConceptConfig):
        raise EventcapError(f"{path} is not a concept model. `eventcap concepts` trains one.")
    _verify(config, folder)
    return replace(
        _read_concepts(config.concepts, ModelFiles(folder, "concepts")), trained_on=config.trained_on
    )


def find_model(path: Path) -> Path:
    """A run folder stands for the model inside it, and an address for its copy on this machine."""
    if is_address(path):
        return look_up(path).folder()
    for folder in (path, path / "model"):
        if (folder / CONFIG_FILE).is_file():
            return folder
    if not path.exists():
        raise EventcapError(f"The model {path} does not exist. Training writes one to RUN/model.")
    raise EventcapError(f"{path} is not a model folder: it has no {CONFIG_FILE}.")


def read_any_config(path: Path) -> ModelConfig | WeakConfig | ConceptConfig:
    file = find_model(path) / CONFIG_FILE
    content = read_json(file)
    check_format_version(content, FORMAT_VERSION, file)
    if content.get("method") == "ecsl":
        return WeakConfig.parse(content, file)
    return (ConceptConfig if content.get("method") == "concepts" else ModelConfig).parse(content, file)


def read_model_config(path: Path) -> ModelConfig:
    return _for_uedvc(read_any_config(path), path)


def _for_uedvc(config: ModelConfig | WeakConfig | ConceptConfig, path: Path) -> ModelConfig:
    if isinstance(config, ConceptConfig):
        raise EventcapError(f"{path} only gives concept features. Train with it as --concept-model {path}.")
    if isinstance(config, WeakConfig):
        raise EventcapError(
            f"{path} is an EC-SL model, from which no training can start. "
            "To train UEDVC with what it has learned, time your captions with `eventcap align`."
        )
    return config


def _read_model(config: ModelConfig, folder: Path, device: torch.device | str) -> Model:
    _verify(config, folder)
    networks = {
        role: _read_network(stored, ModelFiles(folder, role)) for role, stored in config.networks.items()
    }
    for network in networks.values():
        network.module.to(device)
    return Model(config.preset, networks, config.training_duration, config.trained_on)


def _verify(config: _Config, folder: Path) -> None:
    for name, checksum in config.sha256.items():
        if file_checksum(folder / name) != checksum:
            raise EventcapError(
                f"{folder / name} is altered or damaged: its checksum is not the one in {CONFIG_FILE}. "
                "Copy the model again."
            )


def _write_network(network: Network, files: ModelFiles) -> _Network:
    files.write_weights(network.module)
    files.write_vocabulary(network.vocabulary)
    return _Network(
        feature_spaces=list(network.feature_spaces),
        settings=network.module.settings,
        concepts=_write_concepts(network.concepts, files.part("concepts")) if network.concepts else None,
    )


def _read_network(stored: _Network, files: ModelFiles) -> Network:
    concepts = _read_concepts(stored.concepts, files.part("concepts")) if stored.concepts else None
    vocabulary, widths = files.read_vocabulary(), input_widths(stored.feature_spaces, concepts)
    module = files.read_weights(lambda: UEDVC(stored.settings, widths, len(vocabulary)))
    return Network(module, vocabulary, tuple(stored.feature_spaces), concepts)


def _write_weak(model: WeakModel, files: ModelFiles) -> WeakConfig:
    files.write_weights(model.module)
    files.write_vocabulary(model.vocabulary)
    files.part("concepts").write_words(model.concepts)
    return WeakConfig(
        preset=model.preset,
        training_duration=model.training_duration,
        feature_space=model.feature_space,
        settings=model.module.settings,
    )


def _read_weak(stored: WeakConfig, files: ModelFiles) -> WeakModel:
    vocabulary, concepts, space = (
        files.read_vocabulary(),
        files.part("concepts").read_words(),
        stored.feature_space,
    )
    module = files.read_weights(lambda: ECSL(stored.settings, space.width, len(vocabulary), len(concepts)))
    return WeakModel(
        stored.preset, module, vocabulary, concepts, space, stored.training_duration, stored.trained_on
    )


def _write_concepts(model: ConceptModel, files: ModelFiles) -> _Concepts:
    files.write_weights(model.module)
    files.write_words(model.concepts)
    return _Concepts(
        feature_space=model.feature_space, max_frames=model.max_frames, settings=model.module.settings
    )


def _read_concepts(stored: _Concepts, files: ModelFiles) -> ConceptModel:
    concepts, width = files.read_words(), stored.feature_space.width
    module = files.read_weights(lambda: ConceptNetwork(stored.settings, width, len(concepts)))
    return ConceptModel(module, concepts, stored.feature_space, stored.max_frames)
