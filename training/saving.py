"""Saving a run in the background, so that training waits only for a copy of its state in memory."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from eventcap.training.checkpoints import Checkpoints, RunState
from eventcap.training.engine import OptimizerState
from eventcap.training.run_folder import RunFolder
from eventcap.training.task import Task


class Saver:
    """Writes one step's checkpoint and model at a time, on a thread of rank 0."""

    def __init__(self, task: Task[Any], run: RunFolder, checkpoints: Checkpoints) -> None:
        self._task, self._run, self._checkpoints = task, run, checkpoints
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="eventcap-save")
        self._saving: Future[None] | None = None
        self._start: tuple[RunState, dict[str, Tensor]] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def hold_start(self, state: RunState) -> None:
        """Copy the weights of step 0, which the first save writes too unless a later step has beaten them.

        Nothing is written yet, so that a run which fails at once can be tried again with other settings.
        """
        self._start = state, self._copy_weights()

    def start(self, state: RunState, optimizer: OptimizerState) -> None:
        """Copy the task's weights, and begin to write them. The save before must have been waited for."""
        self._saving = self._thread.submit(self._write, state, self._copy_weights(), optimizer)

    def wait(self) -> None:
        """Wait until the latest save is on the disk, or raise its error."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Let a save finish, even if training has failed: the folder's lock is held only until then."""
        self._thread.shutdown()
        self.wait()

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: w.to("cpu", copy=True) for name, w in self._task.module.state_dict().items()}

    def _write(self, state: RunState, weights: dict[str, Tensor], optimizer: OptimizerState) -> None:
        self._run.flush_log()
        if self._start and not state.best_step:
            self._checkpoints.save(*self._start, OptimizerState())
        self._start = None
        best = self._checkpoints.weights(0) if state.best_step == 0 else weights
        # Write the checkpoint last, so that this step runs again if the process dies in between. The first
        # save is the exception, since a model without a checkpoint is taken for a finished run.
        first = not self._run.has_model
        if not first and state.best_step in (None, 0, state.step):
            self._write_model(best)
        self._checkpoints.save(state, weights, optimizer)
        if first:
            self._write_model(best)

    def _write_model(self, weights: dict[str, Tensor]) -> None:
        with _state_dict_from(weights, self._task.module):
            self._task.save_model(self._run.model)


@contextmanager
def _state_dict_from(weights: dict[str, Tensor], network: nn.Module) -> Iterator[None]:
    """On this thread, `state_dict` of the network or any part of it gives `weights`, not the live ones.

    So every task's `save_model` writes the step that is being saved, while later steps change the network.
    """
    thread, parts = threading.current_thread(), dict(network.named_modules())

    def state_dict(path: str, *args: Any, **options: Any) -> Any:
        if threading.current_thread() is not thread:
            return type(parts[path]).state_dict(parts[path], *args, **options)
        state, start = options.get("destination", {}), f"{path}." if path else ""
        for name in weights:
            if name.startswith(start):
                state[options.get("prefix", "") + name.removeprefix(start)] = weights[name]
        return state

    for path, part in parts.items():
        vars(part)["state_dict"] = partial(state_dict, path)
    try:
        yield
    finally:
        for part in parts.values():
            del vars(part)["state_dict"]
