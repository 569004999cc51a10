"""The settings of pretraining."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from eventcap.core.settings import Probability
from eventcap.models.concept_tagger import ConceptNetworkSettings
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.training.settings import LoopSettings


class MaskedLoopSettings(LoopSettings):
    """What UEDVC's pretraining and fine-tuning have in common."""

    mask_rate: Probability = 0.15
    label_smoothing: Probability = 0.1
    language_rate_factor: PositiveFloat = 1.0  # multiplies language.learning_rate in this stage
    compile: bool = False  # whether training runs the layers through torch.compile
    # Eq. 6 sums over the frames, so unweighted it would drown Eq. 7 in a network that learns both.
    detection_weight: PositiveFloat = 0.2
    captioning_weight: NonNegativeFloat = 1.0
    stop_weight: NonNegativeFloat = 1.0  # weighs the loss of the decision that a video has no more events

    def causal_weights(self) -> dict[str, float]:
        """The weights of the losses of fine-tuning and of generative pretraining, by their logged names."""
        return {
            "captioning": self.captioning_weight,
            "detection": self.detection_weight,
            "stop": self.stop_weight,
        }


class PretrainSettings(MaskedLoopSettings):
    steps: NonNegativeInt = 20_000  # with 0, `train` skips the stage
    least_warmup_steps: NonNegativeInt = 150
    lambda_: Probability = Field(default=1.0, alias="lambda")  # the share of three-modality batches
    # If set, `train` pretrains a second time, at this λ, and fine-tunes a separate detector from that.
    detector_lambda: Probability | None = None
    generative: Probability = 1.0  # the share of batches that train fine-tuning's objectives, not masked ones
    mvfr: bool = True  # masked video feature regression; without it, a three-modality batch trains only MLM
    mlm_weight: NonNegativeFloat = 1.0
    mvfr_weight: NonNegativeFloat = 1.0
    mefm_weight: NonNegativeFloat = 1.0

    def teaches_both_goals(self, design: ModelSettings) -> bool:
        """Whether at least half the batches teach captioning and detection as fine-tuning would."""
        return design.shared_frames and self.generative * self.lambda_ >= 0.5


class ConceptSettings(LoopSettings):
    steps: PositiveInt = 5000
    learning_rate: PositiveFloat = 1e-3
    validate_every: PositiveInt = 500

    network: ConceptNetworkSettings = ConceptNetworkSettings()
    fewest_captions: PositiveInt = 6  # a lemma in fewer captions than this is not a concept
    captions_an_event: PositiveInt = 5  # an event with more captions gets a new random choice in each epoch
    concept_weight: NonNegativeFloat = 1.0
    boundary_weight: NonNegativeFloat = 1.0
