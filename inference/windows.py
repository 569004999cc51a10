"""A long video goes through overlapping windows, since a model knows only the lengths that it trained on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Seconds, Span
from eventcap.evaluation.metrics.overlap import spans

LONG = 1.5  # times the training videos' length; a video up to that is taken whole
_EDGE = 0.04  # an event that comes this close to a window's edge, as a share of the window, may go on past it


def plan_windows(rows: int, duration: float, length: float) -> list[Span]:
    """Runs of rows, about `length` seconds each, that cover the video and overlap by about half."""
    size = _rows_in(length, rows, duration)
    if size == rows:
        return [(0, rows)]
    steps = math.ceil((rows - size) / math.ceil(size / 2))
    return [(first, first + size) for first in (step * (rows - size) // steps for step in range(steps + 1))]


def window_around(span: Seconds, rows: int, duration: float, length: float) -> Span:
    """The run of rows, about `length` seconds or the span's own length, that has the span in its middle."""
    first = min(math.floor(span[0] / duration * rows), rows - 1)
    last = min(math.ceil(span[1] / duration * rows), rows)
    size = max(_rows_in(length, rows, duration), last - first)
    first = min(max((first + last - size) // 2, 0), rows - size)
    return first, first + size


def _rows_in(length: float, rows: int, duration: float) -> int:
    return rows if duration <= LONG * length else min(max(round(length / duration * rows), 1), rows)


@dataclass
class _Sighting:
    """An event as one window saw it, or as several did in turn."""

    event: Prediction
    window: int  # the first that saw it
    cut_start: bool
    cut_end: bool


def merge(windows: Sequence[Seconds], found: Sequence[Sequence[Prediction]]) -> list[Prediction]:
    """One list of events, from those of each window in order. All times are the whole video's.

    Events that a window saw whole are taken first, and the surest among them. An event is left out if
    those taken from other windows cover half of it. One window's events may overlap, as annotations do.
    """
    sightings = _follow_across_edges(windows, found)
    sightings.sort(key=lambda each: (each.cut_start or each.cut_end, -each.event.confidence))
    starts, ends = spans(each.event for each in sightings).T
    sources = np.array([each.window for each in sightings])
    taken = np.zeros(len(sightings), bool)
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        rivals = taken & (sources != sources[number]) & (starts < end) & (ends > start)
        covered = _length_of_union(np.maximum(starts[rivals], start), np.minimum(ends[rivals], end))
        taken[number] = covered < (end - start) / 2
    events = [each.event for each, keep in zip(sightings, taken, strict=True) if keep]
    return sorted(events, key=lambda event: event.start)


def _follow_across_edges(
    windows: Sequence[Seconds], found: Sequence[Sequence[Prediction]]
) -> list[_Sighting]:
    """An event that leaves one window and enters the next with the same caption is one event."""
    sightings: list[_Sighting] = []
    leaving: dict[str, _Sighting] = {}  # the previous window, by caption
    for number, ((start, end), events) in enumerate(zip(windows, found, strict=True)):
        margin, entering, leaving = _EDGE * (end - start), leaving, {}
        for event in events:
            cut_start = number > 0 and event.start < start + margin
            cut_end = number < len(windows) - 1 and event.end > end - margin
            sighting = entering.pop(event.sentence, None) if cut_start else None
            if sighting is None:
                sighting = _Sighting(event, number, cut_start, cut_end)
                sightings.append(sighting)
            else:
                sighting.event = replace(
                    event,
                    start=min(sighting.event.start, event.start),
                    end=max(sighting.event.end, event.end),
                    confidence=min(sighting.event.confidence, event.confidence),
                )
                sighting.cut_end = cut_end
            if cut_end:
                leaving[event.sentence] = sighting
    return sightings


def _length_of_union(starts: Iterable[float], ends: Iterable[float]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(zip(starts, ends, strict=True)):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
