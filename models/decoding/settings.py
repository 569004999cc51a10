"""The settings of decoding."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from eventcap.core.settings import Probability, Settings
from eventcap.core.types import InferencePrecision


class DecodingSettings(Settings):
    """Stored captions and parts are recognised by a digest of these fields, their order included."""

    # Without `beam_size` or `samples`, the model's own settings choose the decoding.
    beam_size: PositiveInt | None = None  # 1 is greedy
    samples: Annotated[int, Field(ge=2)] | None = None  # captions drawn for a consensus
    length_penalty: float = 1.0  # finished beams compete by log-probability / length ** this
    no_repeat: NonNegativeInt = 3  # no run of this many words comes twice in a caption; 0 allows it
    max_events: PositiveInt = 100  # a guard against a model that never stops
    min_confidence: Probability = 0.0  # a detected event below this is dropped; a given one never is
    # Whether a long video is read in overlapping windows. None leaves it to the model.
    windows: bool | None = None
    batch_size: PositiveInt = 32  # videos or windows in one pass
    precision: InferencePrecision = "float32"  # of the captioner; commands and served models ask for auto

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.beam_size and self.samples:
            raise ValueError("--beam-size and --samples are two ways to decode, so give one of them")
        return self
