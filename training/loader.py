"""Feeding a rank its micro-batches, from worker processes if it has any."""

import gc
import sys
from collections.abc import Generator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from eventcap.core.distributed.environment import cores_of_rank
from eventcap.core.distributed.stopping import shielding_children
from eventcap.core.errors import EventcapError
from eventcap.core.memory import keep_freed_memory
from eventcap.training.task import Batch, Task

_MOST_CHOSEN_WORKERS = 8
# A forked worker inherits the task. Python 3.14's default, forkserver, would pickle it with its network,
# which fails at ZeRO 2 and 3. Other systems keep their default, since forking is unsafe there.
_START_METHOD = "fork" if sys.platform == "linux" else None


class _Steps(Dataset[Any]):
    def __init__(self, task: Task[Any], rows: list[range]) -> None:
        self._task, self._rows = task, rows

    def __getitem__(self, step: int) -> list[Batch[Any]] | EventcapError:
        try:
            return [self._task.batch(step, rows) for rows in self._rows]
        except EventcapError as error:
            return error  # returned, since a worker's exception comes back buried in a traceback


def choose_workers(device: torch.device) -> int:
    """One for each core that the rank itself leaves free. On a CPU, the network uses them all."""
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
    # A batch makes many small objects. Each full collection that they set off would walk all the
    # libraries' objects too, for a fifth of a second, and in a worker would copy their pages.
    gc.collect()  # or an earlier stage's engine, which is garbage by now, would be frozen too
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
