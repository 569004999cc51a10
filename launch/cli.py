"""The `eventcap` command. Each subcommand is a thin call of a public function, imported when it is used."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import tyro

import eventcap
from eventcap.launch.data_commands import inspect, prepare
from eventcap.launch.evaluate import evaluate_command
from eventcap.launch.exit_status import exit_status
from eventcap.launch.slurm_command import slurm
from eventcap.launch.training_flags import (
    FinetuneFlags,
    PretrainFlags,
    RecipeFlags,
    TrainingFlags,
    WeaklyFlags,
)
from eventcap.launch.tune_command import tune
from eventcap.launch.video_commands import Switch, caption, extract, switched

_FLAT = tyro.conf.arg(name="")


def demo(*, out: Path = Path("eventcap-demo"), overwrite: bool = False) -> None:
    """Render small videos, train on them, and show what the model finds in a report. It needs no download.

    Args:
        out: The folder for the videos, the runs and the report.
        overwrite: Use a folder that holds other files, and replace those that are in the way.
    """
    eventcap.run_demo(out, overwrite=overwrite)


def concepts(flags: Annotated[TrainingFlags, _FLAT]) -> None:
    """Train the BiLSTM whose hidden states are concept features."""
    eventcap.run_concepts(
        flags.to_config("concepts"), flags.out, register=flags.register, overwrite=flags.overwrite
    )


def pretrain(flags: Annotated[PretrainFlags, _FLAT]) -> None:
    """Pretrain with MLM, MVFR and MEFM."""
    eventcap.run_pretraining(
        flags.to_config("pretrain"), flags.out, register=flags.register, overwrite=flags.overwrite
    )


def finetune(flags: Annotated[FinetuneFlags, _FLAT]) -> None:
    """Fine-tune for detection, captioning or both, from --init or from scratch."""
    eventcap.run_finetuning(
        flags.to_config("finetune"), flags.out, register=flags.register, overwrite=flags.overwrite
    )


def train(flags: Annotated[RecipeFlags, _FLAT]) -> None:
    """Run the whole recipe: pretrain, fine-tune, predict and evaluate."""
    eventcap.run_recipe(
        flags.to_config("concepts", "pretrain", "finetune"),
        flags.out,
        register=flags.register,
        overwrite=flags.overwrite,
    )


def weakly(flags: Annotated[WeaklyFlags, _FLAT]) -> None:
    """Train EC-SL, from captions that need no timestamps."""
    eventcap.run_weakly(
        flags.to_config("weakly"), flags.out, register=flags.register, overwrite=flags.overwrite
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


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "extract": extract,
    "prepare": prepare,
    "inspect": inspect,
    "concepts": concepts,
    "pretrain": pretrain,
    "finetune": finetune,
    "train": train,
    "weakly": weakly,
    "tune": tune,
    "predict": predict,
    "caption": caption,
    "align": align,
    "evaluate": evaluate_command,
    "register": register,
    "slurm": slurm,
}


def run_command(arguments: Sequence[str]) -> None:
    tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="eventcap",
        description=eventcap.__doc__,
        # DeepSpeed's launcher adds --local_rank, which the environment says as well.
        args=[word for word in arguments if not word.startswith("--local_rank=")] or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with exit_status(arguments):
        run_command(arguments)
