"""A sweep in MLflow: a parent run, a child for each trial, and below a trial the runs of its stages."""

import os
from collections.abc import Sequence
from pathlib import Path

from eventcap.core.store.client import default_store_of
from eventcap.training.run_folder import RunFolder
from eventcap.training.tracking import Tracker, under_run
from eventcap.tune.results import Result
from eventcap.tune.trial import Trial

_STATUS = {
    "waiting": "SCHEDULED",
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "failed": "FAILED",
}


class SweepTracker(Tracker):
    """Logs the sweep's own run, and keeps its trials' runs up to date."""

    def __init__(self, run: RunFolder, trials: Sequence[Trial]) -> None:
        super().__init__(run, [])
        self._folder = run.path
        self.trial_runs = {trial.name: self.update(trial) for trial in trials}

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that point a rank on any node to the same MLflow store."""
        return {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")} | {
            "MLFLOW_TRACKING_URI": self._store.tracking_uri,
            "MLFLOW_REGISTRY_URI": self._store.registry_uri,
        }

    def update(self, trial: Trial) -> str | None:
        """Update the trial's MLflow run, and return its id. A trial of one stage logs its steps there too."""
        if self.run_id is None:
            return None
        result = Result.of(trial)
        state, error = result.outcome.state, result.outcome.error
        folder = RunFolder(trial.folder, trial.command, trial.public_config, {})
        with default_store_of(self._folder), under_run(self.run_id):
            child = Tracker(folder, [], quiet=True)
        child.sum_up(_named(result), {"state": state, "error": error or ""})
        child.close(_STATUS[state])
        return child.run_id

    def conclude(self, best: Result, files: Sequence[Path]) -> None:
        self.sum_up(_named(best), {"best_trial": best.trial.name}, files)


def _named(result: Result) -> dict[str, float]:
    return {f"best_{name}": value for name, value in result.scores.items()}
