"""The settings of fine-tuning."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from eventcap.pretrain.settings import MaskedLoopSettings

Goal = Literal["detection", "captioning", "both"]


class FinetuneSettings(MaskedLoopSettings):
    steps: PositiveInt = 5000
    learning_rate: PositiveFloat = 1e-4
    least_warmup_steps: NonNegativeInt = 50
    validate_every: PositiveInt = 500

    task: Goal | None = None  # None means both, or captioning if the data are clips
    best_by: str | None = None  # "loss" or a score; None chooses by the task
    meteor: bool = True  # whether validation and `train` also compute METEOR and SODA, which need Java
