"""Training a stage in a run folder: from a config to a task, and the task through the loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from eventcap.core.console import say
from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError
from eventcap.core.locations import Location
from eventcap.core.outputs import check_folder
from eventcap.core.store.client import default_store_of
from eventcap.core.types import AnyPath
from eventcap.launch.config import Config
from eventcap.launch.resolve import Setup, resolve
from eventcap.launch.schedule import announce
from eventcap.launch.stages import STAGES
from eventcap.models.folder import find_model
from eventcap.pretrain.own_task import OwnTask
from eventcap.registry.register import check_registration, keep_model
from eventcap.registry.register import register as register_model
from eventcap.training.extra_losses import Loss, WithLosses
from eventcap.training.loader import BatchPlan
from eventcap.training.loop import fit
from eventcap.training.run_folder import RunFolder, StoredRun, model_identity
from eventcap.training.settings import FREE_ON_RESUME


def run_concepts(
    config: Config,
    out: AnyPath,
    *,
    register: str | None = None,
    overwrite: bool = False,
    losses: Sequence[Loss] = (),
) -> Path:
    """Train the tagger behind concept features in the run folder `out`, or resume there.

    Returns its model folder, which the other stages take as `concept_model`.
    """
    return run_stage("concepts", config, out, register, overwrite, losses)


def run_pretraining(
    config: Config,
    out: AnyPath,
    *,
    register: str | None = None,
    overwrite: bool = False,
    losses: Sequence[Loss] = (),
) -> Path:
    """Pretrain in the run folder `out`, or resume there. Returns the model folder.

    Args:
        config: From `load_config`.
        out: The run folder.
        register: The name under which the finished model goes to the MLflow model registry.
        overwrite: Delete another run, or other files, that are in this one's way.
        losses: Losses of your own, to add to the stage's.
    """
    return run_stage("pretrain", config, out, register, overwrite, losses)


def run_finetuning(
    config: Config,
    out: AnyPath,
    *,
    register: str | None = None,
    overwrite: bool = False,
    losses: Sequence[Loss] = (),
) -> Path:
    """Fine-tune `config.init`, or a new network. The arguments and result are as in `run_pretraining`."""
    return run_stage("finetune", config, out, register, overwrite, losses)


def run_weakly(
    config: Config,
    out: AnyPath,
    *,
    register: str | None = None,
    overwrite: bool = False,
    losses: Sequence[Loss] = (),
) -> Path:
    """Train EC-SL, which needs no timestamps. The arguments and result are as in `run_pretraining`."""
    return run_stage("weakly", config, out, register, overwrite, losses)


def run_task(
    network: nn.Module,
    config: Config,
    out: AnyPath,
    *,
    losses: Mapping[str, float],
    learning_rates: Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> Path:
    """Train a network of your own on the config's data, by its `pretrain` schedule. Returns the model folder.

    Args:
        network: A module that takes a list of `Sample`s, and returns each loss by name, summed over them.
            If it is an `eventcap.Network`, eventcap's commands can predict with the model.
        config: From `load_config`. Videos are averaged down to its `model.max_frames`.
        out: The run folder. The same call resumes there.
        losses: The weight of each loss.
        learning_rates: Separate rates for some of the network's child modules, by name. 0 freezes one.
        overwrite: Delete another run, or other files, that are in this one's way.
    """
    if config.init or config.concept_model or config.stitch:
        raise EventcapError(
            "run_task takes the videos and the network as they are. Leave out init, concept_model and stitch."
        )
    rates = dict(learning_rates or {})
    with tracked(Path(out)), resolve("pretrain", config, Path(out), overwrite, network=network) as setup:
        config, data = setup.config, setup.data
        task = OwnTask(network, losses, rates, data, config.pretrain, config.model.max_frames, config.seed)
        run = run_folder(setup, type(network).__name__)
        run.identity.update(task.identity)
        for line in setup.news:
            say(line)
        fit(task, config.pretrain, run, join_world(), config.seed)
    return run.model


def run_stage(
    name: str,
    config: Config,
    out: AnyPath,
    register: str | None = None,
    overwrite: bool = False,
    losses: Sequence[Loss] = (),
) -> Path:
    """Train the stage of that name in `STAGES`."""
    with tracked(Path(out), register), resolve(name, config, Path(out), overwrite) as setup:
        return train_stage(setup, losses)


def train_stage(setup: Setup, losses: Sequence[Loss] = ()) -> Path:
    """Train the one stage of `setup`, with its settings as they are. Returns the model folder."""
    [name], config, world = setup.stages, setup.config, join_world()
    settings = getattr(config, name)
    factory = STAGES[name].factory(config, setup.start, setup.earlier.identity.get(name, {}))
    with closing(factory.make_task(setup.data)) as task:
        run = run_folder(setup, name)
        if task.best_by and "best_by" in run.identity[name]:  # record the score that the task chose
            run.identity[name]["best_by"] = task.best_by
        if losses:
            run.identity["losses"] = {loss.name: loss.weight for loss in losses}
        BatchPlan.make(settings, world)  # a mistake in the batch sizes is reported before any news
        for line in setup.news:
            say(line)
        world.on_leader(lambda: announce(name, config, setup.data, task.vocabulary))
        fit(WithLosses(task, losses) if losses else task, settings, run, world, config.seed)
    return run.model


@contextmanager
def tracked(out: Path, register: str | None = None) -> Iterator[None]:
    """Check `out` and `register` before the block, and afterwards upload the run's model to MLflow."""
    world = join_world()
    world.on_leader(lambda: check_folder(out))
    with default_store_of(out):
        if register is not None:
            world.on_leader(lambda: check_registration(register, out))
        yield
        world.on_leader(lambda: keep_model(out))
        if register is not None:
            try:
                world.on_leader(lambda: register_model(out, register))
            except EventcapError as error:
                raise EventcapError(
                    f"{error}\nThe model is trained. To try again: eventcap register {out} --name {register}"
                ) from None


def run_folder(setup: Setup, stage: str) -> RunFolder:
    """Describe a run. Its data and starting models are identified by checksums, so they may be moved."""
    config, data, settings = setup.config, setup.data, stored_settings(setup.config)
    identity = {
        "train": data.train.checksum,
        "val": data.val.checksum if data.val else None,
        "weights": config.weights,
        "stitch": config.stitch,
        "feature_spaces": [str(source.space) for source in data.train.sources],
        **model_identities(config, setup.earlier),
        "seed": config.seed,
        "model": settings["model"],
    }
    if config.language_model:
        identity |= {"language_model": config.language_model, "language": settings["language"]}
    for section in setup.stages:
        identity[section] = {
            key: value for key, value in settings[section].items() if key not in FREE_ON_RESUME
        }
    inputs = [
        Path(place) for place in (*config.train, config.val, config.init, config.concept_model) if place
    ]
    return RunFolder(
        setup.out, stage, settings, identity, config.versions, inputs=inputs, overwrite=setup.overwrite
    )


def stored_settings(config: Config) -> dict[str, Any]:
    """The settings to write to disk and to MLflow, without the passwords in their URLs."""
    return config.model_dump(mode="json") | {
        "train": [str(Location(place)) for place in config.train],
        "val": config.val and str(Location(config.val)),
    }


def model_identities(config: Config, earlier: StoredRun) -> dict[str, str | None]:
    """The checksums of the models that a run starts from, to compare with those of the `earlier` run."""
    models = {"init": config.init, "concept_model": config.concept_model}
    return {
        key: model_identity(find_model(model), earlier.identity.get(key)) if model else None
        for key, model in models.items()
    }
