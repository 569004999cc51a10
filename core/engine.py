"""The DeepSpeed engine, and one optimiser step on it."""

import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.settings import LoopSettings
from eventcap.core.task import Batch, Task
from eventcap.core.world import World

_LARGEST_CHOSEN_MICRO_BATCH = 32


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch is cut into micro-batches, and which of them are this rank's."""

    micro_batch_size: int
    micro_batches: range  # their numbers in the global batch

    @classmethod
    def make(cls, settings: LoopSettings, world: World) -> "BatchPlan":
        share, left_over = divmod(settings.batch_size, world.size)
        if left_over:
            raise EventcapError(
                f"--batch-size {settings.batch_size} must be a multiple of the {world.size} ranks."
            )
        size = settings.micro_batch_size or max(
            size for size in range(1, _LARGEST_CHOSEN_MICRO_BATCH + 1) if share % size == 0
        )
        if share % size:
            raise EventcapError(
                f"--batch-size {settings.batch_size} must be a multiple of --micro-batch-size {size} "
                f"times the number of ranks, {world.size}."
            )
        return cls(size, world.share(settings.batch_size // size))

    def rows(self) -> list[range]:
        size = self.micro_batch_size
        return [range(number * size, (number + 1) * size) for number in self.micro_batches]


def learning_rate(step: int, settings: LoopSettings) -> float:
    """Linear warm-up, then decay toward 0. Steps count from 0."""
    warmup = round(settings.warmup * settings.steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (settings.steps - warmup)
    factor = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1.0}
    return settings.learning_rate * factor[settings.decay]


class _Objective(nn.Module):
    """DeepSpeed wants a module whose forward pass gives the loss."""

    def __init__(self, task: Task[Any]) -> None:
        super().__init__()
        self.network = task.module
        self._task = task

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        return self._task.loss(inputs)


class Engine:
    def __init__(
        self, task: Task[Any], settings: LoopSettings, plan: BatchPlan, world: World, seed: int
    ) -> None:
        self._task, self._settings, self._plan, self._world, self._seed = task, settings, plan, world, seed
        objective = _Objective(task).to(world.device)
        matrices = [weight for weight in objective.parameters() if weight.ndim > 1]
        vectors = [weight for weight in objective.parameters() if weight.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        # A torch optimiser, since one named in DeepSpeed's config is compiled first.
        self._optimizer = torch.optim.AdamW(
            groups,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._engine, *_ = _import_deepspeed(world.device).initialize(
            model=objective,
            optimizer=self._optimizer,
            config={
                "train_batch_size": settings.batch_size,
                "train_micro_batch_size_per_gpu": plan.micro_batch_size,
                "gradient_accumulation_steps": len(plan.micro_batches),
                "gradient_clipping": settings.clip_norm,
                "zero_optimization": {"stage": 0},
            },
        )

    def step(self, step: int, batches: Sequence[Batch[Any]]) -> dict[str, float]:
        """Update the weights from this rank's micro-batches. Returns each loss of the global batch."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(step, self._settings)
        targets = self._world.sum(
            {name: sum(b.targets[name] for b in batches) for name in batches[0].targets}
        )
        # DeepSpeed averages gradients over micro-batches and ranks, where these shares are to be added.
        undo_average = len(batches) * self._world.size

        self._engine.train()
        means: Counter[str] = Counter()
        for number, batch in zip(self._plan.micro_batches, batches, strict=True):
            # Dropout depends on the micro-batch, not on the rank that it falls to.
            torch.manual_seed(int(np.random.SeedSequence([self._seed, step, number]).generate_state(1)[0]))
            sums = self._engine(batch.inputs.to(self._world.device))
            shares = {name: sums[name] / max(count, 1) for name, count in targets.items()}
            self._engine.backward(self._task.total(shares) * undo_average)
            means.update({name: share.item() for name, share in shares.items()})
            if number == self._plan.micro_batches[-1]:  # the next call changes the weights
                losses = self._world.sum(means)
                self._require_finite(losses, step, batches)
            self._engine.step()
        return losses

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder.parent), tag=folder.name, save_latest=False)

    def load(self, folder: Path) -> None:
        try:
            loaded, _ = self._engine.load_checkpoint(str(folder.parent), tag=folder.name)
        except (RuntimeError, OSError, EOFError) as error:
            raise EventcapError(f"Cannot load the checkpoint {folder}: {error}") from None
        if loaded is None:
            raise EventcapError(f"The checkpoint {folder} holds no weights.")

    def _require_finite(self, losses: dict[str, float], step: int, batches: Sequence[Batch[Any]]) -> None:
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            ours = [video_id for batch in batches for video_id in batch.video_ids]
            videos = [video_id for part in self._world.gather(ours) for video_id in part]
            raise EventcapError(
                f"The {broken[0]} loss is not finite at step {step + 1}, on the videos {name_some(videos)}. "
                "Training stopped before the update. Try a lower --learning-rate."
            )


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    with redirect_stdout(sys.stderr):  # its log takes hold of standard output, which is for results
        import deepspeed

    # Or every start on a CPU compiles a shared-memory all-reduce, which takes minutes and needs ninja.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
