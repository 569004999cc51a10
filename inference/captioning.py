"""Generating captions word by word, by beam search. A beam of one is greedy decoding."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.datasets.frames import Span
from eventcap.datasets.vocabulary import END, MASK, PAD, START, UNKNOWN
from eventcap.inference.settings import DecodingSettings
from eventcap.models.rows import Block, Blocks, Slot, caption_event, left_to_right, mask_beside
from eventcap.models.uedvc import UEDVC, EncodedVideo


class Request(NamedTuple):
    """An event to describe."""

    row: int
    number: int  # its place among the video's events
    span: Span


class Description(NamedTuple):
    words: tuple[int, ...]
    log_probability: float  # of the words and, once finished, of the end marker

    @property
    def confidence(self) -> float:
        """The geometric mean of the tokens' probabilities."""
        return math.exp(self.log_probability / (len(self.words) + 1))


class _Beam(NamedTuple):
    request: int
    so_far: Description


@torch.no_grad()
def describe(
    network: UEDVC, video: EncodedVideo, requests: Sequence[Request], settings: DecodingSettings
) -> list[Description]:
    """A caption for each request. A beam leaves the batch when it ends, and its place is not refilled."""
    finished: list[list[Description]] = [[] for _ in requests]
    beams = [_Beam(number, Description((), 0.0)) for number in range(len(requests))]
    cache = None
    while beams:
        blocks = Blocks.stack(
            [requests[beam.request].row for beam in beams],
            [_next_block(requests[beam.request], beam.so_far.words) for beam in beams],
        )
        outputs = network.read_captions(video, blocks.to(network.device), cache)
        scores = _allowed(
            outputs.word_logits.float().log_softmax(dim=1), beams, settings, network.settings.max_words
        )
        best = scores.topk(min(settings.beam_size, scores.shape[1]), dim=1)

        candidates = defaultdict(list)
        for parent, (beam, gains, words) in enumerate(
            zip(beams, best.values.tolist(), best.indices.tolist(), strict=True)
        ):
            for gain, word in zip(gains, words, strict=True):
                if gain > -math.inf:
                    candidates[beam.request].append((beam.so_far.log_probability + gain, parent, word))

        earlier, beams, parents = beams, [], []
        for request, options in candidates.items():
            for score, parent, word in sorted(options, reverse=True)[
                : settings.beam_size - len(finished[request])
            ]:
                words = earlier[parent].so_far.words
                if word == END:
                    finished[request].append(Description(words, score))
                else:
                    beams.append(_Beam(request, Description((*words, word), score)))
                    parents.append(parent)
        cache = outputs.cache.carry_on(torch.tensor(parents, dtype=torch.long, device=network.device))

    def merit(description: Description) -> float:
        return description.log_probability / (len(description.words) + 1) ** settings.length_penalty

    return [max(options, key=merit) for options in finished]


def _next_block(request: Request, words: tuple[int, ...]) -> Block:
    """What the cache lacks: the newest word and a [MASK] after it, and at the start the event too."""
    newest = left_to_right(Slot(words[-1] if words else START, len(words)))
    mask = mask_beside(Slot(END, len(words) + 1), MASK)
    return Block([] if words else [caption_event(request.number, request.span)], [newest, mask])


def _allowed(scores: Tensor, beams: list[_Beam], settings: DecodingSettings, max_words: int) -> Tensor:
    """Rule out special tokens, empty and endless captions, and repeated phrases."""
    length = len(beams[0].so_far.words)
    banned = torch.full(scores.shape, length >= max_words)
    banned[:, [PAD, START, MASK, UNKNOWN]] = True
    banned[:, END] = length == 0
    if run := settings.no_repeat:
        for place, beam in enumerate(beams):
            words = beam.so_far.words
            for start in range(length - run + 1):
                if words[start : start + run - 1] == words[length - run + 1 :]:
                    banned[place, words[start + run - 1]] = True
    return scores.masked_fill(banned.to(scores.device), -math.inf)
