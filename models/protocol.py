"""What the rest of eventcap asks of a trained model, whatever its method, and the videos that it is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import torch

from eventcap.core.errors import EventcapError
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import Features, Seconds
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.files import ModelConfig, TrainingSet

Ability = Literal["detect", "caption", "localise"]


@dataclass(frozen=True)
class VideoInput:
    features: Features
    duration: float
    spans: Sequence[Seconds] | None = None  # the events to describe; None detects them
    clip: bool = False  # a trimmed clip is one event, so it needs no detection
    numbers: Sequence[int] | None = None  # each span's place in its sequence; by default, as they start

    @property
    def given_spans(self) -> Sequence[Seconds] | None:
        return [(0.0, self.duration)] if self.clip and self.spans is None else self.spans

    @property
    def span_numbers(self) -> Sequence[int]:
        return self.numbers or places_by_start(self.given_spans or ())


class TrainedModel(Protocol):
    """To add a method, subclass this in a folder of its own, and list the class in `models/folder.py`."""

    method: ClassVar[str]  # its name in a model folder's config.json
    title: ClassVar[str]  # its name in messages, such as "a UEDVC model"
    trained_on: tuple[TrainingSet, ...] = ()
    training_duration: float = math.inf  # the seconds that 95% of the training videos stay under
    preset: str | None = None

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        """The kinds of features that it reads, the main one first."""

    @property
    def abilities(self) -> frozenset[Ability]:
        """There are none if the model is only a start for further training."""

    @property
    def usage(self) -> str:
        """A sentence that says what to do with the model, for a user who has put it to another use."""

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        """Each video's events: its given spans in their order, or else those detected, by their starts."""
        raise EventcapError(f"This is {self.title} that cannot predict. {self.usage}")

    def localise(
        self, videos: Sequence[VideoInput], texts: Sequence[Sequence[str]]
    ) -> list[list[Prediction]]:
        """Where each video shows each of its sentences."""
        raise EventcapError(f"This is {self.title}, which cannot find a sentence.")

    def knows_a_word(self, sentence: str) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        """What `inspect` shows, in values that JSON can hold."""

    def save(self, folder: Path) -> ModelConfig:
        """Write the weights and words into an empty folder. Returns the content for its config.json."""

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        """The model in a folder whose config.json holds `config`, and whose checksums have been verified."""


def places_by_start(spans: Sequence[Seconds]) -> list[int]:
    """The place that each span has when they are sorted by their starts."""
    by_start = sorted(range(len(spans)), key=lambda place: spans[place][0])
    return [by_start.index(place) for place in range(len(spans))]
