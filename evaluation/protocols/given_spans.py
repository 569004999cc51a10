"""Finding, among captions of given events, the one that was written for each annotated span."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from eventcap.core.types import Prediction, Video
from eventcap.evaluation.metrics.overlap import spans


def answers_for(video: Video, predictions: Sequence[Prediction]) -> list[Prediction | None]:
    """For each of the video's events, the prediction on its span, or None if there is none.

    A span that the video has n times takes the first n predictions on it, and repeats the last if there are
    fewer. Each reference file asks separately, so one prediction serves all the files that share its span.
    """
    on_span: dict[tuple[float, float], list[Prediction]] = defaultdict(list)
    for prediction in predictions:
        on_span[prediction.start, prediction.end].append(prediction)
    if not on_span:
        return [None] * len(video.events)

    groups, predicted = list(on_span.values()), np.array(list(on_span), dtype=float)
    annotated = spans(video.events)[:, None]  # (events, 1, 2)
    # Other tools cut a span to the video's length. The added microsecond prefers one that is as written.
    gaps = np.minimum(
        np.abs(annotated - predicted).max(axis=-1),
        np.abs(annotated.clip(0, video.duration) - predicted).max(axis=-1) + 1e-6,
    )
    # They also round, up or down: to whole seconds, or to tenths or something finer.
    rounding = np.where((predicted == predicted.round()).all(axis=-1), 1.0, 0.1)
    gaps[gaps >= rounding] = np.inf

    answers: list[Prediction | None] = []
    turns: Counter[int] = Counter()
    for row in gaps:
        nearest = int(row.argmin())
        if np.isinf(row[nearest]):
            answers.append(None)
        else:
            answers.append(groups[nearest][min(turns[nearest], len(groups[nearest]) - 1)])
            turns[nearest] += 1
    return answers


def on_annotated_spans(video: Video, predictions: Sequence[Prediction]) -> list[Prediction]:
    """One prediction for each event, with exactly its times. An event without an answer gets no words."""
    return [
        Prediction(event.start, event.end, answer.sentence if answer else "")
        for event, answer in zip(video.events, answers_for(video, predictions), strict=True)
    ]
