"""People's versions of a video's events, as they come back from the report or from an editor."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json
from eventcap.core.settings import Settings
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.read import Request, read_whole
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.ids import match_ids

_SAME_LENGTH = 1.0  # seconds by which two durations of one video may differ


class Correction(Settings):
    events: list[Prediction]
    checked: bool = False  # a person has read the whole video, and not only edited some of it
    drafts: list[str] = []  # noqa: RUF012 - the sentences that are still the model's, and unchecked
    superseded: list[str] = []  # noqa: RUF012 - a digest of each earlier version of the events


class Captioned(NamedTuple):
    """What a caption folder holds of a video."""

    duration: float
    drafts: list[Prediction]
    correction: Correction | None

    @property
    def current(self) -> Correction:
        """The correction, or else the drafts as one that changes nothing."""
        unread = [event.sentence.strip() for event in self.drafts]
        return self.correction or Correction(events=self.drafts, drafts=unread)

    def has(self, events: list[Prediction]) -> bool:
        return _digest(events, self.duration) == _digest(self.current.events, self.duration)

    def had(self, events: list[Prediction]) -> bool:
        """Whether a later correction has replaced these events."""
        return _digest(events, self.duration) in self.current.superseded and not self.has(events)

    def corrected(self, events: list[Prediction], checked: bool, drafts: Iterable[str] = ()) -> Correction:
        earlier = self.current
        unread = set() if checked else {*earlier.drafts, *drafts}
        return Correction(
            events=events,
            checked=checked,
            drafts=[event.sentence for event in events if event.sentence in unread],
            superseded=[*earlier.superseded, _digest(earlier.events, self.duration)],
        )


def same_length(duration: float, other: float) -> bool:
    """A video of another length is another video, even if it has taken over the id."""
    return abs(duration - other) <= _SAME_LENGTH


def warn_outdated(path: Path, names: Collection[str]) -> None:
    if names:
        warn(
            f"{path} has an earlier version of {name_some(names)}, so the later correction is kept. To drop "
            "that, set the video's model_labelled to true in captions.json, and run this again."
        )


class CorrectionsFile:
    """The report's download, captions.json, or annotations in any other layout."""

    def __init__(self, path: Path, folder: Path, known: Collection[str], request: Request) -> None:
        """Read the file for the caption folder that holds the `known` videos, and spell ids as it does."""
        self.path, name = path, _name_in(folder, path, known)
        videos = read_whole(path, replace(request, name=name, known_ids=lambda: known))
        content = read_json(path) if path.suffix.lower() == ".json" else None
        entries = self._sections = content if isinstance(content, dict) else {}
        if isinstance(results := entries.get("results"), dict) and "timestamps" not in results:
            entries = results  # a video that was deleted there still has a duration, and would seem empty
            videos = [video for video in videos if video.id in results]
        self._entries = {name: each if isinstance(each, dict) else {} for name, each in entries.items()}
        matches = match_ids((video.id for video in videos), known)
        self.videos = {matches[video.id]: video for video in videos if video.id in matches}
        self.unknown = [video.id for video in videos if video.id not in matches]
        if not self.videos:
            raise EventcapError(
                f"No video of {path} ({name_some(self.unknown, 3)}) has been captioned in {folder}. "
                "Give --out the folder that the file belongs to."
            )

    def edits(self, held: Mapping[str, Captioned]) -> dict[str, Correction | None]:
        """The videos whose events or mark a person has changed in captions.json. None restores the drafts."""
        found: dict[str, Correction | None] = {}
        # Only a file that was written since a video's correction lists it under `drafts`.
        marked, listed = (self._sections.get(key) or () for key in ("model_labelled", "drafts"))
        for name in sorted(self.videos.keys() & held.keys()):
            video, captioned = self.videos[name], held[name]
            events = _events(video, captioned.duration)
            if not (video.model_labelled or captioned.correction):
                found[name] = captioned.corrected(self._valid(video, captioned.duration), checked=True)
            elif captioned.has(events):
                if captioned.correction and video.model_labelled and name in marked and name in listed:
                    found[name] = None
            # An editor that was open meanwhile may have saved the file as it was before the correction.
            elif not (video.model_labelled and captioned.had(events)):
                events = self._valid(video, captioned.duration)
                found[name] = captioned.corrected(events, captioned.current.checked)
        return found

    def take(self, held: Mapping[str, Captioned]) -> dict[str, Correction]:
        """Take out people's work on these videos, unless a later correction has replaced it."""
        found, marked, outdated = {}, list[str](), []
        for name in sorted(self.videos.keys() & held.keys()):
            video, captioned = self.videos.pop(name), held[name]
            events, earlier = _events(video, captioned.duration), captioned.correction
            is_changed = not captioned.has(events)
            if video.model_labelled:
                marked += [name] * (is_changed and not captioned.had(events))
            elif captioned.had(events):
                outdated.append(name)
            # Without a duration the file is no download, and may just be the drafts' own subtitles.
            elif is_changed or video.duration is not None:
                events = self._valid(video, captioned.duration)
                checked = bool(self._entries.get(video.id, {}).get("checked", not (is_changed or earlier)))
                if is_changed or checked > captioned.current.checked:
                    found[name] = captioned.corrected(events, checked, video.drafts)
        warn_outdated(self.path, outdated)
        if marked:
            remedy = "put it in place of captions.json" if "results" in self._sections else "remove the mark"
            warn(
                f"{self.path} has other captions for {name_some(marked)}, but marks them as model-labelled, "
                f"so they are left out. If a person wrote them, {remedy}."
            )
        return found

    def _valid(self, video: RawVideo, duration: float) -> list[Prediction]:
        """The video's events, which must fit its length."""
        where = f"{self.path}: video {video.id}"
        if not same_length(video.duration or duration, duration):
            raise EventcapError(
                f"{where} lasts {video.duration:g} seconds, but the captioned one lasts {duration:g}. "
                "If it is another video, take it out of the file."
            )
        events = _events(video, duration)
        for event in events:
            if not 0 <= event.start <= min(event.end, duration) or event.end > duration + _SAME_LENGTH:
                raise EventcapError(
                    f"{where} has an event from {event.start:g} to {event.end:g}, "
                    f"which is no span of its {duration:g} seconds. Correct the times."
                )
        if video.untimed:
            raise EventcapError(f"{where} has sentences without times. Give each its start and end.")
        if not events and (video.events or video.id not in self._entries):
            raise EventcapError(f"{where} has no sentence. Write its captions, or take it out of the file.")
        if len(events) < len(video.events):
            warn(f"{where} has events without a sentence, which are left out.")
        return events


def _name_in(folder: Path, file: Path, known: Collection[str]) -> Path:
    """The file's name with as many of its folders as some video's id has, so that day1/a.srt is not `a`."""
    file, folder = file.parent.resolve() / file.name, folder.resolve()
    parts = (file.relative_to(folder) if file.is_relative_to(folder) else file).parts
    tails, folders = (Path(*parts[n:]) for n in range(len(parts))), {Path(name).parent for name in known}
    return next((tail for tail in tails if tail.parent in folders), Path(file.name))


def _events(video: RawVideo, duration: float) -> list[Prediction]:
    events = sorted(video.video(duration).events, key=lambda event: event.start)
    return [
        Prediction(event.start, event.end, caption.strip())
        for event in events
        for caption in event.captions[:1]
        if caption.strip()
    ]


def _digest(events: Iterable[Prediction], duration: float) -> str:
    """It covers what the report keeps of events: times to the millisecond, and within the video."""
    outline = sorted(
        (f"{event.start:.3f}", f"{min(event.end, duration):.3f}", event.sentence.strip())
        for event in events
        if event.sentence.strip()
    )
    return hashlib.sha256(ascii(outline).encode()).hexdigest()[:16]
