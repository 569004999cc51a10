"""The settings of EC-SL's network."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from eventcap.core.settings import Dropout, Settings

PAPER_FRAMES = 128  # the paper's frames a video, the unit of Eq. 9's edges and of grouping's smoothing

Ranking = Literal["sum", "overlap"]


class EcslSettings(Settings):
    width: Annotated[int, Field(gt=0, multiple_of=4)] = 512
    heads: PositiveInt = 8
    dropout: Dropout = 0.2
    frames: Annotated[int, Field(ge=4, lt=2**15)] = PAPER_FRAMES  # every video is resampled to this many
    max_words: PositiveInt = 25
    max_vocabulary: PositiveInt = 10_000
    proposals: PositiveInt = 1  # the most spans that the localiser proposes for a sentence
    events: PositiveInt = 16  # the most events that are predicted for a video

    # The switches of Tables 3 and 4.
    induced_set: bool = True
    gating: bool = True  # without gating, the enhanced and the original features are added
    induced_set_size: PositiveInt = 16
    inducing_points: Literal["top", "random"] = "top"
    word_features: Literal["hidden", "embedding", "logits"] = "embedding"

    # The departures from the paper. docs/method.md gives the reason for each.
    matching: Literal["sum", "mean", "cosine"] = "cosine"
    ranking: Ranking = "overlap"
    shortcuts: bool = True
    standardize_features: bool = True
    principal_components: NonNegativeInt = 256  # of the features, which the localiser reads; 0 follows Eq. 4
    change_points: bool = True  # proposals are the segments between change points, in place of grouping's
    change_penalty: PositiveFloat | None = None  # None fits it to the training videos' numbers of sentences

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"weakly.network.width ({self.width}) must be a multiple of its heads ({self.heads})"
            )
        return self
