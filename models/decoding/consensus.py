"""Describing an event by consensus: draw many captions, and keep the one that agrees most with the rest.

The likeliest caption is short and vague. One that shares most of what the model might say is closer to
what several people would write (minimum Bayes risk decoding).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from eventcap.models.decoding.sequences import Choice, Decoder, Description, Request, Sequences, Words
from eventcap.models.decoding.settings import DecodingSettings

Rarity = Callable[[int], float]  # how rare a token is, from its id

_TEMPERATURE = 0.7
_LONGEST_PHRASE = 4
_MOST_SEQUENCES = 512  # decoded at a time, which bounds the size of the KV cache


def describe_by_consensus(
    decoder: Decoder, requests: Sequence[Request], samples: int, settings: DecodingSettings
) -> list[Description]:
    group = max(1, _MOST_SEQUENCES // samples)
    return [
        most_central(drawn, decoder.tokenizer.rarity)
        for first in range(0, len(requests), group)
        for drawn in sample(decoder, requests[first : first + group], samples, settings)
    ]


def sample(
    decoder: Decoder, requests: Sequence[Request], samples: int, settings: DecodingSettings
) -> list[Counter[Description]]:
    """The captions drawn for each request, with their counts. Samples share a beam for as long as they agree.

    Every request uses the same evenly spaced random numbers, so a caption depends on its video alone.
    """
    rng = np.random.default_rng(0)
    sequences = Sequences(decoder, requests, settings.no_repeat)
    followers = [list(range(samples)) for _ in requests]  # for each beam, the samples that share it
    counts: Counter[tuple[int, Words]] = Counter()
    while sequences.beams:
        scores = sequences.next_words()
        cumulative = (scores / _TEMPERATURE).softmax(dim=1).cumsum(dim=1)
        points = torch.from_numpy((rng.permutation(samples) + 0.5) / samples).to(cumulative)
        drawn = torch.searchsorted(cumulative, points * cumulative[:, -1:])  # (beams, samples)
        words, gains = drawn.tolist(), scores.gather(1, drawn).tolist()

        branches: dict[Choice, list[int]] = defaultdict(list)
        for beam, numbers in enumerate(followers):
            for number in numbers:
                branches[Choice(beam, words[beam][number], gains[beam][number])].append(number)
        for choice, numbers in branches.items():
            if choice.word == decoder.tokenizer.end:
                request, so_far = sequences.beams[choice.beam]
                counts[request, so_far.words] = len(numbers)
        followers = [numbers for choice, numbers in branches.items() if choice.word != decoder.tokenizer.end]
        sequences.advance(list(branches))
    return [
        Counter({each: counts[request, each.words] for each in finished})
        for request, finished in enumerate(sequences.finished)
    ]


def most_central(drawn: Counter[Description], rarity: Rarity) -> Description:
    """The caption whose phrases overlap most with those of the other samples."""
    vectors = {each: _phrase_vector(each.words, rarity) for each in drawn}
    total: dict[Words, float] = defaultdict(float)
    for each, vector in vectors.items():
        for phrase, weight in vector.items():
            total[phrase] += drawn[each] * weight

    def agreement(each: Description) -> tuple[float, float]:
        overlap = sum(weight * (total[phrase] - weight) for phrase, weight in vectors[each].items())
        return round(overlap, 9), each.log_probability

    return max(drawn, key=agreement)


def _phrase_vector(words: Words, rarity: Rarity) -> dict[Words, float]:
    """A unit vector for each length of phrase, in which rare words weigh more."""
    rarities = list(map(rarity, words))
    vector: dict[Words, float] = {}
    for size in range(1, _LONGEST_PHRASE + 1):
        weights = {
            words[at : at + size]: max(rarities[at : at + size]) for at in range(len(words) - size + 1)
        }
        norm = math.hypot(*weights.values())
        vector |= {phrase: weight / norm for phrase, weight in weights.items()}
    return vector
