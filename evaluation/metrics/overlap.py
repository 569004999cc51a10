"""How predicted events overlap annotated ones in time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from eventcap.core.types import Event, Prediction, Predictions
from eventcap.evaluation.metrics.tally import Array
from eventcap.evaluation.references import References


def spans(events: Iterable[Event | Prediction]) -> Array:
    return np.array([(event.start, event.end) for event in events], dtype=float).reshape(-1, 2)


def tiou(first: Array, second: Array) -> Array:
    """The official temporal IoU of each span with each: (m, 2) and (n, 2) give (m, n)."""
    return paired_tiou(first[:, None], second)


def paired_tiou(first: Array, second: Array) -> Array:
    """The tIoU of each span with its counterpart: (n, 2) and (n, 2) give (n,)."""
    start, end, other_start, other_end = first[..., 0], first[..., 1], second[..., 0], second[..., 1]
    overlap = np.minimum(end, other_end) - np.maximum(start, other_start)
    hull = np.maximum(end, other_end) - np.minimum(start, other_start)
    union = np.minimum(hull, end - start + other_end - other_start)
    return np.divide(overlap, union + 1e-8, out=np.zeros_like(overlap), where=overlap > 0)


@dataclass(frozen=True)
class Overlaps:
    """A video's predictions against one reference file's events."""

    file: int
    events: tuple[Event, ...]
    tiou: Array  # (predictions, events)


@dataclass(frozen=True)
class ScoredVideo:
    id: str
    listed: bool  # whether the predictions list the video, even with no events
    predictions: list[Prediction]
    references: list[Overlaps]  # for each file that lists the video


def line_up(references: References, predictions: Predictions) -> list[ScoredVideo]:
    """Every reference video, with its predictions if it has any."""
    videos = []
    for video_id in references.ids:
        predicted = predictions.get(video_id, [])
        predicted_spans = spans(predicted)
        overlaps = [
            Overlaps(number, file[video_id].events, tiou(predicted_spans, spans(file[video_id].events)))
            for number, file in enumerate(references.files)
            if video_id in file
        ]
        videos.append(ScoredVideo(video_id, video_id in predictions, predicted, overlaps))
    return videos
