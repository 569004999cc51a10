"""A sweep's trials: each one's run and the state that its folder records, and the plan for running them."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json, read_records
from eventcap.core.migrations import current_version, migrated
from eventcap.core.outputs import write_file
from eventcap.core.settings import Settings
from eventcap.training.run_folder import set_aside
from eventcap.tune.space import Point

_LONGEST_NAME = 100

State = Literal["waiting", "running", "finished", "stopped", "failed"]  # "stopped" means stopped by ASHA
Scores = dict[str, float]


class Outcome(Settings):
    format_version: int = current_version("trial")
    state: State = "waiting"
    steps: dict[str, int] = Field(default_factory=dict)  # the steps planned for each stage
    error: str | None = None


class Trial(Settings):
    folder: Path
    command: str
    point: Point
    config: dict[str, Any]  # every setting of the trial's run
    public_config: dict[str, Any]  # without the passwords in its URLs
    stages: list[str]  # the last stage's scores judge the trial

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def messages(self) -> Path:
        """The file of warnings and errors from the trial's latest attempt."""
        return self.folder / "messages.jsonl"

    @property
    def judged(self) -> dict[str, Any]:
        return self.config[self.stages[-1]]

    @property
    def metrics(self) -> Path:
        return self.folder / (self.stages[-1] if len(self.stages) > 1 else "") / "metrics.jsonl"

    @property
    def planned_validations(self) -> int:
        return -(-self.judged["steps"] // self.judged["validate_every"])

    def validations(self) -> list[dict[str, Any]]:
        """The validation records of the last stage, which judges the trial. Pretraining's never count."""
        return [record for record in read_records(self.metrics) if "val_loss" in record]

    def merit(self, record: dict[str, Any]) -> float:
        """The score that judges the trial, signed so that higher is better."""
        best_by = self.judged["best_by"]
        return record[f"val_{best_by}"] * (-1 if best_by == "loss" else 1)

    def outcome(self) -> Outcome:
        """The trial's stored outcome. If its steps have changed since, the trial is waiting again."""
        stored = self._stored()
        return stored if stored.steps == self._steps() else Outcome()

    def require_enough_steps(self) -> None:
        stored, steps = self._stored(), self._steps()
        for stage, done in stored.steps.items() if stored.state in ("finished", "stopped") else ():
            if steps[stage] < done:
                raise EventcapError(
                    f"The trial {self.name} has had {done} steps of {stage}, and cannot go back to "
                    f"{steps[stage]}. Raise --steps, or give --out a new folder."
                )

    def queue(self) -> None:
        """Mark the trial as waiting. If an earlier stage's steps changed, the last stage starts again."""
        before, now, judged = self._stored().steps, self._steps(), self.metrics.parent
        if any(before.get(stage, now[stage]) != now[stage] for stage in self.stages[:-1]) and judged.exists():
            set_aside(judged)
        self.note("waiting")

    def note(self, state: State, error: str | None = None) -> None:
        outcome = Outcome(state=state, steps=self._steps(), error=error)
        write_file(self.folder / "trial.json", json_bytes(outcome.model_dump(), indent=2))

    def _stored(self) -> Outcome:
        file = self.folder / "trial.json"
        if not file.exists():
            return Outcome()
        return Outcome.parse(migrated("trial", read_json(file), file), file)

    def _steps(self) -> dict[str, int]:
        return {stage: self.config[stage]["steps"] for stage in self.stages}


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


class SweepPlan(Settings):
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


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)


def trial_name(point: Point, seed: int) -> str:
    """Name a trial from its point and seed alone, so that an extended sweep finds its earlier trials."""
    words = ",".join(f"{name.rpartition('.')[2]}={shown(value)}" for name, value in point.items())
    digest = hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9=,.+-]+', '_', words)[:_LONGEST_NAME]},seed={seed}-{digest}"
