"""Reading the files that `evaluate` is given, and working out which task the predictions answer."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from heapq import nsmallest
from os import PathLike
from pathlib import Path

from eventcap.core.distributed.parts import PARTS
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import read_json
from eventcap.core.locations import Location
from eventcap.core.refusals import refuse
from eventcap.core.types import AnyPath, Event, Prediction, Predictions
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions
from eventcap.datasets.annotations.read import read_references as read_reference_file
from eventcap.datasets.annotations.read import warn_untimed
from eventcap.datasets.shards.manifest import MANIFEST_FILE
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation import cautions
from eventcap.evaluation.folds import AnnotatedVideo, sampling_order
from eventcap.evaluation.metrics.java import INSTALL_JAVA, java_available
from eventcap.evaluation.references import References, ScoredTask

PREDICTIONS_FILE = "predictions.json"  # the file in which `train` leaves its predictions
_MOST_TRAIN = 50_000  # the most videos whose annotations are read from one folder of training shards


def read_references(
    paths: list[AnyPath], split: str | None, layout: Path | None
) -> tuple[References, dict[str, AnnotatedVideo]]:
    """The references, and by id, those of their videos whose features are at hand."""
    if not paths:
        raise EventcapError("Give at least one annotation file or shard folder with --references.")
    files = [file for path in paths for file in _read_source(path, split, layout, for_training=False)]
    source = ", ".join(str(Location(path)) for path in paths)
    references = References([{each.video.id: each.video for each in file} for file in files], source)
    return references, {each.video.id: each for file in files for each in file if each.shards}


def _refuse_drafts(path: AnyPath, videos: int) -> None:
    refuse(
        "draft-references",
        f"--references {Location(path)} holds a model's uncorrected drafts of {counted(videos, 'video')}, "
        "so the scores would measure agreement with that model.",
        "Give annotations that a person made, or corrected in the report.",
    )


def _refuse_corrected(path: Path) -> None:
    """Refuse a caption folder's predictions once people's corrections have replaced some of the drafts."""
    marks = read_json(path).get("model_labelled", {}) if is_own_predictions(path) else {}
    if corrected := [video_id for video_id, is_draft in marks.items() if not is_draft]:
        refuse(
            "corrected-predictions",
            f"{path} holds people's corrections of {counted(len(corrected), 'video')} "
            f"({name_some(corrected, 3)}), so its scores would not be the model's.",
            "Caption the videos into another --out, and score that.",
        )


def refuse_own_subtitles(
    paths: list[AnyPath], references: References, file: Path, system: Predictions
) -> None:
    """Refuse subtitles that repeat our own predictions. Unlike JSON, they carry no mark of being drafts."""
    subtitles = next(filter(_holds_subtitles, paths), None)
    if subtitles is None or not is_own_predictions(file):
        return
    drafts = 0
    for video_id, events in system.items():
        predicted = {_cue(event, event.sentence) for event in events if event.sentence.strip()}
        annotated = (
            {_cue(event, caption) for event in video.events for caption in event.captions}
            for video in references.versions(video_id)
        )
        drafts += bool(predicted) and predicted in annotated
    if drafts:
        _refuse_drafts(subtitles, drafts)


def _holds_subtitles(path: AnyPath) -> bool:
    files = [] if _is_shards(path) else [Path(path), *Path(path).rglob("*")]
    return any(file.suffix.lower() in SUBTITLE_SUFFIXES for file in files)


def _cue(event: Event | Prediction, text: str) -> tuple[object, ...]:
    """What a subtitle keeps of an event: its times in milliseconds, and its words."""
    return round(1000 * event.start), round(1000 * event.end), *re.findall(r"\w+", text)


def read_train(paths: list[AnyPath], split: str | None, layout: Path | None) -> list[AnnotatedVideo]:
    """The training videos that rivals can be fitted on. Very large shard folders are sampled."""
    if split is not None and not paths:
        raise EventcapError("--train-split needs --train, the annotation file to take that split from.")
    files = [file for path in paths for file in _read_source(path, split, layout, for_training=True)]
    usable = [example for file in files for example in file if example.can_be_fitted_on]
    if paths and not usable:
        raise EventcapError("--train has no captions or times to fit the rivals on. Is it a test set?")
    return usable


def listed(places: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    """One location or several, as a list. They are not made into a Path, which would mangle a URL."""
    return [places] if isinstance(places, str | PathLike) else list(places)


def find_runs(predictions: AnyPath | Mapping[str, AnyPath | Sequence[AnyPath]]) -> dict[str, list[Path]]:
    """Each system's predictions files, one for each of its runs."""
    named = predictions if isinstance(predictions, Mapping) else {"Predictions": predictions}
    systems = {name: list(map(predictions_file, listed(runs))) for name, runs in named.items()}
    if not systems:
        raise EventcapError("Give a predictions file or a run folder to score, or --system NAME RUN...")
    for name, files in systems.items():
        if not files:
            raise EventcapError(f"--system {name} has no runs. Give its name, and then a file for each run.")
        if len({file.resolve() for file in files}) < len(files):
            raise EventcapError(f"--system {name} has the same run twice. Give each run once.")
    return systems


def predictions_file(place: AnyPath) -> Path:
    """A run folder stands for the predictions that `train` left in it."""
    path = Location(place).local("`evaluate`, for its predictions,")
    if (path / PREDICTIONS_FILE).is_file():
        return path / PREDICTIONS_FILE
    if (path / "run.json").is_file():
        raise EventcapError(
            f"The run folder {path} has no {PREDICTIONS_FILE}, which `train` writes when it finishes with "
            f"--val. Make one with `eventcap predict {path} SHARDS --out {path / PREDICTIONS_FILE}`."
        )
    return path


def read_systems(
    paths: Sequence[Path], references: References, localisation: bool, given_events: bool, layout: Path | None
) -> tuple[list[Predictions], ScoredTask, list[str]]:
    """Each file's predictions under the references' ids, the task that they answer, and any warnings."""
    durations = {video.id: video.duration for video in references.videos()}
    as_read = [
        read_predictions(path, timed=not references.clips, layout=layout, durations=durations)
        for path in paths
    ]
    systems = [references.match(system, path) for system, path in zip(as_read, paths, strict=True)]
    task = "localisation" if localisation else _task_answered(references, systems[0], given_events)
    has_sentences = task not in ("detection", "localisation")
    scores_sentences = has_sentences and references.has_captions

    warnings = []
    for path, original, system in zip(paths, as_read, systems, strict=True):
        _refuse_corrected(path)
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
        cautions.check_alphabet(references)
        warnings += cautions.about_non_ascii(references.sentences(), "reference")
        if not java_available():
            warnings.append(
                f"Without Java there is no METEOR or SODA, and the rest use NLTK's tokenizer. {INSTALL_JAVA}"
            )
    return systems, task if references.has_captions else "detection", warnings


def _task_answered(references: References, predictions: Predictions, given_events: bool) -> ScoredTask:
    if references.clips:
        return "clip_captioning"
    if given_events:
        return "given_events"
    sentences = [event.sentence.strip() for events in predictions.values() for event in events]
    return "detection" if sentences and not any(sentences) else "dense_captioning"


def _read_source(
    path: AnyPath, split: str | None, layout: Path | None, for_training: bool
) -> list[list[AnnotatedVideo]]:
    """The videos of each annotation file. Shards give the files that they were prepared from, unrepaired."""
    split_flag = "--train-split" if for_training else "--split"
    if not _is_shards(path):
        videos = read_reference_file(Path(path), split, split_flag, layout)
        if not for_training and (drafts := sum(video.model_labelled for video in videos)):
            _refuse_drafts(path, drafts)
        return [[AnnotatedVideo(video.video()) for video in videos]]
    if split is not None:
        raise EventcapError(
            f"{Location(path)} is a folder, and shards have no splits. Leave out {split_flag}."
        )
    shards = Shards([path])
    if not for_training and shards.drafts:
        _refuse_drafts(path, shards.drafts)
    if untimed := list(map(shards.entries.id, shards.entries.untimed.nonzero()[0].tolist())):
        warn_untimed(shards.label, untimed)
    most = _MOST_TRAIN if for_training else len(shards)
    sample = sorted(nsmallest(most, range(len(shards)), key=partial(sampling_order, shards)))
    files = defaultdict(list)
    for index, references in zip(sample, shards.all_references(sample), strict=True):
        for reference in references:
            files[reference.file].append(AnnotatedVideo(reference.original, shards, index))
    return list(files.values())


def _is_shards(path: AnyPath) -> bool:
    """Tell shards from annotation files. An empty folder counts as shards, whose error is the clearer."""
    if Location(path).is_url or not Path(path).is_dir():
        return Location(path).is_url
    names = [file.name for file in Path(path).iterdir()]
    return not names or any(name in (MANIFEST_FILE, PARTS) or name.endswith(".tar") for name in names)
