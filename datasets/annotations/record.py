"""What every layout is read into: a video as its file describes it, whose duration may still be unknown."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event, Video

MOST_EVENTS = 10_000  # in one video
MOST_CAPTIONS = 10_000  # in one video
LONGEST_CAPTION = 10_000  # characters


@dataclass(frozen=True)
class RawVideo:
    id: str
    duration: float | None = None
    events: tuple[Event, ...] = ()  # an event that has only a start ends at infinity, until `video` is called
    captions: tuple[str, ...] | None = None  # without times, in place of events
    untimed: bool = False  # the captions describe an untrimmed video's events one by one, not a whole clip
    split: str | None = None
    model_labelled: bool = False  # a model wrote the events, and no person has corrected them
    confidences: tuple[float, ...] = ()  # of predictions: one for each event
    where: str = field(default="", compare=False)  # the place in the file, for messages
    unannotated: bool = False  # its events, if it has any, are only the subtitles that came with the video
    drafts: tuple[str, ...] = ()  # in a person's correction, the model's sentences that nobody has checked

    def __getstate__(self) -> dict[str, Any]:
        """The stored parts of `prepare` know their input by these pickles, which have no empty `drafts`."""
        return {name: value for name, value in vars(self).items() if value or name != "drafts"}

    def video(self, measured: float | None = None) -> Video:
        """With no duration here or `measured`, the video ends with its last event, or else at 1."""
        duration = self.duration if self.duration is not None else measured
        events = with_ends(self.events, duration)
        if duration is None:
            duration = max((event.end for event in events), default=0.0) or 1.0
        if self.captions is None:
            return Video(self.id, duration, events)
        return Video(self.id, duration, (Event(0.0, duration, self.captions),), clip=True)


def with_ends(events: Sequence[Event], duration: float | None) -> tuple[Event, ...]:
    """An event that has only a start lasts until the next start, and the last one until the video ends."""
    if all(event.end < math.inf for event in events):
        return tuple(events)
    starts = sorted({event.start for event in events})
    if duration is None:  # the last event is given the mean length of the others
        duration = starts[-1] + ((starts[-1] - starts[0]) / (len(starts) - 1) if len(starts) > 1 else 1.0)
    ends = [*starts, max(duration, starts[-1])]
    if any(event.end < math.inf for event in events):  # only each annotator's last event is still open
        ends = ends[-1:] * len(ends)
    return tuple(
        replace(event, end=ends[bisect_right(starts, event.start)]) if event.end == math.inf else event
        for event in events
    )


def merge_pieces(pieces: Sequence[RawVideo], limited: bool = True) -> RawVideo:
    """Join what several rows say about one video. Predictions are not `limited` in their number of events."""
    video = pieces[0]
    if len(pieces) > 1:
        events = tuple(event for piece in pieces for event in piece.events)
        if events and (timeless := [piece for piece in pieces if piece.captions]):
            raise EventcapError(
                f"{timeless[0].where} has no times, and the video's other rows do. Fill them in"
            )
        is_clip = not events and any(piece.captions is not None for piece in pieces)
        video = RawVideo(
            video.id,
            _agreed(pieces, "duration"),
            events,
            tuple(caption for piece in pieces for caption in piece.captions or ()) if is_clip else None,
            any(piece.untimed for piece in pieces),
            _agreed(pieces, "split"),
            any(piece.model_labelled for piece in pieces),
            tuple(confidence for piece in pieces for confidence in piece.confidences),
            video.where,
            all(piece.unannotated for piece in pieces),
            tuple(sentence for piece in pieces for sentence in piece.drafts),
        )
    if limited:
        _check_limits(video)
    return video


def _agreed(pieces: Sequence[RawVideo], fact: str) -> Any:
    """The value that some or all of a video's rows give for a fact. Rows that disagree are refused."""
    agreed = None
    for piece in pieces:
        value = getattr(piece, fact)
        if agreed is not None and value not in (None, agreed):
            raise EventcapError(f"{piece.where} gives the {fact} {value}, and an earlier row {agreed}")
        agreed = agreed if value is None else value
    return agreed


def _check_limits(video: RawVideo) -> None:
    captions = video.captions or [caption for event in video.events for caption in event.captions]
    for count, most, what in (
        (len(video.events), MOST_EVENTS, "events"),
        (len(captions), MOST_CAPTIONS, "captions"),
        (max(map(len, captions), default=0), LONGEST_CAPTION, "characters in one caption"),
    ):
        if count > most:
            raise EventcapError(f"video {video.id} has {count:,} {what}, and the limit is {most:,}")
