"""Guided decoding: a beam search for the caption that is expected to share the most with a person's.

The network proposes each next word, and so keeps the caption fluent. The phrase model chooses among the
proposals. Where the network is sure, it proposes one word only, and the result is that of greedy decoding.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from eventcap.datasets.frames import Features
from eventcap.models.decoding.phrases import LONGEST_PHRASE, RARE, Expected
from eventcap.models.decoding.sequences import Choice, Decoder, Description, Request, Sequences, Words

Known = Mapping[Words, tuple[int, float]]  # see `PhraseModel.known`

_BEAMS, _PROPOSALS = 4, 8
_PLAUSIBLE = math.log(20)  # a proposal is at least a twentieth as likely as the likeliest word
_FLUENCY = 0.3  # the weight of a caption's mean log-probability, beside the log of its expected similarity
_SLACK = 0.05  # a beam goes on for as long as its score is within this of the best finished caption's
_TINY = 1e-6


class _Match(NamedTuple):
    """How a caption's TF-IDF vector matches the expected one. A repeated phrase adds only to its norm."""

    product: float = _TINY
    square_norm: float = _TINY
    phrases: tuple[Words, ...] = ()

    def with_last_of(self, words: Words, known: Known, expected: Expected) -> Self:
        product, square_norm, phrases = self
        new = [words[-size:] for size in range(1, min(len(words), LONGEST_PHRASE) + 1)]
        repeats = 1
        for phrase in new:
            repeats = repeats and phrases.count(phrase)  # a phrase is new if its shorter ending is
            place, weight = known.get(phrase, (None, RARE))
            square_norm += (2 * repeats + 1) * weight**2
            if place is not None and not repeats:
                product += weight * expected.phrases.item(place)
        return type(self)(product, square_norm, (*phrases, *new))

    @property
    def log_similarity(self) -> float:
        return math.log(self.product / math.sqrt(self.square_norm))


def describe_guided(
    decoder: Decoder, requests: Sequence[Request], known: Known, expected: Sequence[Expected], no_repeat: int
) -> list[Description]:
    """A caption for each request, given what the phrase model expects of each."""
    sequences, matches = Sequences(decoder, requests, no_repeat), [_Match()] * len(requests)
    best = [(-math.inf, Description((), 0.0))] * len(requests)
    while sequences.beams:
        scores = sequences.next_words()
        proposed = scores.topk(min(_PROPOSALS, scores.shape[1]), dim=1)
        options = defaultdict(list)
        for beam, (gains, ids) in enumerate(zip(*(each.tolist() for each in proposed), strict=True)):
            request, (words, so_far) = sequences.beams[beam]
            lengths, length = expected[request].lengths, len(words)
            for gain, word in zip(gains, ids, strict=True):
                if gain < gains[0] - _PLAUSIBLE:
                    break
                fluency = _FLUENCY * (so_far + gain) / (length + 1)
                if word == decoder.tokenizer.end:
                    score = (
                        matches[beam].log_similarity + fluency + _log_largest(lengths[length : length + 1])
                    )
                    best[request] = max(best[request], (score, Description(words, so_far + gain)))
                else:
                    match = matches[beam].with_last_of((*words, word), known, expected[request])
                    options[request].append((match.log_similarity + fluency, Choice(beam, word, gain), match))

        kept = []
        for request, each in options.items():
            lengths = expected[request].lengths
            # Before the likeliest length, a caption's similarity may still rise by any amount.
            hope = math.inf if length < lengths.argmax() else _log_largest(lengths[length + 1 :]) + _SLACK
            kept += [option for option in sorted(each)[-_BEAMS:] if option[0] + hope > best[request][0]]
        matches = [match for _, _, match in kept]
        sequences.advance([choice for _, choice, _ in kept])
    return [description for _, description in best]


def _log_largest(values: Features) -> float:
    return math.log(values.max(initial=_TINY))
