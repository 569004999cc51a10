"""A user's own network and losses, as a task of the loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.outputs import new_folder
from eventcap.core.store.contents import model_files
from eventcap.core.tensors import Standardizing
from eventcap.datasets.frames import to_frames
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.sampling.statistics import feature_statistics
from eventcap.datasets.shards.read import Shards
from eventcap.models.files import ModelConfig, TrainingSet, with_weights, write_weights
from eventcap.models.folder import METHODS, save_model, write_config
from eventcap.models.plugin import SPARE_VALUES, Network, PluginModel, Sample, build_network, find_entry_point
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, ForwardPass, ParameterGroup, StateOf, Task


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
        self._model = _as_model(module, data.train, max_frames) if isinstance(module, Network) else None
        # A run resumes only if these are the same.
        self.identity: dict[str, Any] = {"losses": dict(loss_weights), "learning_rates": dict(learning_rates)}
        if self._model:
            self.identity["network"] = self._model.network.settings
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

    def save_model(self, folder: Path, state_of: StateOf) -> None:
        if self._model:
            save_model(self._model, folder, state_of)
            return
        with new_folder(folder, model_files) as staging:
            write_weights(self.module, staging / "network", state_of)
            write_config(ModelConfig(method=type(self.module).__name__), staging)

    def _batch(self, shards: Shards, numbers: Sequence[int]) -> Batch[_Samples]:
        samples = _Samples()
        for number in numbers:
            video = shards.references(number)[0].video
            frames = to_frames(shards.features(number), self._max_frames)
            samples.append(Sample(video.id, torch.from_numpy(frames), video.duration, video.events))
        captions = sum(len(event.captions) for sample in samples for event in sample.events)
        targets = dict.fromkeys(self.loss_weights, len(samples))
        return Batch("own", [sample.id for sample in samples], captions, targets, samples)


def _as_model(network: Network, train: Mixture, max_frames: int) -> PluginModel:
    """Wrap the network as a model, and check before any training that its folder will load."""
    name = type(network).__name__
    if (method := getattr(network, "method", "")) in ("", *METHODS):
        raise EventcapError(
            f"Set {name}.method to the name of its entry point, which cannot be {name_some(METHODS, 10)}."
        )
    moments = nn.ModuleList(
        Standardizing(space.width).set_statistics(*feature_statistics(train.shards_in(space), max_frames))
        for space in train.feature_spaces
    )
    model = PluginModel(network, tuple(train.feature_spaces), moments, max_frames, TrainingSet.all_of(train))
    entry, settings = find_entry_point(method, name), model.config().settings
    try:
        with_weights(lambda: build_network(entry, settings), network.state_dict(), SPARE_VALUES)
    except RuntimeError:
        raise EventcapError(
            f"{name} has other weights when it is built again from its settings. "
            "Pass each of its arguments on to super().__init__, by name."
        ) from None
    return model
