"""Fitting a run to its data: `epochs`, limits for small data sets, validation, and caption length."""

import math
from collections.abc import Callable, Collection, Mapping

from pydantic import Field, PositiveFloat, PositiveInt

from eventcap.core.console import say
from eventcap.core.errors import counted
from eventcap.core.settings import Probability, Settings, flatten
from eventcap.datasets.sampling.caption_lengths import fitting_limit
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import Vocabulary
from eventcap.launch.config import Config, read_fitting
from eventcap.launch.stages import STAGES
from eventcap.models.start import Start, generative_data
from eventcap.training.settings import LoopSettings

_VALIDATION_SHARE = 0.1  # the most of a stage's time that validation takes, unless the user chooses


class _Limit(Settings):
    """A limit on a stage's steps. It only ever shortens the preset's schedule."""

    max_epochs: PositiveFloat
    min_steps: PositiveInt
    least_rate: Probability = 1.0  # the learning rate shrinks with the steps, down to this share of itself


class _Fitting(Settings):
    """A preset's `fit_to_data` section. It changes only settings that the user has not chosen."""

    limits: dict[str, _Limit] = Field(default_factory=dict)  # by stage
    # For fine-tuning a word-level captioner, which overfits long before a detector does. An epoch here shows
    # every caption once, and so may take several passes over videos whose events have many.
    captioner: _Limit | None = None
    after_extra_data: _Limit | None = None  # for fine-tuning after generative pretraining on more data
    skip_idle_pretraining: bool = False  # whether `train` pretrains only if that brings more data


def fitted_settings(
    config: Config,
    sources: Mapping[str, Mixture],
    swept: Collection[str] = (),
    val: Shards | None = None,
    start: Start | None = None,
    tell: Callable[[str], None] = say,
) -> dict[str, object]:
    """The settings, by dotted name, that follow from the `sources` of each stage that a command runs.

    Epochs become steps here, so that a run's config.yaml holds its real schedule and a resumed run keeps it.
    `swept` names the settings that a sweep varies around `config`. A large `val` is validated on less often.
    `start` is the model in --init, and `tell` is given what the user should hear of the result.
    """
    free = config.unchosen()
    fitting = _Fitting.parse(read_fitting(config.preset) if free else {}, f"The preset {config.preset}")
    # Trials that differ in their pretraining all get the same, full fine-tuning after it.
    sweeps_pretraining = any(name.partition(".")[0] in ("pretrain", "train") for name in swept)
    gentle = not sweeps_pretraining and _follows_extra_data(config, sources, start)
    fitted = _caption_limits(config, sources, start)
    for stage, train in sources.items():
        settings, factory = getattr(config, stage), STAGES[stage].factory(config)
        if not (settings.steps or settings.epochs):
            continue
        changeable = {name.removeprefix(f"{stage}.") for name in free if name.startswith(f"{stage}.")}
        if settings.epochs:
            changeable |= {"steps", "epochs"}
        elif "steps" not in changeable:
            changeable.discard("validate_every")
        rows = factory.epoch_rows(source.shards for source in train.sources)
        limit = fitting.limits.get(stage)
        if stage == "finetune" and gentle and fitting.after_extra_data:
            limit = fitting.after_extra_data
        elif fitting.captioner and (captioner_rows := factory.captioner_rows(train)):
            passes = fitting.captioner.max_epochs * captioner_rows / rows
            limit = fitting.captioner.model_copy(update={"max_epochs": passes})
        changes = _fitted(settings, rows, limit, factory.fewest_steps if f"{stage}.epochs" in free else 1)
        if not config.language_model or "language.learning_rate" not in free - {*swept}:
            changes.pop("language_rate_factor", None)
        fitted |= {f"{stage}.{name}": value for name, value in changes.items() if name in changeable}
        # Patience counts validations, so with it they stay as frequent as they are.
        if val and f"{stage}.validate_every" in free and not settings.patience:
            so_far = settings.model_copy(update={name: changes[name] for name in changeable & changes.keys()})
            if every := _rarer_validation(so_far, factory.validation_cost * factory.epoch_rows([val])):
                fitted[f"{stage}.validate_every"] = every
    if rate := fitted.get("finetune.learning_rate"):
        tell(f"To keep what pretraining learns from more data, fine-tuning's learning rate is only {rate}.")
    if factor := fitted.get("finetune.language_rate_factor"):
        tell(f"The language model is fine-tuned at {factor} times language.learning_rate.")
    if fitting.skip_idle_pretraining and not sweeps_pretraining and _pretraining_is_idle(config, sources):
        tell(
            "Pretraining would see no more data than fine-tuning, so it is skipped. "
            "To pretrain all the same, pass --set pretrain.steps=N."
        )
        fitted["pretrain.steps"] = 0
    return fitted


def _caption_limits(config: Config, sources: Mapping[str, Mixture], start: Start | None) -> dict[str, object]:
    """Raise each limit on a caption's length that the user has not chosen, to fit the first stage with it."""
    free, now, limits = config.unchosen(), flatten(config.model_dump()), dict[str, int]()
    for stage, train in sources.items():
        encoders = STAGES[stage].factory(config, start).caption_encoders(free - limits.keys())
        limits |= {name: fitting_limit(train, encode) for name, encode in encoders.items()}
    return {name: limit for name, limit in limits.items() if limit > now[name]}


def announce(stage: str, config: Config, data: Data, vocabulary: Vocabulary | None) -> None:
    """Say how many passes over its data a stage makes, and what share of the words its vocabulary lacks."""
    settings, factory = getattr(config, stage), STAGES[stage].factory(config)
    rows = factory.epoch_rows(source.shards for source in data.train.sources)
    passes = settings.steps * settings.batch_size / rows
    unit = "caption" if factory.one_caption_a_row() else "video"
    every = min(settings.validate_every, settings.steps)
    say(
        f"{counted(settings.steps, 'step')} of {counted(settings.batch_size, 'row')} "
        f"{'makes' if settings.steps == 1 else 'make'} "
        f"{passes:,.{0 if passes >= 10 else 1 if passes >= 1 else 3}f} passes over the {counted(rows, unit)}."
        + (f" It validates at the start, and every {counted(every, 'step')}." if data.val else "")
    )
    if vocabulary is None:
        return
    known, shares = set(vocabulary.tokens), []
    for name, counts in (("training", data.train.counts), ("validation", data.val and data.val.counts)):
        if counts and counts.words:
            lacking = sum(count for word, count in counts.words.items() if word not in known)
            shares.append(f"{lacking / counts.words.total():.1%} of the words in the {name} captions")
    if shares:
        say(f"The vocabulary of {len(vocabulary):,} tokens lacks {', and '.join(shares)}.")


def _fitted(settings: LoopSettings, rows: int, limit: _Limit | None, fewest: int) -> dict[str, object]:
    def steps_of(epochs: float) -> int:
        return math.ceil(round(epochs * rows / settings.batch_size, 9)) or 1

    steps, changes = settings.steps, dict[str, object]()
    if limit and steps:
        steps = min(steps, max(limit.min_steps, steps_of(limit.max_epochs)))
        if (share := max(limit.least_rate, steps / settings.steps)) < 1:
            changes["learning_rate"] = float(f"{share * settings.learning_rate:.2g}")
            changes["language_rate_factor"] = float(f"{share:.2g}")
    if settings.epochs:
        steps, changes["epochs"] = max(steps_of(settings.epochs), fewest), None
    if steps != settings.steps:  # a shorter run validates as many times as the preset's would
        every = math.ceil(settings.validate_every * min(1, steps / max(settings.steps, 1)))
        changes |= {"steps": steps, "validate_every": every}
    return changes


def _rarer_validation(settings: LoopSettings, cost: float) -> int | None:
    """A `validate_every` that keeps validation within its share of the time, if that of `settings` does not.

    One validation takes as long as training on `cost` rows. No clock is read, so that every job of a run
    validates at the same steps and picks the same model. The last step validates in any case.
    """
    allowed = settings.steps * settings.batch_size * _VALIDATION_SHARE / (1 - _VALIDATION_SHARE)
    every = math.ceil(settings.steps / max(1, allowed // cost))
    return every if every > settings.validate_every else None


def _follows_extra_data(config: Config, sources: Mapping[str, Mixture], start: Start | None) -> bool:
    """Whether fine-tuning starts from generative pretraining on its own data and on more."""
    if "finetune" not in sources:
        return False
    seen = generative_data(start)
    if "pretrain" in sources and (config.pretrain.steps or config.pretrain.epochs):
        if not config.pretrain.teaches_both_goals(config.model):
            return False
        # Spoken sentences are unlike annotated events, so narration needs the full fine-tuning after it.
        seen |= {each.shards.checksum for each in sources["pretrain"].sources if not each.shards.is_narrated}
    return seen > {source.shards.checksum for source in sources["finetune"].sources}


def _pretraining_is_idle(config: Config, sources: Mapping[str, Mixture]) -> bool:
    """Whether `train` would pretrain on fine-tuning's data alone, without the user having asked for that."""
    if not {"pretrain", "finetune"} <= sources.keys():
        return False
    # Flags such as --batch-size reach every stage, and so say nothing about pretraining.
    shared = LoopSettings.model_fields.keys() - {"steps", "epochs"} | {"compile"}
    own = {f"pretrain.{name}" for name in config.pretrain.model_dump() if name not in shared}
    asked = config.pretrain.epochs or own - {"pretrain.epochs"} - config.unchosen()
    return not asked and sources["pretrain"].checksum == sources["finetune"].checksum
