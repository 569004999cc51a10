"""The blind baseline: the same windows and the same caption for every video, which it never looks at."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median_high

import numpy as np

from eventcap.core.types import Prediction, Video
from eventcap.evaluation.detection import THRESHOLDS
from eventcap.evaluation.overlap import spans, tiou
from eventcap.evaluation.tally import Array, ratio

Window = tuple[float, float]  # a start and an end, as shares of the duration

_CANDIDATES = np.array(list(combinations(np.arange(21) / 20, 2)))  # every window on a 5% grid


@dataclass(frozen=True)
class BlindBaseline:
    windows: tuple[Window, ...]
    caption: str

    def predict(self, video: Video) -> list[Prediction]:
        length = video.duration
        return [Prediction(start * length, end * length, self.caption) for start, end in self.windows]


def can_fit_on(video: Video) -> bool:
    return video.duration > 0 and any(event.captions for event in video.events)


def fit_baseline(videos: Sequence[Video]) -> BlindBaseline:
    return BlindBaseline(_best_windows(videos), _most_frequent_caption(videos))


def best_single_window(videos: Sequence[Video], threshold: float) -> Window:
    """The window that overlaps the most events by at least `threshold`."""
    hits = [
        np.count_nonzero(overlaps >= threshold) for overlaps in tiou(_CANDIDATES, _relative_spans(videos))
    ]
    start, end = _CANDIDATES[np.argmax(hits)].tolist()
    return start, end


def _best_windows(videos: Sequence[Video]) -> tuple[Window, ...]:
    """As many windows as a typical video has events, placed for the challenge's F1."""
    event_counts = np.array([len(video.events) for video in videos])
    events = _relative_spans(videos)
    # passed[w, e] is the share of the thresholds at which window w matches event e.
    passed = np.stack([np.searchsorted(THRESHOLDS, tiou(window[None], events)[0]) for window in _CANDIDATES])
    passed = passed.astype(np.float32) / len(THRESHOLDS)
    event_weights = np.repeat(1 / (event_counts * len(videos)), event_counts)
    precisions = np.maximum.reduceat(passed, event_counts.cumsum() - event_counts, axis=1).mean(axis=1)

    def f1_with_each_candidate(others: list[int]) -> Array:
        recall = np.maximum(passed, passed[others].max(axis=0, initial=0)) @ event_weights
        precision = (precisions + precisions[others].sum()) / (len(others) + 1)
        f1 = ratio(2 * recall * precision, recall + precision)
        f1[others] = -1
        return f1

    chosen: list[int] = []
    for _ in range(min(median_high(event_counts.tolist()), len(_CANDIDATES))):
        chosen.append(int(f1_with_each_candidate(chosen).argmax()))
    # The greedy choice is then improved a window at a time, until no move helps.
    improved = True
    while improved:
        improved = False
        for slot in range(len(chosen)):
            f1 = f1_with_each_candidate(chosen[:slot] + chosen[slot + 1 :])
            if f1.max() > f1[chosen[slot]] + 1e-6:
                chosen[slot], improved = int(f1.argmax()), True
    return tuple((start, end) for start, end in _CANDIDATES[sorted(chosen)].tolist())


def _most_frequent_caption(videos: Sequence[Video]) -> str:
    counts = Counter(
        " ".join(caption.split()) for video in videos for event in video.events for caption in event.captions
    )
    return max(sorted(counts), key=counts.__getitem__)


def _relative_spans(videos: Sequence[Video]) -> Array:
    return np.concatenate([spans(video.events) / video.duration for video in videos])
