"""Captions that grow a word at a time, on cached keys and values. Search and sampling both use them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.datasets.frames import Span
from eventcap.datasets.vocabulary import END, MASK, PAD, START, UNKNOWN
from eventcap.models.rows import Block, Blocks, Slot, caption_event, left_to_right, mask_beside
from eventcap.models.uedvc import UEDVC, Cache, EncodedVideo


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


class Beam(NamedTuple):
    request: int
    so_far: Description


class Choice(NamedTuple):
    """A beam's next word. A beam may be continued in several ways, or in none."""

    beam: int
    word: int
    gain: float  # the word's log-probability


class Sequences:
    """It starts with one empty beam for each request. A beam leaves the batch when it ends."""

    def __init__(
        self, network: UEDVC, video: EncodedVideo, requests: Sequence[Request], no_repeat: int
    ) -> None:
        self._network, self._video, self._requests, self._no_repeat = network, video, requests, no_repeat
        self._cache: Cache | None = None
        self.beams = [Beam(number, Description((), 0.0)) for number in range(len(requests))]
        self.finished: list[list[Description]] = [[] for _ in requests]

    @torch.no_grad()
    def next_words(self) -> Tensor:
        """Log-probabilities, (beams, vocabulary), with -inf for a word that may not come next."""
        blocks = Blocks.stack(
            [self._requests[beam.request].row for beam in self.beams],
            [_next_block(self._requests[beam.request], beam.so_far.words) for beam in self.beams],
        )
        outputs = self._network.read_captions(self._video, blocks.to(self._network.device), self._cache)
        self._cache = outputs.cache
        scores = outputs.word_logits.float().log_softmax(dim=1)
        return scores.masked_fill(self._banned(scores.shape).to(scores.device), -math.inf)

    def advance(self, choices: Sequence[Choice]) -> None:
        assert self._cache is not None
        earlier, self.beams, parents = self.beams, [], []
        for parent, word, gain in choices:
            request, (words, score) = earlier[parent]
            if word == END:
                self.finished[request].append(Description(words, score + gain))
            else:
                self.beams.append(Beam(request, Description((*words, word), score + gain)))
                parents.append(parent)
        self._cache = self._cache.carry_on(
            torch.tensor(parents, dtype=torch.long, device=self._network.device)
        )

    def _banned(self, shape: torch.Size) -> Tensor:
        """Special tokens, empty and endless captions, and repeated phrases."""
        length = len(self.beams[0].so_far.words)
        banned = torch.full(shape, length >= self._network.settings.max_words)
        banned[:, [PAD, START, MASK, UNKNOWN]] = True
        banned[:, END] = length == 0
        if run := self._no_repeat:
            for place, beam in enumerate(self.beams):
                words = beam.so_far.words
                for start in range(length - run + 1):
                    if words[start : start + run - 1] == words[length - run + 1 :]:
                        banned[place, words[start + run - 1]] = True
        return banned


def _next_block(request: Request, words: tuple[int, ...]) -> Block:
    """What the cache lacks: the newest word and a [MASK] after it, and at the start the event too."""
    newest = left_to_right(Slot(words[-1] if words else START, len(words)))
    mask = mask_beside(Slot(END, len(words) + 1), MASK)
    return Block([] if words else [caption_event(request.number, request.span)], [newest, mask])
