"""The settings of decoding."""

from pydantic import NonNegativeInt, PositiveInt

from eventcap.core.settings import Settings


class DecodingSettings(Settings):
    beam_size: PositiveInt = 1  # 1 is greedy
    length_penalty: float = 1.0  # finished beams compete by log-probability / length ** this
    no_repeat: NonNegativeInt = 3  # no run of this many words comes twice in a caption; 0 allows it
    max_events: PositiveInt = 100  # a guard against a model that never stops
    batch_size: PositiveInt = 32  # videos
