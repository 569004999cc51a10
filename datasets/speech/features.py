"""Speech as further columns of a video's features, which is how a detector uses speech.

A phrase becomes a random projection of its bag of words (feature hashing), laid on the rows during which it
is spoken. That needs no weights, so shards store only text, and a model needs no download.
Trained models depend on these exact numbers: a different encoding needs a new name in `with_speech`.
"""

import hashlib
import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from eventcap.core.types import FeatureSpace
from eventcap.datasets.frames import Features, to_span
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.text import tokenize

_WORD_COLUMNS = 254
SPEECH_WIDTH = _WORD_COLUMNS + 2  # then whether anyone speaks, and whether a phrase begins
NO_FEATURES = FeatureSpace("none", 0)  # of shards that were prepared from speech alone

_SUFFIX = " + speech"
_MOST_BLANK_ROWS = 20_000


def with_speech(space: FeatureSpace) -> FeatureSpace:
    """The feature space of what `append_speech` returns."""
    if space.uses_speech:
        return space
    return replace(space, name=space.name + _SUFFIX, width=space.width + SPEECH_WIDTH, uses_speech=True)


def without_speech(space: FeatureSpace) -> FeatureSpace:
    """The feature space of the visual columns alone."""
    if not space.uses_speech:
        return space
    return replace(
        space, name=space.name.removesuffix(_SUFFIX), width=space.width - SPEECH_WIDTH, uses_speech=False
    )


def blank_rows(duration: float, width: int = 0) -> Features:
    """What stands in for the features of a video that has none: a row of zeros for each second."""
    return np.zeros((min(max(math.ceil(duration), 1), _MOST_BLANK_ROWS), width), np.float16)


def append_speech(features: Features, speech: Speech, duration: float) -> Features:
    """The features, (rows, width), followed by the speech's columns. These are 0 where nobody speaks."""
    columns = np.zeros((len(features), SPEECH_WIDTH), np.float32)
    for phrase in speech:
        if phrase.start < duration and phrase.end >= 0 and (words := tokenize(phrase.sentence)):
            first, last = to_span(phrase.start, phrase.end, duration, len(features))
            columns[first:last, :-2] += np.sum(list(map(_code, words)), axis=0) / math.sqrt(len(words))
            columns[first:last, -2] += 1
            columns[first, -1] = 1
    columns[:, :-1] /= np.maximum(columns[:, -2:-1], 1)  # a row with several phrases gets their mean
    return np.concatenate([features, columns.astype(np.float16)], axis=1)


@lru_cache(maxsize=2**15)
def _code(word: str) -> Features:
    """A fixed vector of +1 and -1 for each word: the bits of its SHA-256."""
    digest = hashlib.sha256(word.encode(errors="surrogatepass")).digest()
    return 2 * np.unpackbits(np.frombuffer(digest, np.uint8))[:_WORD_COLUMNS].astype(np.float32) - 1
