"""The blind baseline: the same windows and the same caption for every video, which it never looks at."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, pairwise
from statistics import fmean, median_high
from typing import Any, ClassVar, get_args

import numpy as np

from eventcap.core.types import Prediction, Video
from eventcap.evaluation.folds import AnnotatedVideo
from eventcap.evaluation.metrics.detection import THRESHOLDS
from eventcap.evaluation.metrics.localisation import LOCALISATION_THRESHOLDS
from eventcap.evaluation.metrics.overlap import spans, tiou
from eventcap.evaluation.metrics.tally import Array, ratio
from eventcap.evaluation.references import ScoredTask

Window = tuple[float, float]  # a start and an end, as shares of the duration

_CANDIDATES = np.array(list(combinations(np.arange(21) / 20, 2)))  # every window on a 5% grid


@dataclass(frozen=True)
class BlindBaseline:
    """The rival that every task has. `rivals.Rival` describes its methods."""

    name: ClassVar[str] = "blind_baseline"
    tasks: ClassVar[tuple[ScoredTask, ...]] = get_args(ScoredTask)
    reads_features: ClassVar[bool] = False

    windows: tuple[Window, ...]  # none for given events; for localisation, one for each tIoU threshold
    caption: str  # empty if it was fitted on times alone

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask) -> "BlindBaseline":
        videos = [example.video for example in examples]
        if task == "localisation":  # each threshold gets its own window, since none suits them all
            return cls(tuple(_best_single_window(videos, at) for at in LOCALISATION_THRESHOLDS.values()), "")
        return cls((), _fit_caption(videos)) if task == "given_events" else fit_baseline(videos)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        return [self.predict(example.video) for example in examples]

    def predict(self, video: Video) -> list[Prediction]:
        if not self.windows:
            return [Prediction(event.start, event.end, self.caption) for event in video.events]
        length = video.duration
        return [Prediction(start * length, end * length, self.caption) for start, end in self.windows]

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        windows = ", ".join(f"{100 * start:.0f}-{end:.0%}" for start, end in self.windows)
        description = {
            "dense_captioning": f'windows {windows}, each captioned "{self.caption}"',
            "given_events": f'the annotated spans, each captioned "{self.caption}"',
            "detection": f"windows {windows}",
            "clip_captioning": f'"{self.caption}"',
            "localisation": f"the best single window for each threshold: {windows}",
        }[task]
        return asdict(self) | {"description": description}


def fit_baseline(videos: Sequence[Video]) -> BlindBaseline:
    windows = ((0.0, 1.0),) if all(video.clip for video in videos) else _best_windows(videos)
    return BlindBaseline(windows, _fit_caption(videos))


def _fit_caption(videos: Sequence[Video]) -> str:
    written = (caption for video in videos for event in video.events for caption in event.captions)
    captions = Counter(" ".join(caption.split()) for caption in written if caption.strip())
    if not captions:
        return ""
    if all(video.clip for video in videos):
        return max(sorted(captions), key=captions.__getitem__)
    # Long videos' captions rarely repeat, and the commonest is about a title screen, which scores badly.
    return most_central(Counter(dict(sorted(captions.items()))))


def _best_single_window(videos: Sequence[Video], threshold: float) -> Window:
    """The window that overlaps the most events by at least `threshold`."""
    events = _relative_spans(videos)
    hits = [np.count_nonzero(tiou(window[None], events) >= threshold) for window in _CANDIDATES]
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


def most_central(captions: Counter[str]) -> str:
    """The caption sharing most words and word pairs with the rest, for its length. The first wins a tie."""
    words = {caption: re.findall(r"\w+", caption.lower()) for caption in captions}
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
