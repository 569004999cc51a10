"""People's versions of a video's events, as they come back from the report or from an editor."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json
from eventcap.core.settings import Settings
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.read import Request, read_whole
from eventcap.datasets.annotations.record import RawVideo

_SAME_LENGTH = 1.0  # seconds by which two durations of one video may differ


class Correction(Settings):
    events: list[Prediction]
    checked: bool = False  # a person has read the whole video, and not only edited some of it
    imported: str | None = None  # a digest of what the last --corrections file said of the video


class Captioned(NamedTuple):
    """What a caption folder holds of a video."""

    duration: float
    drafts: list[Prediction]
    correction: Correction | None

    def has(self, events: list[Prediction]) -> bool:
        """Whether these events are the drafts or the correction."""
        versions = [self.drafts, self.correction.events] if self.correction else [self.drafts]
        return any(_outline(events, self.duration) == _outline(each, self.duration) for each in versions)


def same_length(duration: float, other: float) -> bool:
    """A video of another length is another video, even if it has taken over the id."""
    return abs(duration - other) <= _SAME_LENGTH


class CorrectionsFile:
    """The report's download, captions.json, or annotations in any other layout."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.videos = {video.id: video for video in read_whole(path, Request())}
        content = read_json(path) if path.suffix.lower() == ".json" else None
        entries = content.items() if isinstance(content, dict) else ()
        self._checked = {name for name, entry in entries if isinstance(entry, dict) and entry.get("checked")}

    def edits(self, held: Mapping[str, Captioned]) -> dict[str, Correction]:
        """The videos that a person has changed in captions.json, or no longer marks as model-labelled."""
        found = {}
        for name in self.videos.keys() & held.keys():
            video, captioned = self.videos[name], held[name]
            is_unmarked = not (video.model_labelled or captioned.correction)
            if is_unmarked or not captioned.has(_events(video, captioned.duration)):
                earlier = captioned.correction or Correction(events=[])
                found[name] = earlier.model_copy(update={"events": self._valid(video, captioned.duration)})
        return found

    def take(self, held: Mapping[str, Captioned]) -> dict[str, Correction]:
        """Take out people's work on these videos. A later edit outranks what an earlier run has taken."""
        found, marked = {}, []
        for name in sorted(self.videos.keys() & held.keys()):
            video, captioned = self.videos.pop(name), held[name]
            is_changed = not captioned.has(_events(video, captioned.duration))
            if video.model_labelled:
                marked += [name] * is_changed
            # Without a duration the file is no download, and may just be the drafts' own subtitles.
            elif is_changed or video.duration is not None:
                events, earlier = self._valid(video, captioned.duration), captioned.correction
                checked = name in self._checked or not (is_changed or earlier)
                digest = hashlib.sha256(ascii((events, name in self._checked)).encode()).hexdigest()[:16]
                if not (earlier and earlier.imported == digest):
                    found[name] = Correction(events=events, checked=checked, imported=digest)
        if marked:
            warn(
                f"{self.path} has other captions for {name_some(marked)}, but marks them as model-labelled, "
                "so they are left out. If a person wrote them, remove the mark."
            )
        return found

    def require_any(self, known: Iterable[str], folder: Path) -> None:
        """Refuse a file that is about other videos altogether."""
        if self.videos.keys().isdisjoint(known):
            raise EventcapError(
                f"No video of {self.path} ({name_some(self.videos, 3)}) has been captioned in {folder}. "
                "Give --out the folder that the file belongs to."
            )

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
        if len(events) < len(video.events):
            warn(f"{where} has events without a sentence, which are left out.")
        return events


def _events(video: RawVideo, duration: float) -> list[Prediction]:
    events = sorted(video.video(duration).events, key=lambda event: event.start)
    return [
        Prediction(event.start, event.end, caption.strip())
        for event in events
        for caption in event.captions[:1]
        if caption.strip()
    ]


def _outline(events: Iterable[Prediction], duration: float) -> list[tuple[float, float, str]]:
    """Events as far as the report keeps them: to the millisecond, and within the video."""
    return sorted(
        (round(event.start, 3), round(min(event.end, duration), 3), event.sentence.strip())
        for event in events
        if event.sentence.strip()
    )
