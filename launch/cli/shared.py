"""The flags that several commands share.

A command's flags are the fields of a dataclass, named as the parameters of the public function that it calls.
A field's docstring is its help, and a nested dataclass is a group of its own in `--help`.
"""

from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from eventcap.core.refusals import Case
from eventcap.core.types import InferencePrecision

_Flags = TypeVar("_Flags")

Flat = Annotated[_Flags, tyro.conf.arg(name="")]
Group = Annotated[_Flags, tyro.conf.OmitArgPrefixes]

Accept = Annotated[
    tuple[Case, ...],
    tyro.conf.arg(metavar="CASE...", help="Go on despite these faults. Each refusal names its case."),
]
Layout = Annotated[
    Path | None,
    tyro.conf.arg(help="A YAML file that says where the ids, times and captions are. See docs/data.md."),
]
Precision = Annotated[
    InferencePrecision,
    tyro.conf.arg(help="The models' number format. auto is bf16 where the hardware has it and it is faster."),
]
_ON_OR_OFF = tyro.constructors.PrimitiveConstructorSpec[bool | None](
    nargs=1,
    metavar="{on,off}",
    choices=("on", "off"),
    instance_from_str=lambda words: words == ["on"],
    is_instance=lambda value: isinstance(value, bool | None),
    str_from_instance=lambda value: ["auto" if value is None else "on" if value else "off"],
)


@dataclass(frozen=True, kw_only=True)
class ClusterFlags:
    """For a job array. Under a launcher, the ranks share out the work without any flag."""

    part: Annotated[str, tyro.conf.arg(metavar="I/N")] = "1/1"
    """Do only part I of N, such as 2/8. All parts take the same --out."""


@dataclass(frozen=True, kw_only=True)
class SpeechFlags:
    """Any of these has Whisper transcribe the videos' sound."""

    speech: bool = False
    """Use what is said, as well as what is seen. A model that was trained with speech needs no flag."""
    transcriber: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Whisper's name or folder. By default, the one that a model was trained with, or openai/whisper-base."""
    spoken_language: Annotated[str | None, tyro.conf.arg(metavar="CODE")] = None
    """The language that is spoken, such as de. By default Whisper detects it."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """How a trained model is applied."""

    windows: Annotated[bool | None, tyro.conf.FlagConversionOff, _ON_OR_OFF] = None
    """Whether a long video goes through overlapping windows. By default, as in training."""
    ignore_feature_space: bool = False
    """Accept features of the right width whose feature space has another name."""


@dataclass(frozen=True, kw_only=True)
class DecodingFlags(ModelFlags):
    """How the model finds and describes events."""

    beam_size: int | None = None
    """The width of the beam search. 1 is greedy."""
    min_confidence: float = 0.0
    """Drop detected events whose confidence is below this, from 0 to 1. Given spans are always kept."""
    precision: Precision = "auto"


def keywords(flags: object) -> dict[str, Any]:
    """The flags' values by name, with those of their groups."""
    values: dict[str, Any] = {}
    for name, value in vars(flags).items():
        values |= keywords(value) if is_dataclass(value) else {name: value}
    return values
