"""What the training loop asks of a task. Pretraining, fine-tuning and weak supervision are tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.datasets.frames import Span
from eventcap.datasets.text import Vocabulary


class _Inputs(Protocol):
    def to(self, device: torch.device) -> Self: ...

    def pin_memory(self) -> Self: ...


Inputs = TypeVar("Inputs", bound=_Inputs)
Result = TypeVar("Result")
_Given = TypeVar("_Given", covariant=True)
StateOf = Callable[[nn.Module], dict[str, Tensor]]  # gives the `state_dict` that is to be saved for a module


class NoGradPass(Protocol[_Given]):
    def __call__(self, function: Callable[[_Given], Result], /) -> list[Result]:
        """Apply `function`, without gradients, to each of this rank's micro-batches after the first.

        `function` runs with the precision and the dropout that `Task.loss` will have on that micro-batch.
        """


@dataclass(frozen=True)
class Batch(Generic[Inputs]):
    """A micro-batch. All micro-batches of one step, on all ranks, have the same type and target keys."""

    type: str
    video_ids: Sequence[str]
    captions: int
    targets: dict[str, int]  # for each loss, the number of targets that it sums over
    inputs: Inputs
    source: str | None = None  # when data are mixed, the source under which the losses are also logged
    operations: float = 0  # the useful FLOPs of a training pass, if the task counts them

    def pin_memory(self) -> Self:
        """torch's loader calls this, on a thread of its own."""
        return replace(self, inputs=self.inputs.pin_memory())


class ForwardPass(NamedTuple):
    losses: dict[str, Tensor]  # each summed over its targets
    outputs: dict[str, Any]  # what a user's own losses may read; docs/architecture.md lists the names


class RowLabels(NamedTuple):
    """What a user's own losses are told about one row of a batch."""

    video_id: str
    spans: Sequence[Span]  # of its events, in frames
    caption_events: Sequence[int] = ()  # for each of its captions, an index into `spans`


def label_outputs(rows: Sequence[RowLabels]) -> dict[str, Any]:
    """The outputs that say which video, event and caption the network's states belong to."""
    event_rows: list[int] = []
    caption_events: list[int] = []
    for number, row in enumerate(rows):
        caption_events += [len(event_rows) + event for event in row.caption_events]
        event_rows += [number] * len(row.spans)
    return {
        "video_ids": [row.video_id for row in rows],
        "event_rows": torch.tensor(event_rows, dtype=torch.long),
        "event_spans": torch.tensor([span for row in rows for span in row.spans], dtype=torch.long).view(
            -1, 2
        ),
        "caption_events": torch.tensor(caption_events, dtype=torch.long),
    }


class ParameterGroup(NamedTuple):
    weights: Sequence[nn.Parameter]
    learning_rate: float | None = None  # after warm-up. None is the run's own, and 0 freezes the weights.


class CaptionPair(NamedTuple):
    """A true event of a validation video beside the predicted one that overlaps it most, for display."""

    video: str
    true_span: str
    true_caption: str
    predicted_span: str
    predicted_caption: str


class Task(ABC, Generic[Inputs]):
    module: nn.Module
    loss_weights: Mapping[str, float]  # a loss that is not listed has the weight 1
    best_by: str | None  # the validation figure that picks the model; None without validation data
    few_shapes = False  # whether its batches come in so few shapes that a kernel can be cached for each
    frozen_weights = 0  # how many it keeps on the device besides those of `module`, and never checkpoints
    vocabulary: Vocabulary | None = None  # if the network writes words from a fixed list

    @abstractmethod
    def batch(self, step: int, rows: range) -> Batch[Inputs]:
        """The given rows of a step's global batch: a pure function of its arguments. Steps count from 0."""

    def begin_step(self, world: World, no_grad_pass: NoGradPass[Inputs]) -> None:
        """All ranks call this before a training step, and then `loss` on each micro-batch in order.

        A loss that compares rows across micro-batches can call `no_grad_pass` here to preview the later ones.
        """

    @abstractmethod
    def forward(self, inputs: Inputs) -> ForwardPass:
        """Run the network on a micro-batch. The loop divides each loss by the targets of the global batch."""

    def loss(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.forward(inputs).losses

    def parameter_groups(self) -> list[ParameterGroup]:
        """The weights to train, in groups, so that pretrained ones can have a lower learning rate or none."""
        return [ParameterGroup(list(self.module.parameters()))]

    def layers(self) -> list[nn.Module]:
        """The modules that ZeRO 3 gathers one at a time. It gathers all other weights for the whole pass.

        Every rank must run them in the same order in each pass, and no other code may read their weights.
        """
        return []

    def finish_step(self, world: World) -> dict[str, float]:
        """All ranks call this after each update. Returns figures to log beside the losses.

        Keep any state that this changes in buffers of `module`, which are checkpointed with the weights.
        """
        return {}

    @abstractmethod
    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Inputs]]:
        """This rank's share of the validation data."""

    def validation_scores(self, world: World) -> dict[str, float]:
        """Validation metrics besides the losses, where higher is better. All ranks call this and agree."""
        return {}

    def validation_captions(self) -> list[CaptionPair]:
        """A few videos' true and predicted captions, from the latest call of `validation_scores`."""
        return []

    def conclude(self, validated: Mapping[int, Mapping[str, float]], best_step: int | None) -> bool:
        """Tell the user what came of the run, from its validations by step. Returns whether it has."""
        return False

    @abstractmethod
    def save_model(self, folder: Path, state_of: StateOf) -> None:
        """Write the model. Training goes on meanwhile, so read its weights only through `state_of`."""

    def close(self) -> None:
        """End any process that validation has started."""

    def total(self, losses: Mapping[str, Tensor] | Mapping[str, float]) -> Tensor | float:
        return sum(self.loss_weights.get(name, 1.0) * value for name, value in losses.items())
