"""The HDF5 file that `extract` writes, and adding to it so that a kill loses only the video in hand."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import h5py
from filelock import FileLock, Timeout

from eventcap.core.errors import EventcapError
from eventcap.core.outputs import not_ours, write_file
from eventcap.core.types import Extraction
from eventcap.datasets.features.files import FORMAT_VERSION, HEADER, Origin, scan_hdf5
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features

_PART_FILES = "[0-9a-f]" * 32 + ".h5"


def is_extracted(path: Path) -> bool:
    """Whether `extract` wrote the file."""
    with suppress(OSError), h5py.File(path, "r") as file:
        return HEADER in file.attrs
    return False


class FeatureWriter:
    """HDF5 does not survive a kill in mid-write, so no file is ever written twice.

    Each video goes to a file of its own in a folder beside `out`, and `finish` joins them into a new `out`.
    """

    def __init__(self, out: Path, parts: Path, extraction: Extraction, overwrite: bool) -> None:
        self._out, self._parts, self._extraction = out, parts, extraction
        self._homes: dict[str, Path] = {}  # the file that holds each video's newest features
        self.fingerprints: dict[str, str | None] = {}  # of the video files that are done
        for path in [out] * is_extracted(out) + sorted(parts.glob(_PART_FILES)):
            with ExitStack() as files:
                file, video_ids, origin = scan_hdf5(path, files)
                if origin and origin.feature_space == space_name(extraction):
                    self._homes |= dict.fromkeys(video_ids, path)
                    self.fingerprints |= {name: file[name].attrs.get("fingerprint") for name in video_ids}
                elif not overwrite:
                    raise self._other_features(
                        origin.extraction if origin else None, out if path == out else parts
                    )

    def add(self, video_id: str, features: Features, duration: float, fingerprint: str) -> None:
        content = io.BytesIO()
        with self._create(content) as file:
            file[video_id] = features
            file[video_id].attrs.update(duration=duration, fingerprint=fingerprint)
        part = self._parts / f"{hashlib.sha256(video_id.encode()).hexdigest()[:32]}.h5"
        write_file(part, content.getvalue())
        self._homes[video_id], self.fingerprints[video_id] = part, fingerprint

    def finish(self) -> None:
        if any(home != self._out for home in self._homes.values()):
            joined = self._parts / "joined.partial"
            with joined.open("w+b") as stream:
                with self._create(stream) as file:
                    for video_id, home in sorted(self._homes.items()):
                        with h5py.File(home, "r") as source:
                            file[video_id] = source[video_id][()]
                            file[video_id].attrs.update(source[video_id].attrs)
                stream.flush()
                os.fsync(stream.fileno())
            joined.replace(self._out)
        for leftover in [*self._parts.glob(_PART_FILES), *self._parts.glob("*.partial")]:
            leftover.unlink()

    def _create(self, stream: object) -> h5py.File:
        name = space_name(self._extraction)
        origin = Origin(format_version=FORMAT_VERSION, feature_space=name, extraction=self._extraction)
        file = h5py.File(stream, "w")
        file.attrs[HEADER] = origin.model_dump_json()
        return file

    def _other_features(self, earlier: Extraction | None, place: Path) -> EventcapError:
        if earlier is None:
            return not_ours([place])
        return EventcapError(
            f"{place} holds features from {_describe(earlier)}, not {_describe(self._extraction)}. "
            "Give the same --backbone and --frame-rate as before, a new --out, or --overwrite."
        )


@contextmanager
def adding_to(out: Path, extraction: Extraction, overwrite: bool) -> Iterator[FeatureWriter]:
    """Keeps other jobs out. `out` changes only if the block finishes."""
    out = out.resolve() if out.is_symlink() else out
    parts = out.with_name(f"{out.name}.parts")
    try:
        parts.mkdir(parents=True, exist_ok=True)
        with FileLock(parts / "lock", blocking=False):
            try:
                writer = FeatureWriter(out, parts, extraction, overwrite)
                yield writer
                writer.finish()
            finally:
                with suppress(OSError):  # the folder stays if it holds work to resume
                    (parts / "lock").unlink()
                    parts.rmdir()
    except Timeout:
        raise EventcapError(f"Another job is writing to {out}. Wait, or choose another --out.") from None
    except OSError as error:
        raise EventcapError(f"Cannot write {out}: {error.strerror or error}.") from None


def _describe(extraction: Extraction) -> str:
    return f"{extraction.backbone} at {extraction.frame_rate:g} frames a second ({space_name(extraction)})"
