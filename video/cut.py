"""Cutting a span out of a video. The clip is encoded anew, since a copy could only start on a keyframe."""

import math
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eventcap.video.io import MP4_SAMPLE_RATE, SampledVideo, encode_mp4, opened, samples_before
from eventcap.video.sound import read_stereo

_HIGHEST_FRAME_RATE = Fraction(120)  # a variable rate may be stated as that of the clock, such as 1,000
_LONGEST_GAP = 0.02  # seconds by which the sound may run ahead of the pictures


def cut_clip(path: Path, start: float, end: float, duration: float) -> bytes:
    """An MP4 of the frames whose middles lie in the span, at least one, with their sound."""
    with opened(path) as (container, stream):
        rate = min(stream.guessed_rate or Fraction(25), _HIGHEST_FRAME_RATE)
        has_sound = bool(container.streams.audio)
    count = max(samples_before(duration, float(rate)), 1)
    first = min(samples_before(start, float(rate)), count - 1)
    last = max(samples_before(min(end, duration), float(rate)), first + 1)
    pictures = islice(SampledVideo(path, float(rate), range(first, last)), last - first)
    sound = _sound(path, first / rate, (last - first) / rate) if has_sound else None
    return encode_mp4(pictures, rate, math.inf, sound)


def _sound(path: Path, start: Fraction, seconds: Fraction) -> NDArray[np.float32]:
    """The stereo samples of a span, which are silent where the track has ended."""
    sound = np.zeros((2, math.ceil(seconds * MP4_SAMPLE_RATE)), np.float32)
    position = -round(start * MP4_SAMPLE_RATE)  # of the next piece, from the start of the span
    for piece in read_stereo(path, MP4_SAMPLE_RATE, _LONGEST_GAP):
        if position >= sound.shape[1]:
            break
        inside, at = piece[:, max(-position, 0) : sound.shape[1] - position], max(position, 0)
        sound[:, at : at + inside.shape[1]] = inside
        position += piece.shape[1]
    return sound
