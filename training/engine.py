"""The DeepSpeed engine, and one optimiser step on it."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.precision import (
    SMALLEST_SCALE,
    LossScale,
    computing_in,
)
from eventcap.core.types import Precision
from eventcap.training import zero
from eventcap.training.deepspeed_config import tunes_reduction
from eventcap.training.loader import BatchPlan
from eventcap.training.reduction import Reduction
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, ParameterGroup, Result, Task


@dataclass(frozen=True)
class OptimizerState:
    """The optimiser's state, in a form that does not depend on the ZeRO stage or the number of ranks."""

    updates: int = 0  # the steps taken, not counting those that fp16 skipped
    loss_scale: LossScale | None = None
    moments: dict[str, Tensor] = field(default_factory=dict)  # Adam's moments, keyed "moment/weight"


def learning_rate(step: int, settings: LoopSettings) -> float:
    """Linear warm-up, then decay toward 0. Steps count from 0."""
    warmup = max(round(settings.warmup * settings.steps), settings.least_warmup_steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (settings.steps - warmup)
    factor = {
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "trapezoid": min(1, (1 - done) / 0.4),  # the full rate, and a linear decay over the last 40%
        "none": 1.0,
    }
    return settings.learning_rate * factor[settings.decay]


def _optimizer_groups(groups: Sequence[ParameterGroup], settings: LoopSettings) -> list[dict[str, Any]]:
    """Adam's groups. Weight decay applies to matrices alone, and weights at a rate of 0 are frozen here."""
    result = []
    for weights, rate in groups:
        trained = [w for w in weights if w.requires_grad_(w.requires_grad and rate != 0).requires_grad]
        factor = 1 if rate is None else rate / settings.learning_rate
        result += [
            {"params": [w for w in trained if w.ndim > 1], "rate_factor": factor},
            {"params": [w for w in trained if w.ndim <= 1], "rate_factor": factor, "weight_decay": 0.0},
        ]
    return [group for group in result if group["params"]]


class _Objective(nn.Module):
    """A module whose forward pass returns the loss, as DeepSpeed requires.

    It holds the network's weights, not its modules. So ZeRO 3 gathers all weights for each pass, and a
    network may read any of them anywhere, or skip a module on one rank. The exception is `layers`, each of
    which is gathered only while it runs.
    """

    def __init__(self, weights: dict[str, nn.Parameter], layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self._layers = [layer for layer in layers if any(w.requires_grad for w in layer.parameters())]
        self.proxies = nn.ModuleList(map(zero.GatheredLayer, self._layers))
        in_layers = set(self.proxies.parameters())
        for name, weight in weights.items():
            if weight not in in_layers:
                self.register_parameter(name.replace(".", "/"), weight)

    def forward(self, loss: Callable[[], Tensor], reach_all: bool) -> Tensor:
        """Compute the loss. `reach_all` adds a zero that depends on every weight, to give each a gradient.

        ZeRO needs every rank to finish its gradients in the same order. The zero is computed first, so the
        backward pass reaches it last, and finishes them in its order whichever weights the loss used.
        """
        weights = self.parameters(recurse=False)  # a layer's weights all get gradients anyway
        zero_term = torch.cat([w.flatten()[:0] for w in weights]).sum() if reach_all else 0
        with zero.gathering(self._layers, self.proxies):
            return loss() + zero_term


class Engine:
    def __init__(
        self,
        task: Task[Any],
        settings: LoopSettings,
        plan: BatchPlan,
        world: World,
        seed: int,
        start: OptimizerState,
    ) -> None:
        self._task, self._settings, self._plan, self._world, self._seed = task, settings, plan, world, seed
        assert settings.precision != "auto", "a run chooses its precision before it trains"
        self.precision: Precision = settings.precision
        task.module.to(world.device)
        groups = _optimizer_groups(task.parameter_groups(), settings)
        self._weights = {name: w for name, w in task.module.named_parameters() if w.requires_grad}
        # Use torch's optimiser, since one named in DeepSpeed's config would have to be compiled first.
        self._optimizer = torch.optim.AdamW(groups, lr=0, weight_decay=settings.weight_decay, fused=True)
        objective = _Objective(self._weights, task.layers() if settings.zero_stage == 3 else [])
        outside_layers = sum(weight.numel() for weight in objective.parameters(recurse=False))
        config = zero.layer_by_layer(plan.deepspeed_config, objective.proxies, outside_layers)
        try:
            self._engine, *_ = zero.start_deepspeed(world).initialize(
                model=objective, optimizer=self._optimizer, config=config
            )
        except (ValueError, AssertionError) as error:
            if not settings.deepspeed:
                raise
            raise EventcapError(
                f"DeepSpeed refuses its config: {' '.join(str(error).split()):.300}"
            ) from None
        self._reduction = None
        if world.size > 1 and not (settings.zero_stage or tunes_reduction(settings.deepspeed)):
            self._reduction = Reduction(list(self._weights.values()), self._engine.data_parallel_group)
        self._restore(start)
        self._updates = start.updates
        self.loss_scale = start.loss_scale or (LossScale() if self.precision == "fp16" else None)
        self.skipped = False  # whether the last step's fp16 gradients overflowed, so that it changed nothing
        # These hooks undo the loss scale as gradients reach the weights, so DeepSpeed sees unscaled ones.
        self._hooks = [w.register_hook(self._unscaled) for w in self._weights.values() if self.loss_scale]

    def step(self, step: int, batches: Sequence[Batch[Any]]) -> dict[str, float]:
        """Update the weights from this rank's micro-batches. Returns each loss of the global batch."""
        shares, finite = self.queue_step(step, batches)
        # The host waits for the device only here, once the whole step is queued.
        *values, applied = torch.cat([self._world.total(shares.sum(dim=0)), finite]).tolist()
        losses = dict(zip(batches[0].targets, values, strict=True))
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            suspects = compress(batches, (~shares.isfinite().all(dim=1)).tolist())
            raise self._not_finite(f"{broken[0]} loss", step, suspects)
        self.skipped = not applied
        if self.skipped and (self.loss_scale is None or self.loss_scale.value <= SMALLEST_SCALE):
            raise self._not_finite("gradient", step, batches)
        self._updates += not self.skipped
        self.loss_scale = self.loss_scale and self.loss_scale.after(overflow=self.skipped)
        return losses

    def queue_step(self, step: int, batches: Sequence[Batch[Any]]) -> tuple[Tensor, Tensor]:
        """Queue a step. Returns each micro-batch's share of each loss, and whether the weights changed."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(step, self._settings) * group["rate_factor"]
        counts = [sum(batch.targets[name] for batch in batches) for name in batches[0].targets]
        targets = self._world.total(torch.tensor(counts)).clamp(min=1)
        self._task.module.train()
        self._task.begin_step(self._world, partial(self._no_grad_pass, step, batches))
        shares = []
        for number, batch in zip(self._plan.micro_batches, batches, strict=True):
            self._seed_dropout(step, number)
            last = number == self._plan.micro_batches[-1]
            shares.append(self._backward(batch, dict(zip(batches[0].targets, targets, strict=True)), last))
            if not last:  # DeepSpeed counts micro-batches by this call, and updates only on the last
                self._engine.step()
        return torch.stack(shares), self._update()[None]

    def gathered_weights(self) -> AbstractContextManager[None]:
        """Gather the weights, so that within the block each rank can use the task's module on its own."""
        return zero.gathered(self._weights.values())

    def optimizer_state(self) -> OptimizerState:
        """Copy the optimiser's state. All ranks must call this, and only rank 0 gets the moments."""
        moments = {}
        for name, weight in self._weights.items():
            for moment in zero.MOMENTS:
                whole = zero.whole_moment(self._optimizer, weight, moment, self._settings.zero_stage)
                if self._world.leads:
                    moments[f"{moment}/{name}"] = whole.to("cpu", copy=True)
        return OptimizerState(self._updates, self.loss_scale, moments)

    def release(self) -> None:
        """Shut DeepSpeed down, and leave the task's module with its full, unsharded weights."""
        with self.gathered_weights():
            copies = [weight.data.clone() for weight in self._weights.values()]
        self._engine.destroy()
        for weight, copy in zip(self._weights.values(), copies, strict=True):
            weight.data = copy
        for hook in self._hooks:
            hook.remove()

    def _restore(self, start: OptimizerState) -> None:
        # Adam creates its moments in its first step, so take a step at a learning rate of 0.
        for _ in self._plan.micro_batches:
            self._engine.backward(self._engine(lambda: 0, reach_all=True))
            self._engine.step()
        if self._settings.zero_stage in (1, 2):
            zero.link_all_moments(self._engine)
        for state in self._optimizer.state.values():
            state["step"].fill_(start.updates)
        for key, whole in start.moments.items():
            moment, _, name = key.partition("/")
            weight, stage = self._weights[name], self._settings.zero_stage
            zero.set_moment(self._optimizer, weight, moment, whole, stage, self._world)

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        """Seed dropout from the step and the micro-batch, so that it is the same on whichever rank."""
        seed = int(np.random.SeedSequence([self._seed, step, micro_batch]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # torch.manual_seed wastes 1 ms on absent devices
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _no_grad_pass(
        self, step: int, batches: Sequence[Batch[Any]], function: Callable[[Any], Result]
    ) -> list[Result]:
        """The `NoGradPass` that a task is offered before each step."""
        if len(batches) == 1:  # ZeRO 3 would gather the weights for nothing
            return []
        results, device = [], self._world.device
        with self.gathered_weights(), torch.no_grad(), computing_in(self.precision, device):
            for number, batch in zip(self._plan.micro_batches[1:], batches[1:], strict=True):
                self._seed_dropout(step, number)
                results.append(function(batch.inputs.to(device)))
        return results

    def _backward(self, batch: Batch[Any], targets: dict[str, Tensor], last: bool) -> Tensor:
        """Add a micro-batch's gradients. Returns its share of each loss."""
        shares: dict[str, Tensor] = {}

        def loss() -> Tensor | float:
            with computing_in(self.precision, self._world.device):
                sums = self._task.loss(batch.inputs.to(self._world.device))
            shares.update({name: sums[name].float() / count for name, count in targets.items()})
            return self._task.total(shares)

        # DeepSpeed averages gradients over micro-batches and ranks, but these shares must be summed.
        undo_average = len(self._plan.micro_batches) * self._world.size
        total = self._engine(loss, reach_all=self._settings.zero_stage > 0)
        # A lone rank has nothing to reduce, but DeepSpeed would copy all gradients to a buffer and back.
        alone = self._world.size == 1 and not self._settings.zero_stage
        with (
            self._engine.no_sync() if alone or self._reduction else nullcontext(),
            self._reduction.during_backward(total) if self._reduction and last else nullcontext(),
        ):
            self._engine.backward(total * (undo_average * self._scale))
        return torch.stack([share.detach() for share in shares.values()]).double()

    @property
    def _scale(self) -> float:
        """The loss scale over the number of ranks, so that fp16 overflows alike on any number of them."""
        return self.loss_scale.value / self._world.size if self.loss_scale else 1

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient / self._scale

    def _update(self) -> Tensor:
        """Update the weights unless a gradient is not finite. ZeRO 1 to 3 do their own check and clipping."""
        if self._settings.zero_stage:
            self._engine.step()
            return torch.full((), self._engine.was_step_applied(), device=self._world.device)
        for weight in self._weights.values():
            if weight.grad is None:  # an unused weight gets zeros, as it does from DeepSpeed's reduction
                weight.grad = torch.zeros_like(weight)
        norm = nn.utils.get_total_norm([w.grad for w in self._weights.values() if w.grad is not None])
        finite, max_norm = norm.isfinite(), self._settings.clip_norm
        # Fused Adam divides the gradients by `grad_scale`, and skips the update if `found_inf` is 1.
        divisor = ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else None
        vars(self._optimizer).update(grad_scale=divisor, found_inf=(~finite).float())
        self._engine.step()
        return finite

    def _not_finite(self, what: str, step: int, suspects: Iterable[Batch[Any]]) -> EventcapError:
        ours = [video_id for batch in suspects for video_id in batch.video_ids]
        videos = dict.fromkeys(video_id for part in self._world.gather(ours) for video_id in part)
        remedy = " or --precision bf16" if self.precision == "fp16" else ""
        return EventcapError(
            f"The {what} is not finite at step {step + 1}, on the videos {name_some(videos, most=32)}. "
            f"Training stopped, and this step was not saved. Try a lower --learning-rate{remedy}."
        )
