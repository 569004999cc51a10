"""The commands that apply a model to shards, and the one that registers it."""

from pathlib import Path
from typing import Literal

import eventcap
from eventcap.launch.cli.data import AcceptFlag, PartFlag, PrecisionFlag

Switch = Literal["on", "off"]


def switched(flag: Switch | None) -> bool | None:
    return None if flag is None else flag == "on"


def align(
    model: Path,
    shards: str,
    /,
    *,
    out: Path,
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    part: PartFlag = "1/1",
    overwrite: bool = False,
    accept: AcceptFlag = (),
) -> None:
    """Give captions their timestamps and a confidence, in an annotation file that `prepare` reads.

    Args:
        model: A model from `eventcap weakly`: its folder, its run folder or its address.
        shards: The videos and their captions, by path or URL.
        out: The file to write.
        windows: Whether a long video goes through overlapping windows. They are on, except under `paper`.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace a file at --out that this command did not write, or that has been edited.
    """
    eventcap.align(
        model,
        shards,
        out=out,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        part=part,
        overwrite=overwrite,
        accept=accept,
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
    min_confidence: float = 0.0,
    batch_size: int = 32,
    precision: PrecisionFlag = "auto",
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    part: PartFlag = "1/1",
    overwrite: bool = False,
    accept: AcceptFlag = (),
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
        min_confidence: Drop detected events whose confidence is below this, from 0 to 1. Given spans are
            always kept.
        batch_size: Videos decoded together.
        precision: Of the captioner. auto is bf16 where the hardware has it and it is faster.
        windows: Whether a long video goes through overlapping windows. By default, as in training.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace a file at --out that this command did not write, or that has been edited.
    """
    eventcap.predict(
        model,
        shards,
        out=out,
        given_events=given_events,
        clip=clip,
        beam_size=beam_size,
        samples=samples,
        min_confidence=min_confidence,
        batch_size=batch_size,
        precision=precision,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        part=part,
        overwrite=overwrite,
        accept=accept,
    )


def register(model: Path, /, *, name: str, alias: str | None = None) -> None:
    """Make a model a version in the MLflow model registry, and print its address.

    Args:
        model: A model folder, a run folder, or an address such as runs:/RUN_ID/model or models:/NAME/3.
        name: The registered model. If these weights are a version of it already, none is added.
        alias: A name for this version, such as champion. It moves here from any other version.
    """
    print(eventcap.register(model, name, alias=alias))
