"""Reading the files that `evaluate` is given, and working out which task the predictions answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, AnyPath, Predictions
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.read import read_annotations, warn_untimed
from eventcap.datasets.shards.locations import is_url, without_secrets
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation import cautions
from eventcap.evaluation.metrics.java import INSTALL_JAVA, java_available
from eventcap.evaluation.references import References
from eventcap.evaluation.report import ScoredTask


@dataclass(frozen=True)
class Submissions:
    systems: list[Predictions]  # each file's, for the reference videos and under their ids
    task: ScoredTask
    warnings: list[str]


def read_references(paths: list[AnyPath], split: str | None) -> References:
    if not paths:
        raise EventcapError("Give at least one annotation file or shard folder with --references.")
    files = _read_sources(paths, split, "--split")
    try:
        return References(files)
    except EventcapError as error:
        raise EventcapError(f"{', '.join(map(without_secrets, paths))}: {error}") from None


def read_train(paths: list[AnyPath], split: str | None) -> list[Annotations]:
    if split is not None and not paths:
        raise EventcapError("--train-split needs --train, the annotation file to take that split from.")
    return _read_sources(paths, split, "--train-split")


def read_submissions(
    paths: Sequence[Path], references: References, localisation: bool, given_events: bool
) -> Submissions:
    as_read = [read_predictions(path, timed=not references.clips) for path in paths]
    systems = [references.match(system, path) for system, path in zip(as_read, paths, strict=True)]
    task = "localisation" if localisation else _task_answered(references, systems[0], given_events)
    has_sentences = task not in ("detection", "localisation")
    scores_sentences = has_sentences and references.has_captions

    warnings = []
    for path, original, system in zip(paths, as_read, systems, strict=True):
        found = list(cautions.about_videos(references, original, system))
        if localisation:
            found += cautions.about_answers(references, system, path)
        elif task == "given_events":
            found += cautions.about_given_spans(references, system, path)
        else:
            found += cautions.about_counts(references, system)
        if task == "dense_captioning":
            found += cautions.about_pooled_spans(references, system)
        if scores_sentences:
            found += cautions.about_non_ascii(
                (event.sentence for events in system.values() for event in events), "predicted"
            )
            found += cautions.about_placeholder(system)
        warnings += [f"{path}: {caution}" for caution in found]
    if has_sentences:
        warnings += cautions.about_missing_captions(references)
    if scores_sentences:
        warnings += cautions.about_non_ascii(references.sentences(), "reference")
        if not java_available():
            warnings.append(
                f"Without Java there is no METEOR or SODA, and the rest use NLTK's tokenizer. {INSTALL_JAVA}"
            )
    return Submissions(systems, task if references.has_captions else "detection", warnings)


def _task_answered(references: References, predictions: Predictions, given_events: bool) -> ScoredTask:
    if references.clips:
        return "clip_captioning"
    if given_events:
        return "given_events"
    sentences = [event.sentence.strip() for events in predictions.values() for event in events]
    return "detection" if sentences and not any(sentences) else "dense_captioning"


def _read_sources(paths: Sequence[AnyPath], split: str | None, split_flag: str) -> list[Annotations]:
    """Read annotation files and shards. Shards give each file that they were prepared from."""
    files = []
    for path in paths:
        if not (is_url(path) or Path(path).is_dir()):
            files.append(read_annotations(Path(path), split, split_flag))
        elif split is None:
            shards = Shards([path])
            if untimed := [entry.id for entry in shards.entries if entry.untimed]:
                warn_untimed(shards.label, untimed)
            files += shards.annotations()
        else:
            raise EventcapError(
                f"{without_secrets(path)} is a folder, and shards have no splits. Leave out {split_flag}."
            )
    return files
