"""The settings of training without timestamps."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from eventcap.core.settings import Probability
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.training.settings import LoopSettings


class WeaklySettings(LoopSettings):
    steps: PositiveInt = 10_000
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 5e-4

    network: EcslSettings = EcslSettings()
    fewest_captions: PositiveInt = 6  # a lemma is a concept if this many captions have it
    max_concepts: PositiveInt = 5000

    captioning_weight: NonNegativeFloat = 1.0
    localisation_weight: NonNegativeFloat = 1.0  # Eq. 19's λ_l, λ_c and λ_m
    contrastive_weight: NonNegativeFloat = 1.0
    mil_weight: NonNegativeFloat = 10.0
    word_weight: NonNegativeFloat = 1.0  # Eq. 18's γ
    margin: NonNegativeFloat = 0.3  # the margin in Eq. 7's hinge loss

    # The departures from the paper. docs/method.md gives the reason for each.
    contrast: Literal["hinge", "softmax"] = "softmax"
    whole_video_warmup: Probability = 0.1  # as a share of the steps
    fresh_proposals: bool = True  # the localiser's present proposals compete with those of the last epoch
    shared_frames: bool = True  # a row is a video with all its captions, not with one
    predict_on_windows: bool = True  # whether the model reads a long video in overlapping windows

    best_by: str = "loss"  # any other validation score depends on timestamps
    meteor: bool = True  # whether validation also computes METEOR and SODA, which need Java
