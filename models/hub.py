"""Pretrained models from the Hugging Face hub or a folder. Only safetensors load, and no remote code."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json

DEFAULT_TRANSCRIBER = "openai/whisper-base"
LOCAL_AND_SAFE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}

# The commit of each default model, so that results don't change when its publisher changes it.
_PINS = {
    DEFAULT_TRANSCRIBER: "e37978b90ca9030d5170a5c07aadb050351a65bb",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": "4cde9d208e19519c36917aa170fffc7e381aa0ad",
}
_SETTINGS_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
_loading = Lock()  # transformers patches its own classes while it loads, so two threads would corrupt them
_INDEX = "model.safetensors.index.json"
_STORED_FOLDER = re.compile(r"(?P<name>[^/\\]*)@sha256:[0-9a-f]{16}")


@dataclass(frozen=True)
class Pretrained:
    source: str  # as the user or a stored file gave it
    folder: Path
    revision: str | None = None  # the hub's commit, or None for a folder of the user's

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        weights = {*self.folder.glob("model*.safetensors"), *map(self.folder.joinpath, _shards(self.folder))}
        for path in [self.folder / "config.json", *sorted(filter(Path.exists, weights))]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def record(self) -> str:
        """The name to store, by which `find_pretrained` finds the same model again.

        A folder's path is private, so it is noted on this machine alone, and the name holds a checksum.
        """
        if self.revision:
            return f"{self.source.partition('@')[0]}@{self.revision}"
        if _STORED_FOLDER.fullmatch(self.source):
            return self.source
        name = f"{self.folder.resolve().name}@sha256:{self.checksum[:16]}"
        with suppress(OSError):  # without the note, the user is asked for the folder
            _note(name).parent.mkdir(parents=True, exist_ok=True)
            _note(name).write_bytes(os.fsencode(self.folder.resolve()))
        return name


def find_pretrained(
    source: str,
    flag: str,
    check: Callable[[Path], object],
    revision: str | None = None,
    files: Sequence[str] = _SETTINGS_FILES,
) -> Pretrained:
    """Find a folder, NAME or NAME@REVISION on the hub, or what `Pretrained.record` named.

    `flag` is the option that named the model. A download fetches `files` first, and calls `check` on their
    folder, so that an unfit model is refused before its weights are fetched.
    """
    if Path(source).is_dir():
        found = Pretrained(source, Path(source))
    elif stored := _STORED_FOLDER.fullmatch(source):
        found = _find_again(source, stored["name"], flag)
    elif source.startswith(("/", ".", "~")) or source.count("/") > 1 or Path(source).exists():
        raise EventcapError(
            f"{source} is neither a folder nor a name on huggingface.co. Give {flag} the model's folder."
        )
    else:
        name, _, named = source.partition("@")
        folder = _download(name, revision or named or _PINS.get(name), flag, check, files)
        found = Pretrained(source, folder, folder.name)
    if lacking := _lacking(found.folder):
        raise EventcapError(
            f"{flag} {source} has no {name_some(lacking, 2)}. "
            "Choose a whole transformers model with safetensors weights."
        )
    return found


def load_weights(model_class: Any, folder: Path | None, optional: str | None = None, **options: Any) -> Any:
    """A transformers model, from a folder or from the option `state_dict`.

    If the checkpoint lacks the submodule `optional`, as a classifier's often lacks the pooler, it is None.
    """
    # A config must choose no code. A quantizer is code, and an implementation may name a kernel on the hub.
    config = (
        options["config"].to_dict() if "config" in options else read_json(Path(folder or "", "config.json"))
    )
    if '"quantization_config": {' in json.dumps(config, default=str):
        raise ValueError("its weights are quantized")
    options |= {"attn_implementation": None, "experts_implementation": None}  # None is transformers' default
    if folder:
        options |= {"use_safetensors": True, **LOCAL_AND_SAFE}
    with _loading:
        model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])  # transformers has filled these at random
    if untrained := [name for name in missing if name.partition(".")[0] != optional]:
        raise ValueError(f"it has no weights for {name_some(untrained, 2)}")
    if optional and missing:
        setattr(model, optional, None)
    return model


@contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Run transformers quietly, and turn any error into ours, since each architecture raises its own."""
    try:
        with quiet():
            yield
    except EventcapError:
        raise
    except Exception as error:
        if "torchvision" in str(error).lower():
            raise EventcapError(f"{failure}: it needs torchvision. Install that. {remedy}") from None
        cause = f"{str(error).strip() or type(error).__name__:.200}".splitlines()[0].rstrip(". ")
        raise EventcapError(f"{failure}: {cause}. {remedy}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and advice, such as its list of the weights that it leaves unused."""
    from transformers import logging  # takes seconds

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _shards(folder: Path) -> Collection[str]:
    """The files that the weights' index names. transformers would unpickle any that is not safetensors."""
    if not (folder / _INDEX).exists():
        return ()
    index = read_json(folder / _INDEX)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    names = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if not names or not all(re.fullmatch(r"[^/\\]+\.safetensors", name) for name in names):
        raise EventcapError(f"{folder / _INDEX} does not list safetensors files. Choose another model.")
    return names


def _lacking(folder: Path) -> list[str]:
    """The files that loading needs, and the folder lacks. transformers prefers one file to an index."""
    whole = "model.safetensors"
    weights = () if (folder / whole).exists() else sorted(_shards(folder)) or [whole]
    return [name for name in ("config.json", *weights) if not (folder / name).is_file()]


def _note(stored_name: str) -> Path:
    """The file in the user's cache that holds the path of a recorded folder."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "eventcap", stored_name.replace(":", "-"))


def _find_again(source: str, name: str, flag: str) -> Pretrained:
    folders = [Path(name)]
    with suppress(OSError):
        folders.insert(0, Path(os.fsdecode(_note(source).read_bytes())))
    for folder in folders:
        if not _lacking(folder) and (found := Pretrained(source, folder)).checksum.startswith(source[-16:]):
            return found
    raise EventcapError(
        f"The model {source} came from a folder that has moved, has changed or is on another machine. "
        f"Give {flag} a copy of it."
    )


def _download(
    name: str, revision: str | None, flag: str, check: Callable[[Path], object], files: Sequence[str]
) -> Path:
    """The folder of a model in the hub's cache. Whatever is there already needs no network."""
    from eventcap.models import downloads  # a served model's environment may lack huggingface_hub

    # A complete copy in the cache is used, so that results don't change when the hub's model does.
    if (cached := downloads.cached_folder(name, revision, flag)) and not _lacking(cached):
        revision = cached.name
    folder = downloads.fetch_settings(name, revision, flag, [*files, _INDEX])
    if _lacking(folder) and (folder / "config.json").exists():
        check(folder)
        downloads.fetch_weights(name, folder, flag, _shards(folder))
    return folder
