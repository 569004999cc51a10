"""Training the networks of one model in the same steps, as a detector and a language-model captioner are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.models.protocol import TrainedModel
from eventcap.pretrain.model_task import ModelTask, ScoresModels
from eventcap.training.task import Batch, ForwardPass, ParameterGroup


@dataclass(frozen=True)
class Parts:
    inputs: dict[str, Any]  # by the name of the task that they are for

    def to(self, device: torch.device) -> Self:
        return replace(self, inputs={name: each.to(device) for name, each in self.inputs.items()})

    def pin_memory(self) -> Self:
        return replace(self, inputs={name: each.pin_memory() for name, each in self.inputs.items()})


class SideBySide(ModelTask[Parts]):
    """Each step takes a batch of every task. The tasks share no weights."""

    def __init__(
        self, model: TrainedModel, tasks: Mapping[str, ModelTask[Any]], validator: ScoresModels | None
    ) -> None:
        """`validator` scores the whole `model`. Without one, the first task's own scores count."""
        first = next(iter(tasks.values()))
        self.model, self._tasks, self.validator = model, tasks, validator or first.validator
        self.scored_part = None if validator else first.scored_part
        self.module = nn.ModuleDict({name: task.module for name, task in tasks.items()})
        self.loss_weights = {name: w for task in tasks.values() for name, w in task.loss_weights.items()}
        self.best_by = validator.best_by if validator else first.best_by

    def batch(self, step: int, rows: range) -> Batch[Parts]:
        return _joined({name: task.batch(step, rows) for name, task in self._tasks.items()})

    def forward(self, inputs: Parts) -> ForwardPass:
        passes = [self._tasks[name].forward(each) for name, each in inputs.inputs.items()]
        outputs = {name: output for each in passes for name, output in each.outputs.items()}
        if "detector" not in self._tasks:  # then the language model's encoder is the one that reads the video
            outputs |= outputs["language"]
        return ForwardPass({name: loss for each in passes for name, loss in each.losses.items()}, outputs)

    def loss(self, inputs: Parts) -> dict[str, Tensor]:
        parts = [self._tasks[name].loss(each) for name, each in inputs.inputs.items()]
        return {name: loss for losses in parts for name, loss in losses.items()}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [group for task in self._tasks.values() for group in task.parameter_groups()]

    def layers(self) -> list[nn.Module]:
        return [layer for task in self._tasks.values() for layer in task.layers()]

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Parts]]:
        for name, task in self._tasks.items():
            yield from (_joined({name: batch}) for batch in task.validation_batches(world, size))

    def close(self) -> None:
        for task in self._tasks.values():
            task.close()
        super().close()


def _joined(batches: Mapping[str, Batch[Any]]) -> Batch[Parts]:
    parts = list(batches.values())
    return Batch(
        "+".join(batch.type for batch in parts),
        [video_id for batch in parts for video_id in batch.video_ids],
        sum(batch.captions for batch in parts),
        {name: count for batch in parts for name, count in batch.targets.items()},
        Parts({name: batch.inputs for name, batch in batches.items()}),
        parts[0].source if len({batch.source for batch in parts}) == 1 else None,
    )
