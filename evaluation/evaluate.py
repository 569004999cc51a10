"""From a predictions file to a report: its scores, their uncertainty, and the rivals' scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.locations import Location
from eventcap.core.refusals import Case, accepting
from eventcap.core.types import AnyPath
from eventcap.evaluation.adverse import OPERATIONS
from eventcap.evaluation.baseline import BlindBaseline
from eventcap.evaluation.bootstrap import Estimate, estimate, mean_of_runs
from eventcap.evaluation.folds import RivalData
from eventcap.evaluation.inputs import (
    find_runs,
    listed,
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
from eventcap.evaluation.metrics.specificity import (
    DISTINCT,
    OWN_VIDEO,
    OwnVideo,
    Sentences,
    distinct_tally,
    sentences_of,
)
from eventcap.evaluation.metrics.tally import Array, Scores, Tallies, scores_of
from eventcap.evaluation.protocols.challenge import Protocol
from eventcap.evaluation.report import Comparison, Report, Results, RivalFit, SystemResults
from eventcap.evaluation.rivals import run_rivals
from eventcap.evaluation.scorer import Scorer


def evaluate(
    predictions: AnyPath | Mapping[str, AnyPath | Sequence[AnyPath]],
    *,
    references: AnyPath | Sequence[AnyPath],
    train: AnyPath | Sequence[AnyPath] = (),
    split: str | None = None,
    train_split: str | None = None,
    protocol: Protocol = 2018,
    meteor: bool = True,
    given_events: bool = False,
    localisation: bool = False,
    own_video: bool = False,
    embedder: str | None = None,
    compare: AnyPath | None = None,
    adverse: bool = False,
    seed: int = 0,
    layout: AnyPath | None = None,
    accept: Sequence[Case] = (),
) -> Report:
    """Score a predictions file, or the runs of several systems by name. Warnings also go to standard error.

    The arguments are the flags of `eventcap evaluate`, with `meteor=False` for --no-meteor. Rivals are fitted
    on `train`, or without it on each half of the references, and scored on the other half.
    """
    if seed < 0:
        raise EventcapError(f"--seed should be 0 or more, not {seed}.")
    modes = {"--given-events": given_events, "--localisation": localisation, "--adverse": adverse}
    if len(chosen := [flag for flag, is_set in modes.items() if is_set]) > 1:
        raise EventcapError(f"{chosen[0]} and {chosen[1]} are for different tasks. Leave out either.")
    layout = None if layout is None else Location(layout).local("--layout")
    files = find_runs(predictions)
    paths = list(chain(*files.values()))
    if len(paths) > 1 and (adverse or compare is not None):
        flag = "--adverse" if adverse else "--compare"
        raise EventcapError(f"{flag} is for one predictions file, and there are {len(paths)}. Leave it out.")
    if embedder is not None and not own_video:
        raise EventcapError("--embedder is for the own-video score. Add --own-video.")
    paths += [] if compare is None else [predictions_file(compare)]
    with accepting(accept):
        truth, stored = read_references(listed(references), split, layout)
    if truth.clips and (localisation or adverse):
        raise EventcapError(
            f"{chosen[0]} needs untrimmed videos, and the references are clips. Leave it out."
        )
    if not truth.has_captions and (given_events or localisation):
        raise EventcapError(
            f"{chosen[0]} needs captions, and the references have none. Leave it out to score detection."
        )
    with accepting(accept):
        training = read_train(listed(train), train_split, layout)
        runs, task, warnings = read_systems(paths, truth, localisation, given_events, layout)
        for path, run in zip(paths, runs, strict=True):
            refuse_own_subtitles(listed(references), truth, path, run)
    scores_captions, nearness = task not in ("detection", "localisation"), None
    if own_video:
        if not scores_captions:
            raise EventcapError(f"--own-video scores captions, and only {task} is scored here. Leave it out.")
        from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER, SentenceEmbedder  # imports torch

        nearness = OwnVideo(truth, SentenceEmbedder(embedder or DEFAULT_EMBEDDER))
    rival_runs, absent = run_rivals(RivalData(task, truth, stored, training))
    blind_fits = [fit for run in rival_runs.values() for fit in run.fits if isinstance(fit, BlindBaseline)]
    if scores_captions and not all(fit.caption for fit in blind_fits):
        warnings.append(
            "The blind baseline had no captions to fit on, so its caption scores say nothing. "
            "Give --train annotations that have some."
        )
    for warning in warnings:
        warn(warning)

    answers = [run.predictions for run in rival_runs.values()]
    worse = {name: operation.runs(runs[0], seed) for name, operation in OPERATIONS.items() if adverse}
    everyone = [*runs, *answers, *chain(*worse.values())]
    if localisation:
        tallies = [localisation_tallies(truth, run) for run in runs]
        tallies += [fixed_window_tallies(truth, answer) for answer in answers]
        names, tokenizer = list(LOCALISATION_THRESHOLDS), None
    else:
        with Scorer(
            truth.files,
            meteor=meteor,
            captions=task != "detection",
            given_events=given_events,
            protocol=protocol,
            seed=seed,
        ) as scorer:
            # One call scores them all, so that METEOR aligns a shared pair of sentences once.
            tallies, names, tokenizer = scorer.tally(everyone), scorer.score_names, scorer.tokenizer
    sentences = [sentences_of(truth, each) if scores_captions else None for each in everyone]
    for tally, said in zip(tallies, sentences, strict=True):
        if nearness and said:
            tally[OWN_VIDEO] = nearness.tally(said)
    scored = map(_Run, tallies, sentences)
    board = _Scoreboard(
        names=[*names, OWN_VIDEO] if own_video else names,
        systems={name: list(islice(scored, len(each))) for name, each in files.items()},
        compared=[] if compare is None else [next(scored)],
        rivals={name: [next(scored)] for name in rival_runs},
        adverse_runs={name: list(islice(scored, len(each))) for name, each in worse.items()},
        seed=seed,
    )

    everything = np.ones(len(truth.ids))
    answered = set(chain(*runs[: len(next(iter(files.values())))]))  # by any run of the first system
    covered = np.array([video_id in answered for video_id in truth.ids], dtype=float)
    return Report(
        **vars(board.results(everything)),
        task=task,
        protocol=protocol if task in ("dense_captioning", "given_events", "detection") else None,
        tokenizer=None if task == "detection" else tokenizer,
        covered_videos=len(answered),
        covered=None if covered.all() else board.results(covered),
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


@dataclass(frozen=True)
class _Run:
    tallies: Tallies  # these also hold the scores at each threshold
    sentences: Sentences | None  # None unless captions are scored

    def named(self, names: Sequence[str], included: Array) -> Tallies:
        distinct = {DISTINCT: distinct_tally(self.sentences, included)} if self.sentences else {}
        return {name: self.tallies[name] for name in names} | distinct


@dataclass(frozen=True)
class _Scoreboard:
    """The scored runs of the systems and the rivals. `included` is 1 for each video to score, else 0."""

    names: list[str]  # the scores to report
    systems: dict[str, list[_Run]]  # the others are compared with the first
    compared: list[_Run]
    rivals: dict[str, list[_Run]]
    adverse_runs: dict[str, list[_Run]]
    seed: int

    def results(self, included: Array) -> Results:
        scored = self._score([*self.systems.values(), *self.rivals.values()], included)
        rivals = dict(zip(self.rivals, scored[len(self.systems) :], strict=True))
        blind = rivals.get(BlindBaseline.name)
        return Results(
            videos=int(included.sum()),
            scores=scored[0].scores,
            by_tiou=scored[0].by_tiou,
            intervals=scored[0].intervals,
            systems=dict(zip(self.systems, scored, strict=False)),
            rivals=rivals,
            baseline=blind.scores if blind else None,
            baseline_by_tiou=blind.by_tiou if blind else None,
            over_baseline=blind.differences if blind else None,
        )

    def comparison(self, file: Path, included: Array) -> Comparison:
        _, theirs = self._score([*self.systems.values(), self.compared], included)
        return Comparison(str(file), theirs.scores, theirs.differences)

    def adverse(self, included: Array) -> dict[str, Scores]:
        return {
            operation: _mean([scores_of(run.named(self.names, included), included) for run in runs])
            for operation, runs in self.adverse_runs.items()
        }

    def _score(self, systems: Sequence[Sequence[_Run]], included: Array) -> list[SystemResults]:
        results, means = [], list[Estimate]()
        for number, runs in enumerate(systems):
            estimates = [estimate(run.named(self.names, included), included, self.seed) for run in runs]
            means.append(mean := mean_of_runs(estimates, seed=(self.seed, 1 + number)))
            by_run = [scores_by_threshold(run.tallies, self.names, included) for run in runs]
            by_tiou = {threshold: _mean([run[threshold] for run in by_run]) for threshold in by_run[0]}
            each = [run.scores for run in estimates]
            results.append(SystemResults(mean.scores, by_tiou, mean.intervals(), means[0].minus(mean), each))
        return results


def _mean(runs: Sequence[Scores]) -> Scores:
    return {name: fmean(run[name] for run in runs) for name in runs[0]}
