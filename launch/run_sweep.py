"""`tune`: from a config and a sweep to trials, each of them checked before the first starts."""

from dataclasses import replace
from pathlib import Path

import torch

from eventcap.core.console import say
from eventcap.core.distributed.environment import find_place
from eventcap.core.distributed.world import World, default_device
from eventcap.core.errors import EventcapError, counted
from eventcap.core.settings import Settings
from eventcap.core.types import AnyPath
from eventcap.launch import trial_rank
from eventcap.launch.config import Config, steps_over_epochs, with_settings
from eventcap.launch.resolve import open_data, resolve, sources_by_stage
from eventcap.launch.schedule import fitted_settings
from eventcap.launch.stages import STAGES, swept_stages
from eventcap.launch.training import run_folder, stored_settings, tracked
from eventcap.training.loader import BatchPlan
from eventcap.tune.space import Point, Sweep
from eventcap.tune.supervisor import SWEEP_OUTPUTS, conduct
from eventcap.tune.trial import Resources, Trial, shown, trial_name

_NOT_SWEPT = {
    "seed": "Repeat the trials with --seeds.",
    "val": "Trials are compared on the same data.",
    "best_by": "Trials are compared by the same score.",
    "preset": "Sweep the settings in which the presets differ.",
    "format_version": "It is not a training setting.",
    "stop_after_minutes": "It is the budget of the whole sweep.",
}


def run_sweep(
    config: Config,
    sweep: Sweep,
    out: AnyPath,
    *,
    address: str | None = None,
    ranks: int = 1,
    cpus: int = 1,
    gpus: float | None = None,
    parallel: int | None = None,
    register: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Run a sweep around `config` in the folder `out`, or resume it there. Returns the best model's folder.

    Ray is started on this machine, unless `address` names a cluster. A trial has `ranks` processes, each
    with `cpus` cores and `gpus` GPUs. At most `parallel` trials run at once. `overwrite` lets the sweep
    replace files in `out` that it did not write, or that have been edited.
    """
    if find_place().size > 1:
        raise EventcapError("A sweep starts its own ranks. Run it without a launcher, and pass --ranks.")
    if config.val is None and not STAGES[swept_stages(sweep.command)[-1]].factory.holds_out:
        raise EventcapError("Trials are judged on validation data. Pass --val SHARDS.")
    asked = {"address": address, "ranks": ranks, "cpus": cpus, "gpus": gpus, "parallel": parallel}
    resources, out = Resources.parse(asked, "The trials' resources"), Path(out).absolute()
    minutes = getattr(config, swept_stages(sweep.command)[-1]).stop_after_minutes
    # The precision is chosen once for all trials, so that their scores compare.
    like_a_trial = World(0, 1, torch.device("cpu") if gpus == 0 else default_device())
    with (
        tracked(out, register),
        resolve(
            sweep.command, config, out, overwrite, sweep=sweep, world=like_a_trial, remote=bool(address)
        ) as setup,
    ):
        for line in setup.news:
            say(line)
        trials = _trials(setup.config, sweep, out, ranks, shares_gpu=0 < (resources.gpus or 0) < 1)
        run = run_folder(setup, f"tune {sweep.command}")
        settings = run.config | {"sweep": sweep.model_dump(mode="json")}
        run = replace(run, config=settings, more_outputs=SWEEP_OUTPUTS)
        with run.claimed(World(0, 1, torch.device("cpu"))):
            conduct(run, trials, resources, sweep.asha, trial_rank.__name__, minutes)
    return run.model


def _trials(config: Config, sweep: Sweep, out: Path, ranks: int, shares_gpu: bool = False) -> list[Trial]:
    for name in sweep.space:
        _check_name(name, config, sweep)
    trials: dict[str, Trial] = {}
    points = sweep.points(config.seed)
    for seed in range(config.seed, config.seed + sweep.seeds):  # every point runs once before any repeats
        for point in points:
            trial = _trial(config, sweep.command, point, seed, out, ranks, shares_gpu)
            trials[trial.name] = trial
    if len(trials) < (asked := (sweep.trials or len(points)) * sweep.seeds):
        say(f"The sweep has only {counted(len(trials), 'different trial')}, not {asked}.")
    if sweep.asha and all(trial.planned_validations < 2 for trial in trials.values()):
        raise EventcapError(
            "ASHA stops trials at their validations, and these validate only at their end. "
            "Lower --validate-every."
        )
    return list(trials.values())


def _check_name(name: str, config: Config, sweep: Sweep) -> None:
    """Refuse a setting that cannot be swept, or that no trial reads, so that all would score the same."""
    section, key = name.partition(".")[0], name.rpartition(".")[2]
    if key in _NOT_SWEPT:
        raise EventcapError(f"{name} cannot be swept. {_NOT_SWEPT[key]}")
    read = {each for stage in swept_stages(sweep.command) for each in (stage, *STAGES[stage].shared_settings)}
    if not config.train_concepts and "train_concepts" not in sweep.space:
        read.discard("concepts")
    if not config.language_model and "language_model" not in sweep.space:
        read.discard("language")
    if isinstance(getattr(config, section, None), Settings) and section not in read:
        raise EventcapError(
            f"{name} has no effect on `eventcap {sweep.command}` as it is set up. "
            f"Sweep a setting under {', '.join(sorted(read))}, or name another command in the sweep's file."
        )


def _trial(
    shared: Config, command: str, point: Point, seed: int, out: Path, ranks: int, shares_gpu: bool
) -> Trial:
    source = f"The trial with {', '.join(f'{name}={shown(value)}' for name, value in point.items())}"
    config = with_settings(shared, steps_over_epochs(point) | {"seed": seed}, source)
    # Use the parsed values, so that 1e-3 and 0.001 are the same trial.
    point = {name: _look_up(stored_settings(config), name) for name in point}
    if any(getattr(config, stage).epochs for stage in swept_stages(command)):
        _, sources = sources_by_stage(command, config, open_data(config))  # a sweep may vary `train` too
        config = with_settings(config, fitted_settings(config, sources), source)
    stages = [stage for stage in swept_stages(command) if stage != "concepts" or config.train_concepts]
    try:
        world = World(0, ranks, torch.device("cpu"))
        plans = {stage: BatchPlan.make(getattr(config, stage), world) for stage in stages}
    except EventcapError as error:
        raise EventcapError(f"{source}: {error}") from None
    if (
        command == "train"
        and config.pretrain.detector_lambda is not None
        and config.finetune.task in (None, "both")
    ):
        raise EventcapError(
            "With pretrain.detector_lambda, `train` makes two networks, and a trial is judged by one. "
            "Pass --task detection or --task captioning, or --set pretrain.detector_lambda=null."
        )
    # Record the sizes, so that one process given this config draws the same dropout, and so that a trial
    # with a share of a GPU does not fill all of it.
    if ranks > 1 or shares_gpu:
        sizes = {f"{stage}.micro_batch_size": plan.micro_batch_size for stage, plan in plans.items()}
        config = with_settings(config, sizes, source)
    return Trial(
        folder=out / "trials" / trial_name(point, seed),
        command=command,
        point=point,
        config=config.model_dump(mode="json"),
        public_config=stored_settings(config),
        stages=stages,
    )


def _look_up(settings: object, name: str) -> object:
    for key in name.split("."):
        assert isinstance(settings, dict)
        settings = settings[key]
    return settings
