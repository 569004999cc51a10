"""Models that an installed package adds, through an entry point in the group `eventcap.models`.

A model folder holds only the entry point's name, so it can never choose what is imported.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, JsonValue, PositiveInt
from torch import Tensor, nn

from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.tensors import Standardizing, Tensors
from eventcap.core.types import Event, FeatureSpace, Prediction
from eventcap.datasets.frames import Seconds, to_frames
from eventcap.datasets.speech.features import without_speech
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.files import ModelConfig, TrainingSet, count_parameters, read_weights, write_weights
from eventcap.models.protocol import Ability, TrainedModel, VideoInput
from eventcap.training.task import StateOf

GROUP = "eventcap.models"
SPARE_VALUES = 2**27  # room for tensors that a package's network makes and does not store, such as masks


@dataclass(frozen=True)
class Sample(Tensors):
    """A video, as a user's network is given it. In prediction, the id and the events are empty."""

    id: str
    features: Tensor  # (frames, width) in float32, on the network's device
    duration: float  # in seconds, over which the frames are spread evenly
    events: tuple[Event, ...]  # each with its start, end and captions


class Network(nn.Module):
    """A network that `run_task` trains and eventcap's commands predict with. Subclass it in a package."""

    method: ClassVar[str]  # the name of the subclass's entry point
    abilities: ClassVar[Collection[Ability]] = ("detect", "caption")

    def __init__(self, **settings: Any) -> None:
        """Pass on the subclass's own arguments. They are stored as JSON, to build it again on loading."""
        super().__init__()
        self.settings = settings

    def predict(self, video: Sample, spans: Sequence[Seconds] | None) -> Sequence[Prediction]:
        """Describe each of `spans`, in their order. If they are None, find the events too."""
        raise EventcapError(f"{type(self).__name__} has no `predict` method. Give it one.")


class _Config(ModelConfig):
    settings: dict[str, JsonValue]
    feature_spaces: Annotated[list[FeatureSpace], Field(min_length=1)]
    max_frames: PositiveInt


@dataclass
class PluginModel(TrainedModel):
    title = "an installed package's model"
    usage = "Only eventcap.run_task can train it."

    network: Network
    spaces: tuple[FeatureSpace, ...]
    moments: nn.ModuleList  # a `Standardizing` for each space, which only keeps its training statistics
    max_frames: int
    trained_on: tuple[TrainingSet, ...] = ()

    @property
    def method(self) -> str:  # type: ignore[override]
        return self.network.method

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        return self.spaces

    @property
    def abilities(self) -> frozenset[Ability]:
        return frozenset(self.network.abilities) & {"detect", "caption"}

    def standardizer(self, space: FeatureSpace) -> Standardizing:
        return self.moments[[without_speech(each) for each in self.spaces].index(space)]  # type: ignore[return-value]

    @torch.no_grad()
    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        if settings.beam_size or settings.samples:
            raise EventcapError(
                f"'{self.method}' decodes in its own way. Leave out --beam-size and --samples."
            )
        return [self._events(video) for video in videos]

    def _events(self, video: VideoInput) -> list[Prediction]:
        frames, spans = torch.tensor(to_frames(video.features, self.max_frames)), video.given_spans
        sample = Sample("", frames, video.duration, ()).to(next(self.network.parameters()).device)
        events = [
            Prediction(float(event.start), float(event.end), event.sentence, float(event.confidence))
            for event in (self.network.predict(sample, spans) if spans is None or spans else ())
        ]
        returned = f"{type(self.network).__name__}.predict returned"
        if spans is not None and len(events) != len(spans):
            raise EventcapError(
                f"{returned} {counted(len(events), 'event')} for {counted(len(spans), 'span')}."
            )
        for event in events:
            timed = spans is not None or 0 <= event.start < min(event.end, video.duration)
            if not (timed and isinstance(event.sentence, str) and math.isfinite(event.confidence)):
                raise EventcapError(
                    f"{returned} {event!r:.200}. An event needs a span that starts within the video's "
                    f"{video.duration:g} seconds, a string as its sentence, and a finite confidence."
                )
        return sorted(events, key=lambda event: event.start) if spans is None else events

    def describe(self) -> dict[str, Any]:
        return {"parameters": count_parameters(self.network), "settings": self.network.settings}

    def config(self) -> _Config:
        fields = {"feature_spaces": list(self.spaces), "max_frames": self.max_frames}
        fields |= {"method": self.method, "settings": self.network.settings}
        return _Config.parse(fields, type(self.network).__name__)

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        write_weights(self.network, folder / "network", state_of)
        write_weights(self.moments, folder / "features", state_of)
        return self.config()

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        if config.keys() <= ModelConfig.model_fields.keys():
            raise EventcapError(
                f"{folder} holds only the weights of a plain torch module, {config['method']!r:.60}. To use "
                "such a network here, subclass eventcap.Network, as docs/architecture.md shows."
            )
        entry = find_entry_point(config["method"], str(folder))
        stored = _Config.parse(config, folder / CONFIG_FILE)
        network = read_weights(
            lambda: build_network(entry, stored.settings), folder / "network", SPARE_VALUES
        )
        spaces = tuple(stored.feature_spaces)
        moments = read_weights(
            lambda: nn.ModuleList(Standardizing(s.width) for s in spaces), folder / "features"
        )
        return cls(network.to(device), spaces, moments, stored.max_frames)


def find_entry_point(method: str, user: str) -> EntryPoint:
    """The one installed entry point of that name. `user` is what needs it, for messages."""
    found = list(entry_points(group=GROUP, name=method))
    if len(found) == 1:
        return found[0]
    if found:
        packages = name_some(sorted(entry.dist.name for entry in found if entry.dist))
        raise EventcapError(f"The packages {packages} all add the method {method!r:.60}. Keep only one.")
    raise EventcapError(
        f"{user} has the method {method!r:.60}, which neither eventcap nor an installed package provides. "
        f"Install the package that has an entry point of this name in the group {GROUP}."
    )


def build_network(entry: EntryPoint, settings: dict[str, Any]) -> Network:
    try:
        kind = entry.load()
        if not (issubclass(kind, Network) and kind.method == entry.name):
            raise TypeError(f"it should be a subclass of eventcap.Network whose `method` is '{entry.name}'")
        return kind(**settings)
    except Exception as error:  # the package's own code may raise anything
        raise EventcapError(
            f"Cannot build {entry.value}, the network of the method '{entry.name}': {error}. "
            "Repair its package, install the version that trained the model, or copy the model again."
        ) from error
