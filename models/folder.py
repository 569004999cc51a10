"""Saving and loading model folders. Loading needs no pickle, DeepSpeed or MLflow."""

from pathlib import Path
from typing import Any, TypeVar

import torch

from eventcap.core.errors import EventcapError
from eventcap.core.files import file_checksum, json_bytes, read_json
from eventcap.core.migrations import migrated
from eventcap.core.outputs import new_folder
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import CONFIG_FILE, replaceable_files
from eventcap.core.types import AnyPath
from eventcap.models.concept_tagger import ConceptModel
from eventcap.models.describer.adapter import AdaptedDescriber
from eventcap.models.describer.model import Describer
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.files import ModelConfig
from eventcap.models.language.model import LanguageModel
from eventcap.models.plugin import PluginModel
from eventcap.models.protocol import TrainedModel
from eventcap.models.stored import look_up
from eventcap.models.uedvc.model import UedvcModel
from eventcap.training.task import StateOf

# Any other name is looked up among the installed packages, which therefore cannot replace one of these.
METHODS: dict[str, type[TrainedModel]] = {
    kind.method: kind
    for kind in (UedvcModel, LanguageModel, EcslModel, ConceptModel, Describer, AdaptedDescriber)
}

Kind = TypeVar("Kind", bound=TrainedModel)


def save_model(model: TrainedModel, folder: Path, state_of: StateOf = torch.nn.Module.state_dict) -> None:
    with new_folder(folder, replaceable_files) as staging:
        config = model.save(staging, state_of).model_copy(update={"trained_on": model.trained_on})
        write_config(config, staging)


def write_config(config: ModelConfig, folder: Path) -> None:
    """Write config.json, with a checksum of each file that the folder holds by now."""
    sha256 = {file.name: file_checksum(file) for file in sorted(folder.glob("[!.]*"))}
    (folder / CONFIG_FILE).write_bytes(
        json_bytes(config.model_dump(mode="json") | {"sha256": sha256}, indent=2)
    )


def load_model(path: AnyPath, device: torch.device | str = "cpu") -> TrainedModel:
    """Load a model of any method from a model folder, a run folder or a registry address."""
    folder = find_model(Path(path))  # once, since an alias may move between two look-ups
    content, config = read_config(folder)
    for name, checksum in config.sha256.items():
        if file_checksum(folder / name) != checksum:
            raise EventcapError(
                f"{folder / name} is altered or damaged: its checksum is not the one in {CONFIG_FILE}. "
                "Copy the model again."
            )
    model = METHODS.get(config.method, PluginModel).load(folder, content, device)
    model.trained_on = config.trained_on
    return model


def load_as(kind: type[Kind], path: AnyPath) -> Kind:
    """Load a model that must be of one method, as when training continues from it."""
    model = load_model(path)
    if not isinstance(model, kind):
        raise EventcapError(f"{path} is {model.title}, not {kind.title}. {model.usage}")
    return model


def find_model(path: Path) -> Path:
    """The model folder that a path names: itself, a run's model/, or the local copy of an address."""
    if is_address(path):
        return look_up(path).folder()
    for folder in (path, path / "model"):
        if (folder / CONFIG_FILE).is_file():
            return folder
    if not path.exists():
        raise EventcapError(f"The model {path} does not exist. Training writes one to RUN/model.")
    raise EventcapError(f"{path} is not a model folder: it has no {CONFIG_FILE}.")


def is_own_model(path: Path) -> bool:
    """Whether this is one of our model folders or run folders, and not a model of transformers."""
    files = filter(Path.is_file, (path / CONFIG_FILE, path / "model" / CONFIG_FILE))
    return any(isinstance(content, dict) and "method" in content for content in map(read_json, files))


def read_config(folder: Path) -> tuple[dict[str, Any], ModelConfig]:
    """Return the whole of config.json, and its fields that every method shares."""
    content = read_json(file := folder / CONFIG_FILE)
    if isinstance(content, dict) and "model_type" in content and "method" not in content:
        raise EventcapError(
            f"{folder} is a model of transformers, not of eventcap. To caption with it, use --describer."
        )
    content = migrated("model", content, file)
    common = {name: value for name, value in content.items() if name in ModelConfig.model_fields}
    return content, ModelConfig.parse(common, file)
