"""The HDF5 file that `extract` writes. Videos go to their part's journal first, and then to the file."""

import io
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.errors import EventcapError
from eventcap.core.settings import Settings
from eventcap.core.types import Extraction
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.features.files import HEADER, Origin, read_origin, scan_hdf5
from eventcap.datasets.features.in_place import changed_in_place, needs_recovery, recover
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features
from eventcap.datasets.identity import Identity
from eventcap.datasets.tar_text import Text

TRANSCRIBED_BY = ", transcribed by "  # in a stored fingerprint, comes before the transcriber's settings
_LAYOUT = ("v108", "latest")  # since HDF5 1.8, a group can keep its names in a tree, to find one of millions


class Transcript(Settings):
    transcriber: str  # the Whisper model's name
    phrases: tuple[tuple[float, float, str], ...]  # each with its start and end


class Extracted(Settings):
    """A video's record in the journal, whose attachment is its features."""

    id: str
    duration: float
    fingerprint: str | None
    source: Identity | None = None
    tar: str | None = None  # the tar that it came from
    text: Text | None = None  # the captions and subtitles that came with it
    speech: Transcript | None = None  # with --speech


class Unchanged(Settings):
    """A journal's record of a video whose features still hold, though its place, times or text are new."""

    unchanged: str  # its id
    source: Identity
    text: Text | None = None


def is_extracted(path: Path) -> bool:
    """Whether `extract` wrote the file."""
    with suppress(OSError), h5py.File(path, "r") as file:
        return HEADER in file.attrs
    return needs_recovery(path)


def stored_text(path: Path) -> Iterator[RawVideo]:
    """Every video of an extracted file, with any captions and subtitles that came with it."""
    with ExitStack() as files:
        file, video_ids, _ = scan_hdf5(path, files)
        for video_id in video_ids:
            facts = file[video_id].attrs
            yield Text.model_validate_json(facts.get("text", "{}")).as_annotations(
                video_id, float(facts["duration"])
            )


def stored_identities(path: Path) -> dict[str, Identity]:
    """What an extracted file knows of each video's own file."""
    with ExitStack() as files:
        file, video_ids, _ = scan_hdf5(path, files)
        return {video_id: _facts_of(file[video_id])[0] for video_id in video_ids}


def stored_extraction(path: Path) -> Extraction | None:
    with suppress(OSError, KeyError), h5py.File(path, "r") as file:
        return read_origin(file.attrs[HEADER], path).extraction
    return None


class FeatureFile:
    """The file at `out`, which need not exist yet, and the videos that it and one part's journal hold."""

    def __init__(self, out: Path, extraction: Extraction, overwrite: bool) -> None:
        self._out, self._extraction = Path(os.path.realpath(out)), extraction
        self.folder = self._out.parent
        self.identities: dict[str, Identity] = {}  # by id, for each video that is done
        self.transcribers: dict[str, str] = {}  # by id, with "" for a video that was not transcribed
        self._unchanged: dict[str, Unchanged] = {}
        recover(self._out)
        self._is_kept = is_extracted(self._out) and self._take_in(overwrite)

    def take_in_journals(self, parts: Sequence[Path]) -> None:
        """Note the parts' videos, in the order in which `join` stores them."""
        for record, _ in (each for part in parts for each in read_journal(part)):
            if "id" in record or "unchanged" in record:
                self._note((Extracted if "id" in record else Unchanged).parse(record, self._out))

    def add(self, journal: Journal, video: Extracted | Unchanged, features: Features | None = None) -> None:
        content = io.BytesIO()
        if features is not None:
            np.save(content, features)
        journal.append(video.model_dump(mode="json"), content.getvalue())
        self._note(video)

    def _note(self, video: Extracted | Unchanged) -> None:
        if isinstance(video, Extracted):
            self.identities[video.id], self.transcribers[video.id] = _facts(video.fingerprint, video.source)
            self._unchanged.pop(video.id, None)
        elif self.identities.get(video.unchanged, Identity()).has_content_of(video.source):
            self.identities[video.unchanged], self._unchanged[video.unchanged] = video.source, video

    def join(self, parts: Sequence[Path], tars: Collection[str]) -> tuple[int, int]:
        """Move the parts' videos into the file. Returns how many they are, and how many it then holds."""
        came_from: dict[str, str | None] = {}
        with ExitStack() as files:
            file = None
            for record, features in (
                each for part in parts for each in read_journal(part) if "id" in each[0]
            ):
                video = Extracted.parse(record, self._out)
                if (rival := came_from.get(video.id)) in tars and rival != video.tar:
                    if video.tar in tars:
                        raise shared_id(str(rival), str(video.tar), video.id)
                    continue  # this video is left from a tar that has since been taken off the list
                came_from[video.id] = video.tar
                if file is None:
                    file = files.enter_context(self._opened(parts[0] / "joined.partial"))
                _store(file, video, np.load(io.BytesIO(features)))
            if self._unchanged and file is None:
                file = files.enter_context(self._opened(parts[0] / "joined.partial"))
            for video_id, unchanged in self._unchanged.items():
                assert file is not None
                file[video_id].attrs.update(_attributes(source=unchanged.source, text=unchanged.text))
        return len(came_from), len(self.identities)

    @contextmanager
    def _opened(self, staging: Path) -> Iterator[h5py.File]:
        """The file, open for adding. What is at `out` changes only if the block finishes."""
        if self._is_kept and not _is_shared(self._out):
            with changed_in_place(self._out) as stream, h5py.File(stream, "r+", libver=_LAYOUT) as file:
                self._write_header(file)
                yield file
            return
        if self._is_kept:
            shutil.copyfile(self._out, staging)
        try:
            with staging.open("r+b" if self._is_kept else "w+b") as copy:
                with h5py.File(copy, "r+" if self._is_kept else "w", libver=_LAYOUT) as file:
                    self._write_header(file)
                    yield file
                copy.flush()
                os.fsync(copy.fileno())
            staging.replace(self._out)
        finally:
            staging.unlink(missing_ok=True)

    def _write_header(self, file: h5py.File) -> None:
        """A kept file keeps its origin, but takes the current format version, as its new videos need it."""
        new = Origin(feature_space=space_name(self._extraction), extraction=self._extraction)
        origin = read_origin(file.attrs[HEADER], self._out) if self._is_kept else new
        file.attrs[HEADER] = origin.model_dump_json()

    def _take_in(self, overwrite: bool) -> bool:
        """Note the videos in the file at `out`, and return True, if its features are of the same kind."""
        with ExitStack() as files:
            file, video_ids, origin = scan_hdf5(self._out, files)
            assert origin, "only `extract` writes these files"
            if origin.feature_space == space_name(self._extraction):
                for name in video_ids:
                    self.identities[name], self.transcribers[name] = _facts_of(file[name])
                return True
        if overwrite:
            return False
        raise EventcapError(
            f"{self._out} holds features from {_describe(origin.extraction)}, "
            f"not {_describe(self._extraction)}. "
            "Give the same --backbone and --frame-rate as before, a new --out, or --overwrite."
        )


def check_nesting(ids: Collection[str]) -> None:
    """In HDF5 a name is a data set or a group, never both."""
    for video_id in sorted(each for each in ids if "/" in each):
        if clashes := [name for name in map(str, PurePosixPath(video_id).parents) if name in ids]:
            raise EventcapError(f"{min(clashes)} is both a video and the folder of {video_id}. Rename one.")


def shared_id(first: str, second: str, video_id: str) -> EventcapError:
    return EventcapError(
        f"{first} and {second} would share the id {video_id}. Extract them to different files."
    )


def _facts(fingerprint: str | None, source: Identity | None) -> tuple[Identity, str]:
    """A video's identity, which is its fingerprint if it has no `source`, and its transcriber's settings."""
    of_file, _, transcriber = (fingerprint or "").partition(TRANSCRIBED_BY)
    return source or Identity(fingerprint=of_file or None), transcriber


def _facts_of(video: h5py.Dataset) -> tuple[Identity, str]:
    source = video.attrs.get("source")
    return _facts(video.attrs.get("fingerprint"), Identity.model_validate_json(source) if source else None)


def _attributes(**records: Settings | None) -> dict[str, str]:
    return {name: each.model_dump_json(exclude_defaults=True) for name, each in records.items() if each}


def _store(file: h5py.File, video: Extracted, features: Features) -> None:
    if isinstance(file.get(video.id), h5py.Dataset):
        del file[video.id]
    facts: dict[str, Any] = {"duration": video.duration, "fingerprint": video.fingerprint}
    facts |= _attributes(source=video.source, text=video.text, speech=video.speech)
    try:
        file.create_dataset(video.id, data=features).attrs.update(facts)
    except (ValueError, TypeError):  # the ids in tars are not known in time for `check_nesting`
        raise EventcapError(
            f"The id {video.id} clashes with another, since a name is both a video and a folder. "
            "Extract their tars to different files."
        ) from None


def _is_shared(path: Path) -> bool:
    """Whether a reader has the file open, or it has a hard link. Then the videos are added to a copy."""
    with suppress(OSError), h5py.File(path, "r+"):
        return path.stat().st_nlink > 1
    return True


def _describe(extraction: Extraction) -> str:
    return f"{extraction.backbone} at {extraction.frame_rate:g} frames a second ({space_name(extraction)})"
