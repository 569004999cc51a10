"""The commands that apply a model to shards, and the one that registers it."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import eventcap
from eventcap.launch.cli.shared import Accept, ClusterFlags, DecodingFlags, Flat, Group, ModelFlags, keywords


@dataclass(frozen=True, kw_only=True)
class ShardsFlags:
    model: Positional[Path]
    """The model's folder, its run folder, or an address such as models:/NAME@champion."""
    shards: Positional[str]
    """The shards of the videos, by path or URL."""
    out: Path
    """The file to write."""
    overwrite: bool = False
    """Replace a file at --out that this command did not write, or that has been edited."""
    accept: Accept = ()


@dataclass(frozen=True, kw_only=True)
class PredictFlags(ShardsFlags):
    given_events: bool = False
    """Describe the annotated spans instead of detecting events."""
    clip: bool = False
    """The videos are trimmed: describe each as one event."""
    samples: int | None = None
    """Draw so many captions, and keep the one most like the others. It is the default for clips."""
    batch_size: int = 32
    """Videos decoded together."""
    decoding: Group[DecodingFlags]
    cluster: Group[ClusterFlags]


def predict(flags: Flat[PredictFlags]) -> None:
    """Detect and describe events with a fine-tuned model, into the ActivityNet challenge's JSON."""
    eventcap.predict(**keywords(flags))


@dataclass(frozen=True, kw_only=True)
class AlignFlags(ShardsFlags):
    applying: Flat[ModelFlags]
    cluster: Group[ClusterFlags]


def align(flags: Flat[AlignFlags]) -> None:
    """Give captions timestamps with a model from `weakly`, in an annotation file that `prepare` reads."""
    eventcap.align(**keywords(flags))


def register(
    model: Path | None = None, /, *, name: str, describer: str | None = None, alias: str | None = None
) -> None:
    """Make a model a version in the MLflow model registry, and print its address.

    Args:
        model: A model folder, a run folder, or an address such as runs:/RUN_ID/model or models:/NAME/3.
        name: The registered model. If these weights are a version of it already, none is added.
        describer: In place of a model, an unadapted describer: its name on huggingface.co, or its folder.
        alias: A name for this version, such as champion. It moves here from any other version.
    """
    print(eventcap.register(model, name, describer=describer, alias=alias))
