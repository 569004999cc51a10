"""The folder that `caption` writes, which collects the videos of any number of runs.

Each video is saved in .pending/ as soon as it is captioned, so that a killed run loses nothing. `publish`
moves the pending videos into captions.json, the subtitles, the chapters and the report. It also takes in
people's corrections, which stand in place of a video's drafts from then on.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, counted, name_some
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
    was_published,
    write_file,
)
from eventcap.core.refusals import accepting
from eventcap.core.settings import Settings
from eventcap.core.types import AnyPath, Event, Prediction, Predictions
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions, write_predictions
from eventcap.datasets.annotations.read import Request
from eventcap.datasets.identity import Identity, file_at, fingerprint, refuse_namesakes
from eventcap.inference.chapters import chapters_of
from eventcap.inference.corrections import Captioned, Correction, CorrectionsFile, same_length, warn_outdated
from eventcap.inference.html_report import Section, is_own_report, render_report
from eventcap.inference.subtitles import (
    FEWEST_LISTED_CHAPTERS,
    SHORTEST_LISTED_CHAPTER,
    list_chapters,
    to_chapter_list,
    to_chapter_vtt,
    to_srt,
    to_vtt,
)
from eventcap.video.io import SampledVideo, encode_mp4, plays_in_browsers

CAPTIONS_FILE = "captions.json"
REPORT_FILE = "report.html"
RECORDS_FILE = ".report.json"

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
TRANSCRIPT_FILE = "{}.transcript.vtt"
_LONGEST_NAME = 250  # bytes, of the 255 that a file's name may have with its extension


class _Record(Settings):
    """What the folder remembers of a video, for the report and for resuming."""

    model: str
    duration: float
    references: list[list[Event]] = []  # noqa: RUF012 - pydantic copies a default
    address: str | None = None  # the video's URL for the player, relative to the report
    key: str | None = None  # a digest of the video, the model and the settings that gave these events
    events: list[Prediction] = []  # noqa: RUF012 - the model's drafts
    chapters: list[Prediction] = []  # noqa: RUF012 - those of the drafts, with their titles
    source: Identity | None = None
    correction: Correction | None = None

    @property
    def captions(self) -> list[Prediction]:
        return self.correction.events if self.correction else self.events


class _Records(Settings):
    format_version: int = current_version("captions")
    project: str | None = None  # the name under which browsers store the report's corrections
    videos: dict[str, _Record] = {}  # noqa: RUF012


class CaptionFolder:
    def __init__(
        self,
        path: Path,
        video_ids: Iterable[str],
        inputs: list[Path],
        overwrite: bool,
        corrections: AnyPath | None = None,
        request: Request | None = None,
    ) -> None:
        """Check, before any work, that captioning these videos would replace only earlier captions."""
        self.path, self._video_ids = path, list(video_ids)
        self._inputs, self._overwrite = inputs, overwrite
        self._resolved_inputs = {each.resolve() for each in inputs if each.suffix == ".vtt"}
        check_folder(path)
        with FileLock(path / ".lock") if (path / ".lock").exists() else nullcontext():
            self._check()
            self._published = read_records(path / RECORDS_FILE)
            self._has_edits = bool(self._read_captions(self._published)[1]) or has_edits(path)
        self._corrections = (
            None if corrections is None else self._read(Path(corrections), request or Request())
        )

    def _read(self, file: Path, request: Request) -> CorrectionsFile:
        known = {*self._published, *self._video_ids}
        others = [TRANSCRIPT_FILE, *(pattern for pattern in _TEXT_FILES if pattern.startswith("chapters/"))]
        place = Path(os.path.relpath(file, self.path)).as_posix()
        if any(place == pattern.format(file_stem(name)) for name in known for pattern in others):
            raise EventcapError(
                f"{file} holds chapters or speech, and --corrections takes captions. "
                "Your edits to this file are kept as they are."
            )
        corrections = CorrectionsFile(file, self.path, known, request)
        if corrections.unknown:
            warn(f"{file} also has {name_some(corrections.unknown)}, but {self.path} has no such video.")
        return corrections

    def take_corrections(self) -> None:
        """Publish people's work on the videos that the folder holds already. This needs no model."""
        if self._published and (self._corrections or self._has_edits):
            self._publish({}, None)

    def corrected(self) -> Predictions:
        """The events of the videos that people have worked on."""
        return {name: record.captions for name, record in self._published.items() if record.correction}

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
        """The video's duration and drafts, if it need not be captioned again."""
        record = self._find(video_id, key, source)
        return (record.duration, record.events) if record else None

    def _find(self, video_id: str, key: str, source: Identity) -> _Record | None:
        """An earlier run's record of the same content, if it has the same key or a person's correction."""
        for record in filter(None, (self._pending(video_id), self._published.get(video_id))):
            known = record.source or Identity()
            is_corrected = record.correction and known.fingerprint == source.fingerprint
            if (record.key == key or is_corrected) and known.checksum in (None, source.checksum):
                return record
        return None

    def add(
        self,
        section: Section,
        file: Path | None,
        model: str,
        key: str,
        source: Identity,
        speech: Sequence[Prediction] = (),
        chapters: Sequence[Prediction] = (),
    ) -> None:
        """Save one video until the next `publish`. `file` is None for a video that came as features."""
        earlier = self._find(section.id, key, source)
        if earlier and earlier.key != key:  # a corrected video keeps the drafts that it had
            model, key = earlier.model, earlier.key or ""
        self._write_transcript(section.id, speech, source)
        record = _Record(
            model=model,
            duration=section.duration,
            references=[list(events) for events in section.references],
            address=self._address(section.id, file, not earlier) if file else None,
            key=key,
            events=list(section.events),
            chapters=earlier.chapters if earlier else list(chapters),
            source=source,
        )
        if record != self._pending(section.id):
            _write_records(self._pending_file(section.id), _Records(videos={section.id: record}))

    def _write_transcript(self, video_id: str, speech: Sequence[Prediction], source: Identity) -> None:
        file, before = self.path / TRANSCRIPT_FILE.format(file_stem(video_id)), self.source_of(video_id)
        if speech and file.resolve() not in self._resolved_inputs:
            publish_or_keep(file, to_vtt(speech).encode(errors="replace"), overwrite=self._overwrite)
        elif not speech and before and before.fingerprint != source.fingerprint and may_replace(file):
            delete(file)  # it is of the video that was here before

    def publish(self, external_data: dict[str, Any]) -> Predictions:
        """Write this run's pending videos, and keep all others. Returns all the folder's events."""
        return self._publish({name: self._pending_file(name) for name in self._video_ids}, external_data)

    def _publish(self, pending: dict[str, Path], external_data: dict[str, Any] | None) -> Predictions:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):  # several runs may write to one folder side by side
            new = {name: record for file in pending.values() for name, record in read_records(file).items()}
            self._check()
            stored, captions = _read_all(self.path / RECORDS_FILE), self.path / CAPTIONS_FILE
            listed, edits = self._read_captions(stored.videos)
            records = _with_corrections(stored.videos, edits)
            held = _held({name: each for name, each in records.items() if each.correction and name in listed})
            warn_outdated(captions, [name for name, each in held.items() if each.had(listed[name])])
            records |= {name: _redrafted(record, records.get(name)) for name, record in new.items()}
            imported = self._corrections.take(_held(records)) if self._corrections else {}
            _say_what_is_replaced(imported, records)
            self._published = records = _with_corrections(records, imported)
            self._keep_what_is_replaced(stored.videos, records)

            corrected, changed = self.corrected(), new | edits | imported
            predictions = listed | {name: records[name].captions for name in changed} | corrected
            unlisted = []
            for name in changed:
                earlier = stored.videos[name].captions if name in stored.videos else []
                source = self._corrections.path if self._corrections and name in imported else None
                chapters = self._write_text_files(
                    name, records[name], earlier or listed.get(name, []), source
                )
                could_fit = records[name].duration > FEWEST_LISTED_CHAPTERS * SHORTEST_LISTED_CHAPTER
                unlisted += [name] * (could_fit and chapters.count("\n") < FEWEST_LISTED_CHAPTERS)
            durations = {name: record.duration for name, record in records.items() if name in predictions}
            marks = {name: name not in corrected for name in predictions} if corrected else None
            drafts = {name: each.correction.drafts for name, each in records.items() if each.correction}
            external_data = external_data or _external_data(captions)
            write_predictions(predictions, captions, external_data, durations, marks, drafts, overwrite=True)
            project = stored.project or self._name_project()
            _write_records(self.path / RECORDS_FILE, _Records(project=project, videos=records))
            self._write_report(project, predictions)
            for name in new:
                delete(pending[name])
        if restored := [name for name in edits if name not in corrected]:
            say(f"Restored the drafts of {name_some(restored)}.")
        if taken := [name for name in edits | imported if name in corrected]:
            say(f"Took in the corrections of {counted(len(taken), 'video')}: {name_some(taken)}.")
        if unlisted:
            say(
                f"YouTube would not accept the chapters of {name_some(unlisted)}: it wants at least "
                f"{FEWEST_LISTED_CHAPTERS}, of {SHORTEST_LISTED_CHAPTER:g} seconds or more each."
            )
        return predictions

    def _write_text_files(
        self, video_id: str, record: _Record, earlier: list[Prediction], source: Path | None
    ) -> str:
        """Write a video's subtitles and chapters, in place of those of `earlier`. Returns the list.

        Edited subtitles that are the `source` of the correction become ours again, to get later ones too.
        """
        chapters = chapters_of(record.captions, record.events, record.chapters)
        for pattern, write in _TEXT_FILES.items():
            publish_or_keep(
                file := self.path / pattern.format(file_stem(video_id)),
                write(chapters if pattern.startswith("chapters/") else record.captions).encode(),
                earlier=_UNRECORDED_TEXT_FILES[pattern](earlier).encode(),
                overwrite=self._overwrite or (source is not None and source.resolve() == file.resolve()),
            )
        return to_chapter_list(chapters)

    def _write_report(self, project: str, predictions: Predictions) -> None:
        records = self._published
        sections = [_section(name, events, records.get(name)) for name, events in predictions.items()]
        models = ", ".join(dict.fromkeys(record.model for record in records.values()))
        addresses = {name: record.address for name, record in records.items() if record.address}
        report = render_report(models, sections, addresses, project).encode(errors="replace")
        if not may_replace(page := self.path / REPORT_FILE, is_own_report):
            say(f"Your version of {page} is kept as {back_up(page)}.")
        publish(page, report, is_own_report, overwrite=True)

    def _name_project(self) -> str:
        """The name is not random, so that a folder that is deleted and drafted again keeps it."""
        first = self._published[min(self._published)].source if self._published else None
        origin = (str(self.path.resolve()), first and first.fingerprint)
        return hashlib.sha256(ascii(origin).encode()).hexdigest()[:16]

    def _check(self) -> None:
        """Refuse to replace an input, or a report that is edited or not ours."""
        names = [
            pattern.format(file_stem(video_id)) for video_id in self._video_ids for pattern in _TEXT_FILES
        ]
        refuse_inputs([self.path / name for name in (CAPTIONS_FILE, REPORT_FILE, *names)], self._inputs)
        is_ours = self._overwrite or (self.path / RECORDS_FILE).exists()  # `_read_captions` judges an edit
        check_file(self.path / CAPTIONS_FILE, is_own_predictions, overwrite=is_ours)
        check_file(self.path / REPORT_FILE, is_own_report, overwrite=self._overwrite)
        for video_id in (ids := {*read_records(self.path / RECORDS_FILE), *self._video_ids}):
            for other, kind in (f"chapters/{video_id}", "chapters"), (f"{video_id}.transcript", "transcript"):
                if other in ids:
                    raise EventcapError(
                        f"The subtitles of {other} would replace the {kind} of {video_id}. Rename one."
                    )
        if os.path.lexists(chapters := self.path / "chapters"):
            check_folder(chapters)

    def _read_captions(self, records: dict[str, _Record]) -> tuple[Predictions, dict[str, Correction | None]]:
        """The events in captions.json, and the corrections that a person has made by editing it."""
        file = self.path / CAPTIONS_FILE
        recorded = {name: record for name, record in records.items() if record.key or record.correction}
        with accepting("unfinished-parts"):  # other runs' parts add to these same captions
            if may_replace(file) or not records:
                return read_predictions(file) if is_own_predictions(file) else {}, {}
            try:
                edited = CorrectionsFile(file, self.path, records, Request())
                kept = {*edited.videos, *edited.unknown}
                listed = {name: events for name, events in read_predictions(file).items() if name in kept}
                return listed, edited.edits(_held(recorded))
            except EventcapError as error:
                if self._overwrite:
                    return {name: record.captions for name, record in recorded.items()}, {}
                raise EventcapError(
                    f"This command would replace {file}, which it did not write as it is now, and cannot "
                    f"take as corrections. {error} Or pass --overwrite, which first copies it to a .bak file."
                ) from None

    def _keep_what_is_replaced(self, before: dict[str, _Record], after: dict[str, _Record]) -> None:
        """Copy captions.json if it may hold something of a person's that the next one will lack."""
        file, recorded = self.path / CAPTIONS_FILE, {name: each.captions for name, each in before.items()}
        replaced = [n for n, each in before.items() if each.correction and recorded[n] != after[n].captions]
        if dropped := [n for n in replaced if not same_length(before[n].duration, after[n].duration)]:
            warn(f"The length of {name_some(dropped)} has changed, so the corrections no longer apply.")
        # A file without a checksum is unedited if it is laid out as ours, and holds the recorded events.
        with accepting("unfinished-parts"):
            is_unedited = may_replace(
                file, lambda _: is_own_predictions(file) and read_predictions(file) == recorded
            )
        if file.exists() and (replaced or not is_unedited):
            say(f"{file} may hold your edits, so it is kept as {back_up(file)}.")

    def _pending(self, video_id: str) -> _Record | None:
        return read_records(self._pending_file(video_id)).get(video_id)

    def _pending_file(self, video_id: str) -> Path:
        return self.path / _PENDING / f"{hashlib.sha256(ascii(video_id).encode()).hexdigest()}.json"

    def _address(self, video_id: str, video: Path, is_new: bool) -> str:
        """The URL of the video itself, or of a small copy if browsers cannot play it."""
        if not plays_in_browsers(video):
            original, video = video, self.path / _PREVIEWS / f"{file_stem(video_id)}.mp4"
            if is_new or not video.exists():
                write_file(
                    video, encode_mp4(SampledVideo(original, _PREVIEW_FRAME_RATE), _PREVIEW_FRAME_RATE)
                )
        return quote(os.fsencode(os.path.relpath(video.resolve(), self.path.resolve())))


def has_edits(folder: Path) -> bool:
    """Whether the folder's captions.json has changed since `caption` wrote it."""
    return was_published(folder / CAPTIONS_FILE) and not may_replace(folder / CAPTIONS_FILE)


def correct(path: Path, corrections: AnyPath | None, request: Request, overwrite: bool) -> Predictions:
    """Only take in corrections, from a file or from edits to captions.json. Returns the corrected videos."""
    folder = CaptionFolder(path, [], [], overwrite, corrections, request)
    folder.take_corrections()
    corrected = folder.corrected()
    say(f"People have worked on {counted(len(corrected), 'video')} in {path}.")
    return corrected


def _section(video_id: str, events: list[Prediction], record: _Record | None) -> Section:
    if record is None:  # captions.json may list videos that the folder has no record of
        return Section(video_id, max((event.end for event in events), default=0) or 1, events, [])
    if not (correction := record.correction):
        return Section(video_id, record.duration, events, record.references)
    written = [event.sentence for event in events if event.sentence not in correction.drafts]
    status = "checked" if correction.checked else "edited"
    return Section(video_id, record.duration, events, record.references, status, written)


def _say_what_is_replaced(imported: dict[str, Correction], records: dict[str, _Record]) -> None:
    """A file replaces whole videos, which may take more than its author meant."""
    for name, correction in imported.items():
        before, after = records[name].captions, correction.events
        replaces = records[name].correction and before != after
        if replaces or len(after) < len(before):
            what = "earlier correction" if replaces else "drafts"
            say(f"Replaced the {what} of {name}, from {counted(len(before), 'event')} to {len(after):,}.")


def _held(records: dict[str, _Record]) -> dict[str, Captioned]:
    return {name: Captioned(each.duration, each.events, each.correction) for name, each in records.items()}


def _with_corrections(
    records: dict[str, _Record], corrections: Mapping[str, Correction | None]
) -> dict[str, _Record]:
    return records | {
        name: records[name].model_copy(update={"correction": each}) for name, each in corrections.items()
    }


def _redrafted(new: _Record, earlier: _Record | None) -> _Record:
    """New drafts leave a video's correction in place."""
    if earlier and same_length(earlier.duration, new.duration):
        return new.model_copy(update={"correction": earlier.correction})
    return new


def _external_data(captions: Path) -> dict[str, Any] | None:
    """What captions.json says of the model's training data, if it can be read."""
    with suppress(EventcapError, LookupError, TypeError):
        return dict(read_json(captions)["external_data"])
    return None


def read_records(file: Path) -> dict[str, _Record]:
    return _read_all(file).videos


def _read_all(file: Path) -> _Records:
    return _Records.parse(migrated("captions", read_json(file), file), file) if file.exists() else _Records()


def _write_records(file: Path, records: _Records) -> None:
    write_file(file, json_bytes(records.model_dump(mode="json")))


def file_stem(video_id: str) -> str:
    """A safe path for a video's files, without their extension. An id from an HDF5 file may be any text."""
    parts = video_id.replace("../", "%2E%2E/").split("/")
    return "/".join(
        part if len(part.encode(errors="replace")) <= _LONGEST_NAME else _shortened(part) for part in parts
    )


def _shortened(name: str) -> str:
    return f"{name[:50]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
