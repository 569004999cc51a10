"""What a registered model takes and gives. A request holds numbers alone, so it can name nothing to read."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import Features, Seconds
from eventcap.inference.predictor import Predictor
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import ConceptConfig, load_any_model, load_concept_model, read_any_config
from eventcap.models.model import ConceptModel, Model, WeakModel
from eventcap.models.protocol import VideoInput

_EXAMPLE_ROWS = 4


class Video(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    features: list[list[float]]  # (rows, width), spread evenly over the duration
    duration: Annotated[float, Field(gt=0)]
    clip: bool | None = None  # describe it whole, as `predict --clip`
    spans: list[list[float]] | None = None  # describe these, as `predict --given-events`
    windows: bool | None = None  # whether a long video goes through windows, as `predict --windows`
    feature_space: str | None = None  # for a model that reads several; by default its main one

    @field_validator("features", "spans", mode="before")
    @classmethod
    def _from_array(cls, value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray) else value


class Event(BaseModel):
    """As in a predictions file."""

    sentence: str
    timestamp: list[float]
    confidence: float


class Captions(BaseModel):
    events: list[Event]


class ServedModel:
    def __init__(self, folder: Path) -> None:
        concepts = isinstance(read_any_config(folder), ConceptConfig)
        self._model = load_concept_model(folder) if concepts else load_any_model(folder, default_device())

    @property
    def refusal(self) -> str | None:
        """Why it answers no request, if it is only a start for training."""
        if isinstance(self._model, ConceptModel):
            return "This is a concept model, which cannot caption. Train with it as --concept-model."
        if self._model.detector is None and self._model.captioner is None:
            return "This model is only pretrained, and cannot caption. Fine-tune from it with --init."
        return None

    def example(self) -> Video:
        width = self._model.feature_space.width
        features = np.random.default_rng(0).standard_normal((_EXAMPLE_ROWS, width)).round(2).tolist()
        only_captions = isinstance(self._model, Model) and not self.refusal and not self._model.detector
        return Video(features=features, duration=10, clip=only_captions or None)

    def __call__(self, videos: list[Video]) -> list[Captions]:
        if refusal := self.refusal:
            raise EventcapError(refusal)
        model = self._model
        assert not isinstance(model, ConceptModel)
        alike: dict[tuple[FeatureSpace, bool | None], dict[int, VideoInput]] = {}
        for number, video in enumerate(videos):
            try:
                space = _space(model, video.feature_space)
                alike.setdefault((space, video.windows), {})[number] = _checked(model, video, space)
            except EventcapError as error:
                raise EventcapError(f"Video {number} of the request: {error}") from None
        found: dict[int, list[Prediction]] = {}
        for (space, windows), inputs in alike.items():
            predictor = Predictor(model, DecodingSettings(windows=windows))
            found |= dict(zip(inputs, predictor.predict(list(inputs.values()), space), strict=True))
        return [Captions(events=list(map(_event, found[number]))) for number in range(len(videos))]


def _event(found: Prediction) -> Event:
    return Event(sentence=found.sentence, timestamp=[found.start, found.end], confidence=found.confidence)


def _space(model: Model | WeakModel, name: str | None) -> FeatureSpace:
    if name is None:
        return model.feature_space
    known = [model.feature_space]
    if isinstance(model, Model):
        first, *others = (network.feature_spaces for network in model.networks.values())
        known = [space for space in first if all(space in spaces for spaces in others)]
    if (space := next((each for each in known if each.name == name), None)) is None:
        raise EventcapError(f"the model reads {name_some(map(str, known))}, not {name!r:.60}.")
    return space


def _checked(model: Model | WeakModel, video: Video, space: FeatureSpace) -> VideoInput:
    if video.clip and video.spans is not None:
        raise EventcapError('a clip is described whole. Give either "spans" or "clip".')
    if video.clip or video.spans is not None:
        if model.captioner is None:
            raise EventcapError('the model only detects events. Leave out "clip" and "spans".')
    elif model.detector is None:
        raise EventcapError('the model only captions. Give "spans", or "clip": true.')
    spans = None if video.spans is None else [_span(each, video.duration) for each in video.spans]
    return VideoInput(_features(video.features, space), video.duration, spans, bool(video.clip))


def _span(times: list[float], duration: float) -> Seconds:
    if len(times) != 2 or not 0 <= times[0] < min(times[1], duration):
        raise EventcapError(f"a span should be [start, end] and begin within the video, not {times!r:.60}.")
    return times[0], times[1]


def _features(rows: list[list[float]], space: FeatureSpace) -> Features:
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
