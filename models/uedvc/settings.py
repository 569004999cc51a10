"""The settings of a UEDVC network."""

from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from eventcap.core.settings import Dropout, Settings

# A run that starts from --init may change these. None of them alters the shape of a weight that it has.
ADJUSTABLE = {
    "clip_samples",
    "dropout",
    "feature_noise",
    "max_words",
    "max_vocabulary",
    "captions_an_event",
    "all_targets",
    "phrase_model",
    "span_scorer",
    "span_seconds",
    "span_noise",
    "max_rows",
    "train_on_windows",
    "unigram_start",
}


class ModelSettings(Settings):
    width: PositiveInt = 512
    heads: PositiveInt = 8
    feedforward: PositiveInt = 2048
    video_layers: PositiveInt = 1
    event_layers: PositiveInt = 1
    text_layers: PositiveInt = 1
    cross_layers: PositiveInt = 4
    dropout: Dropout = 0.1
    # The standard deviation of a random offset that training adds to all frames of a video alike. It keeps a
    # network from learning a small data set's videos by heart.
    feature_noise: NonNegativeFloat = 0.0
    span_noise: NonNegativeFloat = 2.0  # the span scorer's feature noise, which changes every few rows

    max_frames: PositiveInt = 100
    max_rows: PositiveInt = 512  # the span scorer reads this many rows of features without averaging them
    max_words: PositiveInt = 30
    max_vocabulary: PositiveInt = 10_000
    captions_an_event: PositiveInt = 5  # an event with more captions gets a new random choice in each epoch

    # The departures from the paper. docs/method.md gives the reason for each.
    frame_positions: bool = True
    event_pointer: bool = True
    event_focus: bool = True
    shared_frames: bool = True
    all_targets: bool = True
    next_word: bool = True  # whether a word's own slot predicts the next word, with no [MASK] after it
    unigram_start: bool = True  # whether a new network starts out predicting each word by its frequency
    standardize_features: bool = True
    clip_samples: NonNegativeInt = 64  # captions drawn for a consensus on a clip; 0 decodes it greedily
    phrase_model: bool = True  # whether fine-tuning fits a model of phrases, which then guides decoding
    span_scorer: bool = True  # whether events are found by scoring spans, in place of generating them
    span_seconds: bool = True  # whether the scorer measures lengths in seconds, where known, and not in rows
    train_on_windows: bool = True  # whether training cuts long videos into windows, as prediction does

    @property
    def scorer_width(self) -> int:
        return max(32, self.width // 8)

    @property
    def scorer_content(self) -> int:
        """The width of the span scorer's view of a row. A narrow one can hardly learn videos by heart."""
        return self.scorer_width // 2

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.width % self.heads or self.width % 4:
            raise ValueError(
                f"model.width ({self.width}) must be a multiple of 4 and of model.heads ({self.heads})"
            )
        return self
