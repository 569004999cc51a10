"""Trials as Ray Tune sees them. Only ray_driver.py imports this, once it has started Ray."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from eventcap.core.console import warn
from eventcap.core.distributed.stopping import RESUME_ME
from eventcap.core.errors import EventcapError
from eventcap.core.store.client import sqlite_file
from eventcap.tune.ranks import Ranks, cause_of_failure
from eventcap.tune.trial import Resources, SweepPlan, Trial

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 300
_RETRIES = 2  # of a trial whose Ray actor or node has died; a trial whose own code fails is not retried


def run_trials(plan: SweepPlan) -> None:
    os.environ.update(
        TUNE_DISABLE_STRICT_METRIC_CHECKING="1",  # a trial's last report has no score for ASHA
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_SIGINT_HANDLER="1",
        RAY_CHDIR_TO_TRIAL_DIR="0",
    )
    needs, trials = _needs(plan.resources), {trial.name: trial for trial in plan.trials}
    trainable = tune.with_parameters(_Trainable, plan=plan, cwd=str(Path.cwd()), has_gpu=needs["GPU"] > 0)
    # A sweep resumes from its trials' folders, since Ray's own record is pickled and tied to Ray's version.
    storage = plan.folder / ".ray"
    shutil.rmtree(storage, ignore_errors=True)
    tune.Tuner(
        tune.with_resources(trainable, needs),
        param_space={"name": tune.grid_search([trial.name for trial in plan.waiting()])},
        tune_config=tune.TuneConfig(
            scheduler=Asha(plan.trials) if plan.asha else None,
            max_concurrent_trials=plan.resources.parallel,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(storage),
            stop=_WhenAllHaveSaved(plan),
            callbacks=[_StateWriter(trials)],
            failure_config=tune.FailureConfig(max_failures=_RETRIES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    shutil.rmtree(storage, ignore_errors=True)


def _needs(resources: Resources) -> dict[str, float]:
    have = ray.cluster_resources()
    gpus = min(have.get("GPU", 0), 1) if resources.gpus is None else resources.gpus
    needs = {"CPU": resources.ranks * resources.cpus, "GPU": resources.ranks * gpus}
    if resources.address and resources.gpus is None and not gpus:
        warn("The cluster has no GPU now, so trials use CPUs. To wait for GPUs, pass --gpus 1.")
    for kind, need in needs.items():
        most = max(node["Resources"].get(kind, 0) for node in ray.nodes())
        if need > most:
            fault = f"A trial needs {need:g} {kind}s on one node, and the most that Ray has is {most:g}."
            if resources.address is None:
                raise EventcapError(f"{fault} Lower --ranks or --{kind.lower()}s.")
            warn(f"{fault} The sweep waits for a larger node to join.")
    return needs


class _Trainable(tune.Trainable):
    """Starts a trial's ranks, and tells Tune of each validation that they log."""

    def setup(self, config: dict[str, Any], plan: SweepPlan, cwd: str, has_gpu: bool) -> None:  # type: ignore[override]
        self._plan, self._reported, self._asked_to_stop = plan, 0, False
        self._trial = next(trial for trial in plan.trials if trial.name == config["name"])
        env = plan.env | {"OMP_NUM_THREADS": str(plan.resources.cpus)}
        if not has_gpu:
            env["CUDA_VISIBLE_DEVICES"] = ""
        if plan.home.is_dir():
            env["HOME"] = str(plan.home)
        if not self._trial.folder.is_dir():
            raise EventcapError(f"This node cannot see {self._trial.folder}. Give --out a shared folder.")
        store = sqlite_file(env["MLFLOW_TRACKING_URI"])
        if store and plan.mlflow_runs[self._trial.name] and not store.exists():
            raise EventcapError(f"This node cannot see {store}. Set MLFLOW_TRACKING_URI to a shared store.")
        request = {
            "trial": self._trial.model_dump(mode="json"),
            "mlflow_run": plan.mlflow_runs[self._trial.name],
            "working_folder": cwd,
        }
        self._ranks = Ranks(self._trial, plan.rank_program, request, plan.resources.ranks, env)

    def step(self) -> dict[str, Any]:
        trial, size = self._trial, -1
        while (status := self._ranks.status()) is None:
            if not self._asked_to_stop and self._plan.stop_file.exists():
                self._ranks.ask_to_stop()
                self._asked_to_stop = True
            if self._plan.asha and trial.metrics.exists() and size != (size := trial.metrics.stat().st_size):
                for report in _reports(trial)[self._reported :]:  # Tune takes one report for each call
                    self._reported += 1
                    return report
            time.sleep(_POLL_SECONDS)
        if status == 0:
            return {"done": True, "state": "finished"}
        if self._asked_to_stop or status == RESUME_ME:
            return {"done": True, "state": "waiting"}
        return {"done": True, "state": "failed", "error": cause_of_failure("A rank", status, trial.messages)}

    def cleanup(self) -> None:
        self._ranks.ask_to_stop()
        self._ranks.close(_SECONDS_TO_SAVE)


def _reports(trial: Trial) -> list[dict[str, Any]]:
    """ASHA's reports: one for each validation but the last, after which stopping would save no time."""
    early = [record for record in trial.validations() if record["step"] < trial.judged["steps"]]
    return [{"validation": number + 1, "merit": trial.merit(record)} for number, record in enumerate(early)]


class Asha(ASHAScheduler):
    """At validations 1, 2, 4 and so on, stops a trial that is in the worse half of those seen there.

    Trials are identified by their names, not by Tune's ids, so that a resumed sweep keeps earlier results.
    """

    def __init__(self, trials: list[Trial]) -> None:
        most = max(trial.planned_validations for trial in trials)
        super().__init__("validation", "merit", "max", most, reduction_factor=2, stop_last_trials=False)
        for trial in trials:
            tune_trial = SimpleNamespace(config={"name": trial.name})
            self.on_trial_add(None, tune_trial)
            for report in _reports(trial):
                self.on_trial_result(None, tune_trial, report)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, _by_name(trial))

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return super().on_trial_result(tune_controller, _by_name(trial), result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Do nothing, since all of the trial's validations have been counted already."""

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        """Do nothing, so that the removed trial's scores still count."""


def _by_name(trial: Any) -> Any:
    return SimpleNamespace(trial_id=trial.config["name"])


class _StateWriter(tune.Callback):
    """Writes each trial's state into its folder."""

    def __init__(self, trials: dict[str, Trial]) -> None:
        self._trials = trials

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._trials[trial.config["name"]].note("running")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        result = trial.last_result
        self._trials[trial.config["name"]].note(result.get("state", "stopped"), result.get("error"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        words = str(trial.get_error()).strip().splitlines()[-1]
        self._trials[trial.config["name"]].note("failed", f"Ray lost the trial: {words:.300}")


class _WhenAllHaveSaved(tune.Stopper):
    """Ends the sweep once it has been asked to stop, and every running trial has saved and exited."""

    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        plan = self._plan
        return plan.stop_file.exists() and all(trial.outcome().state != "running" for trial in plan.trials)
