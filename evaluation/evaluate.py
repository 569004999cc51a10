"""From a predictions file to a report: its scores, their uncertainty, and a blind baseline's."""

from collections.abc import Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path

import numpy as np

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, Prediction, Predictions, as_paths
from eventcap.evaluation.adverse import OPERATIONS
from eventcap.evaluation.baseline import BlindBaseline, Fold, Window, fit_baseline, fit_caption, plan_folds
from eventcap.evaluation.inputs import read_references, read_submissions, read_train
from eventcap.evaluation.metrics.localisation import (
    LOCALISATION_THRESHOLDS,
    fit_single_windows,
    fixed_window_tallies,
    localisation_tallies,
)
from eventcap.evaluation.protocols.challenge import Protocol
from eventcap.evaluation.references import References
from eventcap.evaluation.report import Report
from eventcap.evaluation.scoreboard import Scoreboard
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
) -> Report:
    """Score a predictions file. Warnings go to standard error, and into the report.

    Args:
        predictions: A file in the ActivityNet challenge's layout, or near it.
        references: Annotation files, or shards on disk or at a URL.
        train: Annotation files or shard folders to fit the blind baseline on. Without them, it is fitted
            on each half of the references and scored on the other.
        split: The references' split, for files that have several.
        train_split: The same for `train`.
        protocol: The year of the challenge whose caption scores to give.
        meteor: Whether to compute METEOR and SODA, which take most of the time.
        given_events: The predictions describe the annotated spans: score each reference file on its own
            spans, and take the mean. It changes nothing for clips.
        localisation: The predictions place the references' own sentences in time: give R@1.
        compare: A second predictions file, for a paired comparison.
        adverse: Also score the predictions after each operation of UEDVC's Table 1.
        seed: For the bootstrap, the adverse operations and the 2021 protocol's random words.
    """
    if seed < 0:
        raise EventcapError(f"--seed should be 0 or more, not {seed}.")
    modes = {"--given-events": given_events, "--localisation": localisation, "--adverse": adverse}
    if len(chosen := [flag for flag, is_set in modes.items() if is_set]) > 1:
        raise EventcapError(f"{chosen[0]} and {chosen[1]} are for different tasks. Leave out either.")
    truth = read_references(_listed(references), split)
    if truth.clips and (localisation or adverse):
        raise EventcapError(
            f"{chosen[0]} needs untrimmed videos, and the references are clips. Leave it out."
        )
    if not truth.has_captions and (given_events or localisation):
        raise EventcapError(
            f"{chosen[0]} needs captions, and the references have none. Leave it out to score detection."
        )
    source, folds = plan_folds(truth, read_train(_listed(train), train_split))
    paths = as_paths(predictions if compare is None else [predictions, compare])
    submitted = read_submissions(paths, truth, localisation, given_events)
    systems, task, warnings = submitted.systems, submitted.task, submitted.warnings
    if task not in ("detection", "localisation") and not all(fold.has_captions for fold in folds):
        warnings.append(
            "The blind baseline had no captions to fit on, so its caption scores say nothing. "
            "Give --train annotations that have some."
        )
    for warning in warnings:
        warn(warning)

    if localisation:
        board = _score_localisation(truth, systems, folds)
    else:
        runs = {name: operation.runs(systems[0], seed) for name, operation in OPERATIONS.items() if adverse}
        evaluator = Scorer(
            truth.files,
            meteor=meteor,
            captions=task != "detection",
            given_events=given_events,
            protocol=protocol,
            seed=seed,
        )
        with evaluator:
            board = _score_events(evaluator, systems, folds, runs, task == "given_events")

    everything = np.ones(len(truth.ids))
    listed = np.array([video_id in systems[0] for video_id in truth.ids], dtype=float)
    return Report(
        **vars(board.results(everything, seed)),
        task=task,
        protocol=protocol if task in ("dense_captioning", "given_events", "detection") else None,
        tokenizer=None if task == "detection" else board.tokenizer,
        covered_videos=len(systems[0]),
        covered=None if listed.all() else board.results(listed, seed),
        baseline_source=source if folds else None,
        baseline_fits=board.blind_fits,
        comparison=None if compare is None else board.comparison(Path(compare), everything, seed),
        adverse=board.adverse(everything) if adverse else None,
        warnings=warnings,
    )


def _listed(places: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    """Not as paths, since Path would mangle a URL."""
    return [places] if isinstance(places, str | PathLike) else list(places)


def _score_events(
    evaluator: Scorer,
    systems: list[Predictions],
    folds: Sequence[Fold],
    adverse_runs: Mapping[str, list[Predictions]],
    given_events: bool,
) -> Scoreboard:
    fits = []
    blind: Predictions = {}
    for fold in folds:
        if given_events:
            fit = BlindBaseline((), fit_caption(fold.fitted_on))
            for video in fold.answers_for:
                events = (event for each in evaluator.references.versions(video.id) for event in each.events)
                blind[video.id] = [Prediction(event.start, event.end, fit.caption) for event in events]
        else:
            fit = fit_baseline(fold.fitted_on)
            blind |= {video.id: fit.predict(video) for video in fold.answers_for}
        fits.append(fit)

    # All in one call, so that the pairs of sentences that they share are aligned once.
    tallies = iter(evaluator.tally([*systems, *([blind] if blind else []), *chain(*adverse_runs.values())]))
    return Scoreboard(
        names=evaluator.score_names,
        systems=[next(tallies) for _ in systems],
        blind=next(tallies) if blind else None,
        blind_fits=fits,
        adverse_runs={name: [next(tallies) for _ in runs] for name, runs in adverse_runs.items()},
        tokenizer=evaluator.tokenizer,
    )


def _score_localisation(truth: References, systems: list[Predictions], folds: Sequence[Fold]) -> Scoreboard:
    fits = [fit_single_windows(fold.fitted_on) for fold in folds]
    windows: dict[str, tuple[Window, ...]] = {}
    for fit, fold in zip(fits, folds, strict=True):
        windows |= {video.id: fit for video in fold.answers_for}
    return Scoreboard(
        names=list(LOCALISATION_THRESHOLDS),
        systems=[localisation_tallies(truth, system) for system in systems],
        blind=fixed_window_tallies(truth, windows) if windows else None,
        blind_fits=[BlindBaseline(fit, caption="") for fit in fits],
        adverse_runs={},
        tokenizer=None,
    )
