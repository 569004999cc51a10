"""From a predictions file to a report: its scores, their uncertainty, and the rivals' scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from statistics import fmean

import numpy as np

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.locations import Location
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath, Predictions
from eventcap.evaluation.adverse import OPERATIONS
from eventcap.evaluation.baseline import BlindBaseline
from eventcap.evaluation.bootstrap import Estimate, estimate
from eventcap.evaluation.folds import RivalData
from eventcap.evaluation.inputs import (
    predictions_file,
    read_references,
    read_systems,
    read_train,
    refuse_own_subtitles,
)
from eventcap.evaluation.metrics.detection import scores_by_threshold
from eventcap.evaluation.metrics.localisation import (
    LOCALISATION_THRESHOLDS,
    fixed_window_tallies,
    localisation_tallies,
)
from eventcap.evaluation.metrics.tally import Array, Scores, Tallies
from eventcap.evaluation.protocols.challenge import Protocol
from eventcap.evaluation.report import Comparison, Report, Results, RivalFit, RivalResults
from eventcap.evaluation.rivals import run_rivals
from eventcap.evaluation.scorer import Scorer


def evaluate(
    predictions: AnyPath,
    *,
    references: AnyPath | Sequence[AnyPath],
    train: AnyPath | Sequence[AnyPath] = (),
    split: str | None = None,
    train_split: str | None = None,
    protocol: Protocol = 2018,
    meteor: bool = True,
    given_events: bool = False,
    localisation: bool = False,
    compare: AnyPath | None = None,
    adverse: bool = False,
    seed: int = 0,
    layout: AnyPath | None = None,
    accept: Sequence[Case] = (),
) -> Report:
    """Score a predictions file. Warnings go to standard error, and into the report.

    The arguments are the flags of `eventcap evaluate`, with `meteor=False` for --no-meteor. Rivals are fitted
    on `train`, or without it on each half of the references, and scored on the other half.
    """
    if seed < 0:
        raise EventcapError(f"--seed should be 0 or more, not {seed}.")
    modes = {"--given-events": given_events, "--localisation": localisation, "--adverse": adverse}
    if len(chosen := [flag for flag, is_set in modes.items() if is_set]) > 1:
        raise EventcapError(f"{chosen[0]} and {chosen[1]} are for different tasks. Leave out either.")
    layout = None if layout is None else Location(layout).local("--layout")
    paths = [predictions_file(place) for place in (predictions, compare) if place is not None]
    with accepting(accept):
        truth, stored = read_references(_listed(references), split, layout)
    if truth.clips and (localisation or adverse):
        raise EventcapError(
            f"{chosen[0]} needs untrimmed videos, and the references are clips. Leave it out."
        )
    if not truth.has_captions and (given_events or localisation):
        raise EventcapError(
            f"{chosen[0]} needs captions, and the references have none. Leave it out to score detection."
        )
    with accepting(accept):
        training = read_train(_listed(train), train_split, layout)
        systems, task, warnings = read_systems(paths, truth, localisation, given_events, layout)
        for path, system in zip(paths, systems, strict=True):
            refuse_own_subtitles(_listed(references), truth, path, system)
    rival_runs, absent = run_rivals(RivalData(task, truth, stored, training))
    blind_fits = [fit for run in rival_runs.values() for fit in run.fits if isinstance(fit, BlindBaseline)]
    if task not in ("detection", "localisation") and not all(fit.caption for fit in blind_fits):
        warnings.append(
            "The blind baseline had no captions to fit on, so its caption scores say nothing. "
            "Give --train annotations that have some."
        )
    for warning in warnings:
        warn(warning)

    answers = {name: run.predictions for name, run in rival_runs.items()}
    if localisation:
        tallies = [localisation_tallies(truth, system) for system in systems]
        windows = {name: fixed_window_tallies(truth, answer) for name, answer in answers.items()}
        board, tokenizer = _Scoreboard(list(LOCALISATION_THRESHOLDS), tallies, windows, {}, seed), None
    else:
        worse = {name: operation.runs(systems[0], seed) for name, operation in OPERATIONS.items() if adverse}
        with Scorer(
            truth.files,
            meteor=meteor,
            captions=task != "detection",
            given_events=given_events,
            protocol=protocol,
            seed=seed,
        ) as scorer:
            board, tokenizer = _tally(scorer, systems, answers, worse, seed), scorer.tokenizer

    everything = np.ones(len(truth.ids))
    listed = np.array([video_id in systems[0] for video_id in truth.ids], dtype=float)
    return Report(
        **vars(board.results(everything)),
        task=task,
        protocol=protocol if task in ("dense_captioning", "given_events", "detection") else None,
        tokenizer=None if task == "detection" else tokenizer,
        covered_videos=len(systems[0]),
        covered=None if listed.all() else board.results(listed),
        baseline_source=rival_runs[BlindBaseline.name].source if blind_fits else None,
        baseline_fits=blind_fits,
        rival_fits={
            name: RivalFit(run.source, [fit.summary(task) for fit in run.fits])
            for name, run in rival_runs.items()
        },
        absent_rivals=absent,
        comparison=None if compare is None else board.comparison(paths[1], everything),
        adverse=board.adverse(everything) if adverse else None,
        warnings=warnings,
    )


def _listed(places: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    """One location or several, as a list. They are not made into a Path, which would mangle a URL."""
    return [places] if isinstance(places, str | PathLike) else list(places)


@dataclass(frozen=True)
class _Scoreboard:
    """The tallies of the predictions and of the rivals. `included` is 1 for each video to score, else 0."""

    names: list[str]  # the scores to report; the tallies also hold those at each threshold
    systems: list[Tallies]  # the predictions, then any to compare with
    rivals: dict[str, Tallies]
    adverse_runs: Mapping[str, Sequence[Tallies]]
    seed: int

    def results(self, included: Array) -> Results:
        ours, rivals = self._estimate(self.systems[0], included), {}
        for name, tallies in self.rivals.items():
            theirs = self._estimate(tallies, included)
            by_tiou = scores_by_threshold(tallies, self.names, included)
            rivals[name] = RivalResults(theirs.scores, by_tiou, ours.minus(theirs))
        blind = rivals.get(BlindBaseline.name)
        return Results(
            videos=int(included.sum()),
            scores=ours.scores,
            by_tiou=scores_by_threshold(self.systems[0], self.names, included),
            intervals=ours.intervals(),
            rivals=rivals,
            baseline=blind.scores if blind else None,
            baseline_by_tiou=blind.by_tiou if blind else None,
            over_baseline=blind.differences if blind else None,
        )

    def comparison(self, file: Path, included: Array) -> Comparison:
        ours, theirs = (self._estimate(tallies, included) for tallies in self.systems)
        return Comparison(str(file), theirs.scores, ours.minus(theirs))

    def adverse(self, included: Array) -> dict[str, Scores]:
        return {
            operation: {name: fmean(float(run[name].score(included)) for run in runs) for name in self.names}
            for operation, runs in self.adverse_runs.items()
        }

    def _estimate(self, tallies: Tallies, included: Array) -> Estimate:
        return estimate({name: tallies[name] for name in self.names}, included, self.seed)


def _tally(
    scorer: Scorer,
    systems: list[Predictions],
    rivals: Mapping[str, Predictions],
    adverse_runs: Mapping[str, list[Predictions]],
    seed: int,
) -> _Scoreboard:
    """All the predictions are scored in one call, so that METEOR aligns a shared pair of sentences once."""
    tallies = iter(scorer.tally([*systems, *rivals.values(), *chain(*adverse_runs.values())]))
    return _Scoreboard(
        names=scorer.score_names,
        systems=[next(tallies) for _ in systems],
        rivals={name: next(tallies) for name in rivals},
        adverse_runs={name: [next(tallies) for _ in runs] for name, runs in adverse_runs.items()},
        seed=seed,
    )
