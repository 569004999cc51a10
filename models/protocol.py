"""A video as either method takes it for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

from eventcap.datasets.frames import Features, Seconds


@dataclass(frozen=True)
class VideoInput:
    features: Features
    duration: float
    spans: Sequence[Seconds] | None = None  # the events to describe; None detects them
    clip: bool = False  # a trimmed clip is one event, so it needs no detection
    numbers: Sequence[int] | None = None  # each span's place in its sequence; by default, as they start

    @property
    def given_spans(self) -> Sequence[Seconds] | None:
        return [(0.0, self.duration)] if self.clip and self.spans is None else self.spans

    @property
    def span_numbers(self) -> Sequence[int]:
        return self.numbers or places_by_start(self.given_spans or ())


def places_by_start(spans: Sequence[Seconds]) -> list[int]:
    """The place that each span has when they are sorted by their starts."""
    by_start = sorted(range(len(spans)), key=lambda place: spans[place][0])
    return [by_start.index(place) for place in range(len(spans))]
