"""From a predictions file to a report: its scores, their uncertainty, and a blind baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, AnyPath, Predictions, as_paths
from eventcap.evaluation import cautions
from eventcap.evaluation.adverse import OPERATIONS
from eventcap.evaluation.baseline import BlindBaseline, Fold, best_single_window, fit_baseline, plan_folds
from eventcap.evaluation.bootstrap import estimate
from eventcap.evaluation.challenge import Protocol
from eventcap.evaluation.detection import scores_by_threshold
from eventcap.evaluation.evaluator import Evaluator
from eventcap.evaluation.java import INSTALL_JAVA, java_available
from eventcap.evaluation.localisation import (
    LOCALISATION_THRESHOLDS,
    fixed_window_recall,
    localisation_tallies,
)
from eventcap.evaluation.predictions import read_predictions
from eventcap.evaluation.references import References, read_sources
from eventcap.evaluation.report import Comparison, Report, Results, Task
from eventcap.evaluation.tally import Array, Scores, Tallies, scores_of
from eventcap.evaluation.tokenizer import Tokenizer


def evaluate(
    predictions: AnyPath,
    *,
    references: AnyPath | Sequence[AnyPath],
    train: AnyPath | Sequence[AnyPath] = (),
    split: str | None = None,
    train_split: str | None = None,
    protocol: Protocol = 2018,
    meteor: bool = True,
    localisation: bool = False,
    compare: AnyPath | None = None,
    adverse: bool = False,
    seed: int = 0,
) -> Report:
    """Score a predictions file. Warnings go to standard error, and into the report.

    Args:
        predictions: A file in the ActivityNet challenge's layout, or near it.
        references: Annotation files or shard folders.
        train: Annotation files or shard folders to fit the blind baseline on. Without them, it is fitted
            on each half of the references and scored on the other.
        split: The references' split, for files that have several.
        train_split: The same for `train`.
        protocol: The year of the challenge whose caption scores to give.
        meteor: Whether to compute METEOR and SODA, which take most of the time.
        localisation: The predictions place the references' own sentences in time: give R@1.
        compare: A second predictions file, for a paired comparison.
        adverse: Also score the predictions after each operation of UEDVC's Table 1.
        seed: For the bootstrap, the adverse operations and the 2021 protocol's random words.
    """
    if seed < 0:
        raise EventcapError(f"--seed should be 0 or more, not {seed}.")
    truth = _read_references(as_paths(references), split)
    if truth.clips and (localisation or adverse):
        raise EventcapError(
            "--localisation and --adverse need untrimmed videos, and the references are clips."
        )
    if localisation and adverse:
        raise EventcapError("--adverse is for dense captioning. Leave out either it or --localisation.")
    source, folds = plan_folds(truth, _read_train(as_paths(train), train_split))

    paths = [Path(predictions)] if compare is None else [Path(predictions), Path(compare)]
    systems, task, warnings = _read_systems(paths, truth, localisation)
    if task in ("dense_captioning", "clip_captioning") and not java_available():
        warnings.append(
            f"No Java: METEOR and SODA are left out, and the rest use NLTK's tokenizer. {INSTALL_JAVA}"
        )
    for warning in warnings:
        warn(warning)

    runs = {name: operation.runs(systems[0], seed) for name, operation in OPERATIONS.items() if adverse}
    if localisation:
        scored = _localise(truth, systems, folds)
    else:
        captions = task != "detection"
        with Evaluator(
            truth.files, meteor=meteor, captions=captions, protocol=protocol, seed=seed
        ) as evaluator:
            scored = _score(evaluator, [*systems, *chain.from_iterable(runs.values())], folds)

    everything = np.ones(len(truth.ids))
    listed = np.array([video_id in systems[0] for video_id in truth.ids], dtype=float)
    altered = iter(scored.systems[len(systems) :])
    return Report(
        **vars(scored.results(everything, seed)),
        task=task,
        protocol=protocol if task in ("dense_captioning", "detection") else None,
        tokenizer=scored.tokenizer if task != "detection" else None,
        covered_videos=len(systems[0]),
        covered=None if listed.all() else scored.results(listed, seed),
        baseline_source=source if folds else None,
        baseline_fits=scored.fits,
        comparison=None if compare is None else scored.comparison(paths[1], everything, seed),
        adverse={name: scored.mean(list(islice(altered, len(runs[name]))), everything) for name in runs}
        or None,
        warnings=warnings,
    )


@dataclass(frozen=True)
class _Scored:
    names: list[str]  # of the headline scores
    systems: list[Tallies]  # the predictions' first
    blind: Tallies | None
    fits: list[BlindBaseline] = field(default_factory=list)
    tokenizer: Tokenizer | None = None

    def results(self, included: Array, seed: int) -> Results:
        ours = estimate(self._headline(self.systems[0]), included, seed)
        blind = estimate(self._headline(self.blind), included, seed) if self.blind else None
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
        ours, theirs = (estimate(self._headline(tallies), included, seed) for tallies in self.systems[:2])
        return Comparison(str(file), theirs.scores, ours.minus(theirs))

    def mean(self, runs: Sequence[Tallies], included: Array) -> Scores:
        scores = [scores_of(self._headline(tallies), included) for tallies in runs]
        return {name: fmean(run[name] for run in scores) for name in self.names}

    def _headline(self, tallies: Tallies) -> Tallies:
        return {name: tallies[name] for name in self.names}


def _score(evaluator: Evaluator, systems: list[Predictions], folds: Sequence[Fold]) -> _Scored:
    fits = [fit_baseline(fold.fitted_on) for fold in folds]
    blind = {
        video.id: fit.predict(video)
        for fit, fold in zip(fits, folds, strict=True)
        for video in fold.answers_for
    }
    tallies = evaluator.tally([*systems, blind] if blind else systems)
    blind_tallies = tallies.pop() if blind else None
    return _Scored(evaluator.score_names, tallies, blind_tallies, fits, evaluator.tokenizer)


def _localise(truth: References, systems: list[Predictions], folds: Sequence[Fold]) -> _Scored:
    thresholds = LOCALISATION_THRESHOLDS
    best = [
        tuple(best_single_window(fold.fitted_on, least) for least in thresholds.values()) for fold in folds
    ]
    blind = {}
    for place, (name, least) in enumerate(thresholds.items() if folds else ()):
        windows = {
            video.id: fit[place] for fit, fold in zip(best, folds, strict=True) for video in fold.answers_for
        }
        blind[name] = fixed_window_recall(truth, windows, least)
    tallies = [localisation_tallies(truth, system) for system in systems]
    return _Scored(list(thresholds), tallies, blind or None, [BlindBaseline(fit, "") for fit in best])


def _read_references(paths: list[Path], split: str | None) -> References:
    if not paths:
        raise EventcapError("Give at least one annotation file or shard folder with --references.")
    files = read_sources(paths, split)
    try:
        return References(files)
    except EventcapError as error:
        raise EventcapError(f"{', '.join(map(str, paths))}: {error}") from None


def _read_train(paths: list[Path], split: str | None) -> list[Annotations]:
    if split is not None and not paths:
        raise EventcapError("--train-split needs --train, the annotation file to take that split from.")
    try:
        return read_sources(paths, split)
    except EventcapError as error:
        raise EventcapError(str(error).replace(" --split", " --train-split")) from None


def _read_systems(
    paths: Sequence[Path], truth: References, localisation: bool
) -> tuple[list[Predictions], Task, list[str]]:
    """Each file's predictions for the reference videos, the task that they answer, and any warnings."""
    as_read = [read_predictions(path, timed=not truth.clips) for path in paths]
    systems = [truth.match(system, path) for system, path in zip(as_read, paths, strict=True)]
    sentences = [event.sentence.strip() for events in systems[0].values() for event in events]
    task: Task = "dense_captioning"
    if localisation:
        task = "localisation"
    elif truth.clips:
        task = "clip_captioning"
    elif sentences and not any(sentences):
        task = "detection"

    warnings = []
    for path, original, system in zip(paths, as_read, systems, strict=True):
        found = list(cautions.about_videos(truth, original, system))
        if localisation:
            found += cautions.about_answers(truth, system, path)
        else:
            found += cautions.about_counts(truth, system)
        if task in ("dense_captioning", "clip_captioning"):
            found += cautions.about_sentences(truth, system)
        warnings += [f"{path}: {caution}" for caution in found]
    return systems, task, warnings
