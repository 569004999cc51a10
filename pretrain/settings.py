"""The settings of pretraining."""

from pydantic import Field

from eventcap.core.settings import LoopSettings, Probability


class MaskedLoopSettings(LoopSettings):
    """What UEDVC's pretraining and fine-tuning have in common."""

    mask_rate: Probability = 0.15
    label_smoothing: Probability = 0.1


class PretrainSettings(MaskedLoopSettings):
    lambda_: Probability = Field(default=0.5, alias="lambda")  # the share of three-modality batches
    # If set, `train` pretrains a second time, at this λ, and fine-tunes a separate detector from that.
    detector_lambda: Probability | None = None
