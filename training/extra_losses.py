"""A user's own losses, added to those of a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.core.tensors import send
from eventcap.training.task import Batch, CaptionPair, ForwardPass, Inputs, NoGradPass, ParameterGroup, Task


@dataclass(frozen=True)
class Loss:
    """A loss to add to a stage's own, which is logged as `loss_NAME`.

    `function` takes the network's outputs by name, and returns the loss summed over the micro-batch's rows.
    eventcap divides it by the rows of the global batch. If `function` is a torch module, its weights are
    trained and checkpointed too, but they are no part of the model.
    """

    name: str
    function: Callable[[Mapping[str, Tensor]], Tensor]
    weight: float = 1.0


class WithLosses(Task[Inputs]):
    def __init__(self, task: Task[Inputs], losses: Sequence[Loss]) -> None:
        self._task, self._losses = task, losses
        self._heads = nn.ModuleList(loss.function for loss in losses if isinstance(loss.function, nn.Module))
        self.module, self.best_by = nn.ModuleDict({"task": task.module, "heads": self._heads}), task.best_by
        self.few_shapes = task.few_shapes
        names = [*task.loss_weights, *(loss.name for loss in losses)]
        if len(set(names)) < len(names):
            raise EventcapError(f"Each loss needs a name of its own, and these are {', '.join(names)}.")
        self.loss_weights = {**task.loss_weights, **{loss.name: loss.weight for loss in losses}}

    def forward(self, inputs: Inputs) -> ForwardPass:
        losses, outputs = self._task.forward(inputs)
        device = next(self.module.parameters()).device
        outputs = {name: send(tensor, device) for name, tensor in outputs.items()}
        for loss in self._losses:
            # Networks that train side by side validate one at a time, so a loss may lack its outputs there.
            with nullcontext() if self.module.training else suppress(KeyError):
                losses = losses | {loss.name: loss.function(outputs).sum()}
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

    def save_model(self, folder: Path) -> None:
        self._task.save_model(folder)

    def _with_targets(self, batch: Batch[Inputs], rows: int) -> Batch[Inputs]:
        return replace(batch, targets=batch.targets | {loss.name: rows for loss in self._losses})
