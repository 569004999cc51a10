"""The requests and answers of a registered model. A request holds data, never a path or a URL.

The script inside each registered version imports `Video`, `Captions` and `ServedModel` from this module. An
old version's script may run against today's eventcap, so these names must stay here.
"""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, cast

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, field_validator

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import Features, Seconds
from eventcap.datasets.speech.features import NO_FEATURES, blank_rows
from eventcap.datasets.speech.phrases import Speech, as_speech, spoken_words
from eventcap.inference.predictor import Predictor
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.describer.model import Describer
from eventcap.models.folder import load_model
from eventcap.models.hub import DEFAULT_TRANSCRIBER
from eventcap.models.protocol import VideoInput

if TYPE_CHECKING:
    from eventcap.inference.pipeline import Pipeline

MOST_MEGABYTES, MOST_HOURS = 100, 3  # of one video file
_EXAMPLE_ROWS = 4
_FOR_VIDEO_FILES = ("av", "huggingface_hub", "jinja2", "transformers")


class Phrase(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    start: float
    end: float
    text: str


class Video(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    video: str | None = None  # a video file's bytes in base64, in place of `features` and `duration`
    # (rows, width), spread evenly over the duration. Only a model that reads speech alone needs none.
    features: list[list[float]] | None = None
    duration: Annotated[float | None, Field(gt=0)] = None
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

    @field_validator("video", mode="before")
    @classmethod
    def _from_bytes(cls, value: object) -> object:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else value


class Event(BaseModel):
    """An event, with the same fields as in a predictions file."""

    sentence: str
    timestamp: list[float]
    confidence: float


class Captions(BaseModel):
    events: list[Event]


class ServedModel:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._predictor = Predictor(load_model(folder, default_device()), DecodingSettings(precision="auto"))
        self._needs_files = isinstance(self._predictor.model, Describer)
        self._reads_files = bool(self._predictor.feature_spaces[0].extraction)

    @property
    def answers(self) -> bool:
        """Whether the model can answer requests. One that is only a start for training cannot."""
        return bool(self._predictor.model.abilities)

    @property
    def requirements(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._predictor.model.requirements + _FOR_VIDEO_FILES * self._reads_files))

    def example(self) -> Video:
        if self._needs_files:
            from eventcap.video.io import encode_mp4

            return Video(video=base64.b64encode(encode_mp4([Image.new("RGB", (64, 64), "blue")], 1)).decode())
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
        found: dict[int, list[Prediction]] = {}
        with TemporaryDirectory() as scratch:
            for number, video in enumerate(videos):
                with _explained(number, Path(scratch)), accepting(cast(list[Case], video.accept or [])):
                    predictor, space = Predictor(model), _space(self._predictor, video)
                    if video.video is None and not self._needs_files:
                        checked = _with_spans(predictor, video, _from_features(predictor, video, space))
                        batches.setdefault((space, video.windows), {})[number] = checked
                    else:
                        found[number] = self._caption_file(video, Path(scratch, "video"))
        for (space, windows), inputs in batches.items():
            found |= dict(zip(inputs, self._with(windows).predict(list(inputs.values()), space), strict=True))
        return [Captions(events=list(map(_event, found[number]))) for number in range(len(videos))]

    def _with(self, windows: bool | None) -> Predictor:
        if self._needs_files:  # a describer has no windows, and would load its weights again for new settings
            return self._predictor
        return Predictor(self._predictor.model, DecodingSettings(windows=windows, precision="auto"))

    def _caption_file(self, video: Video, file: Path) -> list[Prediction]:
        if not self._reads_files:
            raise EventcapError('the model does not know how its features are made. Give "features".')
        if video.video is None or video.features or video.duration or video.feature_space:
            raise EventcapError('give "video" without "features", "duration" and "feature_space".')
        _store(video.video, file)
        read = self._pipeline.read_file(file, speech=_speech(self._predictor, video))
        return self._with(video.windows).predict([_with_spans(self._predictor, video, read)])[0]

    @cached_property
    def _pipeline(self) -> "Pipeline":
        from eventcap.inference.pipeline import Pipeline  # a model of features is served without PyAV

        whisper = self._predictor.feature_spaces[0].transcriber or DEFAULT_TRANSCRIBER
        return Pipeline(
            self._predictor, self._folder, transcriber=whisper if self._predictor.uses_speech else None
        )


@contextmanager
def _explained(number: int, scratch: Path) -> Iterator[None]:
    """Say which video an error is about, and keep the server's paths out of it."""
    try:
        yield
    except EventcapError as error:
        cause = str(error).replace(str(scratch / "video"), "that was sent")
        raise EventcapError(f"Video {number} of the request: {cause}") from None


def _store(encoded: str, file: Path) -> None:
    from eventcap.video.io import opened

    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise EventcapError(
            '"video" should be a file\'s bytes in base64, never a path or an address.'
        ) from None
    if len(content) > MOST_MEGABYTES * 10**6:
        raise EventcapError(
            f"the file has over {MOST_MEGABYTES} MB. Send it in parts, or at a lower quality."
        )
    file.write_bytes(content)
    with opened(file) as (container, _):
        if (container.duration or 0) > MOST_HOURS * 3600 * 10**6:  # in microseconds
            raise EventcapError(f"it lasts over {MOST_HOURS} hours. Send it in parts.")


def _event(found: Prediction) -> Event:
    return Event(sentence=found.sentence, timestamp=[found.start, found.end], confidence=found.confidence)


def _space(predictor: Predictor, video: Video) -> FeatureSpace:
    known, name = predictor.feature_spaces, video.feature_space
    if video.features is None and NO_FEATURES in known:
        return NO_FEATURES
    if (space := next((each for each in known if name in (None, each.name)), None)) is None:
        raise EventcapError(f"the model reads {name_some(map(str, known))}, not {name!r:.60}.")
    return space


def _from_features(predictor: Predictor, video: Video, space: FeatureSpace) -> VideoInput:
    if video.duration is None:
        raise EventcapError('give its "duration" in seconds.')
    if (speech := _speech(predictor, video)) is None and space == NO_FEATURES:
        raise EventcapError('there is nothing to describe. Give "speech".')
    predictor.check_speech(speech is not None, "it", 'Give "speech", which is [] for silence.')
    features = _features(video.features, space) if space.width else blank_rows(video.duration)
    predictor.check_features(features, "the video", replace(space, extraction=None))
    return VideoInput(features, video.duration, speech=speech or ())


def _with_spans(predictor: Predictor, video: Video, read: VideoInput) -> VideoInput:
    if video.clip and video.spans is not None:
        raise EventcapError('a clip is described whole. Give either "spans" or "clip".')
    given = video.clip or video.spans is not None
    predictor.require("caption" if given else "detect", instead='Give "spans", or "clip": true')
    spans = None if video.spans is None else [_span(each, read.duration) for each in video.spans]
    return replace(read, spans=spans, clip=bool(video.clip))


def _speech(predictor: Predictor, video: Video) -> Speech | None:
    if video.speech is None:
        return None
    if video.speech and not predictor.uses_speech:
        raise EventcapError('the model was trained without speech. Leave out "speech".')
    phrases = [(phrase.start, phrase.end, phrase.text) for phrase in video.speech]
    if backwards := [phrase for phrase in phrases if phrase[1] < phrase[0]]:
        raise EventcapError(f"a phrase should not end before it starts, as {backwards[0]!r:.60} does.")
    return as_speech((start, end, spoken_words(text)) for start, end, text in phrases)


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
