"""Converting a video's seconds and rows of features to the frames that a network reads, and back."""

import math

import numpy as np
from numpy.typing import NDArray

Features = NDArray[np.floating]  # (rows, width)
Span = tuple[int, int]  # the first frame, and one past the last

Seconds = tuple[float, float]

LONG = 1.5  # a video of up to this many times a window's length is read whole


def in_float32(features: Features) -> Features:
    """The features as contiguous float32. Those that are so already are not copied."""
    if features.dtype != np.float16:
        return np.require(features, np.float32, ["C", "W"])
    import torch  # imported here, so that `evaluate` and `inspect` start without it

    return torch.from_numpy(np.require(features, None, ["C", "W"])).float().numpy()  # faster than NumPy


def resample(features: Features, count: int) -> Features:
    """Cut the video into `count` equal stretches and average the rows of each, in float32."""
    import torch  # it sums rows three times as fast as NumPy

    rows = in_float32(features)
    if len(rows) == count:
        return rows
    if len(rows) < count:
        return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
    edges = (2 * np.arange(count + 1) * len(rows) + count) // (2 * count)  # each at its nearest row
    numbers, table, starts = map(torch.from_numpy, (np.arange(len(rows)), rows, edges[:-1]))
    sums = torch.nn.functional.embedding_bag(numbers, table, starts, mode="sum").numpy()
    sums /= (edges[1:] - edges[:-1]).astype(np.float32)[:, None]
    return sums


def to_frames(features: Features, max_frames: int) -> Features:
    """A long video is averaged down to `max_frames`. A short one keeps its rows."""
    return resample(features, min(len(features), max_frames))


def window_rows(length: float, rows: int, duration: float) -> int:
    """The rows in a window of `length` seconds, or all of a short video's, in training and prediction."""
    return rows if duration <= LONG * length else min(max(round(length / duration * rows), 1), rows)


def to_span(start: float, end: float, duration: float, frames: int) -> Span:
    """Round each time to the nearest edge between frames. An event covers at least one frame."""
    start = min(max(start / duration, 0.0), 1.0) * frames
    end = min(max(end / duration, 0.0), 1.0) * frames
    first, last = round(start), round(end)
    if first == last:
        first = min(math.floor((start + end) / 2), frames - 1)
        last = first + 1
    return first, last


def to_seconds(span: Span, duration: float, frames: int) -> tuple[float, float]:
    return span[0] / frames * duration, span[1] / frames * duration
