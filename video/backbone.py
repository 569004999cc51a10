"""Backbones, which turn a video's pictures into features, and the extractor that applies one to a file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from eventcap.core.errors import EventcapError
from eventcap.core.types import Extraction, InferencePrecision
from eventcap.datasets.frames import Features
from eventcap.models.describer.colours import COLOURS, ColourBackbone
from eventcap.models.describer.thumbnails import THUMBNAILS, ThumbnailBackbone
from eventcap.video.builtin import BuiltinBackbone
from eventcap.video.files import OnProgress
from eventcap.video.io import SampledVideo

BUILTIN = "builtin"
DEFAULT_BACKBONE = "google/siglip-base-patch16-224"


class Backbone(Protocol):
    source: str  # the name or folder that loads the backbone again
    preprocessing: dict[str, Any]  # everything that decides the features, and a hub model's "revision"

    def embed(self, pictures: Iterable[Image]) -> Iterator[Features]:
        """A row for each picture of one video, a batch at a time."""


class Extractor:
    """A backbone at a frame rate. The precision only changes the rounding, so `extraction` leaves it out."""

    def __init__(
        self,
        source: str,
        frame_rate: float,
        batch_size: int = 32,
        revision: str | None = None,
        precision: InferencePrecision = "auto",
    ):
        self._backbone: Backbone
        if source == BUILTIN:
            self._backbone = BuiltinBackbone()
        elif source == COLOURS:
            self._backbone = ColourBackbone()
        elif source == THUMBNAILS:
            self._backbone = ThumbnailBackbone()
        else:
            from eventcap.video.pretrained import PretrainedBackbone  # importing transformers takes seconds

            self._backbone = PretrainedBackbone(source, batch_size, revision, precision)
        self.extraction = Extraction(self._backbone.source, float(frame_rate), self._backbone.preprocessing)

    def from_file(self, path: Path, on_progress: OnProgress | None = None) -> tuple[Features, float]:
        """A video's features and its duration."""
        video = SampledVideo(path, self.extraction.frame_rate)
        return self.from_pictures(video, on_progress), video.duration

    def from_pictures(self, pictures: Iterable[Image], on_progress: OnProgress | None = None) -> Features:
        """The features of pictures that were taken at the frame rate. They are float16, as in shards."""
        # One buffer, since small arrays that outlive each batch's large ones would fragment the heap.
        content, rows = bytearray(), 0
        for batch in self._backbone.embed(pictures):
            if not np.abs(batch).max() <= np.finfo(np.float16).max:
                raise EventcapError(
                    f"The backbone {self.extraction.backbone} gives NaN, or values too large for float16. "
                    "Choose another."
                )
            content += batch.astype(np.float16).tobytes()
            rows += len(batch)
            if on_progress:
                on_progress(rows / self.extraction.frame_rate)
        return np.frombuffer(content, np.float16).reshape(rows, -1)
