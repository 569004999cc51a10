"""The commands that train: one for each stage, `train` and `tune`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated

import tyro

import eventcap
from eventcap.core.errors import EventcapError
from eventcap.launch.cli.shared import Flat, Group
from eventcap.launch.flags import AdaptFlags, RecipeFlags, ResourceFlags, TrainingFlags
from eventcap.launch.stages import RECIPE, STAGES, Stage, swept_stages


@dataclass(frozen=True, kw_only=True)
class TrialFlags(ResourceFlags):
    """Where the trials run, and with what. On one machine, the defaults do."""

    ranks: int = 1
    """DeepSpeed ranks per trial."""
    cpus: int = 1
    """CPU cores per rank."""
    gpus: float | None = None
    """GPUs per rank: 0, 1, or a fraction such as 0.5. The default is 1 where there are any."""
    parallel: int | None = None
    """The most trials to run at once. By default, as many as fit."""
    address: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None
    """A Ray cluster to run on. The default is RAY_ADDRESS, and without that, this machine."""


@dataclass(frozen=True, kw_only=True)
class TuneFlags(RecipeFlags):
    sweep: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="lambda|induced-set|FILE")]
    """One of the papers' two sweeps, or a YAML file that describes another."""
    values: Annotated[list[str], tyro.conf.arg(metavar="VALUE...")] = field(default_factory=list)
    """The values to try, such as 0 1/3 1, in a sweep over one setting."""
    trials: int | None = None
    """How many points to try. In a grid search, they are picked from all over the grid."""
    seeds: int | None = None
    """Run each point with this many seeds, counting up from --seed, and rank the means."""
    asha: bool = False
    """Stop the worse half of the trials at validations 1, 2, 4 and so on."""
    best_by: Annotated[str | None, tyro.conf.arg(metavar="SCORE")] = None
    """The validation score that judges the trials: f1, cider, meteor, soda_c, r1_tiou_0.5 and so on."""
    induced_set_size: Annotated[int | None, tyro.conf.arg(metavar="K")] = None
    """The induced set's size, as in `weakly`, for a sweep over EC-SL's other settings."""
    cluster: Group[TrialFlags] = field(default_factory=TrialFlags)


def tune(flags: Flat[TuneFlags]) -> None:
    """Sweep λ, the induced set's size or any other settings, with Ray Tune."""
    from eventcap.core.settings_file import parse_yaml

    sweep = eventcap.load_sweep(
        flags.sweep,
        values=[parse_yaml(text, f"--values {text:.60}") for text in flags.values],
        trials=flags.trials,
        seeds=flags.seeds,
        asha=flags.asha or None,
        best_by=flags.best_by,
    )
    stages, flags = swept_stages(sweep.command), replace(flags, best_by=None)  # --best-by is the sweep's own
    for name in flags.settings(*stages):
        if name in sweep.space:
            raise EventcapError(f"A flag sets {name}, which the sweep varies. Leave it out, or use --values.")
        if name.partition(".")[0] in STAGES.keys() - {*stages}:
            raise EventcapError(f"A flag sets {name}, which `eventcap {sweep.command}` does not read.")
    eventcap.run_sweep(
        flags.to_config(*stages),
        sweep,
        flags.out,
        address=flags.cluster.address or os.environ.get("RAY_ADDRESS") or None,
        ranks=flags.cluster.ranks,
        cpus=flags.cluster.cpus,
        gpus=flags.cluster.gpus,
        parallel=flags.cluster.parallel,
        register=flags.register,
        overwrite=flags.overwrite,
    )


def train(flags: Flat[RecipeFlags]) -> None:
    """Run the whole recipe: pretrain, fine-tune, predict and evaluate."""
    eventcap.run_recipe(
        flags.to_config(*RECIPE), flags.out, register=flags.register, overwrite=flags.overwrite
    )


def adapt(flags: Flat[AdaptFlags]) -> None:
    names = ("videos", "out", "split", "layout", "skip_missing", "train", "val", "config", "register")
    options = {name: getattr(flags, name) for name in (*names, "backbone", "overwrite", "accept")}
    eventcap.adapt(flags.labels, settings=flags.settings("adapt"), **options)


adapt.__doc__ = STAGES["adapt"].summary


def _stage_command(stage: Stage) -> Callable[..., None]:
    def command(flags: TrainingFlags) -> None:
        from eventcap.launch.training import run_stage

        run_stage(stage.name, flags.to_config(stage.name), flags.out, flags.register, flags.overwrite)

    # tyro reads a command's flags from its annotations, and its help from its docstring.
    command.__annotations__ = {"flags": Annotated[stage.flags, tyro.conf.arg(name="")]}
    command.__doc__ = stage.summary
    return command


TRAINERS: dict[str, Callable[..., None]] = {name: _stage_command(stage) for name, stage in STAGES.items()} | {
    "adapt": adapt,  # it may first have to make its shards
    "train": train,
    "tune": tune,
}
