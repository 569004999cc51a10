"""A job's speed and the time that it has left, with its saves and validations counted."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from eventcap.training.settings import LoopSettings


class Pace:
    """Averages over the whole job, since a window of recent steps would mostly miss the rare long ones."""

    def __init__(self, settings: LoopSettings, earlier: Sequence[dict[str, Any]]) -> None:
        """`earlier` holds the records of the run's earlier jobs, which tell how long a validation takes."""
        self._settings, self._records = settings, 0
        self._totals: Counter[str] = Counter()
        times = [record["validation_seconds"] for record in earlier if "validation_seconds" in record]
        self._validation_seconds: float = times[-1] if times else 0

    def add(self, record: dict[str, Any]) -> None:
        self._records += 1
        if self._records == 2:  # forget the first step, which also starts workers and compiles
            self._totals.clear()
        seconds = record["seconds"]
        self._validation_seconds = record.get("validation_seconds", self._validation_seconds)
        self._totals.update(
            rows=self._settings.batch_size,
            captions=record["captions_per_second"] * seconds,
            seconds=seconds,
            training_seconds=seconds - record.get("validation_seconds", 0),
        )

    def per_second(self, unit: str) -> float:
        """The "rows" or "captions" a second."""
        return self._totals[unit] / self._totals["seconds"]

    def seconds_left(self, step: int) -> float:
        """The time of the steps after `step`, and of their validations once one has been timed."""
        steps, every = self._settings.steps, self._settings.validate_every
        validations = -(-steps // every) - step // every if step < steps else 0
        a_row = self._totals["training_seconds"] / self._totals["rows"]
        return (steps - step) * self._settings.batch_size * a_row + validations * self._validation_seconds
