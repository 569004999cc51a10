"""Reading a long video in overlapping windows of the length that the model trained on, and merging them."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Seconds, Span, window_rows

_EDGE = 0.04  # an event that comes this close to a window's edge, as a share of the window, may go on past it


def plan_windows(rows: int, duration: float, length: float) -> list[Span]:
    """Runs of rows, about `length` seconds each, that cover the video and overlap by about half."""
    size = window_rows(length, rows, duration)
    if size == rows:
        return [(0, rows)]
    steps = math.ceil((rows - size) / math.ceil(size / 2))
    return [(first, first + size) for first in (step * (rows - size) // steps for step in range(steps + 1))]


def window_around(span: Seconds, rows: int, duration: float, length: float) -> Span:
    """The run of rows, about `length` seconds or the span's own length, that has the span in its middle."""
    first = min(math.floor(span[0] / duration * rows), rows - 1)
    last = min(math.ceil(span[1] / duration * rows), rows)
    size = max(window_rows(length, rows, duration), last - first)
    first = min(max((first + last - size) // 2, 0), rows - size)
    return first, first + size


@dataclass(eq=False)
class _Piece:
    """An event as one window saw it, or as several did in turn."""

    event: Prediction
    window: int  # the first that saw it
    cut_start: bool  # whether the event may have begun before its window
    cut_end: bool


def merge(windows: Sequence[Seconds], found: Sequence[Sequence[Prediction]]) -> list[Prediction]:
    """One list of events, from those of each window in order. All times are the whole video's.

    Events that a window saw whole are taken first, and the surest among them. An event is left out if
    those taken from other windows cover half of it. One window's events may overlap, as annotations do.
    """
    pieces = _follow_across_edges(windows, found)
    pieces.sort(key=lambda each: (each.cut_start or each.cut_end, -each.event.confidence))
    events, edges = [], [start for start, _ in windows]
    taken = defaultdict[int, list[_Piece]](list)  # by the stretch from one window's start to the next
    for piece in pieces:
        start, end = piece.event.start, piece.event.end
        stretches = range(bisect_right(edges, start), bisect_right(edges, end) + 1)
        rivals = (each.event for place in stretches for each in taken[place] if each.window != piece.window)
        covered = _length_of_union((max(each.start, start), min(each.end, end)) for each in rivals)
        if covered < (end - start) / 2:
            events.append(piece.event)
            for place in stretches:
                taken[place].append(piece)
    return sorted(events, key=lambda event: event.start)


def _follow_across_edges(windows: Sequence[Seconds], found: Sequence[Sequence[Prediction]]) -> list[_Piece]:
    """An event that leaves one window and enters the next with the same caption is one event."""
    pieces: list[_Piece] = []
    leaving: list[_Piece] = []  # the events that run up to the end of the previous window
    for number, ((start, end), events) in enumerate(zip(windows, found, strict=True)):
        margin, entering, leaving = _EDGE * (end - start), leaving, []
        for event in events:
            cut_start = number > 0 and event.start < start + margin
            cut_end = number < len(windows) - 1 and event.end > end - margin
            piece = next((each for each in entering if cut_start and _continues(each.event, event)), None)
            if piece is None:
                piece = _Piece(event, number, cut_start, cut_end)
                pieces.append(piece)
            else:
                entering.remove(piece)
                piece.event = replace(
                    event,
                    start=min(piece.event.start, event.start),
                    end=max(piece.event.end, event.end),
                    confidence=min(piece.event.confidence, event.confidence),
                )
                piece.cut_end = cut_end
            if cut_end:
                leaving.append(piece)
    return pieces


def _continues(earlier: Prediction, later: Prediction) -> bool:
    """Whether two pieces are one event. They must overlap too, since a detector's captions are all empty."""
    return earlier.sentence == later.sentence and later.end >= earlier.start


def _length_of_union(spans: Iterable[Seconds]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
