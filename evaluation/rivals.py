"""The simple methods whose scores stand beside the predictions'. To add one, list its class in `RIVALS`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from eventcap.core.errors import EventcapError, counted
from eventcap.core.types import Event, Prediction, Predictions, Video
from eventcap.datasets.frames import Features, Span, to_seconds, to_span
from eventcap.evaluation.baseline import BlindBaseline
from eventcap.evaluation.folds import AnnotatedVideo, FittedOn, RivalData
from eventcap.evaluation.metrics.detection import detection_tallies
from eventcap.evaluation.metrics.overlap import line_up
from eventcap.evaluation.references import References, ScoredTask, has_caption
from eventcap.models.change_points import DEFAULT_PENALTY, change_points, segmentations

Vectors = NDArray[np.float32]  # (events, width)

_NEIGHBOURS = 5
_QUERIES_A_BATCH = 256
# The penalties to try, from 0.25 to 64. The first wins a tie, so those nearest the default come first.
_PENALTIES = [round(DEFAULT_PENALTY * 2 ** (step / 4), 2) for step in sorted(range(-12, 21), key=abs)]


class Rival(Protocol):
    name: ClassVar[str]  # its key in the report
    tasks: ClassVar[tuple[ScoredTask, ...]]
    reads_features: ClassVar[bool]

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask) -> "Rival":
        """Fit on annotated videos. An `EventcapError` leaves the rival out, and is shown as the reason."""

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        """Predict each video's events. The videos hold no annotations, except given events' times."""

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        """What was fitted, for the JSON, with a sentence for the tables under "description"."""


@dataclass(frozen=True)
class NearestNeighbours:
    """Captions an event with the most central caption of the training events that look most like it."""

    name: ClassVar[str] = "nearest_neighbours"
    tasks: ClassVar[tuple[ScoredTask, ...]] = ("clip_captioning", "given_events")
    reads_features: ClassVar[bool] = True

    centre: Vectors  # the mean of the training events' features
    vectors: Vectors  # each training event's mean features, centred and of unit length
    captions: list[tuple[str, ...]]

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask) -> Self:
        means, captions = [], []
        for video, features in _sample(examples, most_videos=10_000, most_values=500_000_000):
            for event in filter(has_caption, video.events):
                means.append(_mean(features, _rows_of(event, video, len(features))))
                captions.append(tuple(" ".join(text.split()) for text in event.captions if text.strip()))
            if len(means) >= 20_000:
                break
        if not means:
            raise EventcapError("The videos to fit on have no captions. Give --train shards that have some.")
        vectors = np.stack(means)
        centre = vectors.mean(axis=0)
        vectors -= centre
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return cls(centre, vectors, captions)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        means = []
        for example in examples:
            video, features = example.video, example.features()
            means += [_mean(features, _rows_of(event, video, len(features))) for event in video.events]
        captions = self.captions_for(means)
        return [[Prediction(e.start, e.end, next(captions)) for e in each.video.events] for each in examples]

    def captions_for(self, means: Sequence[Vectors]) -> Iterator[str]:
        count = min(_NEIGHBOURS, len(self.vectors))
        for first in range(0, len(means), _QUERIES_A_BATCH):
            queries = np.stack(means[first : first + _QUERIES_A_BATCH]) - self.centre
            for similarities in queries @ self.vectors.T:
                nearest = np.argpartition(-similarities, count - 1)[:count]
                ranked = nearest[np.argsort(-similarities[nearest], kind="stable")]
                yield _consensus([text for event in ranked for text in self.captions[event]])

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        count, events = min(_NEIGHBOURS, len(self.vectors)), len(self.vectors)
        kind = "clip" if task == "clip_captioning" else "event"
        description = f"the most central caption of the {count} nearest of {counted(events, kind)}"
        return {"neighbours": count, "events": events, "description": description}


@dataclass(frozen=True)
class ChangePoints:
    """Cuts a video where its features change, and gives each segment its nearest neighbours' caption."""

    name: ClassVar[str] = "change_points"
    tasks: ClassVar[tuple[ScoredTask, ...]] = ("dense_captioning", "detection")
    reads_features: ClassVar[bool] = True

    penalty: float
    videos: int  # how many the penalty was chosen on
    neighbours: NearestNeighbours | None  # None if only detection is scored

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask) -> Self:
        truth: dict[str, Video] = {}
        found: list[Predictions] = [{} for _ in _PENALTIES]
        for video, features in _sample(examples, most_videos=200, most_values=50_000_000):
            name = str(len(truth))  # not the video's id, since a video may be here once for each annotator
            truth[name] = video
            for predictions, spans in zip(found, segmentations(features, _PENALTIES), strict=True):
                predictions[name] = _as_events(spans, video, len(features))
        references, everything = References([truth]), np.ones(len(truth))
        f1 = [detection_tallies(line_up(references, each))["f1"].score(everything) for each in found]
        neighbours = None if task == "detection" else NearestNeighbours.fit(examples, task)
        return cls(_PENALTIES[int(np.argmax(f1))], len(truth), neighbours)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        answers, means = [], []
        for example in examples:
            features = example.features()
            spans = change_points(features, self.penalty)
            answers.append(_as_events(spans, example.video, len(features)))
            means += [_mean(features, span) for span in spans]
        if not self.neighbours:
            return answers
        captions = self.neighbours.captions_for(means)
        return [[replace(event, sentence=next(captions)) for event in events] for events in answers]

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        description = f"penalty {self.penalty:g}, the best on {counted(self.videos, 'video')}"
        captions = self.neighbours.summary(task) if self.neighbours else {}
        if captions:
            description += f"; each segment has {captions['description']}"
        return captions | {"penalty": self.penalty, "videos": self.videos, "description": description}


RIVALS: list[type[Rival]] = [BlindBaseline, ChangePoints, NearestNeighbours]


@dataclass(frozen=True)
class RivalRun:
    """A rival's answers for all the reference videos."""

    source: FittedOn
    fits: list[Rival]  # one for each fold
    predictions: Predictions


def run_rivals(data: RivalData) -> tuple[dict[str, RivalRun], dict[str, str]]:
    """Fit and run each rival for the task. Also returns the reason for each one that could not be run."""
    runs, absent = {}, {}
    for rival in RIVALS:
        if data.task in rival.tasks:
            try:
                runs[rival.name] = _run(rival, data)
            except EventcapError as reason:  # the predictions' own scores are valid without this rival
                absent[rival.name] = str(reason)
    return runs, absent


def _run(rival: type[Rival], data: RivalData) -> RivalRun:
    source, folds = data.folds_with_features() if rival.reads_features else data.folds()
    run = RivalRun(source, [rival.fit(fold.train, data.task) for fold in folds], {})
    for fit, fold in zip(run.fits, folds, strict=True):
        remaining = iter(fold.test)
        while batch := list(islice(remaining, _QUERIES_A_BATCH)):
            for example, events in zip(batch, fit.answer(batch), strict=True):
                run.predictions[example.video.id] = events
    return run


def _sample(
    examples: Sequence[AnnotatedVideo], most_videos: int, most_values: int
) -> Iterator[tuple[Video, Features]]:
    """Read the first videos one at a time, until either limit is reached."""
    values = 0
    for example in examples[:most_videos]:
        features = example.features()
        yield example.video, features
        if (values := values + features.size) >= most_values:
            return


def _consensus(captions: Sequence[str]) -> str:
    """The caption whose set of words and word pairs has the highest mean cosine with the others'."""
    words = [re.findall(r"\w+", caption.lower()) for caption in captions]
    terms = [{*each, *pairwise(each)} for each in words]
    total: defaultdict[object, float] = defaultdict(float)
    for each in terms:
        for term in each:
            total[term] += len(each) ** -0.5
    cosines = [math.fsum(total[term] for term in each) / math.sqrt(len(each) or 1) for each in terms]
    return captions[int(np.round(cosines, 9).argmax())]  # the first wins a tie


def _rows_of(event: Event, video: Video, rows: int) -> Span:
    if video.clip or video.duration <= 0:
        return 0, rows
    return to_span(min(event.start, event.end), max(event.start, event.end), video.duration, rows)


def _mean(features: Features, span: Span) -> Vectors:
    return np.asarray(features[span[0] : span[1]].mean(axis=0, dtype=np.float32))


def _as_events(segments: Sequence[Span], video: Video, rows: int) -> list[Prediction]:
    return [Prediction(*to_seconds(span, video.duration, rows), "") for span in segments]
