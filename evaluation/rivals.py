"""The simple methods whose scores stand beside the predictions'. To add one, list its class in `RIVALS`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from eventcap.core.errors import EventcapError, counted
from eventcap.core.types import Prediction, Predictions, Video
from eventcap.datasets.frames import Features, Span, to_seconds
from eventcap.evaluation.baseline import BlindBaseline, fit_spans
from eventcap.evaluation.folds import AnnotatedVideo, FittedOn, RivalData
from eventcap.evaluation.metrics.detection import detection_tallies
from eventcap.evaluation.metrics.overlap import line_up
from eventcap.evaluation.references import References, ScoredTask
from eventcap.evaluation.retrieval import Query, Retrieval, queries
from eventcap.models.change_points import DEFAULT_PENALTY, change_points, segmentations

Fitted = Mapping[str, "Rival"]  # by name

_VIDEOS_A_BATCH = 256
# The penalties to try, from 0.25 to 64. The first wins a tie, so those nearest the default come first.
_PENALTIES = [round(DEFAULT_PENALTY * 2 ** (step / 4), 2) for step in sorted(range(-12, 21), key=abs)]


class Rival(Protocol):
    name: ClassVar[str]  # its key in the report
    tasks: ClassVar[tuple[ScoredTask, ...]]
    reads_features: ClassVar[bool]

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask, fitted: Fitted) -> "Rival":
        """Fit on annotated videos. An `EventcapError` leaves the rival out, and is shown as the reason.

        `fitted` has the earlier rivals that read features, as they were fitted on the same videos.
        """

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        """Predict each video's events. The videos hold no annotations, except given events' times."""

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        """What was fitted, for the JSON, with a sentence for the tables under "description"."""


@dataclass(frozen=True)
class NearestNeighbours:
    """Gives each event the training caption that scored best on the events that are most like it."""

    name: ClassVar[str] = "nearest_neighbours"
    tasks: ClassVar[tuple[ScoredTask, ...]] = ("dense_captioning", "clip_captioning", "given_events")
    reads_features: ClassVar[bool] = True

    retrieval: Retrieval
    spans: BlindBaseline  # places the events, unless they are given

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask, fitted: Fitted) -> Self:
        sample = _sample(examples, most_videos=len(examples), most_values=500_000_000)
        dense = task == "dense_captioning"
        spans = fit_spans([example.video for example in examples]) if dense else BlindBaseline((), "")
        return cls(Retrieval.fit(sample, dense), spans)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        return self.caption(examples, self.spans.answer(examples))

    def caption(
        self, examples: Sequence[AnnotatedVideo], found: list[list[Prediction]]
    ) -> list[list[Prediction]]:
        asked: list[Query] = []
        for example, events in zip(examples, found, strict=True):
            asked += queries(example.video, example.features(), events)
        captions = self.retrieval.captions_for(asked)
        return [[replace(event, sentence=next(captions)) for event in events] for events in found]

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        events, captions = self.retrieval.coefficients.shape
        kind = "clip" if task == "clip_captioning" else "event"
        description = f"one of {counted(captions, 'caption')}, by ridge regression on {counted(events, kind)}"
        if task == "dense_captioning":
            description += f", for {self.spans.summary('detection')['description']}"
        fit = {"captions": captions, "events": events, "shrinkage": self.retrieval.shrinkage}
        return fit | {"description": description}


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
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask, fitted: Fitted) -> Self:
        neighbours = fitted.get(NearestNeighbours.name)
        if not isinstance(neighbours, NearestNeighbours):
            neighbours = None if task == "detection" else NearestNeighbours.fit(examples, task, fitted)
        truth: dict[str, Video] = {}
        found: list[Predictions] = [{} for _ in _PENALTIES]
        for video, features in _sample(examples, most_videos=200, most_values=50_000_000):
            name = str(len(truth))  # not the video's id, since a video may be here once for each annotator
            truth[name] = video
            for predictions, spans in zip(found, segmentations(features, _PENALTIES), strict=True):
                predictions[name] = _as_events(spans, video, len(features))
        references, everything = References([truth]), np.ones(len(truth))
        f1 = [detection_tallies(line_up(references, each))["f1"].score(everything) for each in found]
        return cls(_PENALTIES[int(np.argmax(f1))], len(truth), neighbours)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        found = []
        for example in examples:
            features = example.features()
            found.append(_as_events(change_points(features, self.penalty), example.video, len(features)))
        return self.neighbours.caption(examples, found) if self.neighbours else found

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        description = f"penalty {self.penalty:g}, the best on {counted(self.videos, 'video')}"
        description += ", with the nearest neighbours' captions" if self.neighbours else ""
        return {"penalty": self.penalty, "videos": self.videos, "description": description}


RIVALS: list[type[Rival]] = [BlindBaseline, NearestNeighbours, ChangePoints]


@dataclass(frozen=True)
class RivalRun:
    """A rival's answers for all the reference videos."""

    source: FittedOn
    fits: list[Rival]  # one for each fold
    predictions: Predictions


def run_rivals(data: RivalData) -> tuple[dict[str, RivalRun], dict[str, str]]:
    """Fit and run each rival for the task. Also returns the reason for each one that could not be run."""
    runs, absent = dict[str, RivalRun](), {}
    for rival in RIVALS:
        if data.task in rival.tasks:
            try:
                runs[rival.name] = _run(rival, data, runs)
            except EventcapError as reason:  # the predictions' own scores are valid without this rival
                absent[rival.name] = str(reason)
    return runs, absent


def _run(rival: type[Rival], data: RivalData, earlier: Mapping[str, RivalRun]) -> RivalRun:
    source, folds = data.folds_with_features() if rival.reads_features else data.folds()
    run = RivalRun(source, [], {})
    for number, fold in enumerate(folds):
        fitted = {name: each.fits[number] for name, each in earlier.items() if each.fits[0].reads_features}
        run.fits.append(fit := rival.fit(fold.train, data.task, fitted))
        remaining = iter(fold.test)
        while batch := list(islice(remaining, _VIDEOS_A_BATCH)):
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


def _as_events(segments: Sequence[Span], video: Video, rows: int) -> list[Prediction]:
    return [Prediction(*to_seconds(span, video.duration, rows), "") for span in segments]
