"""The one training loop. Every kind of training is a task that it runs."""

import time
from collections import Counter
from typing import Any

import torch

from eventcap.core.checkpoints import Checkpoints, RunState
from eventcap.core.console import say
from eventcap.core.engine import BatchPlan, Engine, learning_rate
from eventcap.core.errors import EventcapError
from eventcap.core.loader import load_steps
from eventcap.core.reporter import Record, reporting
from eventcap.core.run_folder import RunFolder
from eventcap.core.settings import LoopSettings
from eventcap.core.task import Task
from eventcap.core.world import World


def fit(task: Task[Any], settings: LoopSettings, run: RunFolder, world: World, seed: int) -> None:
    """Train to `settings.steps`, from the run's newest checkpoint if it has one.

    The run's model is the best one by validation, or the latest where there is no validation data.
    """
    plan = BatchPlan.make(settings, world)
    with run.claimed(world):
        checkpoints = Checkpoints(run.checkpoints, world)
        state = checkpoints.newest()
        if state.step > settings.steps:
            raise EventcapError(f"{run.path} is at step {state.step} already, past --steps {settings.steps}.")
        world.on_leader(run.write_config)
        engine = Engine(task, settings, plan, world, seed)
        if state.step:
            say(f"Resuming {run.path} at step {state.step} of {settings.steps}.")
            if not run.model.exists():
                checkpoints.load(engine, RunState(step=state.best_step or state.step))
                world.on_leader(lambda: task.save_model(run.model))
            checkpoints.load(engine, state)

        steps = range(state.step, settings.steps)
        with reporting(run, state.step, settings.steps, world) as report:
            started = time.perf_counter()
            for step, batches in zip(
                steps, load_steps(task, steps, plan.rows(), settings.workers), strict=True
            ):
                waited = time.perf_counter() - started
                losses = engine.step(step, batches)
                captions = world.sum({"captions": sum(batch.captions for batch in batches)})["captions"]
                seconds = time.perf_counter() - started
                state = state.model_copy(update={"step": step + 1})
                record: Record = {
                    "step": state.step,
                    "batch_type": batches[0].type,
                    **_loss_figures(task, losses),
                    **_by_source(batches[0].source, _loss_figures(task, losses)),
                    "learning_rate": learning_rate(step, settings),
                    "rows_per_second": settings.batch_size / seconds,
                    "captions_per_second": captions / seconds,
                    "seconds": seconds,
                    "data_seconds": waited,
                }

                last = state.step == settings.steps
                if task.best_by and (last or state.step % settings.validate_every == 0):
                    figures = _validate(task, world, plan.micro_batch_size)
                    record |= {f"val_{name}": value for name, value in figures.items()}
                    state = _with_best(state, task.best_by, figures)
                report(record)

                best = state.best_step == state.step
                if best or last or state.step % settings.checkpoint_every == 0:
                    # The model goes first: if the job dies between the two, this step runs again.
                    if best or state.best_step is None:
                        world.on_leader(lambda: task.save_model(run.model))
                    checkpoints.save(engine, state)
                started = time.perf_counter()

    choice = (
        f", from step {state.best_step}, the best by validation {task.best_by}" if state.best_step else ""
    )
    say(f"The model is {run.model}{choice}.")


@torch.no_grad()
def _validate(task: Task[Any], world: World, batch_size: int) -> dict[str, float]:
    task.module.eval()
    sums: Counter[str] = Counter()
    targets: Counter[str] = Counter()
    videos: set[str] = set()
    for batch in task.validation_batches(world, batch_size):
        sums.update({name: loss.item() for name, loss in task.loss(batch.inputs.to(world.device)).items()})
        targets.update(batch.targets)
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


def _by_source(source: str | None, figures: dict[str, float]) -> Record:
    if source is None:
        return {}
    return {"source": source} | {f"{name}/{source}": value for name, value in figures.items()}


def _with_best(state: RunState, best_by: str, figures: dict[str, float]) -> RunState:
    value = figures[best_by]
    sign = -1 if best_by == "loss" else 1
    if (
        state.best_value is not None and not sign * value >= sign * state.best_value
    ):  # a tie goes to the later
        return state
    return RunState(step=state.step, best_step=state.step, best_value=value)
