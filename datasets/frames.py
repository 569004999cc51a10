"""Converting a video's seconds and rows of features to the frames that a network reads, and back."""

import math

import numpy as np
from numpy.typing import NDArray

Features = NDArray[np.floating]  # (rows, width)
Span = tuple[int, int]  # the first frame, and one past the last

Seconds = tuple[float, float]

LONG = 1.5  # a video of up to this many times a window's length is read whole


def resample(features: Features, count: int) -> Features:
    """Cut the video into `count` equal stretches and average the rows of each, in float32."""
    # Most of the loader's time goes here. torch converts and sums rows three times as fast as NumPy.
    import torch  # imported here, so that `evaluate` and `inspect` start without it

    kept = np.float16 if features.dtype == np.float16 else np.float32
    rows = torch.from_numpy(np.require(features, kept, ["C", "W"])).to(torch.float32, copy=True)
    if len(rows) == count:
        return rows.numpy()
    if len(rows) < count:
        return rows.numpy()[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
    edges = (2 * np.arange(count + 1) * len(rows) + count) // (2 * count)  # each at its nearest row
    starts = torch.from_numpy(edges[:-1])
    sums = torch.nn.functional.embedding_bag(torch.arange(len(rows)), rows, starts, mode="sum").numpy()
    sums /= np.diff(edges)[:, None].astype(np.float32)
    return sums


def to_frames(features: Features, max_frames: int) -> Features:
    """A long video is averaged down to `max_frames`. A short one keeps its rows."""
    return resample(features, min(len(features), max_frames))


def window_rows(length: float, rows: int, duration: float) -> int:
    """The rows in a window of `length` seconds, or all of a short video's, in training and prediction."""
    return rows if duration <= LONG * length else min(max(round(length / duration * rows), 1), rows)


def to_span(start: float, end: float, duration: float, frames: int) -> Span:
    """Round each time to the nearest edge between frames. An event covers at least one frame."""
    start, end = (min(max(time / duration, 0.0), 1.0) * frames for time in (start, end))
    first, last = round(start), round(end)
    if first == last:
        first = min(math.floor((start + end) / 2), frames - 1)
        last = first + 1
    return first, last


def to_seconds(span: Span, duration: float, frames: int) -> tuple[float, float]:
    return span[0] / frames * duration, span[1] / frames * duration
