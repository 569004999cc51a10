"""The table of stages, from which the commands, sweeps and Slurm jobs are built."""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.launch.flags import AdaptFlags, FinetuneFlags, PretrainFlags, TrainingFlags, WeaklyFlags

if TYPE_CHECKING:
    from eventcap.training.stage import TaskFactory


class Stage(NamedTuple):
    name: str  # the name of its command, and of its section of settings in `Config`
    summary: str  # for --help
    flags: type[TrainingFlags]
    factory_name: str  # its `TaskFactory`, by name, so that `eventcap --help` need not wait for torch
    slurm_template: str = "pretrain"
    can_be_swept: bool = False  # if so, its factory has a `sweep_score`
    shared_settings: tuple[str, ...] = ("model", "language")  # the sections that it reads besides its own

    @property
    def factory(self) -> "type[TaskFactory]":
        return pkgutil.resolve_name(self.factory_name)


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "concepts",
            "Train the BiLSTM whose hidden states are concept features.",
            TrainingFlags,
            "eventcap.pretrain.stage:ConceptFactory",
        ),
        Stage(
            "pretrain",
            "Pretrain with generative objectives, or with MLM, MVFR and MEFM.",
            PretrainFlags,
            "eventcap.pretrain.stage:PretrainFactory",
        ),
        Stage(
            "finetune",
            "Fine-tune for detection, captioning or both, from --init or from scratch.",
            FinetuneFlags,
            "eventcap.finetune.stage:FinetuneFactory",
            slurm_template="finetune",
            can_be_swept=True,
        ),
        Stage(
            "weakly",
            "Train EC-SL, from captions that need no timestamps.",
            WeaklyFlags,
            "eventcap.weakly.stage:WeaklyFactory",
            slurm_template="weakly",
            can_be_swept=True,
            shared_settings=(),
        ),
        Stage(
            "adapt",
            "Teach the describer your wording and your idea of an event, from about a hundred corrections.",
            AdaptFlags,
            "eventcap.finetune.adapt.stage:AdaptFactory",
            slurm_template="finetune",
            can_be_swept=True,
            shared_settings=(),
        ),
    )
}
RECIPE = ("concepts", "pretrain", "finetune")  # the stages of `eventcap train`
TRAINING_COMMANDS = (*STAGES, "train", "tune")


def swept_stages(command: str) -> tuple[str, ...]:
    """The stages that a trial of a sweep runs. The last is the one that is judged."""
    choices = {"train": RECIPE} | {name: (name,) for name, stage in STAGES.items() if stage.can_be_swept}
    if command not in choices:
        raise EventcapError(f"A sweep's command should be one of {', '.join(choices)}, not {command!r:.60}.")
    return choices[command]
