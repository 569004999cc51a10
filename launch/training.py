"""Training a stage in a run folder: from a config to a task, and the task through the loop."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from eventcap.core.console import say
from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import read_json
from eventcap.core.locations import Location
from eventcap.core.outputs import check_folder
from eventcap.core.refusals import Case, accepting, refuse
from eventcap.core.store.client import default_store_of
from eventcap.core.store.contents import CONFIG_FILE, content_checksum, model_files
from eventcap.core.types import AnyPath
from eventcap.datasets.features.spaces import match_space
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.shards.read import Shards
from eventcap.launch.auto_precision import with_precision
from eventcap.launch.config import Config, with_settings
from eventcap.launch.schedule import announce, fitted_settings
from eventcap.launch.stages import STAGES
from eventcap.models.folder import find_model
from eventcap.pretrain.own_task import OwnTask
from eventcap.registry.register import check_registration, keep_model
from eventcap.registry.register import register as register_model
from eventcap.training.engine import BatchPlan
from eventcap.training.extra_losses import Loss, WithLosses
from eventcap.training.loop import fit
from eventcap.training.run_folder import RunFolder, stored_identity
from eventcap.training.settings import FREE_ON_RESUME

# A resumed run may change these settings, since they do not affect what a step learns from.
_FREE_ON_RESUME = FREE_ON_RESUME | {"meteor", "compile"}
# These refusals stop a run from beginning. One that has begun, perhaps in an earlier release, can finish.
_AT_THE_START: tuple[Case, ...] = (
    "unwritable-captions",
    "val-overlap",
    "draft-references",
    "missing-speech",
    "constant-score",
    "unused-settings",
    "no-negatives",
)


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
    with training(config, Path(out), None, overwrite) as config:
        world, data = join_world(), open_data(config)
        config = with_precision(config, ["pretrain"], world, Path(out), network)
        config = _fitted("pretrain", config, data)
        task = OwnTask(network, losses, rates, data, config.pretrain, config.model.max_frames, config.seed)
        run = run_folder(config, data, Path(out), type(network).__name__, ["pretrain"], overwrite)
        run.identity.update(losses=dict(losses), learning_rates=rates)
        fit(task, config.pretrain, run, world, config.seed)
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
    with training(config, Path(out), register, overwrite) as config:
        world, data = join_world(), open_data(config)
        news: list[str] = []
        config = with_precision(config, [name], world, Path(out), tell=news.append)
        config, task = STAGES[name].make_task(_fitted(name, config, data), data, Path(out))
        with closing(task):
            run = run_folder(config, data, Path(out), name, [name], overwrite)
            if task.best_by and "best_by" in run.identity[name]:  # record the score that the task chose
                run.identity[name]["best_by"] = task.best_by
            if losses:
                run.identity["losses"] = {loss.name: loss.weight for loss in losses}
            BatchPlan.make(getattr(config, name), world)  # a mistake in the batch sizes comes before any news
            for line in news:
                say(line)
            world.on_leader(lambda: announce(name, config, data, task.vocabulary))
            fit(WithLosses(task, losses) if losses else task, getattr(config, name), run, world, config.seed)
    return run.model


def _fitted(stage: str, config: Config, data: Data) -> Config:
    if not (getattr(config, stage).steps or getattr(config, stage).epochs):
        raise EventcapError(f"{stage}.steps is 0, with which `train` skips the stage. Pass --steps N.")
    changes = fitted_settings(config, {stage: data.train}, val=data.val)
    return with_settings(config, changes, "The schedule") if changes else config


@contextmanager
def training(config: Config, out: Path, register: str | None, overwrite: bool = False) -> Iterator[Config]:
    """Wrap a training command: check its arguments, yield the config, and then upload the model."""
    world = join_world()
    world.on_leader(lambda: check_folder(out))
    with default_store_of(out):
        if register is not None:
            world.on_leader(lambda: check_registration(register, out))
        config = config.resumed_in(out, overwrite)
        begun = bool(stored_identity(out)) and not overwrite
        with accepting(config.accept), accepting(_AT_THE_START if begun else ()):
            cases = dict.fromkeys([*config.accept, *_check_validation(config)])  # for a sweep's new trials
            yield config.model_copy(update={"accept": list(cases)})
        world.on_leader(lambda: keep_model(out))
        if register is not None:
            try:
                world.on_leader(lambda: register_model(out, register))
            except EventcapError as error:
                raise EventcapError(
                    f"{error}\nThe model is trained. To try again: eventcap register {out} --name {register}"
                ) from None


def open_data(config: Config) -> Data:
    train = Mixture(
        config.train, config.weights, config.stitch, config.ignore_feature_space, config.use_speech
    )
    if not config.language_model:
        train.require_input()
    val = Shards([config.val]).with_speech_features(train.uses_speech) if config.val else None
    if val:
        match_space(
            val.feature_space, train.feature_spaces, val.label, train.label, config.ignore_feature_space
        )
        if not val.entries.events.any():
            raise EventcapError(f"--val {val.label} has no annotated events to score against.")
    return Data(train, val)


def _check_validation(config: Config) -> Iterator[Case]:
    """Refuse validation data whose scores would mislead. Yields each case that was found and accepted."""
    if not (config.val and (val := (data := open_data(config)).val)):
        return
    sources = [source.shards for source in data.train.sources]
    if shared := sorted({name for shards in sources for name in val.shared_with(shards)}):
        refuse(
            "val-overlap",
            f"--val {val.label} shares {counted(len(shared), 'video')} with --train "
            f"({name_some(shared, 3)}), so its scores reward learning by heart.",
            "Prepare the two from different videos, or leave out --val.",
        )
        yield "val-overlap"
    for model in filter(None, (config.init, config.concept_model)):
        history = read_json(find_model(model) / CONFIG_FILE).get("trained_on", ())
        if not shared and any(each["checksum"] == val.checksum for each in history):
            refuse(
                "val-overlap",
                f"The model {model} was trained on --val {val.label}, so its scores there are too high.",
                "Validate on other videos.",
            )
            yield "val-overlap"
    if val.drafts:
        refuse(
            "draft-references",
            f"--val {val.label} has {counted(val.drafts, 'video')} with a model's uncorrected drafts, "
            "so its scores measure only the likeness to that model.",
            "Correct the drafts in the report and prepare them again, or leave out --val.",
        )
        yield "draft-references"
    # Narration is a target and not an input, so its speech counts only if there is nothing else to train on.
    spoken = any(each.has_speech for each in [s for s in sources if not s.is_narrated] or sources)
    unread = config.language_model and (config.language.reads, config.finetune.task) == (
        "frames",
        "captioning",
    )
    if config.use_speech and spoken and not unread and not val.has_transcripts:
        refuse(
            "missing-speech",
            f"The model learns to use speech, and --val {val.label} has none, so its videos are silent.",
            "Prepare it with --speech too, or pass --set use_speech=false.",
        )
        yield "missing-speech"


def run_folder(
    config: Config, data: Data, out: Path, stage: str, sections: list[str], overwrite: bool = False
) -> RunFolder:
    """Describe a run. Its data and starting models are identified by checksums, so they may be moved."""
    settings = stored_settings(config)
    stored = stored_identity(out) or {}
    identity = {
        "train": data.train.checksum,
        "val": data.val.checksum if data.val else None,
        "weights": config.weights,
        "stitch": config.stitch,
        "feature_spaces": [str(source.space) for source in data.train.sources],
        "init": model_identity(config.init, stored.get("init")),
        "concept_model": model_identity(config.concept_model, stored.get("concept_model")),
        "seed": config.seed,
        "model": settings["model"],
    }
    if config.language_model:
        identity |= {"language_model": config.language_model, "language": settings["language"]}
    for section in sections:
        identity[section] = {
            key: value for key, value in settings[section].items() if key not in _FREE_ON_RESUME
        }
    inputs = [
        Path(place) for place in (*config.train, config.val, config.init, config.concept_model) if place
    ]
    return RunFolder(out, stage, settings, identity, config.versions, inputs, overwrite=overwrite)


def stored_settings(config: Config) -> dict[str, Any]:
    """The settings to write to disk and to MLflow, without the passwords in their URLs."""
    return config.model_dump(mode="json") | {
        "train": [str(Location(place)) for place in config.train],
        "val": config.val and str(Location(config.val)),
    }


def model_identity(model: Path | None, stored: str | None) -> str | None:
    """The checksum of a run's starting model, in the same format as `stored`, the one in run.json."""
    if model is None:
        return None
    folder = find_model(model)
    if stored and len(stored) == 16:  # format 1 of run.json has a short digest of the weights alone
        weights = (file.read_bytes() for file in model_files(folder) if file.suffix == ".safetensors")
        return hashlib.sha256(b"".join(weights)).hexdigest()[:16]
    return content_checksum(folder)
