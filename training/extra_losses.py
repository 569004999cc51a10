"""A user's own losses, added to those of a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.core.tensors import send
from eventcap.training.task import (
    Batch,
    CaptionPair,
    ForwardPass,
    Inputs,
    NoGradPass,
    ParameterGroup,
    StateOf,
    Task,
)


@dataclass(frozen=True)
class Loss:
    """A loss to add to a stage's own, which is logged as `loss_NAME`.

    `function` takes the network's outputs by name, and returns the loss summed over the micro-batch's rows.
    eventcap divides it by the rows of the global batch. If `function` is a torch module, its weights are
    trained and checkpointed too, but they are no part of the model.
    """

    name: str
    function: Callable[[Mapping[str, Any]], Tensor]
    weight: float = 1.0


class _MissingOutput(EventcapError, KeyError):
    __str__ = EventcapError.__str__  # a KeyError would quote the message


class _Outputs(dict[str, Any]):
    """A network's outputs on the device. Asking for one that is not there says which ones are."""

    def __init__(self, outputs: Mapping[str, Any], device: torch.device) -> None:
        for name, value in outputs.items():
            moved = send(value, device) if isinstance(value, Tensor) else value
            self[name] = _Outputs(value, device) if isinstance(value, dict) else moved

    def __missing__(self, name: str) -> NoReturn:
        raise _MissingOutput(
            f"A loss of your own reads outputs[{name!r}], which this batch lacks. It has {', '.join(self)}. "
            f"Use a stage that has this output, or test `{name!r} in outputs` first."
        )


class WithLosses(Task[Inputs]):
    def __init__(self, task: Task[Inputs], losses: Sequence[Loss]) -> None:
        self._task, self._losses = task, losses
        self._heads = nn.ModuleList(loss.function for loss in losses if isinstance(loss.function, nn.Module))
        self.module, self.best_by = nn.ModuleDict({"task": task.module, "heads": self._heads}), task.best_by
        self.few_shapes, self.vocabulary = task.few_shapes, task.vocabulary
        self.frozen_weights = task.frozen_weights
        names = [*task.loss_weights, *(loss.name for loss in losses)]
        if len(set(names)) < len(names):
            raise EventcapError(f"Each loss needs a name of its own, and these are {', '.join(names)}.")
        self.loss_weights = {**task.loss_weights, **{loss.name: loss.weight for loss in losses}}

    def forward(self, inputs: Inputs) -> ForwardPass:
        losses, outputs = self._task.forward(inputs)
        outputs = _Outputs(outputs, next(self.module.parameters()).device)
        for loss in self._losses:
            try:
                losses = losses | {loss.name: loss.function(outputs).sum()}
            except _MissingOutput:
                # Networks that train side by side validate one at a time, so a loss may lack outputs there.
                if self.module.training:
                    raise
        return ForwardPass(losses, outputs)

    def batch(self, step: int, rows: range) -> Batch[Inputs]:
        return self._with_targets(self._task.batch(step, rows), len(rows))

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Inputs]]:
        batches = self._task.validation_batches(world, size)
        return (self._with_targets(batch, len(batch.video_ids)) for batch in batches)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [*self._task.parameter_groups(), ParameterGroup(list(self._heads.parameters()))]

    def layers(self) -> list[nn.Module]:
        return self._task.layers()

    def begin_step(self, world: World, no_grad_pass: NoGradPass[Inputs]) -> None:
        self._task.begin_step(world, no_grad_pass)

    def finish_step(self, world: World) -> dict[str, float]:
        return self._task.finish_step(world)

    def validation_scores(self, world: World) -> dict[str, float]:
        return self._task.validation_scores(world)

    def validation_captions(self) -> list[CaptionPair]:
        return self._task.validation_captions()

    def conclude(self, validated: Mapping[int, Mapping[str, float]], best_step: int | None) -> bool:
        return self._task.conclude(validated, best_step)

    def save_model(self, folder: Path, state_of: StateOf) -> None:
        self._task.save_model(folder, state_of)

    def _with_targets(self, batch: Batch[Inputs], rows: int) -> Batch[Inputs]:
        return replace(batch, targets=batch.targets | {loss.name: rows for loss in self._losses})
