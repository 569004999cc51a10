"""The blind baseline: the same windows and the same caption for every video, which it never looks at."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations
from statistics import fmean, median_high
from typing import Literal

import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, Prediction, Video
from eventcap.evaluation.metrics.detection import THRESHOLDS
from eventcap.evaluation.metrics.overlap import spans, tiou
from eventcap.evaluation.metrics.tally import Array, ratio
from eventcap.evaluation.references import References, has_caption

Window = tuple[float, float]  # a start and an end, as shares of the duration
FittedOn = Literal["train", "train_and_references", "held_out_references"]

_CANDIDATES = np.array(list(combinations(np.arange(21) / 20, 2)))  # every window on a 5% grid


@dataclass(frozen=True)
class BlindBaseline:
    windows: tuple[Window, ...]  # none for given events, whose spans it is told
    caption: str  # empty if it was fitted on times alone

    def predict(self, video: Video) -> list[Prediction]:
        length = video.duration
        return [Prediction(start * length, end * length, self.caption) for start, end in self.windows]


@dataclass(frozen=True)
class Fold:
    """A baseline is fitted on the first videos, and answers for the second."""

    fitted_on: list[Video]
    answers_for: list[Video]

    @property
    def has_captions(self) -> bool:
        return any(has_caption(event) for video in self.fitted_on for event in video.events)


def plan_folds(references: References, train: Sequence[Annotations]) -> tuple[FittedOn, list[Fold]]:
    """One fold from training annotations. Without them, each half of the references answers for the other.

    There are no folds if the references are too few to halve.
    """
    videos = [references.versions(video_id)[0] for video_id in references.ids]
    if train:
        usable = [video for file in train for video in file.values() if _can_fit_on(video)]
        alike = [video for video in usable if video.clip == references.clips] or usable
        if not alike:
            raise EventcapError(
                "The annotations given with --train hold no captioned events to fit on, and no timed ones."
            )
        seen = any(references.versions(video.id) for video in alike)
        return "train_and_references" if seen else "train", [Fold(alike, videos)]

    folds = []
    for half, other_half in permutations([videos[::2], videos[1::2]]):
        versions = (version for video in other_half for version in references.versions(video.id))
        folds.append(Fold(list(filter(_can_fit_on, versions)), half))
    return "held_out_references", folds if all(fold.fitted_on for fold in folds) else []


def fit_baseline(videos: Sequence[Video]) -> BlindBaseline:
    windows = ((0.0, 1.0),) if all(video.clip for video in videos) else _best_windows(videos)
    return BlindBaseline(windows, fit_caption(videos))


def fit_caption(videos: Sequence[Video]) -> str:
    written = (caption for video in videos for event in video.events for caption in event.captions)
    captions = Counter(" ".join(caption.split()) for caption in written if caption.strip())
    if not captions:
        return ""
    if all(video.clip for video in videos):
        return max(sorted(captions), key=captions.__getitem__)
    # Long videos' captions rarely repeat, and those that do are about title screens: too easy to beat.
    return _most_central(captions)


def best_single_window(videos: Sequence[Video], threshold: float) -> Window:
    """The window that overlaps the most events by at least `threshold`."""
    events = _relative_spans(videos)
    hits = [np.count_nonzero(tiou(window[None], events) >= threshold) for window in _CANDIDATES]
    start, end = _CANDIDATES[np.argmax(hits)].tolist()
    return start, end


def _can_fit_on(video: Video) -> bool:
    return video.duration > 0 and any(has_caption(event) or not video.clip for event in video.events)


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


def _most_central(captions: Counter[str]) -> str:
    """The caption that shares the most words and word pairs with the others, for its length."""
    words = {caption: re.findall(r"\w+", caption.lower()) for caption in sorted(captions)}
    terms = {caption: {*sequence, *pairwise(sequence)} for caption, sequence in words.items()}
    captions_with = Counter(term for caption in captions.elements() for term in terms[caption])
    mean_length = fmean(len(words[caption]) for caption in captions.elements()) or 1
    return max(
        words,
        key=lambda caption: (
            sum(captions_with[term] for term in terms[caption]) / (len(words[caption]) + mean_length)
        ),
    )


def _relative_spans(videos: Sequence[Video]) -> Array:
    return np.concatenate([spans(video.events) / video.duration for video in videos])
