"""The requests and answers of a registered model. A request holds data, never a path or a URL.

The script inside each registered version imports `Video`, `Captions` and `ServedModel` from this module. An
old version's script may run against today's eventcap, so these names must stay here.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import Features, Seconds
from eventcap.datasets.speech.features import NO_FEATURES, blank_rows
from eventcap.datasets.speech.phrases import as_speech, spoken_words
from eventcap.inference.predictor import Predictor
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_model
from eventcap.models.protocol import VideoInput

_EXAMPLE_ROWS = 4


class Phrase(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    start: float
    end: float
    text: str


class Video(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # (rows, width), spread evenly over the duration. Only a model that reads speech alone needs none.
    features: list[list[float]] | None = None
    duration: Annotated[float, Field(gt=0)]
    clip: bool | None = None  # describe the video whole, as `predict --clip`
    spans: list[list[float]] | None = None  # describe these spans, as `predict --given-events`
    windows: bool | None = None  # whether a long video goes through windows, as `predict --windows`
    feature_space: str | None = None  # for a model that reads several; by default its main one
    speech: list[Phrase] | None = None  # what is said, which a model that uses speech needs; [] for silence
    accept: list[str] | None = None  # refusals to override, as `predict --accept`

    @field_validator("features", "spans", mode="before")
    @classmethod
    def _from_array(cls, value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray) else value


class Event(BaseModel):
    """An event, with the same fields as in a predictions file."""

    sentence: str
    timestamp: list[float]
    confidence: float


class Captions(BaseModel):
    events: list[Event]


class ServedModel:
    def __init__(self, folder: Path) -> None:
        self._predictor = Predictor(load_model(folder, default_device()))

    @property
    def answers(self) -> bool:
        """Whether the model can answer requests. One that is only a start for training cannot."""
        return bool(self._predictor.model.abilities)

    @property
    def requirements(self) -> tuple[str, ...]:
        return self._predictor.model.requirements

    def example(self) -> Video:
        predictor = self._predictor
        space = predictor.feature_spaces[0]
        mean, std = predictor.model.training_statistics(space) or (0, 1)
        features = np.random.default_rng(0).normal(mean, std, (_EXAMPLE_ROWS, space.width)).round(5).tolist()
        return Video(
            features=features if space.width else None,
            duration=10,
            clip=predictor.model.abilities == {"caption"} or None,
            speech=[Phrase(start=1, end=4, text="Now add the onions.")] if predictor.uses_speech else None,
        )

    def __call__(self, videos: list[Video]) -> list[Captions]:
        model = self._predictor.model
        batches: dict[tuple[FeatureSpace, bool | None], dict[int, VideoInput]] = {}
        for number, video in enumerate(videos):
            try:
                space = _space(self._predictor, video)
                with accepting(cast(list[Case], video.accept or [])):
                    checked = _checked(Predictor(model), video, space)
                batches.setdefault((space, video.windows), {})[number] = checked
            except EventcapError as error:
                raise EventcapError(f"Video {number} of the request: {error}") from None
        found: dict[int, list[Prediction]] = {}
        for (space, windows), inputs in batches.items():
            predictor = Predictor(model, DecodingSettings(windows=windows, precision="auto"))
            found |= dict(zip(inputs, predictor.predict(list(inputs.values()), space), strict=True))
        return [Captions(events=list(map(_event, found[number]))) for number in range(len(videos))]


def _event(found: Prediction) -> Event:
    return Event(sentence=found.sentence, timestamp=[found.start, found.end], confidence=found.confidence)


def _space(predictor: Predictor, video: Video) -> FeatureSpace:
    known, name = predictor.feature_spaces, video.feature_space
    if video.features is None and NO_FEATURES in known:
        return NO_FEATURES
    if (space := next((each for each in known if name in (None, each.name)), None)) is None:
        raise EventcapError(f"the model reads {name_some(map(str, known))}, not {name!r:.60}.")
    return space


def _checked(predictor: Predictor, video: Video, space: FeatureSpace) -> VideoInput:
    if video.clip and video.spans is not None:
        raise EventcapError('a clip is described whole. Give either "spans" or "clip".')
    given = video.clip or video.spans is not None
    predictor.require("caption" if given else "detect", instead='Give "spans", or "clip": true')
    spans = None if video.spans is None else [_span(each, video.duration) for each in video.spans]
    if video.speech and not predictor.uses_speech:
        raise EventcapError('the model was trained without speech. Leave out "speech".')
    if video.speech is None and space == NO_FEATURES:
        raise EventcapError('there is nothing to describe. Give "speech".')
    predictor.check_speech(video.speech is not None, "it", 'Give "speech", which is [] for silence.')
    phrases = [(phrase.start, phrase.end, phrase.text) for phrase in video.speech or ()]
    if backwards := [phrase for phrase in phrases if phrase[1] < phrase[0]]:
        raise EventcapError(f"a phrase should not end before it starts, as {backwards[0]!r:.60} does.")
    features = _features(video.features, space) if space.width else blank_rows(video.duration)
    predictor.check_features(features, "the video", replace(space, extraction=None))
    speech = as_speech((start, end, spoken_words(text)) for start, end, text in phrases)
    return VideoInput(features, video.duration, spans, bool(video.clip), speech=speech)


def _span(times: list[float], duration: float) -> Seconds:
    if len(times) != 2 or not 0 <= times[0] < min(times[1], duration):
        raise EventcapError(f"a span should be [start, end] and begin within the video, not {times!r:.60}.")
    return times[0], times[1]


def _features(rows: list[list[float]] | None, space: FeatureSpace) -> Features:
    if not rows or any(len(row) != space.width for row in rows):
        raise EventcapError(
            f"the features should be from {space}: one or more rows of {space.width} numbers."
        )
    # Shards hold float16, so the same rounding gives the same captions as `predict`.
    with np.errstate(over="ignore"):
        features = np.array(rows).astype(np.float16)
    if not np.isfinite(features).all():
        raise EventcapError("the features are too large for float16. Scale them as those of training were.")
    return features
