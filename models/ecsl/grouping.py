"""Temporal Actionness Grouping (Zhao et al., 2017): from a sentence's weights on the frames to spans."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eventcap.datasets.frames import Span
from eventcap.models.ecsl.settings import PAPER_FRAMES, Ranking

THRESHOLDS = (0.01, 0.05, 0.1, 0.15, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
TOLERANCES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)  # the largest share of a span under the threshold
SAME_PROPOSAL = 0.9  # the tIoU above which the lesser of two spans is dropped
_SMOOTHING = 3 / PAPER_FRAMES  # the Gaussian's σ, as a share of the video

Weights = NDArray[np.floating]  # (frames,)


class Proposal(NamedTuple):
    span: Span
    overlap: float  # its tIoU with the weights, read as a soft mask


def group(weights: Weights, most: int, ranking: Ranking) -> list[Proposal]:
    """Turn a sentence's frame weights into between one and `most` spans, the best first."""
    actionness = _smoother(len(weights)) @ weights
    actionness /= actionness.max()
    before = [0.0, *actionness.cumsum().tolist()]
    sums = {(first, last): before[last] - before[first] for first, last in sorted(candidates(actionness))}
    overlaps = {span: inside / (span[1] - span[0] + before[-1] - inside) for span, inside in sums.items()}
    # Ranking by sums is the paper's way. It puts the widest span first, since no weight is negative.
    scores = sums if ranking == "sum" else overlaps
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [Proposal(span, min(overlaps[span], 1.0)) for span in suppress(ranked, SAME_PROPOSAL, most)]


def candidates(actionness: Weights) -> set[Span]:
    """The spans that each run of frames above a threshold grows into, both ways, under each tolerance."""
    above = np.zeros((len(THRESHOLDS), len(actionness) + 2), dtype=bool)
    above[:, 1:-1] = actionness > np.array(THRESHOLDS)[:, None]
    edges = (np.flatnonzero(changes).tolist() for changes in above[:, 1:] != above[:, :-1])
    runs_by_threshold = [list(zip(each[::2], each[1::2], strict=True)) for each in edges]
    return {
        span
        for runs in runs_by_threshold
        for start in range(len(runs))
        for onwards in (runs[start:], runs[start::-1])
        for span in _grown(onwards)
    }


def suppress(ranked: Iterable[Span], limit: float, most: int) -> list[Span]:
    """Non-maximum suppression: keep up to `most` spans, whose tIoUs with each other are within the limit."""
    kept: list[Span] = []
    for span in ranked:
        if all(_tiou(span, other) <= limit for other in kept):
            kept.append(span)
        if len(kept) == most:
            break
    return kept


def windows(frames: int, parts: Sequence[int]) -> list[Span]:
    """The video cut into each number of equal parts."""
    return [(n * frames // count, (n + 1) * frames // count) for count in parts for n in range(count)]


def _grown(runs: Sequence[Span]) -> Iterator[Span]:
    """Extend the first run over the others in turn, and yield the span at which each tolerance stops."""
    (first, last), *others = runs
    foreground, strictest = last - first, 0  # the index of the lowest tolerance not yet exceeded
    for start, end in others:
        foreground += end - start
        length = max(last, end) - min(first, start)
        needed = bisect_left(TOLERANCES, (length - foreground) / length)
        if needed > strictest:
            yield first, last
            strictest = needed
        first, last = min(first, start), max(last, end)
    yield first, last


def _tiou(one: Span, other: Span) -> float:
    overlap = min(one[1], other[1]) - max(one[0], other[0])
    return max(overlap, 0) / (max(one[1], other[1]) - min(one[0], other[0]))


@cache
def _smoother(frames: int) -> Weights:
    """A Gaussian filter, (frames, frames). Each row sums to 1, so the video's ends keep their weight."""
    places = np.arange(frames)
    kernel = np.exp(-0.5 * ((places[:, None] - places) / (_SMOOTHING * frames)) ** 2)
    return kernel / kernel.sum(axis=1, keepdims=True)
