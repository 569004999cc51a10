"""Supervising a sweep: Ray's driver runs the trials, and this process watches, logs and summarises them."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from eventcap.core.console import recorded, say, warn
from eventcap.core.distributed.parent_pipe import start_with_parent_pipe
from eventcap.core.distributed.stopping import stop_requests
from eventcap.core.errors import EventcapError, RunStopped, counted, name_some
from eventcap.core.files import json_bytes
from eventcap.core.numbers import format_score
from eventcap.core.outputs import check_file, new_folder, publish
from eventcap.core.refusals import refuse
from eventcap.core.store.contents import copy_model, replaceable_files
from eventcap.training.run_folder import RunFolder
from eventcap.tune import ray_driver
from eventcap.tune.plot import as_png
from eventcap.tune.ranks import cause_of_failure
from eventcap.tune.results import Result, as_csv, best_first, show_table
from eventcap.tune.tracking import SweepTracker
from eventcap.tune.trial import Resources, SweepPlan, Trial

RESULTS_FILE = "results.csv"
PLOT_FILE = "results.png"
SWEEP_OUTPUTS = ("trials", RESULTS_FILE, PLOT_FILE, "scores.json", "ray.log")
_SUMMARIES = (RESULTS_FILE, PLOT_FILE, "scores.json", "config.yaml")

_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 60


def conduct(
    run: RunFolder, trials: list[Trial], resources: Resources, asha: bool, program: str, minutes: float | None
) -> None:
    """Run the unfinished and failed trials, and copy the best one's model and config into `run`.

    `program` is the module that each rank of a trial runs, and `minutes` is the sweep's time budget.
    """
    for name in _SUMMARIES:
        check_file(run.path / name, Path.exists, overwrite=run.overwrite)
    _queue(run, trials, asha)
    with SweepTracker(run, trials) as tracker:
        plan = SweepPlan(
            folder=run.path,
            trials=trials,
            resources=resources,
            asha=asha,
            rank_program=program,
            env=tracker.environment,
            home=Path.home(),
            mlflow_runs=tracker.trial_runs,
        )
        if waiting := plan.waiting():
            say(f"Running {len(waiting)} of {counted(len(trials), 'trial')}, with logs in {run.path}/trials.")
            _drive(plan, minutes, tracker.update)
        best = _sum_up(run, trials)
        tracker.conclude(best, [run.path / RESULTS_FILE, run.path / PLOT_FILE])
    if failed := [trial for trial in trials if trial.outcome().state == "failed"]:
        refuse(
            "failed-trials",
            f"The results lack {counted(len(failed), 'failed trial')}: {name_some(t.name for t in failed)}. "
            f"{failed[0].outcome().error} See {failed[0].log}.",
            "The same command tries them again.",
        )


def _queue(run: RunFolder, trials: list[Trial], asha: bool) -> None:
    for trial in trials:
        trial.require_enough_steps()
    for trial in trials:
        if trial.outcome().state not in ("finished", *(["stopped"] if asha else [])):
            trial.queue()
    earlier = {model.parent.name for model in run.path.glob("trials/*/model")}
    if left_out := sorted(earlier - {trial.name for trial in trials}):
        warn(
            f"The results leave out trials that this sweep no longer has: {name_some(left_out)}. "
            "Their folders stay, and they count again once their values and seeds are back."
        )


def _drive(plan: SweepPlan, minutes: float | None, on_change: Callable[[Trial], object]) -> None:
    plan.stop_file.unlink(missing_ok=True)
    plan.messages.unlink(missing_ok=True)
    watcher, cause = _Watcher(plan, on_change), None
    with plan.log.open("wb") as log:
        command = [sys.executable, "-P", "-m", ray_driver.__name__]
        driver = start_with_parent_pipe(command, plan.model_dump_json(), log, os.environ)
    try:
        while driver.poll() is None:
            if cause is None and (cause := stop_requests.cause(minutes)):
                say("Waiting for the running trials to save.")
                plan.stop_file.touch()
            watcher.poll()
            with suppress(subprocess.TimeoutExpired):
                driver.wait(_POLL_SECONDS)
    finally:
        driver.communicate()  # closing the driver's pipe makes it end everything that it has started
        plan.stop_file.unlink(missing_ok=True)
    watcher.poll()

    left = sum(trial.outcome().state in ("waiting", "running") for trial in plan.trials)
    if left and driver.returncode and not cause:
        raise EventcapError(cause_of_failure("Ray's driver", driver.returncode, plan.messages))
    if left:
        stop_requests.forget()
        raise RunStopped(
            f"Stopped by {cause or 'a signal to a trial'} with {left} of "
            f"{counted(len(plan.trials), 'trial')} to go, and saved in {plan.folder}. "
            "Run the same command to resume."
        )


class _Watcher:
    def __init__(self, plan: SweepPlan, on_change: Callable[[Trial], object]) -> None:
        self._plan, self._on_change = plan, on_change
        self._open = plan.waiting()
        self._running: set[str] = set()
        self._warnings: set[str] = set()
        self._said_at = time.monotonic()

    def poll(self) -> None:
        for trial in list(self._open):
            state = trial.outcome().state
            if state == "running" and trial.name not in self._running:
                self._running.add(trial.name)
                say(f"{trial.name}: started")
                self._on_change(trial)
            elif state != "running" and (state != "waiting" or trial.name in self._running):
                self._open.remove(trial)
                self._pass_on_warnings(trial.messages, f"{trial.name}: ")
                _announce(Result.of(trial))
                self._on_change(trial)
        self._pass_on_warnings(self._plan.messages)
        if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            for trial in self._open:
                if trial.name in self._running and (lines := _lines(trial.log)):
                    say(f"{trial.name}: {lines[-1]:.200}")

    def _pass_on_warnings(self, messages: Path, source: str = "") -> None:
        """Show each recorded warning once, for the first trial that has it."""
        for message in recorded(messages, "warning"):
            if message not in self._warnings:
                self._warnings.add(message)
                warn(source + message)


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines() if log.exists() else []


def _announce(result: Result) -> None:
    trial, best_by = result.trial, result.trial.judged["best_by"]
    if result.outcome.state == "failed":
        say(f"{trial.name}: failed. {result.outcome.error}")
    elif result.best:
        how = "finished" if result.finished else "stopped by ASHA"
        say(f"{trial.name}: {how}, with {best_by} {format_score(result.scores[best_by])}")


def _sum_up(run: RunFolder, trials: Sequence[Trial]) -> Result:
    def write(name: str, content: bytes) -> None:
        publish(run.path / name, content, Path.exists, overwrite=run.overwrite)

    standings = best_first(trials)
    best = standings[0].results[0]
    write(RESULTS_FILE, as_csv(standings))
    failed = [r for standing in standings for r in standing.results if r.outcome.state == "failed"]
    if not best.finished:
        fault = f" {failed[0].trial.name}: {failed[0].outcome.error}" if failed else ""
        raise EventcapError(f"No trial finished.{fault} The trials' logs are in {run.path}/trials.")

    write(PLOT_FILE, as_png(standings))
    with new_folder(run.model, replaceable_files) as staging:
        copy_model(best.trial.folder / "model", staging)
    write("config.yaml", (best.trial.folder / "config.yaml").read_bytes())
    write("scores.json", json_bytes(best.scores, indent=2))

    show_table(standings)
    say(
        f"The best is {best.trial.name}, by validation {best.trial.judged['best_by']}, and its model is "
        f"{run.model}. Beside it are {RESULTS_FILE} and {PLOT_FILE}. To train it again:\n"
        f"  eventcap {best.trial.command} --config {run.path / 'config.yaml'} --out NEW"
    )
    return best
