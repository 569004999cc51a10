"""`Captioner`: a trained model that is called on a video."""

import math
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, Prediction
from eventcap.datasets.frames import Features
from eventcap.inference.loaded_model import LoadedModel
from eventcap.video.io import samples_before


class Captioner:
    """Finds and describes the events of a video.

    captioner = Captioner.load("run/model")
    events = captioner("holiday.mp4")
    """

    def __init__(self, model: LoadedModel) -> None:
        if not isinstance(model, LoadedModel):
            raise TypeError("Make a Captioner with Captioner.load(MODEL).")
        self._model = model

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
        return cls(LoadedModel(model, backbone, beam_size, windows))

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
        self._model.check_request(span, clip)
        return self._model.events(*self._read(video, duration), span, clip)

    def find(
        self, video: AnyPath | NDArray[Any], sentence: str, *, duration: float | None = None
    ) -> Prediction:
        """Where the video best shows the sentence. It needs a model from `eventcap weakly`.

        There is always an answer, so judge it by its confidence. `video` and `duration` are as in a call.
        """
        self._model.check_sentence(sentence)
        return self._model.find(*self._read(video, duration), sentence)

    def _read(self, video: AnyPath | NDArray[Any], duration: float | None) -> tuple[Features, float]:
        if isinstance(video, str | PathLike):
            if duration is not None:
                raise EventcapError("A video file has its own duration. Give one only with an array.")
            features, duration = self._model.extractor.from_file(Path(video))
        elif duration is None or not 0 < duration < math.inf:
            raise EventcapError(f"An array needs a duration in seconds, above 0, not {duration}.")
        elif (array := np.asarray(video)).size and array.shape[3:] == (3,) and array.dtype == np.uint8:
            features = self._embed(array, duration)
        else:
            features = self._checked(array)
        return features, duration

    def _embed(self, frames: NDArray[np.uint8], duration: float) -> Features:
        """Take the frames that would be taken from a file."""
        rate = self._model.extractor.extraction.frame_rate
        times = (np.arange(max(samples_before(duration, rate), 1)) + 0.5) / rate
        on_show = np.minimum(times / duration * len(frames) + 1e-6, len(frames) - 1).astype(int)
        return self._model.extractor.from_pictures(Image.fromarray(frames[number]) for number in on_show)

    def _checked(self, features: NDArray[Any]) -> Features:
        space = self._model.feature_space
        if not features.size or features.shape[1:] != (space.width,) or features.dtype.kind not in "fiu":
            raise EventcapError(
                f"{self._model.name} takes features from {space} as (rows, {space.width}), or uint8 frames "
                f"as (frames, height, width, 3), not {features.dtype} of shape {features.shape}."
            )
        if not np.isfinite(features).all():
            raise EventcapError("The features hold NaN or infinite values. Extract them again.")
        return features
