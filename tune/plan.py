"""The plan that Ray's driver is given: the trials to run, their resources, and the cluster."""

from pathlib import Path
from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from eventcap.core.settings import Settings
from eventcap.tune.trial import Trial


class Resources(Settings):
    address: str | None = None  # a Ray cluster's address; None starts Ray on this machine
    ranks: PositiveInt = 1  # per trial, all on one node
    cpus: PositiveInt = 1  # per rank
    gpus: NonNegativeFloat | None = None  # per rank; None is 1 where Ray has any
    parallel: PositiveInt | None = None  # trials at once; None is as many as fit

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus and (self.gpus > 1 or (self.gpus < 1 and self.ranks > 1)):
            raise ValueError("a rank takes one GPU, or in a trial of one rank a share of one. See --ranks")
        return self


class Plan(Settings):
    folder: Path
    trials: list[Trial]  # including those that have ended, since ASHA compares the others with them
    resources: Resources
    asha: bool
    rank_program: str  # the module that each rank of a trial runs
    env: dict[str, str]  # environment variables for the ranks
    home: Path  # the user's home folder, with any credentials; Ray may have been started with another
    mlflow_runs: dict[str, str | None]  # each trial's MLflow run id, by the trial's name

    @property
    def stop_file(self) -> Path:
        """The file whose existence tells trials to save and stop. Unlike a signal, it reaches every node."""
        return self.folder / ".stop"

    @property
    def log(self) -> Path:
        return self.folder / "ray.log"

    @property
    def messages(self) -> Path:
        """The warnings and errors of Ray's driver."""
        return self.folder / ".messages.jsonl"

    def waiting(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome().state == "waiting"]
