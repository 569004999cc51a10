"""The table of stages, from which the commands, sweeps and Slurm jobs are built.

Each function here imports its task when it is called, so that `eventcap --help` need not wait for torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.launch.flags import FinetuneFlags, PretrainFlags, TrainingFlags, WeaklyFlags

if TYPE_CHECKING:
    from eventcap.datasets.sampling.mixture import Data
    from eventcap.launch.config import Config
    from eventcap.training.task import Task


class Stage(NamedTuple):
    name: str  # the name of its command, and of its section of settings in `Config`
    summary: str  # for --help
    flags: type[TrainingFlags]
    # Builds the task from a config, its data and the run folder. Also returns the config, with any choices.
    make_task: Callable[["Config", "Data", Path], tuple["Config", "Task[Any]"]]
    slurm_template: str = "pretrain"
    # Chooses the score that judges a sweep's trials, given the user's choice. None if it cannot be swept.
    sweep_score: Callable[["Config", "Data", str | None], str] | None = None
    shared_settings: tuple[str, ...] = ("model", "language")  # the sections that it reads besides its own
    # About how many rows it trains on in the time that it validates on one. Decoding and scoring add most.
    validation_cost: float = 0.5
    # Whether a row of its batches holds a single caption, rather than a video with all its captions.
    one_caption_a_row: Callable[["Config"], bool] = lambda config: (
        bool(config.language_model) or not config.model.shared_frames
    )


def _concept_tagging(config: "Config", data: "Data", out: Path) -> tuple["Config", "Task[Any]"]:
    from eventcap.pretrain.concept_task import ConceptTagging

    if config.init or config.concept_model:
        raise EventcapError("A concept model is trained from scratch. Leave out --init and --concept-model.")
    return config, ConceptTagging(data, config.concepts, config.model.max_frames, config.seed)


def _pretraining(config: "Config", data: "Data", out: Path) -> tuple["Config", "Task[Any]"]:
    from eventcap.launch.language import language_pretraining
    from eventcap.launch.starting_model import starting_model
    from eventcap.pretrain.task import Pretraining

    if config.language_model:
        return config, language_pretraining(config, data)
    return config, Pretraining(
        starting_model(config, data.train, "pretrained"), data, config.pretrain, config.seed
    )


def _finetuning(config: "Config", data: "Data", out: Path) -> tuple["Config", "Task[Any]"]:
    from eventcap.finetune.task import ROLES, Finetuning, choose_job
    from eventcap.launch.language import language_finetuning
    from eventcap.launch.starting_model import starting_model
    from eventcap.training.run_folder import stored_identity

    job = choose_job(config.finetune.task, data.train)
    config = config.model_copy(update={"finetune": config.finetune.model_copy(update={"task": job})})
    # The default score depends on the machine's Java, so a resumed run keeps the one that it began with.
    earlier = (stored_identity(out) or {}).get("finetune", {}) if data.val else {}
    best_by = config.finetune.best_by or (earlier.get("best_by") if earlier.get("task") == job else None)
    settings = config.finetune.model_copy(update={"best_by": best_by})
    if config.language_model:
        return config, language_finetuning(config, data, job, settings)
    return config, Finetuning(
        starting_model(config, data.train, ROLES[job]), job, data, settings, config.seed
    )


def _finetuning_score(config: "Config", data: "Data", asked: str | None) -> str:
    from eventcap.finetune.task import choose_job
    from eventcap.finetune.validation import make_validator

    settings = config.finetune.model_copy(update={"best_by": asked or config.finetune.best_by})
    validator = make_validator(data.val, choose_job(settings.task, data.train), settings)
    assert validator
    return validator.best_by


def _weak_supervision(config: "Config", data: "Data", out: Path) -> tuple["Config", "Task[Any]"]:
    from eventcap.weakly.task import WeakSupervision

    if config.concept_model or config.train_concepts:
        raise EventcapError(
            "Concept features are learned from timestamps, so weak supervision cannot use them. "
            "Leave out concept_model and train_concepts."
        )
    if config.language_model:
        raise EventcapError("EC-SL has a captioner of its own. Leave out language_model.")
    if config.init or config.stitch:
        raise EventcapError(
            "EC-SL is trained from scratch, on videos as they are. Leave out --init and --stitch."
        )
    return config, WeakSupervision(data, config.weakly, config.preset, config.seed)


def _weak_score(config: "Config", data: "Data", asked: str | None) -> str:
    """Choose a sweep's score. With timestamps, avoid the loss, which a swept setting may itself change."""
    from eventcap.finetune.validation import Validator
    from eventcap.weakly.validation import make_weak_validator

    assert data.val
    best_by = asked or config.weakly.best_by
    if not asked and "best_by" not in config.weakly.model_fields_set and data.val.has_timed_events:
        best_by = Validator(data.val, "both", config.weakly.meteor, None).best_by
    make_weak_validator(data.val, config.weakly.model_copy(update={"best_by": best_by}))
    return best_by


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "concepts",
            "Train the BiLSTM whose hidden states are concept features.",
            TrainingFlags,
            _concept_tagging,
            one_caption_a_row=lambda config: False,
        ),
        Stage(
            "pretrain",
            "Pretrain with generative objectives, or with MLM, MVFR and MEFM.",
            PretrainFlags,
            _pretraining,
        ),
        Stage(
            "finetune",
            "Fine-tune for detection, captioning or both, from --init or from scratch.",
            FinetuneFlags,
            _finetuning,
            slurm_template="finetune",
            sweep_score=_finetuning_score,
            validation_cost=2,
            one_caption_a_row=lambda config: (
                config.finetune.task != "detection"
                and (bool(config.language_model) or not config.model.shared_frames)
            ),
        ),
        Stage(
            "weakly",
            "Train EC-SL, from captions that need no timestamps.",
            WeaklyFlags,
            _weak_supervision,
            slurm_template="weakly",
            sweep_score=_weak_score,
            validation_cost=2,
            shared_settings=(),
            one_caption_a_row=lambda config: not config.weakly.shared_frames,
        ),
    )
}
RECIPE = ("concepts", "pretrain", "finetune")  # the stages of `eventcap train`
TRAINING_COMMANDS = (*STAGES, "train", "tune")


def swept_stages(command: str) -> tuple[str, ...]:
    """The stages that a trial of a sweep runs. The last is the one that is judged."""
    choices = {"train": RECIPE} | {name: (name,) for name, stage in STAGES.items() if stage.sweep_score}
    if command not in choices:
        raise EventcapError(f"A sweep's command should be one of {', '.join(choices)}, not {command!r:.60}.")
    return choices[command]
