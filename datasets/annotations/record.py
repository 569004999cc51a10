"""What every annotation reader gives: a file's account of a video, whose duration may still be unknown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event, Video


@dataclass(frozen=True)
class RawVideo:
    id: str
    duration: float | None = None
    events: tuple[Event, ...] = ()
    captions: tuple[str, ...] | None = None  # without times, in place of events
    untimed: bool = False  # the captions tell of an untrimmed video's events, not all of one clip
    split: str | None = None
    model_labelled: bool = False  # a model wrote the events, and no person has corrected them

    def video(self, measured: float | None = None) -> Video:
        """With no duration here or `measured`, the video ends with its last event, or else at 1."""
        duration = self.duration if self.duration is not None else measured
        if duration is None:
            duration = max((event.end for event in self.events), default=0.0) or 1.0
        if self.captions is None:
            return Video(self.id, duration, self.events)
        return Video(self.id, duration, (Event(0.0, duration, self.captions),), clip=True)


def merge_pieces(pieces: Sequence[RawVideo]) -> RawVideo:
    """Join the pieces of one video, which come from rows that lie far apart in their file."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    events = tuple(event for piece in pieces for event in piece.events)
    captions = tuple(caption for piece in pieces for caption in piece.captions or ())
    return RawVideo(
        first.id,
        next((piece.duration for piece in pieces if piece.duration is not None), None),
        events,
        None if all(piece.captions is None for piece in pieces) else captions,
        any(piece.untimed for piece in pieces),
        next((piece.split for piece in pieces if piece.split), None),
        any(piece.model_labelled for piece in pieces),
    )


def read_field(entry: object, key: str, where: str) -> Any:
    if not isinstance(entry, dict) or key not in entry:
        raise EventcapError(f"{where} has no '{key}'")
    return entry[key]


def read_list(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise EventcapError(f"{what} should be a list, not {value!r:.60}")
    return value


def read_id(value: object, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise EventcapError(f"the video id of {where} should be text, not {value!r:.60}")
    return str(value)


def read_caption(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise EventcapError(f"a sentence of {where} should be text, not {value!r:.60}")
    return value


def check_unique(ids: Iterable[str]) -> None:
    if repeated := [video_id for video_id, count in Counter(ids).items() if count > 1]:
        raise EventcapError(f"it lists {name_some(repeated)} more than once")
