"""The files that make up a model folder, and their checksums."""

import hashlib
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.files import file_checksum, read_json
from eventcap.core.migrations import unlisted_model_files

CONFIG_FILE = "config.json"


def model_files(folder: Path, *, skip_users_files: bool = False) -> list[Path]:
    """List the files that belong to the model, leaving out anything else that a user keeps in the folder."""
    names: Iterable[str] = unlisted_model_files(folder, skip_users_files)
    with suppress(EventcapError, LookupError, TypeError):
        names = set(read_json(folder / CONFIG_FILE)["sha256"])
    return sorted(file for file in folder.glob("*") if file.name in {CONFIG_FILE, *names})


def replaceable_files(folder: Path) -> list[Path]:
    """The files that a new model replaces. Unlike `model_files`, they never include a user's weights."""
    return model_files(folder, skip_users_files=True)


def content_checksum(folder: Path) -> str:
    """The checksum that identifies a model in an MLflow store and in the cache."""
    lines = (f"{file.name} {file_checksum(file)}\n" for file in model_files(folder))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def copy_model(folder: Path, copy: Path) -> Path:
    copy.mkdir(parents=True, exist_ok=True)
    for file in model_files(folder):
        shutil.copyfile(file, copy / file.name)
    return copy
