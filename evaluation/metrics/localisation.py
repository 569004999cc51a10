"""Sentence localisation: given an annotated sentence, does the top answer find its event?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from eventcap.core.types import Event, Prediction, Predictions, Video
from eventcap.evaluation.metrics.overlap import paired_tiou, spans
from eventcap.evaluation.metrics.tally import Tallies, Tally, mean_tally
from eventcap.evaluation.references import References, has_caption

LOCALISATION_THRESHOLDS = {"r1_tiou_0.1": 0.1, "r1_tiou_0.3": 0.3, "r1_tiou_0.5": 0.5}


def localisation_tallies(references: References, predictions: Predictions) -> Tallies:
    """R@1 over every sentence of every reference file. One that has no answer is a miss."""
    return {name: _recall(references, predictions, least) for name, least in LOCALISATION_THRESHOLDS.items()}


def fixed_window_tallies(references: References, windows: Predictions) -> Tallies:
    """R@1 when all of a video's sentences get the same answer. `windows` has one for each threshold."""
    tallies = {}
    for place, (name, least) in enumerate(LOCALISATION_THRESHOLDS.items()):
        predictions: Predictions = defaultdict(list)
        for video in references.videos():
            window = windows[video.id][place]
            predictions[video.id] += [
                replace(window, sentence=event.captions[0]) for event in _queries(video)
            ]
        tallies[name] = _recall(references, predictions, least)
    return tallies


def count_answered(references: References, predictions: Predictions) -> int:
    return sum(1 for video in references.videos() for _ in _answers(video, predictions.get(video.id, [])))


def _queries(video: Video) -> list[Event]:
    """The events whose sentences are to be found: those that have a caption."""
    return list(filter(has_caption, video.events))


def _recall(references: References, predictions: Predictions, threshold: float) -> Tally:
    hits, sentences = np.zeros((2, len(references.ids)))
    for number, video_id in enumerate(references.ids):
        for video in references.versions(video_id):
            sentences[number] += len(_queries(video))
            if answers := list(_answers(video, predictions.get(video_id, []))):
                events, predicted = zip(*answers, strict=True)
                hits[number] += (paired_tiou(spans(predicted), spans(events)) >= threshold).sum()
    return mean_tally(100 * hits, sentences)


def _answers(video: Video, predictions: Sequence[Prediction]) -> Iterator[tuple[Event, Prediction]]:
    """Pair events with the predictions that repeat their sentences.

    A sentence annotated n times takes its n most confident answers, in the file's order.
    """
    events, candidates = defaultdict(list), defaultdict(list)
    for event in _queries(video):
        events[_spelling(event.captions[0])].append(event)
    for prediction in predictions:
        candidates[_spelling(prediction.sentence)].append(prediction)

    for sentence in events.keys() & candidates.keys():
        answers = candidates[sentence]
        ranked = sorted(range(len(answers)), key=lambda index: -answers[index].confidence)
        kept = sorted(ranked[: len(events[sentence])])
        for turn, event in enumerate(events[sentence]):
            yield event, answers[kept[min(turn, len(kept) - 1)]]


def _spelling(sentence: str) -> str:
    return " ".join(sentence.casefold().split())
