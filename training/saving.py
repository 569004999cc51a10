"""Saving a run in the background, so that training waits only for a copy of its state in memory."""

from concurrent.futures import Future, ThreadPoolExecutor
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
        paths = {part: f"{path}." if path else "" for path, part in self._task.module.named_modules()}

        def state_of(part: nn.Module) -> dict[str, Tensor]:
            if (path := paths.get(part)) is None:  # this part of the model is not being trained
                return part.state_dict()
            return {name.removeprefix(path): each for name, each in weights.items() if name.startswith(path)}

        self._task.save_model(self._run.model, state_of)
