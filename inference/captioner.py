"""`Captioner`: a model that is called on a video, and returns its events."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from eventcap.core.errors import EventcapError
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, InferencePrecision, Prediction
from eventcap.datasets.frames import Features
from eventcap.datasets.speech.read import read_phrases
from eventcap.inference.pipeline import Pipeline, check_span
from eventcap.models.describer.model import Describer
from eventcap.models.protocol import VideoInput


class Captioner:
    """Finds and describes the events of a video.

    captioner = Captioner.load()  # or Captioner.load("run/model"), for a model of your own
    events = captioner("holiday.mp4")
    """

    def __init__(self, model: Pipeline, accept: Sequence[Case] = ()) -> None:
        if not isinstance(model, Pipeline):
            raise TypeError("Make a Captioner with Captioner.load(MODEL).")
        self._pipeline, self._accept = model, accept

    @classmethod
    def load(
        cls,
        model: AnyPath | None = None,
        *,
        backbone: AnyPath | None = None,
        beam_size: int | None = None,
        windows: bool | None = None,
        min_confidence: float = 0.0,
        describer: AnyPath | None = None,
        detail: float | None = None,
        prompt: str | None = None,
        language: str | None = None,
        server: str | None = None,
        concurrency: int | None = None,
        speech: bool = False,
        transcriber: AnyPath | None = None,
        spoken_language: str | None = None,
        embedder: AnyPath | None = None,
        precision: InferencePrecision = "auto",
        accept: Sequence[Case] = (),
    ) -> Self:
        """Load a model folder, a run folder or an address, onto the GPU if there is one.

        Without `model`, a pretrained vision-language model describes the events. The keywords are the flags
        of `eventcap caption`. A backbone or a describer is read into memory for the first video.
        """
        return cls(
            Pipeline.load(
                model,
                backbone=backbone,
                describer=describer,
                detail=detail,
                prompt=prompt,
                language=language,
                server=server,
                concurrency=concurrency,
                speech=speech,
                transcriber=transcriber,
                spoken_language=spoken_language,
                embedder=embedder,
                beam_size=beam_size,
                windows=windows,
                min_confidence=min_confidence,
                precision=precision,
            ),
            accept,
        )

    def __call__(
        self,
        video: AnyPath | NDArray[Any],
        *,
        duration: float | None = None,
        span: tuple[float, float] | None = None,
        clip: bool = False,
        speech: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Prediction]:
        """Return the video's events, sorted by start. There may be none.

        Args:
            video: A video file, an array of features (rows, width), or an array of RGB frames
                (frames, height, width, 3) in uint8. Rows and frames are spread evenly over the duration.
            duration: The seconds that an array covers.
            span: The start and end of one event to describe, in place of detecting events.
            clip: The video is trimmed, and is described as one event.
            speech: The transcript, as [{"start": 1.5, "end": 4, "text": "..."}], for a describer or a
                model that uses speech. With such a model, or `speech=True`, a file is otherwise transcribed.
        """
        check_span(span, clip)
        if span is None and not clip:
            self._pipeline.require_detection()
        with accepting(self._accept):
            return self._pipeline.events(self._read(video, duration, speech), span, clip)

    def find(
        self,
        video: AnyPath | NDArray[Any],
        sentence: str,
        *,
        duration: float | None = None,
        speech: Sequence[Mapping[str, Any]] | None = None,
    ) -> Prediction:
        """Find where the video best shows the sentence. This needs a model from `eventcap weakly`.

        There is always an answer, so judge it by its confidence. The other arguments are as in a call.
        """
        predictor = self._pipeline.predictor
        predictor.require("localise")
        if not predictor.model.knows_a_word(sentence):
            raise EventcapError(
                f"{predictor.name} knows no word of {sentence!r:.60}. Use its captions' words."
            )
        with accepting(self._accept):
            return predictor.localise([self._read(video, duration, speech)], [[sentence]])[0][0]

    def _read(self, video: AnyPath | NDArray[Any], duration: float | None, transcript: object) -> VideoInput:
        pipeline, predictor = self._pipeline, self._pipeline.predictor
        if transcript is not None and not (predictor.uses_speech or isinstance(predictor.model, Describer)):
            raise EventcapError(f"{predictor.name} does not read speech. Leave out `speech`.")
        speech = None if transcript is None else read_phrases(transcript, " in `speech`")
        if isinstance(video, str | PathLike):
            if duration is not None:
                raise EventcapError("A video file has its own duration. Give one only with an array.")
            return pipeline.read_file(Path(video), speech=speech)
        if duration is None or not 0 < duration < math.inf:
            raise EventcapError(f"An array needs a duration in seconds, above 0, not {duration}.")
        predictor.check_speech(speech is not None, "an array", "Give `speech`, which is [] for silence.")
        if pipeline.transcriber and speech is None and not predictor.uses_speech:
            raise EventcapError("An array has no sound. Give a video file, or load without speech.")
        if (array := np.asarray(video)).size and array.shape[3:] == (3,) and array.dtype == np.uint8:
            return replace(pipeline.read_frames(array, duration), speech=speech or ())
        features = array if predictor.uses_only_speech else self._checked(array)
        return VideoInput(features, duration, speech=speech or ())

    def _checked(self, features: NDArray[Any]) -> Features:
        predictor = self._pipeline.predictor
        space = predictor.feature_spaces[0]
        if not features.size or features.shape[1:] != (space.width,) or features.dtype.kind not in "fiu":
            raise EventcapError(
                f"{predictor.name} takes features from {space} as (rows, {space.width}), or uint8 "
                f"frames as (frames, height, width, 3), not {features.dtype} of shape {features.shape}."
            )
        if not np.isfinite(features).all():
            raise EventcapError("The features hold NaN or infinite values. Extract them again.")
        predictor.check_features(features, "the array")
        return features
