"""Bootstrap confidence intervals over the videos, for a score or for the gap between two systems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from eventcap.evaluation.metrics.tally import Array, Scores, Tally, scores_of

Interval = tuple[float, float]

_BATCHES, _RESAMPLES_A_BATCH = 20, 100  # in batches, to bound the memory


@dataclass(frozen=True)
class Difference:
    """One system's score minus another's, with its 95% interval and two-sided p-value."""

    difference: float
    interval: Interval
    p_value: float


@dataclass(frozen=True)
class Estimate:
    """A system's scores on some videos, and on resamples of them."""

    scores: Scores
    resampled: dict[str, Array]

    def intervals(self) -> dict[str, Interval]:
        return {name: _interval(values) for name, values in self.resampled.items()}

    def minus(self, other: "Estimate") -> dict[str, Difference]:
        """A paired comparison, for two estimates made from the same videos and seed."""
        differences = {}
        for name, values in self.resampled.items():
            gaps = values - other.resampled[name]
            rarer_side = min(int((gaps <= 0).sum()), int((gaps >= 0).sum()))
            p_value = min(1.0, 2 * (rarer_side + 1) / (len(gaps) + 1))
            differences[name] = Difference(self.scores[name] - other.scores[name], _interval(gaps), p_value)
        return differences


def estimate(tallies: Mapping[str, Tally], included: Array, seed: int) -> Estimate:
    """Score the videos where `included` is 1, and resamples of them with replacement."""
    generator = np.random.default_rng(seed)
    videos = np.flatnonzero(included)
    batches: dict[str, list[Array]] = {name: [] for name in tallies}
    for _ in range(_BATCHES):
        resamples = generator.choice(videos, (_RESAMPLES_A_BATCH, len(videos)))
        weights = np.array([np.bincount(drawn, minlength=len(included)) for drawn in resamples], dtype=float)
        for name, tally in tallies.items():
            batches[name].append(tally.score(weights))
    return Estimate(scores_of(tallies, included), {name: np.concatenate(batches[name]) for name in tallies})


def mean_of_runs(runs: Sequence[Estimate], seed: Sequence[int]) -> Estimate:
    """The mean of a system's runs. Each resample of the videos also draws the runs, with replacement."""
    evenly = np.full(len(runs), 1 / len(runs))
    weights = np.random.default_rng(seed).multinomial(len(runs), evenly, _BATCHES * _RESAMPLES_A_BATCH).T
    names = runs[0].scores
    return Estimate(
        {name: fmean(run.scores[name] for run in runs) for name in names},
        {name: np.average([run.resampled[name] for run in runs], 0, weights) for name in names},
    )


def _interval(values: Array) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return low, high
