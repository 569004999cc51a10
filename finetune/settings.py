"""The settings of fine-tuning."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from eventcap.pretrain.settings import MaskedLoopSettings

Job = Literal["detection", "captioning", "both"]


class FinetuneSettings(MaskedLoopSettings):
    task: Job | None = None  # None means both, or captioning if the data are clips
    # Eq. 6 sums over the frames, so unweighted it would drown Eq. 7 in a network that learns both.
    detection_weight: PositiveFloat = 0.2
    captioning_weight: NonNegativeFloat = 1.0
    stop_weight: NonNegativeFloat = 1.0  # weighs the loss of the decision that a video has no more events
    best_by: str | None = None  # "loss" or a score; None chooses by the task
    meteor: bool = True  # whether validation and `train` also compute METEOR and SODA, which need Java
