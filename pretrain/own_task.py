"""A user's own network and losses, as a task of the loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.outputs import new_folder
from eventcap.core.store.contents import model_files
from eventcap.core.tensors import Tensors
from eventcap.core.types import Event
from eventcap.datasets.frames import to_frames
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data
from eventcap.datasets.shards.read import Shards
from eventcap.models.files import ModelConfig, write_weights
from eventcap.models.folder import write_config
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, ForwardPass, ParameterGroup, Task


@dataclass(frozen=True)
class Sample(Tensors):
    """A video, as a network that `run_task` trains is given it."""

    id: str
    features: Tensor  # (frames, width) in float32, on the network's device
    duration: float  # in seconds, over which the frames are spread evenly
    events: tuple[Event, ...]  # each with its start, end and captions


class _Samples(list[Sample]):
    def to(self, device: torch.device) -> Self:
        return type(self)(sample.to(device) for sample in self)

    def pin_memory(self) -> Self:
        return type(self)(sample.pin_memory() for sample in self)


class OwnTask(Task[_Samples]):
    def __init__(
        self,
        module: nn.Module,
        loss_weights: Mapping[str, float],
        learning_rates: Mapping[str, float],
        data: Data,
        settings: LoopSettings,
        max_frames: int,
        seed: int,
    ) -> None:
        if unknown := learning_rates.keys() - dict(module.named_children()).keys():
            raise EventcapError(
                f"learning_rates names {name_some(sorted(unknown))}, which the network lacks."
            )
        self.module, self.loss_weights, self.best_by = module, loss_weights, "loss" if data.val else None
        self._learning_rates, self._data, self._max_frames = learning_rates, data, max_frames
        every_video = BatchKind("own", 1, lambda source: [1] * len(source.shards))
        self._feed = Feed(
            data.train, [every_video], seed=seed, steps=settings.steps, batch_size=settings.batch_size
        )

    def batch(self, step: int, rows: range) -> Batch[_Samples]:
        _, source, draws = self._feed.draw(step, rows)
        batch = self._batch(self._data.train.sources[source].shards, [draw.video for draw in draws])
        return replace(batch, source=self._data.train.logged_name(source))

    def forward(self, inputs: _Samples) -> ForwardPass:
        losses = self.module(inputs)
        if not isinstance(losses, dict) or losses.keys() != self.loss_weights.keys():
            raise EventcapError(
                f"The network should return a dict of the losses {', '.join(self.loss_weights)}."
            )
        return ForwardPass(losses, {})

    def parameter_groups(self) -> list[ParameterGroup]:
        groups: dict[float | None, list[nn.Parameter]] = {}
        for name, weight in self.module.named_parameters():
            groups.setdefault(self._learning_rates.get(name.partition(".")[0]), []).append(weight)
        return [ParameterGroup(weights, rate) for rate, weights in groups.items()]

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[_Samples]]:
        assert self._data.val
        videos = world.share(len(self._data.val))
        for first in range(0, len(videos), size):
            yield self._batch(self._data.val, videos[first : first + size])

    def save_model(self, folder: Path) -> None:
        with new_folder(folder, model_files) as staging:
            write_weights(self.module, staging / "network")
            write_config(ModelConfig(method=type(self.module).__name__), staging)

    def _batch(self, shards: Shards, numbers: Sequence[int]) -> Batch[_Samples]:
        samples = _Samples()
        for number in numbers:
            video, frames = (
                shards.references(number)[0].video,
                to_frames(shards.features(number), self._max_frames),
            )
            samples.append(Sample(video.id, torch.from_numpy(frames), video.duration, video.events))
        captions = sum(len(event.captions) for sample in samples for event in sample.events)
        targets = dict.fromkeys(self.loss_weights, len(samples))
        return Batch("own", [sample.id for sample in samples], captions, targets, samples)
