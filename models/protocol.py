"""The interface that every kind of model implements, and the form in which it is given a video."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import torch

from eventcap.core.errors import EventcapError
from eventcap.core.tensors import Standardizing
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import Features, Seconds
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.files import ModelConfig, TrainingSet
from eventcap.training.task import StateOf

if TYPE_CHECKING:
    from PIL.Image import Image

Ability = Literal["detect", "caption", "localise"]


@dataclass(frozen=True)
class VideoInput:
    features: Features
    duration: float
    spans: Sequence[Seconds] | None = None  # the events to describe; None detects them
    clip: bool = False  # a trimmed clip is one event, so it needs no detection
    numbers: Sequence[int] | None = None  # each span's position among the events; by default, by start
    # Only a raw video has these two. `pictures` decodes the pictures of some rows, given in rising order.
    pictures: "Callable[[Sequence[int]], Iterable[Image]] | None" = None
    speech: Sequence[Prediction] = ()  # what is said, if it was transcribed

    @property
    def given_spans(self) -> Sequence[Seconds] | None:
        return [(0.0, self.duration)] if self.clip and self.spans is None else self.spans

    @property
    def span_numbers(self) -> Sequence[int]:
        return self.numbers or places_by_start(self.given_spans or ())


class TrainedModel(Protocol):
    """To add a method, subclass this in a folder of its own, and list the class in `models/folder.py`."""

    method: ClassVar[str]  # the method's name in a model folder's config.json
    title: ClassVar[str]  # what messages call the model, such as "a UEDVC model"
    requirements: ClassVar[tuple[str, ...]] = ()  # packages that serving it needs, beyond those of any model
    trained_on: tuple[TrainingSet, ...] = ()
    training_duration: float = math.inf  # the seconds that 95% of the training videos stay under

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        """The kinds of features that the model reads, the main one first."""

    @property
    def abilities(self) -> frozenset[Ability]:
        """What the model can do. A model that is only a start for further training can do nothing."""

    @property
    def usage(self) -> str:
        """A sentence for error messages, which says what the model is good for."""

    @property
    def trained_on_windows(self) -> bool:
        """Whether to read a video in windows if it is much longer than `training_duration`."""
        return True

    def standardizer(self, space: FeatureSpace) -> Standardizing | None:
        """The module that keeps the training statistics of these visual features, if one does."""
        return None

    def training_statistics(self, space: FeatureSpace) -> tuple[Features, Features] | None:
        """The mean and standard deviation of these visual features in training, if they were measured."""
        if not space.width or (module := self.standardizer(space)) is None:
            return None
        mean, std = (each[: space.width].float().cpu().numpy() for each in (module.mean, module.std))
        return (mean, std) if mean.any() or (std != 1).any() else None

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        """Each video's events: the given spans in their order, or else detected ones, sorted by start."""
        raise EventcapError(f"This is {self.title} that cannot predict. {self.usage}")

    def localise(
        self, videos: Sequence[VideoInput], texts: Sequence[Sequence[str]]
    ) -> list[list[Prediction]]:
        """Find where each video shows each of the sentences that `texts` has for it."""
        raise EventcapError(f"This is {self.title}, which cannot find a sentence.")

    def knows_a_word(self, sentence: str) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        """What `inspect` shows, in values that JSON can hold."""

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        """Write the weights and vocabulary into an empty folder. Returns the content for config.json."""

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        """Load the model from a folder whose checksums are verified. `config` is its config.json."""


def places_by_start(spans: Sequence[Seconds]) -> list[int]:
    """Each span's position when the spans are sorted by start."""
    by_start = sorted(range(len(spans)), key=lambda place: spans[place][0])
    return sorted(range(len(spans)), key=by_start.__getitem__)
