"""A video from the shards, in a network's terms: frames, spans of frames, and word ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from numpy.random import Generator, default_rng

from eventcap.core.types import Event, Video
from eventcap.datasets.frames import Features, Span, to_frames, to_seconds, to_span, window_rows
from eventcap.datasets.sampling.order import Draw
from eventcap.datasets.sampling.stitching import choose_clips, stitch
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import Vocabulary

UNKNOWN_DURATION = 1.0  # what shards store for a video without one, whose times are then shares


class Caption(NamedTuple):
    event: int  # an index into the example's spans
    words: list[int]


@dataclass(frozen=True)
class Timeline:
    """A video at its features' own rate, or as near to that as a limit on the rows allows."""

    features: Features
    source_rows: int  # before any averaging
    events: Sequence[tuple[float, float]] = ()  # as shares of the video's length
    duration: float = UNKNOWN_DURATION

    @classmethod
    def of(
        cls,
        features: Features,
        max_rows: int,
        events: Sequence[tuple[float, float]] = (),
        duration: float = UNKNOWN_DURATION,
    ) -> Self:
        """Rows that need no averaging keep their type. The shards' float16 halves the bytes to move."""
        rows = features if len(features) <= max_rows else to_frames(features, max_rows)
        return cls(rows, len(features), events, duration)


@dataclass(frozen=True)
class Example:
    id: str
    features: Features  # (frames, width)
    spans: list[Span]
    captions: list[Caption]
    clip: bool = False
    timeline: Timeline | None = None


@dataclass(frozen=True)
class Examples:
    shards: Shards
    vocabulary: Vocabulary
    max_frames: int
    max_words: int
    stitch: bool = False  # whether a clip that is drawn comes joined to others
    max_rows: int | None = None  # if set, each example with timed events gets a timeline of at most this
    window: float = math.inf  # in seconds; a much longer video gives a random window of this length

    def whole(self, index: int) -> Example:
        """A video with every caption of its first reference. A long video always gives the same window."""
        video = self._annotations(index)[0]
        return self._example(video, self.shards.features(index), _captions(video), default_rng(index))

    def sampled(self, draw: Draw, captions_an_event: int, may_be_empty: bool = False) -> Example:
        """A video with the events of one of its references, and up to so many captions of each.

        `may_be_empty` allows a window without any event, from which a detector learns to find none.
        """
        videos = self._annotations(draw.video)
        video, features, place = self._drawn(draw, videos[draw.rng.integers(len(videos))])
        if place is not None:  # so that a stitched row costs about what a clip's does
            captions_an_event = min(captions_an_event, 1)
        captions = [
            (number, event.captions[choice])
            for number, event in enumerate(video.events)
            for choice in draw.rng.permutation(len(event.captions))[:captions_an_event]
        ]
        return self._example(video, features, captions, draw.rng if place is None else None, may_be_empty)

    def one_caption(self, draw: Draw) -> Example:
        """A video with its caption number `draw.part`, counted through all its references."""
        videos = self._annotations(draw.video)
        video, (event, text) = [(each, caption) for each in videos for caption in _captions(each)][draw.part]
        video, features, place = self._drawn(draw, video)
        if place is not None:
            return self._example(video, features, [(place, text)], None)
        return self._example(video, features, [(event, text)], draw.rng)

    def _drawn(self, draw: Draw, video: Video) -> tuple[Video, Features, int | None]:
        """The drawn video, its features, and for a clip that was stitched to others, its event's number."""
        if not (self.stitch and self.shards.entries.trimmed[draw.video]):
            return video, self.shards.features(draw.video), None
        chosen = choose_clips(draw.video, self._clips, draw.rng)
        self.shards.prefetch(clip for clip in chosen if clip != draw.video)
        clips = [
            (video if clip == draw.video else self._annotations(clip)[0], self.shards.features(clip))
            for clip in chosen
        ]
        return *stitch(clips, draw.rng), chosen.index(draw.video)

    @cached_property
    def _clips(self) -> list[int]:
        return self.shards.entries.trimmed.nonzero()[0].tolist()

    def _annotations(self, index: int) -> list[Video]:
        """The video as each reference file has it, leaving out those without captions if others have some."""
        videos = [reference.video for reference in self.shards.references(index)]
        return [video for video in videos if any(event.captions for event in video.events)] or videos

    def _example(
        self,
        video: Video,
        features: Features,
        captions: list[tuple[int, str]],
        rng: Generator | None,
        may_be_empty: bool = False,
    ) -> Example:
        """`rng` places a long video's window. It is None for a stitched video, which is read whole."""
        size = window_rows(self.window, len(features), video.duration)
        if rng and size < len(features) and not video.clip:
            wanted = [] if may_be_empty else [event for event, _ in captions] or range(len(video.events))
            video, features, numbers = _random_window(video, features, size, wanted, rng)
            captions = [(numbers[event], text) for event, text in captions if event in numbers]

        frames, timeline = to_frames(features, self.max_frames), None
        if self.max_rows and not video.clip:
            duration = video.duration if rng else UNKNOWN_DURATION  # a stitched video's times count rows
            timeline = Timeline.of(features, self.max_rows, _shares(video, len(features)), duration)
        return Example(
            video.id,
            frames,
            [to_span(event.start, event.end, video.duration, len(frames)) for event in video.events],
            [Caption(event, self.vocabulary.encode(text)[: self.max_words]) for event, text in captions],
            video.clip,
            timeline,
        )


def _random_window(
    video: Video, features: Features, size: int, wanted: Sequence[int], rng: Generator
) -> tuple[Video, Features, dict[int, int]]:
    """`size` rows as a video of their own, and the new number of each event that reaches into them.

    If the window would hold none of the `wanted` events, it moves to the middle of one. An event that crosses
    its edge is cut there, as it would be in prediction.
    """
    rows = len(features)
    spans = [to_span(event.start, event.end, video.duration, rows) for event in video.events]

    def events_from(first: int) -> list[int]:
        return [number for number, span in enumerate(spans) if span[0] < first + size and span[1] > first]

    first = int(rng.integers(rows - size + 1))
    if wanted and set(wanted).isdisjoint(events_from(first)):
        first = min(max((sum(spans[rng.choice(wanted)]) - size) // 2, 0), rows - size)
    start, end = to_seconds((first, first + size), video.duration, rows)
    kept = {number: video.events[number] for number in events_from(first)}
    events = tuple(
        Event(max(event.start, start) - start, min(event.end, end) - start, event.captions)
        for event in kept.values()
    )
    numbers = {number: place for place, number in enumerate(kept)}
    return Video(video.id, end - start, events), features[first : first + size], numbers


def _shares(video: Video, rows: int) -> list[tuple[float, float]]:
    """The events as shares of the video's length, each rounded to whole rows."""
    spans = (to_span(event.start, event.end, video.duration, rows) for event in video.events)
    return [(first / rows, last / rows) for first, last in spans]


def _captions(video: Video) -> list[tuple[int, str]]:
    return [(number, text) for number, event in enumerate(video.events) for text in event.captions]
