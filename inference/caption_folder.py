"""The folder that `caption` writes, which collects the videos of any number of runs.

Each video is saved in .pending/ as soon as it is captioned, so that a killed run loses nothing. `publish`
moves the pending videos into captions.json, the subtitles, the chapters and the report.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.core.migrations import current_version, migrated
from eventcap.core.outputs import (
    back_up,
    check_file,
    check_folder,
    delete,
    may_replace,
    publish,
    publish_or_keep,
    refuse_inputs,
    write_file,
)
from eventcap.core.refusals import accepting
from eventcap.core.settings import Settings
from eventcap.core.types import Event, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions, write_predictions
from eventcap.datasets.identity import Identity, file_at, fingerprint, refuse_namesakes
from eventcap.inference.html_report import Section, is_own_report, render_report
from eventcap.inference.subtitles import list_chapters, to_chapter_list, to_chapter_vtt, to_srt, to_vtt
from eventcap.video.io import SampledVideo, encode_mp4, plays_in_browsers

CAPTIONS_FILE = "captions.json"
REPORT_FILE = "report.html"

_RECORDS_FILE = ".report.json"
_PENDING = ".pending"
_PREVIEWS = ".previews"  # hidden, so that previews are never taken for videos to caption
_PREVIEW_FRAME_RATE = 12
_TEXT_FILES = {
    "{}.vtt": to_vtt,
    "{}.srt": to_srt,
    "chapters/{}.txt": to_chapter_list,
    "chapters/{}.vtt": to_chapter_vtt,
}
# A file without a checksum is unedited if it holds what these give for the folder's earlier captions.
_UNRECORDED_TEXT_FILES = _TEXT_FILES | {"chapters/{}.txt": list_chapters}
_LONGEST_NAME = 250  # bytes, of the 255 that a file's name may have with its extension


class _Record(Settings):
    """What the folder remembers of a video, for the report and for resuming."""

    model: str
    duration: float
    references: list[list[Event]] = []  # noqa: RUF012 - pydantic copies a default
    address: str | None = None  # the video's URL for the player, relative to the report
    key: str | None = None  # a digest of the video, the model and the settings that gave these events
    events: list[Prediction] = []  # noqa: RUF012
    source: Identity | None = None


class _Records(Settings):
    format_version: int = current_version("captions")
    videos: dict[str, _Record]


class CaptionFolder:
    def __init__(self, path: Path, video_ids: Iterable[str], inputs: list[Path], overwrite: bool) -> None:
        """Check, before any work, that captioning these videos would replace only earlier captions."""
        self.path, self._video_ids = path, list(video_ids)
        self._inputs, self._overwrite = inputs, overwrite
        check_folder(path)
        with FileLock(path / ".lock") if (path / ".lock").exists() else nullcontext():
            self._check()
            self._published = _read_records(path / _RECORDS_FILE)

    def refuse_namesakes(
        self, places: Mapping[str, str], fingerprint_of: Callable[[str], str | None]
    ) -> None:
        """Refuse videos that would take the place of other videos' captions."""
        earlier = {}
        for video_id in places:
            record = self._published.get(video_id) or self._pending(video_id)
            if record and (source := record.source):
                if source.place and not source.fingerprint:  # then go by the file that is there now
                    found = fingerprint(file_at(source.place, self.path))
                    source = source.model_copy(update={"fingerprint": found})
                earlier[video_id] = source
        refuse_namesakes(self.path, earlier, places, fingerprint_of)

    def source_of(self, video_id: str) -> Identity | None:
        record = self._pending(video_id) or self._published.get(video_id)
        return record.source if record else None

    def find(self, video_id: str, key: str, source: Identity) -> tuple[float, list[Prediction]] | None:
        """The video's duration and events, if an earlier run added it with the same key and content."""
        for record in (self._pending(video_id), self._published.get(video_id)):
            if (
                record
                and record.key == key
                and (record.source or Identity()).checksum in (None, source.checksum)
            ):
                return record.duration, record.events
        return None

    def add(self, section: Section, file: Path | None, model: str, key: str, source: Identity) -> None:
        """Save one video until the next `publish`. `file` is None for a video that came as features."""
        is_new = not self.find(section.id, key, source)
        record = _Record(
            model=model,
            duration=section.duration,
            references=[list(events) for events in section.references],
            address=self._address(section.id, file, is_new) if file else None,
            key=key,
            events=list(section.events),
            source=source,
        )
        if record != self._pending(section.id):
            _write_records(self._pending_file(section.id), {section.id: record})

    def publish(self, external_data: dict[str, Any]) -> Predictions:
        """Write this run's pending videos, and keep all others. Returns all the folder's events."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):  # several runs may write to one folder side by side
            pending = {name: self._pending_file(name) for name in self._video_ids}
            new = {name: record for file in pending.values() for name, record in _read_records(file).items()}
            self._check()
            records, captions = _read_records(self.path / _RECORDS_FILE), self.path / CAPTIONS_FILE
            with accepting("unfinished-parts"):  # other runs' parts add to these same captions
                earlier = self._earlier_captions(records)
            predictions = earlier | {name: record.events for name, record in new.items()}
            records |= new
            sections = [_section(name, events, records.get(name)) for name, events in predictions.items()]

            for name, pattern in product(new, _TEXT_FILES):
                publish_or_keep(
                    self.path / pattern.format(_stem(name)),
                    _TEXT_FILES[pattern](predictions[name]).encode(),
                    earlier=_UNRECORDED_TEXT_FILES[pattern](earlier.get(name, [])).encode(),
                    overwrite=self._overwrite,
                )
            durations = {name: record.duration for name, record in records.items() if name in predictions}
            write_predictions(predictions, captions, external_data, durations, overwrite=True)
            _write_records(self.path / _RECORDS_FILE, records)
            models = ", ".join(dict.fromkeys(record.model for record in records.values()))
            addresses = {name: record.address for name, record in records.items() if record.address}
            report = render_report(models, sections, addresses).encode(errors="replace")
            if not may_replace(page := self.path / REPORT_FILE, is_own_report):
                say(f"Your version of {page} is kept as {back_up(page)}.")
            publish(page, report, is_own_report, overwrite=True)
            for name in new:
                delete(pending[name])
        return predictions

    def _check(self) -> None:
        """Refuse to replace an input, or a captions.json or report that is edited or not ours."""
        captions = self.path / CAPTIONS_FILE
        names = [pattern.format(_stem(video_id)) for video_id in self._video_ids for pattern in _TEXT_FILES]
        refuse_inputs([self.path / name for name in (CAPTIONS_FILE, REPORT_FILE, *names)], self._inputs)
        check_file(captions, is_own_predictions, overwrite=self._overwrite)
        check_file(self.path / REPORT_FILE, is_own_report, overwrite=self._overwrite)
        for video_id in (ids := {*_read_records(self.path / _RECORDS_FILE), *self._video_ids}):
            if f"chapters/{video_id}" in ids:
                raise EventcapError(
                    f"The subtitles of chapters/{video_id} would replace the chapters of {video_id}. "
                    "Rename one."
                )
        if os.path.lexists(chapters := self.path / "chapters"):
            check_folder(chapters)

    def _earlier_captions(self, records: dict[str, _Record]) -> Predictions:
        """The folder's captions so far. If a person may have edited captions.json, it is copied first."""
        file = self.path / CAPTIONS_FILE
        drafts = {name: record.events for name, record in records.items() if record.key}
        if may_replace(file):
            return read_predictions(file) if is_own_predictions(file) else {}
        # The file is edited, or has no checksum. In the second case, the records tell whether it is edited.
        listed: Predictions = {}
        with suppress(EventcapError):
            listed = read_predictions(file) if is_own_predictions(file) else {}
        if not (listed and listed == drafts and may_replace(file, is_own_predictions)):
            say(f"{file} may hold your edits, so it is kept as {back_up(file)}.")
        return listed | drafts if self._overwrite else listed

    def _pending(self, video_id: str) -> _Record | None:
        return _read_records(self._pending_file(video_id)).get(video_id)

    def _pending_file(self, video_id: str) -> Path:
        return self.path / _PENDING / f"{hashlib.sha256(ascii(video_id).encode()).hexdigest()}.json"

    def _address(self, video_id: str, video: Path, is_new: bool) -> str:
        """The URL of the video itself, or of a small copy if browsers cannot play it."""
        if not plays_in_browsers(video):
            original, video = video, self.path / _PREVIEWS / f"{_stem(video_id)}.mp4"
            if is_new or not video.exists():
                write_file(
                    video, encode_mp4(SampledVideo(original, _PREVIEW_FRAME_RATE), _PREVIEW_FRAME_RATE)
                )
        return quote(os.fsencode(os.path.relpath(video.resolve(), self.path.resolve())))


def _section(video_id: str, events: list[Prediction], record: _Record | None) -> Section:
    if record is None:  # captions.json may list videos that the folder has no record of
        return Section(video_id, max((event.end for event in events), default=0) or 1, events, [])
    return Section(video_id, record.duration, events, record.references)


def _read_records(file: Path) -> dict[str, _Record]:
    if not file.exists():
        return {}
    return _Records.parse(migrated("captions", read_json(file), file), file).videos


def _write_records(file: Path, records: dict[str, _Record]) -> None:
    write_file(file, json_bytes(_Records(videos=records).model_dump(mode="json")))


def _stem(video_id: str) -> str:
    """A safe path for a video's files, without their extension. An id from an HDF5 file may be any text."""
    parts = video_id.replace("../", "%2E%2E/").split("/")
    return "/".join(
        part if len(part.encode(errors="replace")) <= _LONGEST_NAME else _shortened(part) for part in parts
    )


def _shortened(name: str) -> str:
    return f"{name[:50]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
