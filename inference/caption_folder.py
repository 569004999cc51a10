"""The folder that `caption` writes. It collects the videos of one batch after another."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from eventcap.core.console import say, track, warn
from eventcap.core.errors import check_format_version, name_some
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import check_file, check_folder, delete, write_file
from eventcap.core.settings import Settings
from eventcap.core.types import Event, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions, write_predictions
from eventcap.inference.html_report import Section, is_own_report, render_report
from eventcap.inference.subtitles import to_srt, to_vtt
from eventcap.video.io import SampledVideo, encode_mp4, plays_in_browsers

CAPTIONS_FILE = "captions.json"
REPORT_FILE = "report.html"
FORMAT_VERSION = 1

_NOTES_FILE = ".report.json"
_PREVIEWS = ".previews"  # hidden, so that they are never taken for videos to read
_PREVIEW_FRAME_RATE = 12
_SUBTITLES = {".vtt": to_vtt, ".srt": to_srt}
_LONGEST_NAME = 250  # bytes, of the 255 that a file's name may have with its extension


class _Note(Settings):
    """What the report shows of a video, beyond its events in captions.json."""

    model: str
    duration: float
    references: list[list[Event]] = []  # noqa: RUF012 - pydantic copies a default
    address: str | None = None  # of the video for the player, relative to the report


class _Notes(Settings):
    format_version: int = FORMAT_VERSION
    videos: dict[str, _Note]


class CaptionFolder:
    def __init__(self, path: Path, video_ids: Iterable[str], inputs: list[Path], overwrite: bool) -> None:
        """Check, before any work, that captioning these videos would replace only earlier captions."""
        self._path, self._video_ids = path, list(video_ids)
        self._inputs, self._overwrite = inputs, overwrite
        self._check()

    def add(
        self, sections: list[Section], files: dict[str, Path], model: str, external_data: dict[str, Any]
    ) -> Predictions:
        """Write the sections, and keep the other videos. `files` has those that did not come as features."""
        new = {section.id: list(section.events) for section in sections}
        if empty := [video_id for video_id, events in new.items() if not events]:
            warn(f"The model found no event in {len(empty):,} of {len(new):,} videos: {name_some(empty)}.")
        notes = {
            section.id: _Note(
                model=model,
                duration=section.duration,
                references=[list(events) for events in section.references],
                address=self._address(section.id, files[section.id]) if section.id in files else None,
            )
            for section in track(sections, "write", len(sections))
        }
        self._path.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path / ".lock"):  # batches may run side by side
            predictions = self._check() | new
            self._write_captions(predictions, new, external_data)
            self._write_report(predictions, self._read_notes() | notes)
        kept = f", beside {len(predictions) - len(new):,} earlier ones" if len(predictions) > len(new) else ""
        say(
            f"Wrote {sum(map(len, new.values())):,} events of {len(new):,} videos to {self._path}{kept}. "
            f"Open {self._path / REPORT_FILE} in a browser."
        )
        return new

    def _check(self) -> Predictions:
        """Returns the earlier captions. A subtitle file is ours if it is exactly what they give."""
        check_folder(self._path)
        captions = self._path / CAPTIONS_FILE
        check_file(captions, is_own_predictions, inputs=self._inputs, overwrite=self._overwrite)
        check_file(self._path / REPORT_FILE, is_own_report, inputs=self._inputs, overwrite=self._overwrite)
        earlier = read_predictions(captions) if is_own_predictions(captions) else {}
        for video_id in self._video_ids:
            for suffix, render in _SUBTITLES.items():
                ours = render(earlier[video_id]).encode() if video_id in earlier else None
                if os.path.lexists(file := self._path / f"{_stem(video_id)}{suffix}"):
                    check_file(file, partial(_holds, ours), inputs=self._inputs, overwrite=self._overwrite)
        return earlier

    def _write_captions(
        self, predictions: Predictions, new: Predictions, external_data: dict[str, Any]
    ) -> None:
        subtitles = {
            self._path / f"{_stem(video_id)}{suffix}": render(events).encode()
            for video_id, events in new.items()
            for suffix, render in _SUBTITLES.items()
        }
        # In this order, a kill never leaves subtitles that captions.json cannot vouch for.
        for file in subtitles:
            delete(file.resolve())
        write_predictions(predictions, self._path / CAPTIONS_FILE, external_data)
        for file, content in subtitles.items():
            write_file(file, content)

    def _write_report(self, predictions: Predictions, notes: dict[str, _Note]) -> None:
        write_file(self._path / _NOTES_FILE, json_bytes(_Notes(videos=notes).model_dump(mode="json")))
        sections = [
            Section(video_id, note.duration, events, note.references)
            if (note := notes.get(video_id))
            else Section(video_id, max((event.end for event in events), default=0) or 1, events, [])
            for video_id, events in predictions.items()
        ]
        models = ", ".join(dict.fromkeys(note.model for note in notes.values()))
        addresses = {video_id: note.address for video_id, note in notes.items() if note.address}
        write_file(
            self._path / REPORT_FILE, render_report(models, sections, addresses).encode(errors="replace")
        )

    def _read_notes(self) -> dict[str, _Note]:
        if not (file := self._path / _NOTES_FILE).exists():
            return {}
        check_format_version(content := read_json(file), FORMAT_VERSION, file)
        return _Notes.parse(content, file).videos

    def _address(self, video_id: str, video: Path) -> str:
        """The URL of the video itself, or of a small copy if browsers cannot play it."""
        if not plays_in_browsers(video):
            preview = encode_mp4(SampledVideo(video, _PREVIEW_FRAME_RATE), _PREVIEW_FRAME_RATE)
            write_file(video := self._path / _PREVIEWS / f"{_stem(video_id)}.mp4", preview)
        return quote(os.fsencode(os.path.relpath(video.resolve(), self._path.resolve())))


def _holds(content: bytes | None, file: Path) -> bool:
    return file.read_bytes() == content


def _stem(video_id: str) -> str:
    """The path of a video's files in the folder, without their extension. An HDF5 id may be any text."""
    parts = video_id.replace("../", "%2E%2E/").split("/")
    return "/".join(
        part if len(part.encode(errors="replace")) <= _LONGEST_NAME else _shortened(part) for part in parts
    )


def _shortened(name: str) -> str:
    return f"{name[:50]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
