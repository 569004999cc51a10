"""The ActivityNet challenge's recall and precision, and two figures that describe the predicted events."""

from collections.abc import Sequence

import numpy as np

from eventcap.evaluation.metrics.overlap import ScoredVideo, spans, tiou
from eventcap.evaluation.metrics.tally import Array, Scores, Tallies, Tally, mean_tally, ratio, scores_of

THRESHOLDS = np.array([0.3, 0.5, 0.7, 0.9])
MOST_PREDICTIONS = 1000  # the challenge ignores a video's predictions after this many
DETECTION_NAMES = ("recall", "precision", "f1")
DESCRIPTIVE_NAMES = ("self_tiou", "events_per_video")  # for these two, higher is not better


def threshold_tallies(name: str, values: Array) -> Tallies:
    """A challenge score at each threshold and as their mean, from its (videos, thresholds) values."""
    return {name: mean_tally(values.mean(axis=1))} | {
        _at_threshold(name, threshold): mean_tally(column)
        for threshold, column in zip(THRESHOLDS, values.T, strict=True)
    }


def scores_by_threshold(tallies: Tallies, names: Sequence[str], weights: Array) -> dict[str, Scores]:
    """The named scores at each tIoU threshold. It is empty for clips and localisation."""
    names = [name for name in names if _at_threshold(name, THRESHOLDS[0]) in tallies]
    return {
        f"{threshold:g}": scores_of(
            {name: tallies[_at_threshold(name, threshold)] for name in names}, weights
        )
        for threshold in THRESHOLDS
        if names
    }


def detection_tallies(videos: Sequence[ScoredVideo]) -> Tallies:
    recall, precision = np.stack([_recall_and_precision(video) for video in videos], axis=1)
    self_overlap, pairs = np.transpose([_self_overlap(video) for video in videos])
    return {
        **threshold_tallies("recall", recall),
        **threshold_tallies("precision", precision),
        "f1": Tally(
            np.column_stack([recall.mean(axis=1), precision.mean(axis=1), np.ones(len(videos))]), _f1
        ),
        "self_tiou": mean_tally(self_overlap, pairs),
        "events_per_video": mean_tally([len(video.predictions) for video in videos]),
    }


def _at_threshold(name: str, threshold: float) -> str:
    return f"{name}@{threshold:g}"


def _recall_and_precision(video: ScoredVideo) -> Array:
    """Recall and precision, each against the reference file that suits it best: (2, thresholds)."""
    best = np.zeros((2, len(THRESHOLDS)))
    for reference in video.references:
        if reference.tiou.size:
            matches = reference.tiou[:MOST_PREDICTIONS, :, None] > THRESHOLDS
            best = np.maximum(best, [matches.any(axis=0).mean(axis=0), matches.any(axis=1).mean(axis=0)])
    return 100 * best


def _f1(sums: Array) -> Array:
    recall, precision, videos = np.moveaxis(sums, -1, 0)
    return ratio(2 * recall * precision, (recall + precision) * videos)


def _self_overlap(video: ScoredVideo) -> tuple[float, int]:
    """The summed tIoU of every two different predictions, and the number of such pairs."""
    predicted = spans(video.predictions[:MOST_PREDICTIONS])
    overlaps = tiou(predicted, predicted)
    np.fill_diagonal(overlaps, 0)
    return 100 * overlaps.sum(), overlaps.size - len(overlaps)
