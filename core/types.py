"""The types of annotations and predictions, whatever file they came from. Times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

AnyPath = str | PathLike[str]
Precision = Literal["float32", "bf16", "fp16"]
InferencePrecision = Literal["auto", "float32", "bf16"]


@dataclass(frozen=True)
class Event:
    start: float
    end: float
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Video:
    """A video as one annotation file describes it. A clip has a single event, over its whole length."""

    id: str
    duration: float
    events: tuple[Event, ...]
    clip: bool = False


@dataclass(frozen=True)
class Prediction:
    start: float
    end: float
    sentence: str
    confidence: float = 1.0


@dataclass(frozen=True)
class Extraction:
    """How `extract` computed features, so that a model can compute the same from a new video."""

    backbone: str
    frame_rate: float  # rows a second
    preprocessing: dict[str, Any]


@dataclass(frozen=True)
class FeatureSpace:
    """The extractor that features came from. Equal widths alone don't make features interchangeable."""

    name: str
    width: int
    extraction: Extraction | None = field(default=None, compare=False)  # None for features made elsewhere
    uses_speech: bool = False  # whether the last columns encode the speech; see datasets/speech/features.py
    transcriber: str | None = field(default=None, compare=False)  # the Whisper model that `extract` used

    def __str__(self) -> str:
        return f"'{self.name}' (width {self.width})"


Annotations = dict[str, Video]  # one annotation file, by video id
Predictions = dict[str, list[Prediction]]  # by video id


def as_paths(paths: AnyPath | Sequence[AnyPath]) -> list[Path]:
    """Turn one path or several into a list, since public functions accept either."""
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
