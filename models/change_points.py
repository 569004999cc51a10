"""A detector that needs no training: kernel temporal segmentation (Potapov et al. 2014).

Each row of features is scaled to unit length. The video is then cut so as to minimise

    the rows' squared distances from their segment's mean + segments * penalty * variance * log(rows),

where the variance is the rows' mean squared distance from the whole video's mean.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from eventcap.core.errors import EventcapError
from eventcap.datasets.frames import Features, Span

DEFAULT_PENALTY = 2.0
MIN_ROWS = 3  # the length of the shortest segment
BLOCK_ROWS = 128  # rows are read this many at a time, so a long video is never copied whole
MAX_STARTS = 256  # the search keeps at most this many recent starts for a segment, and as many older ones


def change_points(features: Features, penalty: float = DEFAULT_PENALTY) -> list[Span]:
    """Segments that cover all the rows, in order. A higher penalty gives fewer segments.

    The result is exact up to 512 rows, and on longer videos unless they go on for longer than that without a
    clear change. Time grows in proportion to the number of rows.
    """
    return segmentations(features, [penalty])[0]


def segmentations(features: Features, penalties: Sequence[float]) -> list[list[Span]]:
    """The change points for each of several penalties, which share most of the work."""
    if not all(0 <= penalty < math.inf for penalty in penalties):
        raise EventcapError(f"A change-point penalty must be a number from 0 up, not {list(penalties)}.")
    rows = len(features)
    if not rows:
        return [[] for _ in penalties]
    mean = sum((block.sum(axis=0) for block in _unit_blocks(features)), np.zeros(features.shape[1])) / rows
    variance = sum(float(np.square(block - mean).sum()) for block in _unit_blocks(features)) / rows
    if rows < 2 * MIN_ROWS or variance < 1e-12:
        return [[(0, rows)] for _ in penalties]
    last_starts = _search(features, mean, np.array(penalties) * variance * math.log(rows), MIN_ROWS)
    return [_trace_back(each) for each in last_starts]


def segments_at_price(features: Features, price: float, shortest: int, horizon: float) -> list[Span]:
    """Segments of `shortest` rows or more, each of which costs `price` whatever the video's variance.

    How a stretch is cut then does not depend on what else the video holds, or on how long it is. A segment's
    scatter counts for 1 + its rows / `horizon`, or else hours of ever-changing pictures could be one segment.
    """
    if len(features) < 2 * shortest:
        return [(0, len(features))]
    origin = np.zeros(features.shape[1])
    return _trace_back(_search(features, origin, np.array([price]), shortest, horizon)[0])


def _unit_blocks(features: Features) -> Iterator[NDArray[np.float64]]:
    for first in range(0, len(features), BLOCK_ROWS):
        block = features[first : first + BLOCK_ROWS].astype(np.float64)
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise EventcapError("The features hold NaN or infinite values. Extract them again.")
        yield block / np.where(lengths > 0, lengths, 1.0)


def _search(
    features: Features,
    mean: NDArray[np.float64],
    prices: NDArray[np.float64],
    shortest: int,
    horizon: float = math.inf,
) -> NDArray[np.int64]:
    """By dynamic programming, where the last segment starts in the best cut of the first `end` rows.

    `prices` are what one segment costs under each penalty, and the result has the shape (prices, rows + 1).
    A segment's scatter is the sum of its rows' squares, less |the sum of its rows|² / its length. The
    squares add up to the same for every cut, so the costs here leave them out.

    A `horizon` is as in `segments_at_price`, and needs a `mean` of 0.
    """
    best = np.full((len(prices), len(features) + 1), np.inf)
    best[:, 0] = 0.0
    last_starts = np.zeros(best.shape, np.int64)
    starts = np.zeros(1, np.int64)  # the rows at which the last segment may still start
    sums = np.zeros((1, len(mean)))  # for each of the starts, the sum of the rows before it
    for block in _unit_blocks(features):
        ends = starts[-1] + 1 + np.arange(len(block))
        starts = np.concatenate([starts, ends])
        sums = np.concatenate([sums, sums[-1] + np.cumsum(block - mean, axis=0)])
        squares = np.einsum("ij,ij->i", sums, sums)
        lengths = ends[:, None] - starts
        gains = squares[-len(ends) :, None] + squares - 2 * sums[-len(ends) :] @ sums.T
        costs = (lengths**2 - gains) / horizon - gains / np.maximum(lengths, 1)  # (ends, starts)
        costs[lengths < shortest] = np.inf
        # No segment fits between ends that are fewer than `shortest` apart, so those are solved together.
        for first in range(0, len(ends), shortest):
            group = slice(first, first + shortest)
            totals = best[:, None, starts] + costs[group]
            best[:, ends[group]] = totals.min(axis=2) + prices[:, None]
            last_starts[:, ends[group]] = starts[totals.argmin(axis=2)]
        if ends[-1] < len(features):
            excess = best[:, starts] + costs[-shortest] - best[:, ends[-shortest], None]
            kept = _worth_keeping(excess.min(axis=0), lengths[-shortest], shortest)
            starts, sums = starts[kept], sums[kept]
    return last_starts


def _worth_keeping(
    excess: NDArray[np.float64], lengths: NDArray[np.int64], shortest: int
) -> NDArray[np.bool_]:
    """Prune the starts, given each one's distance from a row and its cost there above that of a new cut.

    A start with an excess can never be the best again (PELT, Killick et al. 2012). Where nothing changes,
    that rule prunes nothing, so the older starts are also limited to the most promising.
    """
    kept = (excess <= 0) | (lengths < shortest)
    older = np.flatnonzero(kept & (lengths > MAX_STARTS))
    kept[older[np.argsort(excess[older], kind="stable")[MAX_STARTS:]]] = False
    return kept


def _trace_back(last_starts: NDArray[np.int64]) -> list[Span]:
    spans, end = [], len(last_starts) - 1
    while end:
        spans.append((int(last_starts[end]), end))
        end = spans[-1][0]
    return spans[::-1]
