"""Describing events: by beam search, where a beam of one is greedy decoding, or else by consensus."""

import math
from collections import defaultdict
from collections.abc import Sequence

from eventcap.models.decoding.consensus import describe_by_consensus
from eventcap.models.decoding.sequences import Choice, Decoder, Description, Request, Sequences
from eventcap.models.decoding.settings import DecodingSettings


def describe(decoder: Decoder, requests: Sequence[Request], settings: DecodingSettings) -> list[Description]:
    """A caption for each request. The beam narrows by one for each caption that has ended."""
    if settings.samples:
        return describe_by_consensus(decoder, requests, settings.samples, settings)
    size = settings.beam_size or 1
    sequences = Sequences(decoder, requests, settings.no_repeat)
    while sequences.beams:
        scores = sequences.next_words()
        best = scores.topk(min(size, scores.shape[1]), dim=1)
        candidates = defaultdict(list)
        for number, (beam, gains, words) in enumerate(
            zip(sequences.beams, best.values.tolist(), best.indices.tolist(), strict=True)
        ):
            for gain, word in zip(gains, words, strict=True):
                if gain > -math.inf:
                    total = beam.so_far.log_probability + gain
                    candidates[beam.request].append((total, Choice(number, word, gain)))
        sequences.advance(
            [
                choice
                for request, options in candidates.items()
                for _, choice in sorted(options, reverse=True)[: size - len(sequences.finished[request])]
            ]
        )

    def normalised_score(description: Description) -> float:
        return description.log_probability / (len(description.words) + 1) ** settings.length_penalty

    return [max(options, key=normalised_score) for options in sequences.finished]
