"""A rank's micro-batches: choosing their size, and loading them, in worker processes if it has any."""

import gc
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from eventcap.core.distributed.environment import cores_of_rank
from eventcap.core.distributed.stopping import shielding_children
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted
from eventcap.core.memory import keep_freed_memory
from eventcap.training.deepspeed_config import deepspeed_config, sets_micro_batches
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, Task

_USUAL_MOST_ROWS = 32  # on a CPU, more rows are no faster
_USABLE_SHARE = 0.8  # of a GPU's memory; the rest is for the allocator's gaps, CUDA and NCCL
_STATE_BYTES_A_WEIGHT = 20  # the weight, its gradient, the gradient's copy for other ranks, and two moments
_BYTES_A_FROZEN_WEIGHT = 4
# A row's activations grow with the network. These estimates are about twice what `base` takes in float32.
_ROW_BYTES_A_WEIGHT = 4
_LEAST_ROW_BYTES = 2**26
_MOST_CHOSEN_WORKERS = 8
# A forked worker inherits the task. Python 3.14's default, forkserver, would pickle it with its network,
# which fails at ZeRO 2 and 3. Other systems keep their default, since forking is unsafe there.
_START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch is cut into micro-batches, and which of them are this rank's."""

    micro_batch_size: int
    micro_batches: range  # the indices of this rank's micro-batches in the global batch
    deepspeed_config: dict[str, Any]  # a config that agrees with these sizes

    @classmethod
    def make(
        cls,
        settings: LoopSettings,
        world: World,
        earlier_size: int | None = None,
        most_rows: int = _USUAL_MOST_ROWS,
    ) -> "BatchPlan":
        """Plan the batch. A resumed run keeps its `earlier_size` if it can, since dropout depends on it."""
        share, left_over = divmod(settings.batch_size, world.size)
        if left_over:
            raise EventcapError(
                f"--batch-size {settings.batch_size} must be a multiple of the {world.size} ranks."
            )
        choices = (earlier_size, *range(min(most_rows, share), 0, -1))
        size = settings.micro_batch_size or next(size for size in choices if size and share % size == 0)
        if share % size:
            raise EventcapError(
                f"--batch-size {settings.batch_size} must be a multiple of --micro-batch-size {size} "
                f"times the number of ranks, {world.size}."
            )
        config = deepspeed_config(settings, size, share // size)
        return cls(size, world.share(settings.batch_size // size), config)

    def rows(self) -> list[range]:
        size = self.micro_batch_size
        return [range(number * size, (number + 1) * size) for number in self.micro_batches]


def most_rows(network: nn.Module, settings: LoopSettings, world: World, frozen: int = 0) -> int:
    """The most rows that are expected to fit the smallest of the ranks' GPUs. All ranks call this."""
    # The sizes in a user's DeepSpeed config are checked before the network exists, against the usual limit.
    if world.device.type != "cuda" or sets_micro_batches(settings.deepspeed):
        return _USUAL_MOST_ROWS
    # The total memory is used and not the free memory, so that the same command repeats its losses.
    memory = min(world.gather(torch.cuda.get_device_properties(world.device).total_memory))
    weights = sum(weight.numel() for weight in network.parameters())
    room = _USABLE_SHARE * memory - _STATE_BYTES_A_WEIGHT * weights - _BYTES_A_FROZEN_WEIGHT * frozen
    return max(1, int(room // max(_ROW_BYTES_A_WEIGHT * (weights + frozen), _LEAST_ROW_BYTES)))


@contextmanager
def explaining_full_memory(micro_batch_size: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EventcapError(
            f"The GPU ran out of memory, with micro-batches of {counted(micro_batch_size, 'row')}. "
            "Pass a smaller --micro-batch-size or a higher --zero-stage, and the run resumes."
        ) from None


class _Steps(Dataset[Any]):
    def __init__(self, task: Task[Any], rows: list[range]) -> None:
        self._task, self._rows = task, rows

    def __getitem__(self, step: int) -> list[Batch[Any]] | EventcapError:
        try:
            return [self._task.batch(step, rows) for rows in self._rows]
        except EventcapError as error:
            return error  # returned, since a worker's exception comes back buried in a traceback


def choose_workers(device: torch.device) -> int:
    """One worker for each core that the rank leaves free. On a CPU the network leaves none free."""
    return min(_MOST_CHOSEN_WORKERS, max(1, cores_of_rank() - 1)) if device.type == "cuda" else 0


def load_steps(
    task: Task[Any], steps: range, rows: list[range], workers: int | None, device: torch.device
) -> Generator[list[Batch[Any]], None, None]:
    """Yield each step's micro-batches, one for each range of rows. Each worker prefetches two steps."""
    keep_freed_memory()
    workers = choose_workers(device) if workers is None else workers
    loader = DataLoader(
        _Steps(task, rows),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        multiprocessing_context=_START_METHOD if workers else None,
        pin_memory=device.type == "cuda",
    )
    # Hide the libraries' objects from the garbage collector. A batch's many small objects set off full
    # collections, which would walk them all for a fifth of a second, and in a worker copy their pages.
    gc.collect()  # collect first, or an earlier stage's engine would be frozen too and never freed
    gc.freeze()
    with shielding_children():
        loaded = iter(loader)
    try:
        for batches in loaded:
            if isinstance(batches, EventcapError):
                raise batches
            yield batches
    finally:
        gc.unfreeze()
        if workers:
            _end_workers(loaded)


def _end_workers(loaded: Any) -> None:
    """Kill the loader's workers. They block the SIGTERM that torch sends at exit, so the exit would hang."""
    loaded._shutdown_workers()
    for worker in loaded._workers:
        worker.kill()
