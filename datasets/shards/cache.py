"""Whole files from remote shards, kept on this machine's disk up to a limit.

A file is named by its SHA-256, so ranks, workers and later runs share one copy, and none is ever stale.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from eventcap.core.errors import EventcapError
from eventcap.core.files import cache_folder
from eventcap.datasets.shards.storage import StoredFile

LIMIT_VARIABLE = "EVENTCAP_CACHE_GB"
_DEFAULT_GB = "10"


def cache_limit() -> float:
    """The most bytes that the cache may hold."""
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 1e9
    raise EventcapError(f"{LIMIT_VARIABLE} should be a number of gigabytes above 0, not {text!r}.")


@contextmanager
def open_cached(file: StoredFile, download: Callable[[BinaryIO], None]) -> Iterator[BinaryIO]:
    """Open the copy of `file`, which `download` writes if there is none."""
    folder = cache_folder()
    try:
        with _open_copy(folder, file) or _add(folder, file, download) as opened:
            yield opened
    except OSError as error:
        raise EventcapError(
            f"Cannot keep {file.name} in {folder}: {error.strerror}. Point TMPDIR at another disk."
        ) from None


def _open_copy(folder: Path, file: StoredFile) -> BinaryIO | None:
    path = folder / f"{file.sha256}.copy"
    with suppress(FileNotFoundError):
        if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
            raise PermissionError(None, "another user owns it")
        if path.stat().st_size == file.size:
            os.utime(path)  # marks it as lately used
            return path.open("rb")
    return None


def _add(folder: Path, file: StoredFile, download: Callable[[BinaryIO], None]) -> BinaryIO:
    folder.mkdir(mode=0o700, exist_ok=True)
    # One download at a time: the limit then holds exactly, and a kill leaves one partial file at most.
    with FileLock(folder / "lock"):
        if opened := _open_copy(folder, file):
            return opened
        _make_room(folder, file)
        partial = folder / "partial"
        try:
            with partial.open("wb") as copy:
                download(copy)
                copy.flush()
                os.fsync(copy.fileno())
            return partial.replace(folder / f"{file.sha256}.copy").open("rb")
        finally:
            partial.unlink(missing_ok=True)


def _make_room(folder: Path, file: StoredFile) -> None:
    """Delete the copies that were used longest ago."""
    room = cache_limit() - file.size
    if room < 0:
        raise EventcapError(
            f"{file.name} has {file.size:,} bytes, more than {LIMIT_VARIABLE} allows. Raise it."
        )
    for path in sorted(folder.glob("*.copy"), key=lambda path: -path.stat().st_mtime_ns):
        room -= path.stat().st_size
        if room < 0:
            path.unlink()
