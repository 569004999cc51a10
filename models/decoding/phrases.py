"""The phrase model: which phrases people would use for an event, by ridge regression from its features.

A network that is trained on a few thousand captions learns how they are worded long before it learns what
the features show. A strongly shrunk linear model finds that weak signal, and guided.py decodes with both.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from eventcap.core.settings import Settings
from eventcap.core.tensors import Standardizing
from eventcap.datasets.frames import Features, Span
from eventcap.datasets.sampling.examples import Example
from eventcap.datasets.sampling.statistics import mean_and_std
from eventcap.models.decoding.sequences import Words

LONGEST_PHRASE = 4
RARE = 3.0  # the weight of a phrase that is in 5% of the captions or fewer; commoner ones weigh their IDF
_LENGTH_SIGMA = 6.0  # in words: how fast two captions' similarity falls as their lengths differ, as in CIDEr

# These bound the time and memory of fitting, and the model's size, however large the data are.
_MOST_EVENTS, _MOST_CAPTIONS, _MOST_PHRASES, _COMPONENTS = 10_000, 30_000, 8192, 128
_FEWEST_VIDEOS, _FEWEST_USES = 50, 3  # to fit on at all, and for a phrase to be known
_SHRINKAGES = [2.0**power for power in range(-2, 11)]
_TIME_WEIGHTS = (0.3, 0.5, 0.5)  # of an event's log length, start and end, beside unit vectors of features


class PhraseSizes(Settings):
    feature_width: PositiveInt
    components: PositiveInt
    phrases: NonNegativeInt
    longest_caption: NonNegativeInt


class Expected(NamedTuple):
    """What an event's caption is likely to be."""

    phrases: Features  # the expected value of each known phrase in the caption's normalised TF-IDF vector
    lengths: Features  # for each length from 0, how near the caption's is expected to be, from 0 to 1


class PhraseModel(Standardizing):
    phrases: Tensor  # (phrases, LONGEST_PHRASE): word ids, padded with -1
    weights: Tensor
    components: Tensor  # the principal components of the standardised features
    coefficients: Tensor  # (inputs, targets). The targets are the phrases, and then the lengths.
    intercepts: Tensor

    def __init__(self, sizes: PhraseSizes) -> None:
        super().__init__(sizes.feature_width)
        self.sizes = sizes
        inputs, targets = 2 * sizes.components + len(_TIME_WEIGHTS), sizes.phrases + sizes.longest_caption + 1
        self.register_buffer("phrases", torch.zeros(sizes.phrases, LONGEST_PHRASE, dtype=torch.int32))
        self.register_buffer("weights", torch.zeros(sizes.phrases))
        self.register_buffer("components", torch.zeros(sizes.feature_width, sizes.components))
        self.register_buffer("coefficients", torch.zeros(inputs, targets))
        self.register_buffer("intercepts", torch.zeros(targets))

    @cached_property
    def known(self) -> dict[Words, tuple[int, float]]:
        """Each known phrase's place among the targets, and its weight."""
        phrases = (tuple(word for word in padded if word >= 0) for padded in self.phrases.tolist())
        return dict(zip(phrases, enumerate(self.weights.tolist()), strict=True))

    def expected(self, events: Sequence[tuple[Features, Span]]) -> list[Expected]:
        """Each event is given as its video's frames, and its span of them."""
        with torch.autocast("cpu", enabled=False):
            inputs = self._inputs([_Pooled.of(*event) for event in events])
            targets = (inputs @ self.coefficients + self.intercepts).clamp(min=0).numpy()
        return [Expected(*np.split(each, [self.sizes.phrases])) for each in targets]

    @classmethod
    def fit(cls, examples: Iterable[Example]) -> Self | None:
        """Fit on the first examples, and read no more once they suffice. Returns None if they are too few."""
        events = _captioned_events(examples)
        if len({event.video for event in events}) < _FEWEST_VIDEOS:
            return None
        captions = [words for event in events for words in event.captions]
        uses = Counter(phrase for words in captions for phrase in _phrases(words))
        weights = {
            phrase: min(math.log((len(captions) + 1) / count), RARE)
            for phrase, count in uses.most_common(_MOST_PHRASES)
            if count >= _FEWEST_USES
        }
        means = np.stack([event.pooled.own for event in events])
        sizes = PhraseSizes(
            feature_width=means.shape[1],
            components=min(_COMPONENTS, *means.shape),
            phrases=len(weights),
            longest_caption=max(map(len, captions)),
        )
        model = cls(sizes).set_statistics(*mean_and_std([means]))
        padded = [(*phrase, *[-1] * (LONGEST_PHRASE - len(phrase))) for phrase in weights]
        model.phrases.copy_(torch.tensor(padded).view_as(model.phrases))
        model.weights.copy_(torch.tensor(list(weights.values())))
        with torch.random.fork_rng(devices=[]):  # every rank, and a resumed run, must fit the same model
            torch.default_generator.manual_seed(0)
            unit = F.normalize(model.standardize(torch.from_numpy(means)))
            model.components.copy_(torch.svd_lowrank(unit, sizes.components, niter=3)[2])
        inputs = model._inputs([event.pooled for event in events])
        held_out = torch.tensor([event.video % 4 == 0 for event in events])
        model.coefficients, model.intercepts = _ridge(inputs, model._targets(events), held_out, sizes.phrases)
        return model

    def _inputs(self, events: Sequence["_Pooled"]) -> Tensor:
        own, whole, times = (
            torch.from_numpy(np.array(part, np.float32)) for part in zip(*events, strict=True)
        )
        looks = [
            F.normalize(self.standardize(each) @ self.components) / math.sqrt(2) for each in (own, whole)
        ]
        return torch.cat([*looks, times * torch.tensor(_TIME_WEIGHTS)], dim=1)

    def _targets(self, events: Sequence["_Captioned"]) -> Tensor:
        """A sparse matrix, (targets, events), in which an event has the mean of its captions' targets."""
        lengths = np.arange(self.sizes.longest_caption + 1)
        rows, columns, values = [], [], []
        for number, event in enumerate(events):
            total = np.zeros(len(self.intercepts), np.float32)
            for words in event.captions:
                for place, value in self._vector(words):
                    total[place] += value
                total[self.sizes.phrases :] += np.exp(-0.5 * ((lengths - len(words)) / _LENGTH_SIGMA) ** 2)
            rows.append(used := np.flatnonzero(total))
            columns.append(np.full(len(used), number))
            values.append(total[used] / len(event.captions))
        places = np.stack([np.concatenate(rows), np.concatenate(columns)])
        shape = len(self.intercepts), len(events)
        return torch.sparse_coo_tensor(
            torch.from_numpy(places), torch.from_numpy(np.concatenate(values)), shape, check_invariants=False
        ).coalesce()

    def _vector(self, words: Words) -> Iterable[tuple[int, float]]:
        """The known entries of a caption's TF-IDF vector, which has unit norm for each length of phrase."""
        squares, entries = [0.0] * (LONGEST_PHRASE + 1), []
        for phrase, count in _phrases(words).items():
            place, weight = self.known.get(phrase, (None, RARE))
            squares[len(phrase)] += (count * weight) ** 2
            if place is not None:
                entries.append((place, len(phrase), count * weight))
        return [(place, value / math.sqrt(squares[size])) for place, size, value in entries]


class _Pooled(NamedTuple):
    """What the regression knows of an event."""

    own: Features  # the mean of its frames
    whole: Features  # the mean of its video's
    times: tuple[float, float, float]

    @classmethod
    def of(cls, frames: Features, span: Span) -> Self:
        start, end = span[0] / len(frames), span[1] / len(frames)
        return cls(
            frames[slice(*span)].mean(axis=0), frames.mean(axis=0), (math.log(end - start), start, end)
        )


class _Captioned(NamedTuple):
    video: int
    pooled: _Pooled
    captions: list[Words]


def _captioned_events(examples: Iterable[Example]) -> list[_Captioned]:
    events, captions = list[_Captioned](), 0
    for video, example in enumerate(each for each in examples if each.captions):
        written: dict[int, list[Words]] = {}
        for event, words in example.captions:
            written.setdefault(event, []).append(tuple(words))
        for event, texts in written.items():
            events.append(_Captioned(video, _Pooled.of(example.features, example.spans[event]), texts))
        captions += len(example.captions)
        if len(events) >= _MOST_EVENTS or captions >= _MOST_CAPTIONS:
            break
    return events


def _phrases(words: Words) -> Counter[Words]:
    sizes = range(1, LONGEST_PHRASE + 1)
    return Counter(words[at : at + size] for size in sizes for at in range(len(words) - size + 1))


def _ridge(inputs: Tensor, targets: Tensor, held_out: Tensor, phrases: int) -> tuple[Tensor, Tensor]:
    """The coefficients and intercepts, at the shrinkage that best predicts the held-out events' phrases."""
    centre, means = inputs.mean(dim=0), (targets @ torch.ones(len(inputs), 1))[:, 0] / len(inputs)

    def moments(included: Tensor) -> tuple[Tensor, Tensor]:
        centred = (inputs - centre) * included[:, None]
        return centred.T @ centred, (targets @ centred).T - centred.sum(dim=0)[:, None] * means

    def solve(gram: Tensor, cross: Tensor, shrinkage: float) -> Tensor:
        return torch.linalg.inv(gram + shrinkage * torch.eye(len(gram))) @ cross

    (gram, cross), (held_gram, held_cross) = moments(~held_out), moments(held_out)

    def error(shrinkage: float) -> float:
        """The held-out squared error, apart from a constant."""
        fitted = solve(gram, cross[:, :phrases], shrinkage)
        return float((fitted * (held_gram @ fitted - 2 * held_cross[:, :phrases])).sum())

    coefficients = solve(gram + held_gram, cross + held_cross, min(_SHRINKAGES, key=error))
    return coefficients, means - centre @ coefficients
