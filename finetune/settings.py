"""The settings of fine-tuning."""

from typing import Literal

from eventcap.pretrain.settings import MaskedLoopSettings

Job = Literal["detection", "captioning", "both"]


class FinetuneSettings(MaskedLoopSettings):
    task: Job | None = None  # None means both, or captioning if the data are clips
    best_by: str | None = None  # "loss" or a score; None chooses by the task
    meteor: bool = True  # whether validation and `train` also compute METEOR and SODA, which need Java
