"""The files that make up a model folder, and their checksum, by which a store and the cache know a model."""

import hashlib
import shutil
from pathlib import Path

from eventcap.core.errors import EventcapError

_PATTERNS = ("config.json", "*.safetensors", "*.vocabulary.json")


def model_files(folder: Path) -> list[Path]:
    """Whatever else a user keeps in the folder is no part of the model."""
    return sorted(file for pattern in _PATTERNS for file in folder.glob(pattern))


def content_checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in model_files(folder):
        try:
            with file.open("rb") as stream:
                digest.update(f"{file.name} {hashlib.file_digest(stream, 'sha256').hexdigest()}\n".encode())
        except OSError as error:
            raise EventcapError(f"Cannot read {file}: {error.strerror}.") from None
    return digest.hexdigest()


def copy_model(folder: Path, copy: Path) -> Path:
    copy.mkdir(parents=True, exist_ok=True)
    for file in model_files(folder):
        shutil.copyfile(file, copy / file.name)
    return copy
