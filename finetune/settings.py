"""The settings of fine-tuning."""

from typing import Literal

from pydantic import PositiveFloat

from eventcap.pretrain.settings import MaskedLoopSettings

Job = Literal["detection", "captioning", "both"]


class FinetuneSettings(MaskedLoopSettings):
    task: Job | None = None  # None is both, or captioning where the data are clips
    # Eq. 6 sums over the frames, so unweighted it would drown Eq. 7 in a network that learns both.
    detection_weight: PositiveFloat = 0.2
    best_by: str | None = None  # "loss" or a score; None chooses by the task
    meteor: bool = True  # whether validation and `train` also compute METEOR and SODA, which need Java
