"""The stages of training: from a config to a task, and the task through the loop."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import check_folder
from eventcap.core.store.client import default_store_of
from eventcap.core.types import AnyPath
from eventcap.datasets.features.spaces import match_space
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.shards.locations import without_secrets
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.task import ROLES, Finetuning, choose_job
from eventcap.launch.config import Config, class_defaults
from eventcap.launch.starting_model import checksum_of_model, starting_model
from eventcap.pretrain.concept_task import ConceptTagging
from eventcap.pretrain.task import Pretraining
from eventcap.registry.register import check_registration, keep_model
from eventcap.registry.register import register as register_model
from eventcap.training.loop import fit
from eventcap.training.run_folder import RunFolder, stored_identity
from eventcap.training.settings import FREE_ON_RESUME
from eventcap.weakly.task import WeakSupervision

# A resumed run may change these: they decide how long it runs and how, not what a step learns from.
_FREE_ON_RESUME = FREE_ON_RESUME | {"meteor", "compile"}


def run_concepts(
    config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False
) -> Path:
    """Train the tagger behind concept features in the run folder `out`, or resume there.

    Returns its model folder, which the other stages take as `concept_model`.
    """
    if config.init or config.concept_model:
        raise EventcapError("A concept model is trained from scratch. Leave out --init and --concept-model.")
    with training(config, Path(out), register, overwrite) as config:
        world, data = join_world(), open_data(config)
        task = ConceptTagging(data, config.concepts, config.model.max_frames, config.seed)
        run = run_folder(config, data, Path(out), "concepts", ["concepts"], overwrite)
        fit(task, config.concepts, run, world, config.seed)
    return run.model


def run_pretraining(
    config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False
) -> Path:
    """Pretrain in the run folder `out`, or resume there. Returns the model folder.

    Here and in every trainer, `register` is the name under which the finished model goes to the registry,
    and `overwrite` deletes another run, or other files, that are in this one's way.
    """
    with training(config, Path(out), register, overwrite) as config:
        world, data = join_world(), open_data(config)
        task = Pretraining(
            starting_model(config, data.train, "pretrained"), data, config.pretrain, config.seed
        )
        run = run_folder(config, data, Path(out), "pretrain", ["pretrain"], overwrite)
        fit(task, config.pretrain, run, world, config.seed)
    return run.model


def run_finetuning(
    config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False
) -> Path:
    """Fine-tune `config.init`, or a new network, in the run folder `out`, or resume there.

    Returns the model folder.
    """
    with training(config, Path(out), register, overwrite) as config:
        world, data = join_world(), open_data(config)
        job = choose_job(config.finetune.task, data.train)
        model = starting_model(config, data.train, ROLES[job])
        # The default score depends on the machine's Java, so a resumed run keeps the one that it began with.
        earlier = (stored_identity(Path(out)) or {}).get("finetune", {}).get("best_by") if data.val else None
        settings = config.finetune.model_copy(update={"best_by": config.finetune.best_by or earlier})
        with closing(Finetuning(model, job, data, settings, config.seed)) as task:
            config = config.model_copy(update={"finetune": config.finetune.model_copy(update={"task": job})})
            run = run_folder(config, data, Path(out), "finetune", ["finetune"], overwrite)
            run.identity["finetune"]["best_by"] = task.best_by
            fit(task, config.finetune, run, world, config.seed)
    return run.model


def run_weakly(config: Config, out: AnyPath, *, register: str | None = None, overwrite: bool = False) -> Path:
    """Train EC-SL, which needs no timestamps, in the run folder `out`, or resume there.

    Returns the model folder.
    """
    if config.concept_model or config.train_concepts:
        raise EventcapError(
            "Concept features are learned from timestamps, so weak supervision cannot use them. "
            "Leave out concept_model and train_concepts."
        )
    if config.init or config.stitch:
        raise EventcapError(
            "EC-SL is trained from scratch, on videos as they are. Leave out --init and --stitch."
        )
    with training(config, Path(out), register, overwrite) as config:
        world, data, settings = join_world(), open_data(config), config.weakly
        with closing(WeakSupervision(data, settings, config.preset, config.seed)) as task:
            run = run_folder(config, data, Path(out), "weakly", ["weakly"], overwrite)
            fit(task, settings, run, world, config.seed)
    return run.model


@contextmanager
def training(config: Config, out: Path, register: str | None, overwrite: bool = False) -> Iterator[Config]:
    """What comes before and after every trainer. It gives the config to train by."""
    world = join_world()
    world.on_leader(lambda: check_folder(out))
    with default_store_of(out):
        if register is not None:
            world.on_leader(lambda: check_registration(register, out))
        yield config if overwrite else config.resumed_in(out)
        world.on_leader(lambda: keep_model(out))
        if register is not None:
            try:
                world.on_leader(lambda: register_model(out, register))
            except EventcapError as error:
                raise EventcapError(
                    f"{error}\nThe model is trained. To try again: eventcap register {out} --name {register}"
                ) from None


def open_data(config: Config) -> Data:
    train = Mixture(config.train, config.weights, config.stitch, config.ignore_feature_space)
    val = Shards([config.val]) if config.val else None
    if val:
        match_space(
            val.feature_space, train.feature_spaces, val.label, train.label, config.ignore_feature_space
        )
        if not any(entry.events for entry in val.entries):
            raise EventcapError(f"--val {val.label} has no annotated events to score against.")
    return Data(train, val)


def run_folder(
    config: Config, data: Data, out: Path, stage: str, sections: list[str], overwrite: bool = False
) -> RunFolder:
    """Data and the first model count by their checksums, so a run survives their being moved."""
    settings = stored_settings(config)
    identity = {
        "train": data.train.checksum,
        "val": data.val.checksum if data.val else None,
        "weights": config.weights,
        "stitch": config.stitch,
        "feature_spaces": [str(source.space) for source in data.train.sources],
        "init": checksum_of_model(config.init),
        "concept_model": checksum_of_model(config.concept_model),
        "seed": config.seed,
        "model": settings["model"],
    }
    for section in sections:
        identity[section] = {
            key: value for key, value in settings[section].items() if key not in _FREE_ON_RESUME
        }
    inputs = [
        Path(place) for place in (*config.train, config.val, config.init, config.concept_model) if place
    ]
    return RunFolder(
        out, stage, settings, identity, config.versions, class_defaults(), inputs, overwrite=overwrite
    )


def stored_settings(config: Config) -> dict[str, Any]:
    """These are written down and sent to MLflow, where a URL's password must not go."""
    return config.model_dump(mode="json") | {
        "train": list(map(without_secrets, config.train)),
        "val": config.val and without_secrets(config.val),
    }
