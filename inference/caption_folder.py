"""The folder that `caption` writes, which collects the videos of any number of runs.

Each video is saved in .pending/ as soon as it is captioned, so that a killed run loses nothing. `publish`
moves the pending videos into captions.json, the subtitles, the chapters and the report.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import check_file, check_folder, delete, refuse_inputs, write_file
from eventcap.core.settings import Settings
from eventcap.core.types import Event, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions, write_predictions
from eventcap.inference.html_report import Section, is_own_report, render_report
from eventcap.inference.subtitles import to_chapter_list, to_chapter_vtt, to_srt, to_vtt
from eventcap.video.io import SampledVideo, encode_mp4, plays_in_browsers

CAPTIONS_FILE = "captions.json"
REPORT_FILE = "report.html"
FORMAT_VERSION = 2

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
_LONGEST_NAME = 250  # bytes, of the 255 that a file's name may have with its extension


class _Record(Settings):
    """What the folder remembers of a video, for the report and for resuming."""

    model: str
    duration: float
    references: list[list[Event]] = []  # noqa: RUF012 - pydantic copies a default
    address: str | None = None  # the video's URL for the player, relative to the report
    # Format 1 has neither of these.
    key: str | None = None  # a digest of the video, the model and the settings that gave these events
    events: list[Prediction] = []  # noqa: RUF012


class _Records(Settings):
    format_version: int = FORMAT_VERSION
    videos: dict[str, _Record]


class CaptionFolder:
    def __init__(self, path: Path, video_ids: Iterable[str], inputs: list[Path], overwrite: bool) -> None:
        """Check, before any work, that captioning these videos would replace only earlier captions."""
        self._path, self._video_ids = path, list(video_ids)
        self._inputs, self._overwrite = inputs, overwrite
        check_folder(path)
        with FileLock(path / ".lock") if (path / ".lock").exists() else nullcontext():
            self._check()
            self._published = _read_records(path / _RECORDS_FILE)

    def find(self, video_id: str, key: str) -> tuple[float, list[Prediction]] | None:
        """The video's duration and events, if an earlier run added it with the same key."""
        for records in (_read_records(self._pending_file(video_id)), self._published):
            if (record := records.get(video_id)) and record.key == key:
                return record.duration, record.events
        return None

    def add(self, section: Section, file: Path | None, model: str, key: str) -> None:
        """Save one video until the next `publish`. `file` is None for a video that came as features."""
        record = _Record(
            model=model,
            duration=section.duration,
            references=[list(events) for events in section.references],
            address=self._address(section.id, file, is_new=not self.find(section.id, key)) if file else None,
            key=key,
            events=list(section.events),
        )
        _write_records(self._pending_file(section.id), {section.id: record})

    def publish(self, external_data: dict[str, Any]) -> Predictions:
        """Write this run's pending videos, and keep all others. Returns all the folder's events."""
        self._path.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path / ".lock"):  # several runs may write to one folder side by side
            pending = {name: self._pending_file(name) for name in self._video_ids}
            new = {name: record for file in pending.values() for name, record in _read_records(file).items()}
            predictions = self._check() | {name: record.events for name, record in new.items()}
            records = _read_records(self._path / _RECORDS_FILE) | new
            sections = [_section(name, events, records.get(name)) for name, events in predictions.items()]

            # In this order, a kill never leaves subtitles that differ from what captions.json gives.
            for file, content in self._text_files(new, predictions):
                if file.exists() and not _holds(content, file):
                    delete(file.resolve())
            durations = {name: record.duration for name, record in records.items() if name in predictions}
            write_predictions(predictions, self._path / CAPTIONS_FILE, external_data, durations)
            for file, content in self._text_files(new, predictions):
                if not file.exists():
                    write_file(file, content)
            _write_records(self._path / _RECORDS_FILE, records)
            models = ", ".join(dict.fromkeys(record.model for record in records.values()))
            addresses = {name: record.address for name, record in records.items() if record.address}
            write_file(
                self._path / REPORT_FILE, render_report(models, sections, addresses).encode(errors="replace")
            )
            for name in new:
                delete(pending[name])
        return predictions

    def _check(self) -> Predictions:
        """Refuse to replace a file that is not ours, and return the earlier captions.

        A file of subtitles or chapters is ours if it holds exactly what the earlier captions give.
        """
        captions = self._path / CAPTIONS_FILE
        names = [pattern.format(_stem(video_id)) for video_id in self._video_ids for pattern in _TEXT_FILES]
        refuse_inputs([self._path / name for name in (CAPTIONS_FILE, REPORT_FILE, *names)], self._inputs)
        check = partial(check_file, overwrite=self._overwrite)
        check(captions, is_own_predictions)
        check(self._path / REPORT_FILE, is_own_report)
        earlier = read_predictions(captions) if is_own_predictions(captions) else {}
        for video_id in (ids := {*earlier, *self._video_ids}):
            if f"chapters/{video_id}" in ids:
                raise EventcapError(
                    f"The subtitles of chapters/{video_id} would replace the chapters of {video_id}. "
                    "Rename one."
                )
        if os.path.lexists(chapters := self._path / "chapters"):
            check_folder(chapters)
        for video_id in self._video_ids:
            for pattern, render in _TEXT_FILES.items():
                if os.path.lexists(file := self._path / pattern.format(_stem(video_id))):
                    ours = render(earlier[video_id]).encode() if video_id in earlier else None
                    check(file, partial(_holds, ours))
        return earlier

    def _text_files(self, video_ids: Iterable[str], predictions: Predictions) -> Iterator[tuple[Path, bytes]]:
        for video_id in video_ids:
            for pattern, render in _TEXT_FILES.items():
                yield self._path / pattern.format(_stem(video_id)), render(predictions[video_id]).encode()

    def _pending_file(self, video_id: str) -> Path:
        return self._path / _PENDING / f"{hashlib.sha256(ascii(video_id).encode()).hexdigest()}.json"

    def _address(self, video_id: str, video: Path, is_new: bool) -> str:
        """The URL of the video itself, or of a small copy if browsers cannot play it."""
        if not plays_in_browsers(video):
            original, video = video, self._path / _PREVIEWS / f"{_stem(video_id)}.mp4"
            if is_new or not video.exists():
                write_file(
                    video, encode_mp4(SampledVideo(original, _PREVIEW_FRAME_RATE), _PREVIEW_FRAME_RATE)
                )
        return quote(os.fsencode(os.path.relpath(video.resolve(), self._path.resolve())))


def _section(video_id: str, events: list[Prediction], record: _Record | None) -> Section:
    if record is None:  # the first release kept only captions.json
        return Section(video_id, max((event.end for event in events), default=0) or 1, events, [])
    return Section(video_id, record.duration, events, record.references)


def _read_records(file: Path) -> dict[str, _Record]:
    if not file.exists():
        return {}
    check_format_version(content := read_json(file), FORMAT_VERSION, file)
    return _Records.parse(content, file).videos


def _write_records(file: Path, records: dict[str, _Record]) -> None:
    write_file(file, json_bytes(_Records(videos=records).model_dump(mode="json")))


def _holds(content: bytes | None, file: Path) -> bool:
    return file.read_bytes() == content


def _stem(video_id: str) -> str:
    """A safe path for a video's files, without their extension. An id from an HDF5 file may be any text."""
    parts = video_id.replace("../", "%2E%2E/").split("/")
    return "/".join(
        part if len(part.encode(errors="replace")) <= _LONGEST_NAME else _shortened(part) for part in parts
    )


def _shortened(name: str) -> str:
    return f"{name[:50]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
