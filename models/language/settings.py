"""The settings of a language-model captioner."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from eventcap.core.settings import Dropout, Probability, Settings


class LanguageSettings(Settings):
    reads: Literal["both", "frames", "speech"] = "both"  # "both" means whichever of the two the data have
    frames: PositiveInt = 4  # an event's features are averaged down to this many tokens
    speech_tokens: PositiveInt = 160  # the speech during an event is cut to this many tokens
    context_tokens: NonNegativeInt = 24  # the tokens of speech before an event, and again after it
    context_seconds: NonNegativeFloat = 15  # how far from the event that speech may be
    max_tokens: PositiveInt = 48  # the longest caption
    beam_size: PositiveInt = 4  # unless prediction asks for another decoding

    # The rate of the pretrained weights, where 0 freezes them. New weights train at the stage's own rate.
    learning_rate: NonNegativeFloat = 6e-4
    train_embeddings: bool = False  # frozen embeddings keep the words that the training captions lack
    dropout: Dropout = 0.0
    # The share of rows that are trained without their speech, so that the frames alone give a caption too.
    speech_dropout: Probability = 0.1
    label_smoothing: Probability = 0.0
