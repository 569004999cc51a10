"""Reading JSON with clear errors, and writing so that a result is either whole or absent."""

import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError


def read_json(path: Path) -> Any:
    """Parse UTF-8, -16 or -32 JSON. A repeated key is an error, since one of its values would be lost."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise EventcapError(f"{path} has the key '{key}' twice in one object. Keep one of them.")
        return mapping

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except OSError as error:
        raise EventcapError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise EventcapError(f"{path} is not JSON text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    except RecursionError:
        raise EventcapError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise EventcapError(f"{path} is not valid JSON: {error}.") from None


def json_bytes(value: object, indent: int | None = None) -> bytes:
    # backslashreplace turns half a surrogate pair back into the JSON escape that it came from.
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace") + b"\n"


def write_file(path: Path, content: bytes) -> None:
    with _staged(path) as staging:
        staging.write_bytes(content)
        _flush(staging)
        staging.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Give an empty folder to fill. It takes the place of `path` only if the block finishes."""
    path = path.resolve()
    with _staged(path) as staging:
        staging.mkdir()
        yield staging
        publish_folder(staging, path)


def publish_folder(staging: Path, path: Path) -> None:
    """Rename a finished folder to `path`. An earlier one is deleted only once the new one is in place."""
    for file in staging.rglob("*"):
        if file.is_file():
            _flush(file)
    earlier = staging.with_suffix(".replaced")
    if path.exists():
        path.rename(earlier)
    staging.rename(path)
    shutil.rmtree(earlier, ignore_errors=True)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Give an unused name beside `path`, and clear away whatever is left under it."""
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield staging
    except OSError as error:
        raise EventcapError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        if staging.is_dir():
            shutil.rmtree(staging)
        elif staging.exists():
            staging.unlink()


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
