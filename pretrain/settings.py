"""The settings of pretraining."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from eventcap.core.settings import Probability
from eventcap.models.concept_tagger import ConceptNetworkSettings
from eventcap.training.settings import LoopSettings


class MaskedLoopSettings(LoopSettings):
    """What UEDVC's pretraining and fine-tuning have in common."""

    mask_rate: Probability = 0.15
    label_smoothing: Probability = 0.1
    compile: bool = False  # whether training runs the layers through torch.compile


class PretrainSettings(MaskedLoopSettings):
    lambda_: Probability = Field(default=0.5, alias="lambda")  # the share of three-modality batches
    # If set, `train` pretrains a second time, at this λ, and fine-tunes a separate detector from that.
    detector_lambda: Probability | None = None
    mvfr: bool = True  # without it, a three-modality batch trains MLM alone
    mlm_weight: NonNegativeFloat = 1.0
    mvfr_weight: NonNegativeFloat = 1.0
    mefm_weight: NonNegativeFloat = 1.0


class ConceptSettings(LoopSettings):
    network: ConceptNetworkSettings = ConceptNetworkSettings()
    fewest_captions: PositiveInt = 6  # a lemma in fewer captions than this is not a concept
    captions_an_event: PositiveInt = 5  # an event with more gets a new random choice in each epoch
    concept_weight: NonNegativeFloat = 1.0
    boundary_weight: NonNegativeFloat = 1.0
