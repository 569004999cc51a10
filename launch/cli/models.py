"""The commands that use a trained model, and the one that scores its predictions."""

from json import dumps
from pathlib import Path
from typing import Annotated, Literal

import tyro

import eventcap
from eventcap.launch.cli.data import Videos

Switch = Literal["on", "off"]


def switched(flag: Switch | None) -> bool | None:
    return None if flag is None else flag == "on"


def caption(
    model: Path,
    videos: Videos,
    /,
    *,
    out: Path,
    references: tuple[Path, ...] = (),
    split: str | None = None,
    span: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="START END")] = None,
    clip: bool = False,
    duration: float | None = None,
    backbone: str | None = None,
    beam_size: int | None = None,
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> None:
    """Caption videos, into JSON, WebVTT and SRT subtitles, and a report for the browser.

    Args:
        model: A fine-tuned model's folder, its run folder, or an address such as models:/NAME@champion.
        videos: Video files, folders of them, or feature files (.h5, .hdf5 or .npy).
        out: The folder to write to.
        references: Annotation files, whose events the report shows beside the model's.
        split: The split to take from references that have several.
        span: Describe these seconds of each video, instead of detecting events.
        clip: The videos are trimmed: describe each as one event.
        duration: The seconds that each video of a feature file lasts, where the file does not say.
        backbone: A copy of the model's backbone, if it is no longer where the model was trained with it.
        beam_size: The width of the beam search. 1 is greedy.
        windows: Whether a long video goes through overlapping windows. They are on, except under `paper`.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace subtitles and other files in --out that this command did not write.
    """
    eventcap.caption(
        model,
        videos,
        out=out,
        references=references,
        split=split,
        span=span,
        clip=clip,
        duration=duration,
        backbone=backbone,
        beam_size=beam_size,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        overwrite=overwrite,
    )


def align(
    model: Path,
    shards: str,
    /,
    *,
    out: Path,
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> None:
    """Give captions their timestamps and a confidence, in an annotation file that `prepare` reads.

    Args:
        model: A model from `eventcap weakly`: its folder, its run folder or its address.
        shards: The videos and their captions, by path or URL.
        out: The file to write.
        windows: Whether a long video goes through overlapping windows. They are on, except under `paper`.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace a file at --out that this command did not write.
    """
    eventcap.align(
        model,
        shards,
        out=out,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        overwrite=overwrite,
    )


def predict(
    model: Path,
    shards: str,
    /,
    *,
    out: Path,
    given_events: bool = False,
    clip: bool = False,
    beam_size: int | None = None,
    samples: int | None = None,
    batch_size: int = 32,
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> None:
    """Detect and describe events, into the ActivityNet challenge's JSON.

    Args:
        model: A fine-tuned model's folder, its run folder, or an address such as models:/NAME@champion.
        shards: The videos, by path or URL.
        out: The file to write.
        given_events: Describe the annotated spans instead of detecting events.
        clip: The videos are trimmed: describe each as one event.
        beam_size: The width of the beam search. 1 is greedy, which is the default for events.
        samples: Draw so many captions, and keep the one most like the others. It is the default for clips.
        batch_size: Videos decoded together.
        windows: Whether a long video goes through overlapping windows. They are on, except under `paper`.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace a file at --out that this command did not write.
    """
    eventcap.predict(
        model,
        shards,
        out=out,
        given_events=given_events,
        clip=clip,
        beam_size=beam_size,
        samples=samples,
        batch_size=batch_size,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        overwrite=overwrite,
    )


def register(model: Path, /, *, name: str, alias: str | None = None) -> None:
    """Make a model a version in the MLflow model registry, and print its address.

    Args:
        model: A model folder, a run folder, or an address such as runs:/RUN_ID/model or models:/NAME/3.
        name: The registered model. If these weights are a version of it already, none is added.
        alias: A name for this version, such as champion. It moves here from any other version.
    """
    print(eventcap.register(model, name, alias=alias))


def evaluate_command(
    predictions: Path,
    /,
    *,
    references: list[str],
    train: tuple[str, ...] = (),
    split: str | None = None,
    train_split: str | None = None,
    protocol: Literal[2018, 2021] = 2018,
    no_meteor: bool = False,
    given_events: bool = False,
    localisation: bool = False,
    compare: Path | None = None,
    adverse: bool = False,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Score predictions by the official protocols, with confidence intervals and a blind baseline.

    Args:
        predictions: A file in the ActivityNet challenge's layout, or near it.
        references: Annotation files to score against, or shards on disk or at a URL.
        train: Annotations or shards to fit the blind baseline on, in place of held-out references.
        split: The split to take from reference files that have several.
        train_split: The split to take from training files that have several.
        protocol: The year of the ActivityNet challenge whose caption scores to give.
        no_meteor: Leave out METEOR and SODA, which take most of the time.
        given_events: Score captions of the annotated spans, each reference file on its own spans.
        localisation: Give R@1, for predictions that place the references' own sentences in time.
        compare: A second predictions file, for a paired comparison.
        adverse: Also score the predictions after each of four operations that make them worse.
        seed: For the bootstrap, the adverse operations and the 2021 protocol's random words.
        json: Print JSON in place of the tables.
    """
    from eventcap.evaluation.evaluate import evaluate

    report = evaluate(
        predictions,
        references=references,
        train=train,
        split=split,
        train_split=train_split,
        protocol=protocol,
        meteor=not no_meteor,
        given_events=given_events,
        localisation=localisation,
        compare=compare,
        adverse=adverse,
        seed=seed,
    )
    if json:
        print(dumps(report.to_json(), indent=2))
    else:
        report.show()
