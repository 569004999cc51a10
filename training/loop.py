"""The one training loop. Every kind of training is a task that it runs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from typing import Any

import torch

from eventcap.core.console import say, warn
from eventcap.core.distributed.stopping import stop_requests
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, RunStopped, counted
from eventcap.core.memory import steady_memory
from eventcap.core.precision import has_fast_bf16, matrix_rate, using_tf32
from eventcap.training.checkpoints import Checkpoints, RunState
from eventcap.training.engine import Engine, OptimizerState, learning_rate
from eventcap.training.loader import BatchPlan, explaining_full_memory, load_steps, most_rows
from eventcap.training.reporter import Record, Report, reporting
from eventcap.training.run_folder import START, RunFolder, validation_scores, validations
from eventcap.training.saving import Saver
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, Task
from eventcap.training.zero import restoring_linear, start_deepspeed


def fit(task: Task[Any], settings: LoopSettings, run: RunFolder, world: World, seed: int) -> None:
    """Train to `settings.steps`, from the run's newest checkpoint if it has one.

    The run's model is the best one by validation, which may be the one that it starts from, at step 0.
    Without validation data it is the latest.
    With `settings.patience`, the run ends early once validation has stopped improving.
    A signal or the time budget raises `RunStopped` on all ranks, once the step is finished and saved.
    """
    BatchPlan.make(settings, world)  # check the batch sizes first, so that a mistake leaves no folder behind
    require_validation(settings, task.best_by is not None)
    start_deepspeed(world)
    world.require_same({**run.identity, "settings": settings.model_dump()})
    with (
        world.watched(60 * settings.timeout_minutes) as progress,
        run.claimed(world),
        using_tf32(world.device),
        restoring_linear(),
    ):
        trainer = _Trainer(task, settings, run, world, seed, progress)
        with reporting(run, trainer.state.step, settings, world) as report:
            trainer.train(report)
        trainer.engine.release()

    if trainer.out_of_patience and trainer.state.step < settings.steps:
        say(
            f"Stopped early at step {trainer.state.step} of {settings.steps}, since validation "
            f"{task.best_by} has not improved. To train on, raise --patience from {settings.patience}."
        )
    best = trainer.state.best_step
    records = validations(run.metrics) if world.leads else []
    if not task.conclude({each["step"]: validation_scores(each) for each in records}, best) and best == 0:
        start = "the model that it started from" if run.identity.get("init") else "an untrained network"
        warn(
            f"Training only made validation worse, so the result is step 0: {start}. "
            "Try a lower --learning-rate, more --steps or more data."
        )
    choice = f", from step {best}, the best by validation {task.best_by}" if best is not None else ""
    say(f"The model is {run.model}{choice}.")


def require_validation(settings: LoopSettings, has_validation: bool) -> None:
    if settings.patience and not has_validation:
        raise EventcapError("--patience stops a run by its validation scores. Pass --val SHARDS.")


class _Trainer:
    """Trains a run from its newest checkpoint to its end, or to a stop."""

    def __init__(
        self,
        task: Task[Any],
        settings: LoopSettings,
        run: RunFolder,
        world: World,
        seed: int,
        progress: Callable[[], None],
    ) -> None:
        self._task, self._settings, self._run, self._world = task, settings, run, world
        self._progress = progress  # tells the watchdog that this rank is not stuck
        self._checkpoints = Checkpoints(run.checkpoints, settings.keep_checkpoints)
        self.state = world.on_leader(self._checkpoints.newest)
        if self.state.step > settings.steps:
            raise EventcapError(
                f"{run.path} is at step {self.state.step} already, past --steps {settings.steps}."
            )
        rows = most_rows(task.module, settings, world, task.frozen_weights)
        self._plan = BatchPlan.make(settings, world, self.state.micro_batch_size, rows)
        self._saver = Saver(task, run, self._checkpoints)
        world.on_leader(run.write_config)
        start = self._resume() if self.state.step else OptimizerState()
        self.engine = Engine(task, settings, self._plan, world, seed, start)
        self.state = self.state.model_copy(update={"micro_batch_size": self._plan.micro_batch_size})
        progress()

    @property
    def out_of_patience(self) -> bool:
        """Whether to stop early. This follows from the saved state, so all ranks and later jobs agree."""
        step, best, settings = self.state.step, self.state.best_step, self._settings
        if not settings.patience or best is None:
            return False
        return step // settings.validate_every - best // settings.validate_every >= settings.patience

    def train(self, report: Report) -> None:
        if self.out_of_patience:
            return
        steps, rows = range(self.state.step, self._settings.steps), self._plan.rows()
        loader = load_steps(self._task, steps, rows, self._settings.workers, self._world.device)
        with (
            closing(self._saver),
            closing(loader),
            nullcontext() if self._task.few_shapes else steady_memory(self.engine.precision),
            explaining_full_memory(self._plan.micro_batch_size),
        ):
            self._run_steps(zip(steps, loader, strict=True), report)

    def _run_steps(self, steps: Iterable[tuple[int, list[Batch[Any]]]], report: Report) -> None:
        settings = self._settings
        at_start = {} if self.state.step else self._validate_start()
        recorded = asked = saved = time.perf_counter()
        for step, batches in steps:
            waited = time.perf_counter() - asked
            losses = self.engine.step(step, batches)
            figures, at_start = self._task.finish_step(self._world) | at_start, {}
            self.state = self.state.model_copy(update={"step": step + 1})
            self._progress()

            # Signals and clocks differ by rank, so all ranks stop or save when any one of them needs to.
            cause = stop_requests.cause(settings.stop_after_minutes)
            overdue = time.perf_counter() - saved > 60 * settings.checkpoint_minutes
            needs = {"stop": bool(cause), "overdue": overdue, "failed": self._saver.has_failed}
            done = {name: sum(getattr(b, name) for b in batches) for name in ("captions", "operations")}
            totals = self._world.sum(needs | done)
            if totals["failed"]:
                self._wait_for_save()  # this raises the failed save's error on every rank

            last, captions, best = self.state.step == settings.steps, [], self.state.best_step
            if self._task.best_by and (last or self.state.step % settings.validate_every == 0):
                figures = figures | self._validation(self._task.best_by)
                last, captions = last or self.out_of_patience, self._task.validation_captions()
            # Time each step from the previous record, so that saves and validations are counted too.
            before, recorded = recorded, time.perf_counter()
            report(self._record(batches[0], losses, totals, recorded - before, waited) | figures, captions)

            due = self.state.step % settings.checkpoint_every == 0 or totals["overdue"]
            if due or last or totals["stop"] or self.state.best_step != best:
                self._save()
                saved = time.perf_counter()
            if last or totals["stop"]:
                self._wait_for_save()
                if last:
                    return
                raise self._stopped(cause)
            asked = time.perf_counter()

    def _validate_start(self) -> Record:
        """Score step 0, which later steps have to match. Returns its figures, to log with step 1's."""
        if not self._task.best_by:
            return {}
        figures = self._validation(self._task.best_by)
        with self.engine.gathered_weights():
            if self._world.leads:
                self._saver.hold_start(self.state)
        return {START + name: value for name, value in figures.items()}

    def _resume(self) -> OptimizerState:
        step, before, now = self.state.step, self.state.micro_batch_size, self._plan.micro_batch_size
        say(f"Resuming {self._run.path} at step {step} of {self._settings.steps}.")
        if before != now and step < self._settings.steps:
            warn(
                f"Micro-batches had {counted(before or 0, 'row')} and now have {now}, so dropout and noise "
                "draw other numbers than they would have. The data and their order stay the same."
            )
        if self._settings.precision == "bf16" and not has_fast_bf16(self._world.device):
            warn("The run keeps its precision, bf16, which is very slow without the instructions for it.")
        self._world.on_leader(self._restore_model)
        if step < self._settings.steps and self._checkpoints.has_outdated_score(step):
            self._validate_best_again()
        self._checkpoints.load_weights(step, self._task.module)
        return self._checkpoints.load_optimizer(step)

    def _validate_best_again(self) -> None:
        """Score a migrated checkpoint's best step as later steps will be scored, so that they compare."""
        best, best_by = self.state.best_step, self._task.best_by
        if best is not None and best_by and self._checkpoints.is_whole(best):
            self._checkpoints.load_weights(best, self._task.module.to(self._world.device))
            figures = _validate(self._task, self._world, self._plan.micro_batch_size)
            value, loss = figures[best_by], figures["loss"]
            say(f"The best step, {best}, was validated in another way. Its {best_by} is now {value:.2f}.")
            self.state = self.state.model_copy(update={"best_value": value, "best_loss": loss})

    def _restore_model(self) -> None:
        """Rewrite the model from its checkpoint: a kill can leave it missing, or ahead of the checkpoint."""
        model, best = self._run.model, self.state.best_step
        step = self.state.step if best is None else best
        if self._run.has_model and (best is None or self.state.step == self._settings.steps):
            return
        if self._checkpoints.is_whole(step):
            self._checkpoints.load_weights(step, self._task.module)
            self._task.save_model(model, torch.nn.Module.state_dict)
        elif not self._run.has_model:
            raise EventcapError(
                f"{model} is missing, and so is a whole checkpoint of the best step, {step}. "
                "Put one of them back, or give --out a new folder."
            )

    def _record(
        self,
        batch: Batch[Any],
        losses: dict[str, float],
        totals: dict[str, float],
        seconds: float,
        waited: float,
    ) -> Record:
        figures, scale = _loss_figures(self._task, losses), self.engine.loss_scale
        if source := batch.source:
            figures |= {f"{name}/{source}": value for name, value in figures.items()}
        return {
            "step": self.state.step,
            "batch_type": batch.type,
            **({"source": source} if source else {}),
            **figures,
            **({"fp16_scale": scale.value, "fp16_skipped": int(self.engine.skipped)} if scale else {}),
            "learning_rate": learning_rate(self.state.step - 1, self._settings),
            "rows_per_second": self._settings.batch_size / seconds,
            "captions_per_second": totals["captions"] / seconds,
            **self._utilisation(totals["operations"] / seconds),
            "seconds": seconds,
            "data_seconds": waited,
        }

    def _utilisation(self, rate: float) -> Record:
        if not rate:
            return {}
        possible = self._world.size * matrix_rate(self._world.device, self.engine.precision)
        return {"gflop_per_second": rate / 1e9, "utilisation": rate / possible}

    def _validation(self, best_by: str) -> Record:
        started = time.perf_counter()
        with self.engine.gathered_weights():
            figures = _validate(self._task, self._world, self._plan.micro_batch_size)
        self.state = _with_best(self.state, best_by, figures)
        self._progress()
        seconds = {"validation_seconds": time.perf_counter() - started}
        return {f"val_{name}": value for name, value in figures.items()} | seconds

    def _save(self) -> None:
        self._wait_for_save()  # so that memory holds only one copy of the state
        optimizer = self.engine.optimizer_state()
        with self.engine.gathered_weights():
            if self._world.leads:
                self._saver.start(self.state, optimizer)
        self._progress()

    def _wait_for_save(self) -> None:
        self._world.on_leader(self._saver.wait)
        self._progress()

    def _stopped(self, cause: str | None) -> RunStopped:
        cause = next(filter(None, self._world.gather(cause)))
        stop_requests.forget()
        return RunStopped(
            f"Stopped by {cause} at step {self.state.step} of {self._settings.steps}, and saved in "
            f"{self._run.path}. Run the same command to resume."
        )


@torch.no_grad()
def _validate(task: Task[Any], world: World, batch_size: int) -> dict[str, float]:
    task.module.eval()
    sums: Counter[str] = Counter()
    targets: Counter[str] = Counter()
    videos: set[str] = set()
    for batch in task.validation_batches(world, batch_size):
        found = task.loss(batch.inputs.to(world.device))
        scored = {name: count for name, count in batch.targets.items() if name in found}
        sums.update({name: found[name].item() for name in scored})
        targets.update(scored)
        videos.update(batch.video_ids)
    total_targets = world.sum_any(targets)
    losses = {
        name: total / total_targets[name]
        for name, total in world.sum_any(sums).items()
        if total_targets.get(name)
    }
    return _loss_figures(task, losses) | world.sum({"videos": len(videos)}) | task.validation_scores(world)


def _loss_figures(task: Task[Any], losses: dict[str, float]) -> dict[str, float]:
    return {"loss": float(task.total(losses))} | {f"loss_{name}": value for name, value in losses.items()}


def _with_best(state: RunState, best_by: str, figures: dict[str, float]) -> RunState:
    """Update the best step after a validation.

    `best_step` stays None while only step 0 is scored, so a run that stops then keeps its latest weights.
    """
    value, loss = figures[best_by], figures["loss"]
    sign = -1 if best_by == "loss" else 1
    if state.best_value is not None:
        # A tie goes to the lower loss, since a ruined model and a weak one may both score 0.
        best_loss = loss if state.best_loss is None else state.best_loss
        if not (sign * value, -loss) >= (sign * state.best_value, -best_loss):
            return state.model_copy(update={"best_step": state.best_step or 0})
    scores = {"best_value": value, "best_loss": loss}
    finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
    return state.model_copy(update={"best_step": state.step or None} | finite)
