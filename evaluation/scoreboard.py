"""The predictions, the blind baseline and any rivals, tallied on the same videos and read off together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from eventcap.evaluation.baseline import BlindBaseline
from eventcap.evaluation.bootstrap import Estimate, estimate
from eventcap.evaluation.metrics.detection import scores_by_threshold
from eventcap.evaluation.metrics.tally import Array, Scores, Tallies
from eventcap.evaluation.metrics.tokenizer import TokenizerName
from eventcap.evaluation.report import Comparison, Results


@dataclass(frozen=True)
class Scoreboard:
    """In each method, `included` is 1 for the videos to score and 0 for the rest."""

    names: list[str]  # of the headline scores
    systems: list[Tallies]  # the predictions, then any to compare with
    blind: Tallies | None
    blind_fits: list[BlindBaseline]
    adverse_runs: Mapping[str, Sequence[Tallies]]
    tokenizer: TokenizerName | None

    def results(self, included: Array, seed: int) -> Results:
        ours = self._estimate(self.systems[0], included, seed)
        blind = self._estimate(self.blind, included, seed) if self.blind else None
        return Results(
            videos=int(included.sum()),
            scores=ours.scores,
            by_tiou=scores_by_threshold(self.systems[0], self.names, included),
            intervals=ours.intervals(),
            baseline=blind.scores if blind else None,
            baseline_by_tiou=scores_by_threshold(self.blind, self.names, included) if self.blind else None,
            over_baseline=ours.minus(blind) if blind else None,
        )

    def comparison(self, file: Path, included: Array, seed: int) -> Comparison:
        ours, theirs = (self._estimate(tallies, included, seed) for tallies in self.systems)
        return Comparison(str(file), theirs.scores, ours.minus(theirs))

    def adverse(self, included: Array) -> dict[str, Scores]:
        return {
            operation: {name: fmean(float(run[name].score(included)) for run in runs) for name in self.names}
            for operation, runs in self.adverse_runs.items()
        }

    def _estimate(self, tallies: Tallies, included: Array, seed: int) -> Estimate:
        return estimate({name: tallies[name] for name in self.names}, included, seed)
