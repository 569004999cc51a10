"""Resolving a command's settings, from the user's choices, the stored run, the data and the machine.

`resolve` does this once for each command. `train` hands the result to its stages, and changes only what
links them: the model that each starts from, its sources, its goal and a separate detector's λ.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.precision import choose_precision, has_fast_bf16, is_wide
from eventcap.core.refusals import Case, accepting, refuse
from eventcap.datasets.features.spaces import find_space, match_space
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.summary import sampled_videos
from eventcap.finetune.task import choose_goal
from eventcap.inference.predictor import Predictor
from eventcap.launch.config import Config, with_settings
from eventcap.launch.schedule import fitted_settings
from eventcap.launch.stages import RECIPE, STAGES
from eventcap.models.folder import find_model, read_config
from eventcap.models.start import Start, load_start
from eventcap.training.deepspeed_config import asked_precision
from eventcap.training.run_folder import StoredRun, stored_run
from eventcap.tune.space import Sweep

# These refusals stop a run from beginning. A run that has begun may finish despite them.
_AT_THE_START: tuple[Case, ...] = (
    "unwritable-captions",
    "val-overlap",
    "draft-references",
    "missing-speech",
    "constant-score",
    "unused-settings",
    "no-negatives",
    "unfamiliar-features",
)
CACHE = ".cache"  # in a run folder: what `adapt` can compute again
_VIDEOS_COMPARED = 8  # so many videos of each source are compared with the features that --init knows


@dataclass(frozen=True)
class Setup:
    """A command's final settings, and all that was read to resolve them."""

    config: Config
    stages: tuple[str, ...]  # those whose settings identify the run
    data: Data
    target: Data  # the part of `data` that the last stage trains on
    start: Start | None  # the model in --init
    out: Path
    overwrite: bool
    earlier: StoredRun  # the run that `out` holds, which is empty if none can resume there
    news: Sequence[str] = ()  # what was chosen and why, to say once the command's own checks have passed


@contextmanager
def resolve(
    command: str,
    config: Config,
    out: Path,
    overwrite: bool = False,
    *,
    network: nn.Module | None = None,
    sweep: Sweep | None = None,
    world: World | None = None,
    remote: bool = False,
) -> Iterator[Setup]:
    """Resolve the settings of `command`, which is `train` or a stage. All ranks call this, and agree.

    The block runs with the run's refusals accepted. `network` is a user's own, which the config does not
    describe. With `sweep`, the result is what all trials share. Their `world` is not this process's, and
    `remote` says that they run on other machines, whose hardware is unknown here.
    """
    # 1. The stored run fills in what the user has not chosen, unless `load_config` has seen to that.
    earlier = stored_run(out)
    config = config.resumed_in(out, earlier, overwrite)
    stages: tuple[str, ...] = RECIPE if command == "train" else (command,)
    if command == "pretrain" and not (config.pretrain.steps or config.pretrain.epochs):
        raise EventcapError("pretrain.steps is 0, with which `train` skips the stage. Pass --steps N.")

    with accepting(config.accept), accepting(_AT_THE_START if earlier.identity and not overwrite else ()):
        # 2. The data and --init are opened and checked. Accepted faults are stored, for a sweep's new trials.
        data = open_data(config)
        for shards in (source.shards for source in data.train.sources):
            if shards.has_pictures and command != "adapt":
                raise EventcapError(f"{shards.label} has pictures, for `adapt`. Prepare it with --features.")
        start = load_start(config.init) if config.init else None
        if start:
            _check_features(config, data.train, start)
        accepted = dict.fromkeys([*config.accept, *_check_validation(config, data)])
        chosen: dict[str, object] = {"accept": list(accepted)}
        target, sources = sources_by_stage(command, config, data)

        # 3. The precision follows the machine.
        news: list[str] = []
        if command == "train" and not (config.train_concepts or sweep):
            stages = ("pretrain", "finetune")
        chosen |= precisions(config, stages, world or join_world(), earlier, network, remote, news.append)

        # 4. The schedule follows the data. ASHA stops trials at their validations, so it keeps them all.
        val = None if sweep and sweep.asha else data.val
        chosen |= fitted_settings(config, sources, sweep.space if sweep else (), val, start, news.append)
        if command == "adapt":  # a sweep's trials share it
            chosen["adapt.cache"] = config.adapt.cache or out / CACHE / "pictures"
        if sweep:
            # Epochs stay, since each trial turns them into steps for its own batch size.
            chosen = {name: value for name, value in chosen.items() if not name.endswith(".epochs")}
            chosen |= _sweep_settings(config, stages, sweep, target)
        elif command == "finetune":
            chosen["finetune.task"] = choose_goal(config.finetune.task, data.train)

        config = with_settings(config, chosen, "The settings that follow from the data")
        yield Setup(config, stages, data, target, start, out, overwrite, earlier, news)


def open_data(config: Config) -> Data:
    train = Mixture(
        config.train, config.weights, config.stitch, config.ignore_feature_space, config.use_speech
    )
    if not (config.language_model or any(source.shards.has_pictures for source in train.sources)):
        train.require_input()
    val = Shards([config.val]).with_speech_features(train.uses_speech) if config.val else None
    if val:
        match_space(
            val.feature_space, train.feature_spaces, val.label, train.label, config.ignore_feature_space
        )
        if not val.entries.events.any():
            raise EventcapError(f"--val {val.label} has no annotated events to score against.")
    return Data(train, val)


def _check_features(config: Config, train: Mixture, start: Start) -> None:
    """Refuse training features that have the name of those that --init knows, and quite other values."""
    predictor = Predictor(start.model)
    for shards in (source.shards for source in train.sources):
        space = shards.stored_space
        if space.width and find_space(space, predictor.feature_spaces, config.ignore_feature_space):
            for video in sampled_videos(len(shards))[:_VIDEOS_COMPARED]:
                predictor.read_features(shards, video)


def _check_validation(config: Config, data: Data) -> Iterator[Case]:
    """Refuse validation data whose scores would mislead. Yields each case that was found and accepted."""
    if not (val := data.val):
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
        history = read_config(find_model(model))[1].trained_on
        if not shared and any(each.checksum == val.checksum for each in history):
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
    # --val needs transcripts if an annotated source has speech. Narrated sources, whose speech is the target,
    # decide only when there are no others.
    spoken = any(each.has_speech for each in [s for s in sources if not s.is_narrated] or sources)
    ignores_speech = config.language_model and config.language.reads == "frames"
    unread = ignores_speech and config.finetune.task == "captioning"  # a detector would still use the speech
    if config.use_speech and spoken and not unread and val.untranscribed:
        refuse(
            "missing-speech",
            f"The model learns to use speech, and --val {val.label} has no transcript for "
            f"{counted(val.untranscribed, 'video')}, which would count as silent.",
            "Prepare it with --speech for every video, or pass --set use_speech=false.",
        )
        yield "missing-speech"


def sources_by_stage(command: str, config: Config, data: Data) -> tuple[Data, dict[str, Mixture]]:
    """The data of a command's last stage, and the sources that each of its stages trains on."""
    if command != "train":
        return data, {command: data.train}
    narrowed = for_target_sources(config, data)
    target = data if narrowed.train == config.train else open_data(narrowed)
    return target, {"concepts": target.train, "pretrain": data.train, "finetune": target.train}


def for_target_sources(config: Config, data: Data) -> Config:
    """The config with only the sources to fine-tune on (UEDVC, section 4.4): those like the validation data.

    Without validation data, they are the sources like the first one that has timed events.
    Narration is fine-tuned on only if no such source has annotations.
    """
    sources = data.train.sources
    by_merit = sorted(
        (s.shards for s in sources), key=lambda each: (each.is_narrated, not each.has_timed_events)
    )
    example = data.val or by_merit[0]
    space = find_space(example.feature_space, data.train.feature_spaces, config.ignore_feature_space)
    same_features = [number for number, source in enumerate(sources) if source.space == space]
    same_features = [n for n in same_features if not sources[n].shards.is_narrated] or same_features
    alike = [n for n in same_features if sources[n].shards.has_timed_events == example.has_timed_events]
    chosen = alike or same_features
    return config.model_copy(
        update={
            "train": [config.train[number] for number in chosen],
            "weights": config.weights and [config.weights[number] for number in chosen],
        }
    )


def precisions(
    config: Config,
    stages: Sequence[str],
    world: World,
    earlier: StoredRun | None = None,
    network: nn.Module | None = None,
    remote: bool = False,
    tell: Callable[[str], None] = say,
) -> dict[str, object]:
    """Replace each stage's precision `auto` with a definite one, by dotted name. `tell` is given the reason.

    An `earlier` run of the same network keeps the precision that it began with. That holds under --overwrite
    too, or a job that is requeued on other hardware would delete its own run.
    """
    fast = all(world.gather(has_fast_bf16(world.device)))
    stored = earlier.identity if earlier else {}
    network_before = stored.get("model", {}).get("width"), stored.get("language_model")
    same_network = network_before == (config.model.width, config.language_model)
    chosen, stages_by_choice = dict[str, object](), dict[str, list[str]]()
    for stage in stages:
        settings = getattr(config, stage)
        if settings.precision != "auto":
            continue
        if same_network and (kept := stored.get(stage, {}).get("precision")):
            precision, reason = kept, "the run began with it"
        else:
            wide = (
                STAGES[stage].factory(config).gains_from_cpu_bf16() if network is None else is_wide(network)
            )
            by_hardware = choose_precision(world.device, None if remote else fast, wide)
            precision, reason = asked_precision(settings.deepspeed) or by_hardware
        chosen[f"{stage}.precision"] = precision
        stages_by_choice.setdefault(f"{precision}, since {reason}", []).append(stage)
    if len(stages_by_choice) == 1:
        tell(f"The precision is {next(iter(stages_by_choice))}.")
    elif stages_by_choice:
        clauses = (f"of {' and '.join(names)} is {choice}" for choice, names in stages_by_choice.items())
        tell(f"The precision {'; that '.join(clauses)}.")
    return chosen


def _sweep_settings(config: Config, stages: Sequence[str], sweep: Sweep, target: Data) -> dict[str, object]:
    """The score that judges a sweep's trials, and the settings that a trial must do without."""
    shared: dict[str, object] = {f"{stage}.stop_after_minutes": None for stage in stages}
    if "pretrain.lambda" in sweep.space and config.pretrain.detector_lambda is not None:
        say("pretrain.detector_lambda is left out, so that a trial's λ decides its detection too.")
        shared["pretrain.detector_lambda"] = None
    best_by = STAGES[stages[-1]].factory(config).sweep_score(target, sweep.best_by)
    if best_by == "loss":
        warn(
            "Trials are ranked by validation loss, which misleads if a swept setting changes the loss itself."
        )
    return shared | {f"{stages[-1]}.best_by": best_by}
