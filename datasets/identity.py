"""Telling whether a video is the one that an output already holds under its id. A name alone does not."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from eventcap.core.errors import counted, name_some
from eventcap.core.locations import Location
from eventcap.core.refusals import refuse
from eventcap.core.settings import Settings
from eventcap.core.types import AnyPath

_FINGERPRINT_BYTES = 2**16


class Identity(Settings):
    """Where a video came from, and what its file held. Any of these facts may be unknown."""

    place: str | None = None  # from `place_of`: the video's file, or the tar or feature file that holds it
    fingerprint: str | None = None  # a quick hash, which tells the video from other videos
    checksum: str | None = None  # a hash of every byte, which also tells it from a repaired copy
    stamp: str | None = None  # from `stamp_of`: while it stays the same, the file need not be read again
    text: str | None = None  # a digest of the captions and subtitles that came with it in a tar

    def has_content_of(self, present: "Identity") -> bool:
        return self.fingerprint == present.fingerprint and self.checksum in (None, present.checksum)


def identify(file: Path, place: str, earlier: Identity | None = None) -> Identity:
    """Read the file, unless it is untouched since `earlier` was taken of it."""
    stamp = stamp_of(file)
    if earlier and stamp and (earlier.place, earlier.stamp) == (place, stamp):
        return earlier
    with file.open("rb") as stream:
        checksum = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    return Identity(place=place, fingerprint=fingerprint(file), checksum=checksum, stamp=stamp)


def fingerprint(file: Path) -> str | None:
    """A quick hash of a file's size and its two ends, or None if it cannot be read."""
    with suppress(OSError), file.open("rb") as stream:
        head = stream.read(_FINGERPRINT_BYTES)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - _FINGERPRINT_BYTES, 0))
        return hashlib.sha256(head + stream.read() + str(size).encode()).hexdigest()[:16]
    return None


def stamp_of(location: AnyPath) -> str | None:
    """A local file's size and times. Its ctime changes even if a tool restores its mtime."""
    with suppress(OSError):
        status = Path(location).stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def place_of(location: AnyPath, folder: Path) -> str:
    """A URL without its secrets, or the percent-encoded path from an output's `folder` to a file."""
    if Location(location).is_url:
        return str(Location(location))
    path = os.fspath(Path(location).parent.resolve() / Path(location).name)
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = os.path.relpath(path, folder.resolve())
    return quote(os.fsencode(path.replace(os.sep, "/")))


def file_at(place: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder.resolve() / os.fsdecode(unquote_to_bytes(place))))


def refuse_namesakes(
    folder: Path,
    earlier: Mapping[str, Identity],
    places: Mapping[str, str],
    fingerprint_of: Callable[[str], str | None],
) -> None:
    """Refuse to let videos, given by id in `places`, replace other videos that had their ids earlier.

    A changed file counts as a new version of the same video if it is in the same place, or if its folder
    has moved. A move shows in that the old file is gone, and that another one arrived unchanged.
    """
    moves, changed = set(), {}
    for video_id, place in places.items():
        before = earlier.get(video_id)
        if before and before.fingerprint and before.place != place and (present := fingerprint_of(video_id)):
            move = (before.place and posixpath.dirname(before.place), posixpath.dirname(place))
            if present == before.fingerprint:
                moves.add(move)
            else:
                changed[video_id] = move

    def describe(video_id: str) -> str:
        place = earlier[video_id].place
        return (
            f"{video_id} (from {place if '://' in place else file_at(place, folder)})" if place else video_id
        )

    def is_gone(place: str | None) -> bool:
        return place is None or not os.path.lexists(file_at(place, folder))

    if others := [
        video_id
        for video_id, move in changed.items()
        if not (move in moves and is_gone(earlier[video_id].place))
    ]:
        refuse(
            "replaced-videos",
            f"This would replace {counted(len(others), 'video')} in --out by a different video of the same "
            f"name: {name_some(map(describe, others), 3)}.",
            "To keep both, choose another --out, or give the folder above them, whose subfolders then become "
            "part of the ids.",
        )
