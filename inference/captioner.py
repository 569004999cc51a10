"""`Captioner`: a trained model that is called on a video."""

import math
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, Prediction
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features, Seconds
from eventcap.inference.predictor import Predictor
from eventcap.models.protocol import VideoInput
from eventcap.video.backbone import Extractor
from eventcap.video.io import samples_before

_ROUNDING = 0.5  # seconds by which a span may pass the end of its video


class Captioner:
    """Finds and describes the events of a video.

    captioner = Captioner.load("run/model")
    events = captioner("holiday.mp4")
    """

    def __init__(self, model: Predictor, backbone: AnyPath | None = None) -> None:
        if not isinstance(model, Predictor):
            raise TypeError("Make a Captioner with Captioner.load(MODEL).")
        model.require("caption")
        self._predictor, self._backbone = model, backbone

    @classmethod
    def load(
        cls,
        model: AnyPath,
        *,
        backbone: AnyPath | None = None,
        beam_size: int | None = None,
        windows: bool | None = None,
    ) -> Self:
        """Load a model folder, a run folder or an address, onto the GPU if there is one.

        The model's own backbone is loaded for the first video. `backbone` names a copy of it elsewhere.
        `windows` says whether a long video goes through overlapping windows.
        """
        return cls(Predictor.load(model, beam_size=beam_size, windows=windows), backbone)

    def __call__(
        self,
        video: AnyPath | NDArray[Any],
        *,
        duration: float | None = None,
        span: tuple[float, float] | None = None,
        clip: bool = False,
    ) -> list[Prediction]:
        """The events, in order of their starts. There may be none.

        Args:
            video: A video file, an array of features (rows, width), or an array of RGB frames
                (frames, height, width, 3) in uint8. Rows and frames are spread evenly over the duration.
            duration: The seconds that an array covers.
            span: The start and end of one event to describe, in place of detecting events.
            clip: The video is trimmed, and is described as one event.
        """
        check_request(self._predictor, span, clip)
        features, duration = self._read(video, duration)
        if span is not None and (span[0] >= duration or span[1] > duration + _ROUNDING):
            raise EventcapError(
                f"--span {span[0]:g} {span[1]:g} goes past the video's {duration:.2f} seconds."
            )
        spans = None if span is None else [(float(span[0]), float(span[1]))]
        return self._predictor.predict([VideoInput(features, duration, spans, clip)])[0]

    def find(
        self, video: AnyPath | NDArray[Any], sentence: str, *, duration: float | None = None
    ) -> Prediction:
        """Where the video best shows the sentence. It needs a model from `eventcap weakly`.

        There is always an answer, so judge it by its confidence. `video` and `duration` are as in a call.
        """
        predictor = self._predictor
        predictor.require("localise")
        if not predictor.model.knows_a_word(sentence):
            raise EventcapError(
                f"{predictor.name} knows no word of {sentence!r:.60}. Use its captions' words."
            )
        return predictor.localise([VideoInput(*self._read(video, duration))], [[sentence]])[0][0]

    @cached_property
    def _extractor(self) -> Extractor:
        return load_extractor(self._predictor, self._backbone)

    def _read(self, video: AnyPath | NDArray[Any], duration: float | None) -> tuple[Features, float]:
        if isinstance(video, str | PathLike):
            if duration is not None:
                raise EventcapError("A video file has its own duration. Give one only with an array.")
            features, duration = self._extractor.from_file(Path(video))
        elif duration is None or not 0 < duration < math.inf:
            raise EventcapError(f"An array needs a duration in seconds, above 0, not {duration}.")
        elif (array := np.asarray(video)).size and array.shape[3:] == (3,) and array.dtype == np.uint8:
            features = self._embed(array, duration)
        else:
            features = self._checked(array)
        return features, duration

    def _embed(self, frames: NDArray[np.uint8], duration: float) -> Features:
        """Take the frames that would be taken from a file."""
        rate = self._extractor.extraction.frame_rate
        times = (np.arange(max(samples_before(duration, rate), 1)) + 0.5) / rate
        on_show = np.minimum(times / duration * len(frames) + 1e-6, len(frames) - 1).astype(int)
        return self._extractor.from_pictures(Image.fromarray(frames[number]) for number in on_show)

    def _checked(self, features: NDArray[Any]) -> Features:
        space = self._predictor.model.feature_spaces[0]
        if not features.size or features.shape[1:] != (space.width,) or features.dtype.kind not in "fiu":
            raise EventcapError(
                f"{self._predictor.name} takes features from {space} as (rows, {space.width}), or uint8 "
                f"frames as (frames, height, width, 3), not {features.dtype} of shape {features.shape}."
            )
        if not np.isfinite(features).all():
            raise EventcapError("The features hold NaN or infinite values. Extract them again.")
        return features


def check_request(predictor: Predictor, span: Seconds | None, clip: bool) -> None:
    if span is not None and clip:
        raise EventcapError("A clip is described whole. Give either --span or --clip.")
    if span is not None and not 0 <= span[0] < span[1]:
        raise EventcapError(f"--span {span[0]:g} {span[1]:g} should start at 0 or later, and then end.")
    if span is None and not clip:
        predictor.require("detect", instead="Pass --clip for a trimmed video, or --span START END")


def load_extractor(predictor: Predictor, backbone: AnyPath | None) -> Extractor:
    """What computes the model's features from a video. `backbone` names a copy of its backbone."""
    space = predictor.model.feature_spaces[0]
    if (wanted := space.extraction) is None:
        raise EventcapError(
            f"{predictor.name} was trained on features from {space}, which eventcap cannot compute from "
            "video. Give it a file of such features, or train on those of eventcap extract."
        )
    source = str(backbone or wanted.backbone)
    revision = wanted.preprocessing.get("revision") if source == wanted.backbone else None
    extractor = Extractor(source, wanted.frame_rate, revision=revision)
    if space_name(extractor.extraction) != space_name(wanted):
        raise EventcapError(
            f"The backbone {source} differs in its weights or preprocessing from the {wanted.backbone} "
            f"that {predictor.name} was trained with. Give --backbone a copy of that one."
        )
    return extractor
