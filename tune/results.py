"""A sweep's results: its points from best to worst, as a table and as CSV."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.table import Table

from eventcap.core.numbers import format_score
from eventcap.training.run_folder import validation_scores, validations
from eventcap.tune.space import Point
from eventcap.tune.trial import Outcome, Scores, Trial, shown

_MAIN_SCORES = ("f1", "cider", "meteor", "soda_c", "r1_tiou_0.5")


@dataclass(frozen=True)
class Result:
    trial: Trial
    outcome: Outcome
    best: dict[str, Any] | None  # the record of the validation that picked its model

    @classmethod
    def of(cls, trial: Trial) -> Self:
        outcome = trial.outcome()
        records = validations(trial.metrics) if outcome.state in ("finished", "stopped") else []
        # As in the training loop, a tie goes to the lower loss, and then to the later step.
        best = max(reversed(records), key=lambda each: (trial.merit(each), -each["val_loss"]), default=None)
        return cls(trial, outcome, best)

    @property
    def finished(self) -> bool:
        return self.outcome.state == "finished"

    @property
    def merit(self) -> float:
        return self.trial.merit(self.best) if self.best else -float("inf")

    @property
    def scores(self) -> Scores:
        return validation_scores(self.best or {})


@dataclass(frozen=True)
class Standing:
    """The results of one point: a trial for each seed, the best first."""

    point: Point
    results: list[Result]

    @property
    def counted(self) -> list[Result]:
        """The results to average. Trials that ASHA cut short count only if no trial finished."""
        scored = [result for result in self.results if result.best]
        return [result for result in scored if result.finished] or scored

    def score(self, name: str) -> list[float]:
        return [result.scores[name] for result in self.counted if name in result.scores]


def best_first(trials: Sequence[Trial]) -> list[Standing]:
    """Rank the points by their mean over seeds. Points whose seeds all finished come before the others."""
    points: dict[str, list[Result]] = {}
    for trial in trials:
        points.setdefault(json.dumps(trial.point), []).append(Result.of(trial))
    standings = [
        Standing(results[0].trial.point, sorted(results, key=lambda r: (r.finished, r.merit), reverse=True))
        for results in points.values()
    ]

    def order(standing: Standing) -> tuple[bool, bool, float]:
        finished = [result.finished for result in standing.results]
        merits = [result.merit for result in standing.counted]
        return all(finished), any(finished), mean(merits) if merits else -float("inf")

    return sorted(standings, key=order, reverse=True)


def headline_scores(standings: Sequence[Standing]) -> list[str]:
    """The names of the scores to show: the one that ranks the trials, and then the usual others."""
    best_by = standings[0].results[0].trial.judged["best_by"]
    return [name for name in dict.fromkeys([best_by, *_MAIN_SCORES]) if any(s.score(name) for s in standings)]


def show_table(standings: Sequence[Standing]) -> None:
    names = headline_scores(standings)
    table = Table("", *standings[0].point, *names, "trials", box=box.SIMPLE_HEAD, pad_edge=False)
    for place, standing in enumerate(standings, start=1):
        states = [result.outcome.state for result in standing.results]
        table.add_row(
            str(place),
            *map(shown, standing.point.values()),
            *(_mean_and_std(standing.score(name)) for name in names),
            ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states)),
        )
    # A table that is cut to fit loses digits, so let the terminal wrap it instead.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def as_csv(standings: Sequence[Standing]) -> bytes:
    """The results as CSV: a line for each trial, with every validation score of its model."""
    rows = [
        {"rank": place, "trial": result.trial.name}
        | {name: v if isinstance(v, str) else json.dumps(v) for name, v in standing.point.items()}
        | {"seed": result.trial.config["seed"], "state": result.outcome.state}
        | {"error": result.outcome.error, "step": result.best and result.best["step"]}
        | {name: result.scores[name] for name in headline_scores(standings[:1]) if name in result.scores}
        | result.scores
        for place, standing in enumerate(standings, start=1)
        for result in standing.results
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _mean_and_std(values: Sequence[float]) -> str:
    if len(values) < 2:
        return format_score(values[0]) if values else ""
    return f"{format_score(mean(values))} ± {format_score(stdev(values))}"
