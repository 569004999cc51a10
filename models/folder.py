"""The model folder: all that passes between stages. It loads without pickle, DeepSpeed or MLflow."""

from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import json_bytes, new_folder, read_json
from eventcap.core.settings import Settings
from eventcap.core.types import FeatureSpace
from eventcap.datasets.vocabulary import SPECIAL_TOKENS, Vocabulary
from eventcap.models.address import is_address
from eventcap.models.concepts import ConceptNetwork
from eventcap.models.ecsl import ECSL
from eventcap.models.ecsl_settings import EcslSettings
from eventcap.models.model import ConceptModel, Model, Network, Role, WeakModel, input_widths
from eventcap.models.settings import ConceptNetworkSettings, ModelSettings
from eventcap.models.stored import look_up
from eventcap.models.uedvc import UEDVC

CONFIG_FILE = "config.json"
FORMAT_VERSION = 1


class _Concepts(Settings):
    feature_space: FeatureSpace
    max_frames: PositiveInt
    settings: ConceptNetworkSettings


class _Network(Settings):
    feature_spaces: Annotated[list[FeatureSpace], Field(min_length=1)]
    settings: ModelSettings
    concepts: _Concepts | None = None


class ModelConfig(Settings):
    format_version: int = FORMAT_VERSION
    method: Literal["uedvc"] = "uedvc"
    preset: str
    training_duration: PositiveFloat
    networks: Annotated[dict[Role, _Network], Field(min_length=1)]


class ConceptConfig(Settings):
    format_version: int = FORMAT_VERSION
    method: Literal["concepts"] = "concepts"
    concepts: _Concepts


class WeakConfig(Settings):
    format_version: int = FORMAT_VERSION
    method: Literal["ecsl"] = "ecsl"
    preset: str
    training_duration: PositiveFloat
    feature_space: FeatureSpace
    settings: EcslSettings


def save_model(model: Model | WeakModel | ConceptModel, folder: Path) -> None:
    config: Settings
    with new_folder(folder) as staging:
        if isinstance(model, ConceptModel):
            config = ConceptConfig(concepts=_write_concepts(model, staging / "concepts"))
        elif isinstance(model, WeakModel):
            config = _write_weak(model, staging / "ecsl")
        else:
            config = ModelConfig(
                preset=model.preset,
                training_duration=model.training_duration,
                networks={
                    role: _write_network(each, staging / role) for role, each in model.networks.items()
                },
            )
        (staging / CONFIG_FILE).write_bytes(json_bytes(config.model_dump(mode="json"), indent=2))


def load_any_model(path: Path, device: torch.device | str = "cpu") -> Model | WeakModel:
    """A model to predict with, by either method."""
    folder = find_model(path)  # once, since an alias may move between two look-ups
    config = read_any_config(folder)
    if not isinstance(config, WeakConfig):
        return _read_model(_for_uedvc(config, path), folder, device)
    model = _read_weak(config, folder / "ecsl")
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
    return _read_concepts(config.concepts, folder / "concepts")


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
    networks = {role: _read_network(stored, folder / role) for role, stored in config.networks.items()}
    for network in networks.values():
        network.module.to(device)
    return Model(config.preset, networks, config.training_duration)


def _write_network(network: Network, stem: Path) -> _Network:
    _write(network.module, network.vocabulary.tokens, stem)
    return _Network(
        feature_spaces=list(network.feature_spaces),
        settings=network.module.settings,
        concepts=_write_concepts(network.concepts, Path(f"{stem}.concepts")) if network.concepts else None,
    )


def _read_network(stored: _Network, stem: Path) -> Network:
    concepts = _read_concepts(stored.concepts, Path(f"{stem}.concepts")) if stored.concepts else None
    tokens = _read_words(stem, first=SPECIAL_TOKENS)
    module = UEDVC(stored.settings, input_widths(stored.feature_spaces, concepts), len(tokens))
    _read_weights(module, stem)
    return Network(module, Vocabulary(tokens), tuple(stored.feature_spaces), concepts)


def _write_weak(model: WeakModel, stem: Path) -> WeakConfig:
    _write(model.module, model.vocabulary.tokens, stem)
    _write_words(model.concepts, Path(f"{stem}.concepts"))
    return WeakConfig(
        preset=model.preset,
        training_duration=model.training_duration,
        feature_space=model.feature_space,
        settings=model.module.settings,
    )


def _read_weak(stored: WeakConfig, stem: Path) -> WeakModel:
    tokens, concepts = _read_words(stem, first=SPECIAL_TOKENS), _read_words(Path(f"{stem}.concepts"))
    space = stored.feature_space
    module = ECSL(stored.settings, space.width, len(tokens), len(concepts))
    _read_weights(module, stem)
    return WeakModel(stored.preset, module, Vocabulary(tokens), concepts, space, stored.training_duration)


def _write_concepts(model: ConceptModel, stem: Path) -> _Concepts:
    _write(model.module, model.concepts, stem)
    return _Concepts(
        feature_space=model.feature_space, max_frames=model.max_frames, settings=model.module.settings
    )


def _read_concepts(stored: _Concepts, stem: Path) -> ConceptModel:
    concepts = _read_words(stem)
    module = ConceptNetwork(stored.settings, stored.feature_space.width, len(concepts))
    _read_weights(module, stem)
    return ConceptModel(module, concepts, stored.feature_space, stored.max_frames)


def _write(module: nn.Module, words: tuple[str, ...], stem: Path) -> None:
    # Copies, since a GPU keeps an LSTM's weights in one buffer, which safetensors refuses.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
    Path(f"{stem}.safetensors").write_bytes(safetensors.torch.save(weights))
    _write_words(words, stem)


def _write_words(words: tuple[str, ...], stem: Path) -> None:
    Path(f"{stem}.vocabulary.json").write_bytes(json_bytes(words, indent=0))


def _read_words(stem: Path, first: tuple[str, ...] = ()) -> tuple[str, ...]:
    file = Path(f"{stem}.vocabulary.json")
    words = read_json(file)
    if not isinstance(words, list) or tuple(words[: len(first)]) != first:
        raise EventcapError(f"{file} is not a vocabulary. Copy the model again.")
    return tuple(words)


def _read_weights(module: nn.Module, stem: Path) -> None:
    file = Path(f"{stem}.safetensors")
    try:
        weights = safetensors.torch.load(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise EventcapError(f"Cannot read the weights {file}: {error}. Copy the model again.") from None
    try:
        module.eval().load_state_dict(weights)
    except RuntimeError:
        raise EventcapError(
            f"{file} does not fit the config and vocabulary beside it. Copy the model again."
        ) from None
