"""The unfinished captions of beam search or of sampling, which grow a word at a time from any network."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from eventcap.datasets.frames import Span
from eventcap.datasets.text import Tokenizer

Words = tuple[int, ...]


class Request(NamedTuple):
    """An event to describe."""

    row: int  # its video's place in the batch
    number: int  # its place among the video's events
    span: Span


class Description(NamedTuple):
    words: Words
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


class Decoder(Protocol):
    """A network and the videos that it has encoded. Its cache, such as a KV cache, may be of any type."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def max_words(self) -> int: ...

    def next_logits(
        self, requests: Sequence[Request], prefixes: Sequence[Words], cache: Any, /
    ) -> tuple[Tensor, Any]:
        """Each beam's next-word logits, (beams, vocabulary), and the new cache. `cache` starts as None."""

    def reorder_cache(self, cache: Any, parents: Tensor, /) -> Any:
        """The cache for the next step, in which beam i continues the earlier beam `parents[i]`."""


class Sequences:
    """The beams being decoded. Each request starts with an empty one, and a beam leaves when it ends."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request], no_repeat: int) -> None:
        self._decoder, self._requests, self._no_repeat = decoder, requests, no_repeat
        self._cache: Any = None
        self.beams = [Beam(number, Description((), 0.0)) for number in range(len(requests))]
        self.finished: list[list[Description]] = [[] for _ in requests]

    @torch.no_grad()
    def next_words(self) -> Tensor:
        """Log-probabilities, (beams, vocabulary), with -inf for a word that may not come next."""
        requests = [self._requests[beam.request] for beam in self.beams]
        prefixes = [beam.so_far.words for beam in self.beams]
        logits, self._cache = self._decoder.next_logits(requests, prefixes, self._cache)
        scores = logits.float().log_softmax(dim=1)
        return scores.masked_fill(self._banned(scores.shape).to(scores.device), -math.inf)

    def advance(self, choices: Sequence[Choice]) -> None:
        earlier, self.beams, parents = self.beams, [], []
        for parent, word, gain in choices:
            request, (words, score) = earlier[parent]
            if word == self._decoder.tokenizer.end:
                self.finished[request].append(Description(words, score + gain))
            else:
                self.beams.append(Beam(request, Description((*words, word), score + gain)))
                parents.append(parent)
        self._cache = self._decoder.reorder_cache(self._cache, torch.tensor(parents, dtype=torch.long))

    def _banned(self, shape: torch.Size) -> Tensor:
        """Special tokens, and words that would make a caption empty, too long or repeat a phrase."""
        length = len(self.beams[0].so_far.words)
        banned = torch.full(shape, length >= self._decoder.max_words)
        banned[:, list(self._decoder.tokenizer.special)] = True
        banned[:, self._decoder.tokenizer.end] = length == 0
        if run := self._no_repeat:
            for place, beam in enumerate(self.beams):
                words = beam.so_far.words
                for start in range(length - run + 1):
                    if words[start : start + run - 1] == words[length - run + 1 :]:
                        banned[place, words[start + run - 1]] = True
        return banned
