"""The flags of the training commands, and the config that they stand for."""

from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from eventcap.core.errors import EventcapError
from eventcap.core.files import read_json
from eventcap.core.refusals import Case

if TYPE_CHECKING:
    from eventcap.launch.config import Config

_SCHEDULE_FLAGS = ("steps", "epochs", "patience", "batch_size", "learning_rate", "validate_every")
_SETTING_OF_FLAG = {
    **{name: name for name in ("seed", "weights", "stitch", "ignore_feature_space", "new_feature_space")},
    **{name: name for name in ("init", "concept_model", "language_model")},
    "concepts": "train_concepts",
    "describer": "adapt.describer",
    "prompt": "adapt.prompt",
    "task": "finetune.task",
    "induced_set_size": "weakly.network.induced_set_size",
}


@dataclass(frozen=True, kw_only=True)
class ResourceFlags:
    """For GPUs, several ranks and long jobs. On one machine, the defaults do."""

    micro_batch_size: int | None = None
    """Rows per forward pass. This changes the memory used, not what is learned."""
    precision: Literal["auto", "float32", "bf16", "fp16"] | None = None
    """Of the forward and backward passes: by default auto, which is bf16 where that is faster."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """What ZeRO shards over the ranks: 0 nothing, 1 the optimiser, 2 also gradients, 3 also weights."""
    deepspeed_config: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A DeepSpeed JSON of your own. A value that conflicts with these settings is an error."""
    workers: int | None = None
    """Data-loading processes for each rank: by default none on a CPU, and one a spare core for a GPU."""
    checkpoint_every: int | None = None
    """Steps between checkpoints."""
    checkpoint_minutes: float | None = None
    """The longest time between checkpoints."""
    keep_checkpoints: int | None = None
    """How many of the newest checkpoints to keep, besides the best one."""
    stop_after_minutes: float | None = None
    """A time budget, after which the job saves and exits with status 75."""
    timeout_minutes: float | None = None
    """End a job of several ranks if one of them is stuck for this long."""


@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    train: Annotated[list[str], tyro.conf.arg(metavar="SHARDS...")] = field(default_factory=list)
    """The shards to train on: one or more sources, by path or URL."""
    weights: Annotated[list[float], tyro.conf.arg(metavar="W...")] = field(default_factory=list)
    """How often each source is drawn, relative to the others. By default, in proportion to its size."""
    stitch: bool = False
    """Join random clips into untrimmed videos, so that they teach detection too."""
    val: Annotated[str | None, tyro.conf.arg(metavar="SHARDS")] = None
    """The shards to validate on, which pick the best model."""
    out: Annotated[Path, tyro.conf.arg(metavar="RUN")]
    """The run folder. The same command, run again, resumes there."""
    overwrite: bool = False
    """Delete a run with other settings in --out, or any other file that is in this run's way."""
    accept: Annotated[tuple[Case, ...], tyro.conf.arg(metavar="CASE...")] = ()
    """Go on despite these faults. Each refusal names its case."""
    preset: Literal["tiny", "small", "base", "paper"] | None = None
    """The settings to start from: base, unless --init or --config names another."""
    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A YAML file of settings, such as an earlier run's config.yaml."""
    steps: int | None = None
    """Optimiser steps, for each stage. By default the preset's, or fewer on a small data set."""
    epochs: float | None = None
    """Passes over the data, for each stage, instead of --steps."""
    patience: int | None = None
    """Stop early, once this many validations in a row are worse than the best."""
    seed: int | None = None
    """The seed of the initial weights, the order of the data, the masks and dropout."""
    batch_size: int | None = None
    """Rows per step, over all ranks."""
    learning_rate: float | None = None
    """The learning rate after warm-up."""
    validate_every: int | None = None
    """Steps between validations."""
    ignore_feature_space: bool = False
    """Accept features of the right width whose feature space has another name."""
    register: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Register the finished model under this name in the MLflow model registry."""
    set: Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE...")] = (
        field(default_factory=list)
    )
    """Any other settings, such as model.dropout=0.2."""
    cluster: Annotated[ResourceFlags, tyro.conf.OmitArgPrefixes] = field(default_factory=ResourceFlags)

    def to_config(self, *stages: str) -> "Config":
        from eventcap.launch.config import load_config

        return load_config(
            train=self.train,
            val=self.val,
            preset=self.preset,
            file=self.config,
            settings=self.settings(*stages),
            out=None if self.overwrite else self.out,
            accept=self.accept,
        )

    def settings(self, *stages: str) -> dict[str, object]:
        """The single values that the flags give, by dotted name."""
        if self.steps is not None and self.epochs is not None:
            raise EventcapError("--steps and --epochs both say how long to train. Give one of them.")
        loop = {name: getattr(self, name) for name in _SCHEDULE_FLAGS}
        loop |= {each.name: getattr(self.cluster, each.name) for each in fields(ResourceFlags)}
        from_json = _read_deepspeed_config(file) if (file := loop.pop("deepspeed_config")) else {}
        flags = {f"{stage}.{name}": value for stage in stages for name, value in loop.items()}
        flags |= {f"{stage}.compile": self._given("compile") for stage in stages if stage != "concepts"}
        flags |= {name: self._given(flag) for flag, name in _SETTING_OF_FLAG.items()}
        flags |= {f"{stages[-1]}.best_by": self._given("best_by")}
        flags |= {"pretrain.lambda": _read_lambda(self._given("lambda_"))}
        settings = {f"{stage}.{name}": value for stage in stages for name, value in from_json.items()}
        settings |= dict(parse_setting(text) for group in self.set for text in group)
        settings |= {name: value for name, value in flags.items() if value is not None}
        for stage in stages:
            if f"{stage}.steps" in settings:  # as in --epochs 3 --set finetune.steps=50
                settings.pop(f"{stage}.epochs", None)
        return settings

    def _given(self, flag: str) -> Any:
        """A flag's value, or None if it was left out or this command lacks it."""
        value = getattr(self, flag, None)
        return None if value is False or value == [] else value


@dataclass(frozen=True, kw_only=True)
class StartFlags(TrainingFlags):
    init: Annotated[Path | None, tyro.conf.arg(metavar="MODEL")] = None
    """A model to start from, by folder or address, instead of a new network."""
    new_feature_space: bool = False
    """Give the model in --init a new input projection for any features that it has not seen."""
    concept_model: Annotated[Path | None, tyro.conf.arg(metavar="MODEL")] = None
    """A model from `eventcap concepts`, whose concept features are added to a new network's input."""
    language_model: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Write the captions with this pretrained model, such as google/flan-t5-small, by hub name or folder."""
    compile: bool = False
    """Run UEDVC's layers through torch.compile, which takes about a minute at the start."""


@dataclass(frozen=True, kw_only=True)
class PretrainFlags(StartFlags):
    lambda_: Annotated[str | None, tyro.conf.arg(name="lambda", metavar="P")] = None
    """The share of three-modality batches, which are those with text, such as 0.5 or 1/3."""


@dataclass(frozen=True, kw_only=True)
class FinetuneFlags(StartFlags):
    task: Literal["detection", "captioning", "both"] | None = None
    """What to learn. The default is both, or captioning where the data are clips."""
    best_by: Annotated[str | None, tyro.conf.arg(metavar="SCORE")] = None
    """The validation score that picks the model: loss, f1, cider, meteor, soda_c and so on."""


@dataclass(frozen=True, kw_only=True)
class RecipeFlags(FinetuneFlags, PretrainFlags):
    concepts: bool = False
    """Train a concept model first, and use its features."""


@dataclass(frozen=True, kw_only=True)
class WeaklyFlags(TrainingFlags):
    induced_set_size: Annotated[int | None, tyro.conf.arg(metavar="K")] = None
    """How many of a video's top concepts lend their features to the captioner."""
    best_by: Annotated[str | None, tyro.conf.arg(metavar="SCORE")] = None
    """What picks the model: loss, or a score that uses validation timestamps, such as meteor."""


@dataclass(frozen=True, kw_only=True)
class AdaptFlags(TrainingFlags):
    labels: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="LABELS...")] = ()
    """The report's download, or any annotations that `prepare` reads. Uncorrected drafts are left out."""
    videos: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PATH...")] = ()
    """The labelled videos, as files or folders."""
    backbone: str | None = None
    """A copy of facebook/dinov2-small, which finds their scenes."""
    describer: str | None = None
    """The vision-language model to adapt, by its name on huggingface.co or its folder, as for `caption`."""
    prompt: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None
    """What to ask about each event, if you drafted with a --prompt. The model keeps it."""
    split: str | None = None
    """The split of LABELS to take: its name, or a file that lists its videos."""
    layout: Path | None = None
    """A YAML file that says where the ids, times and captions are. See docs/data.md."""
    skip_missing: bool = False
    """Leave out the labels whose videos are not in --videos."""
    train: Annotated[list[str], tyro.conf.arg(metavar="SHARDS...")] = field(default_factory=list)
    """For large sets, in place of LABELS and --videos: shards from `prepare --videos`, by path or URL."""
    val: Annotated[str | None, tyro.conf.arg(metavar="SHARDS")] = None
    """Such shards to judge the result on. By default, a fifth of the videos is held out."""
    best_by: Annotated[str | None, tyro.conf.arg(metavar="SCORE")] = None
    """Pick the model by one score, not by the verdict: loss, cider, rouge_l, meaning or own_event."""
    steps: int | None = None
    """Optimiser steps. By default, as many as make two passes over the events."""
    stitch: tyro.conf.Suppress[bool] = False
    preset: tyro.conf.Suppress[None] = None
    ignore_feature_space: tyro.conf.Suppress[bool] = False


def _read_lambda(text: str | None) -> float | None:
    try:
        return None if text is None else float(Fraction(text))
    except (ValueError, ZeroDivisionError):
        raise EventcapError(f"--lambda should be a number such as 0.5 or 1/3, not '{text}'.") from None


def _read_deepspeed_config(path: Path) -> dict[str, object]:
    """Turn a DeepSpeed config file into settings. They hold its content, so that config.yaml is complete."""
    from eventcap.training.deepspeed_config import implied_settings

    content = read_json(path)
    if not isinstance(content, dict):
        raise EventcapError(f"--deepspeed-config {path} should hold a JSON object of DeepSpeed's settings.")
    return {"deepspeed": content} | implied_settings(content)


def parse_setting(text: str) -> tuple[str, object]:
    from eventcap.core.settings_file import parse_yaml  # pydantic would slow --help down

    name, equals, value = text.partition("=")
    if not (name and equals):
        raise EventcapError(f"--set takes NAME=VALUE, such as model.dropout=0.2, not '{text}'.")
    return name, parse_yaml(value, f"The value of --set {name}")
