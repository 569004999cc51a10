"""The training captions that a rival may answer with, and what each would score on the training events."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from eventcap.core.types import Event
from eventcap.evaluation.metrics.ngrams import CIDER_SIGMA, ORDERS
from eventcap.evaluation.metrics.tally import Array

_MOST_CAPTIONS = 40_000  # events with many captions give only their first ones, to stay within this
_CANDIDATES_A_BATCH = 128
_MOST_IDF_IN_A_VIDEO = 1.5  # among the four or five captions of one video, no n-gram can be rarer than this


@dataclass(frozen=True)
class Candidates:
    """Scores on a caption's own video would flatter it, and are left out."""

    captions: list[str]
    expected: NDArray[np.float32]  # (captions,): each one's mean score
    gains: NDArray[np.float32]  # (events, captions): the score on each event, minus the mean


def score_candidates(events: Sequence[tuple[str, Event]], most: int, dense: bool) -> Candidates:
    """Score the `most` likeliest captions of some captioned events, each given with its video's id.

    The score is the CIDEr of one corpus. With `dense` it stands for the scores of dense captioning instead:
    half is like the CIDEr of a single video, and half is like SODA's METEOR.
    """
    written = [
        [" ".join(text.split()) for text in event.captions if text.strip()][: _MOST_CAPTIONS // len(events)]
        for _, event in events
    ]
    texts, sizes = [text for each in written for text in each], np.array(list(map(len, written)))
    event_of = np.repeat(np.arange(len(events)), sizes)
    video_of = np.unique([video_id for video_id, _ in events], return_inverse=True)[1]
    words = [re.findall(r"\w+", text.lower()) for text in texts]
    ngrams = [_Ngrams(words, order, event_of) for order in range(1, ORDERS + 1)]
    lengths = np.array(list(map(len, words)))
    most_idf = _MOST_IDF_IN_A_VIDEO if dense else np.inf
    measures = [_Measure([each.cosine(most_idf) for each in ngrams], lengths, CIDER_SIGMA)]
    if dense:
        measures.append(_Measure([ngrams[0].precision()], lengths, np.inf))
    totals = np.stack([measure.totals() for measure in measures])
    weights = totals[0].sum().clip(min=1e-9) / totals.sum(axis=1).clip(min=1e-9)
    ranked = np.argsort(-np.round(weights @ totals, 4), kind="stable")
    chosen = np.array(list({tuple(words[row]): row for row in ranked.tolist()}.values())[:most])

    scores, by_event = np.empty((len(events), len(chosen)), np.float32), _groups(event_of)
    for first in range(0, len(chosen), _CANDIDATES_A_BATCH):
        rows = chosen[first : first + _CANDIDATES_A_BATCH]
        pairs = sum(
            weight * each.pairs(rows) for weight, each in zip(weights.tolist(), measures, strict=True)
        )
        scores[:, first : first + len(rows)] = by_event @ pairs / sizes[:, None]
    counts = video_of[:, None] != video_of[event_of[chosen]]
    expected = scores.sum(axis=0, where=counts) / counts.sum(axis=0).clip(min=1).astype(np.float32)
    scores -= expected
    scores *= counts
    return Candidates([texts[row] for row in chosen], expected, scores)


_Factors = tuple[sparse.csr_array, sparse.csr_array]  # each caption as an answer, and as a reference


class _Ngrams:
    """The n-grams of one order. A repetition has its own column, so only a repetition matches it."""

    def __init__(self, words: Sequence[list[str]], order: int, event_of: NDArray[np.int64]) -> None:
        column: defaultdict[tuple[tuple[str, ...], int], int] = defaultdict(count().__next__)
        entries = [
            (row, column[ngram, repetition], column[ngram, 0], times)
            for row, each in enumerate(words)
            for ngram, times in Counter(zip(*(each[skip:] for skip in range(order)), strict=False)).items()
            for repetition in range(times)
        ]
        self._rows, self._columns, ngrams, self._counts = np.array(entries, dtype=int).reshape(-1, 4).T
        self._shape = len(words), len(column)
        events_with = ((_groups(event_of) @ self._matrix(self._counts)) > 0).sum(axis=0)
        self._idf = np.log((event_of[-1] + 2) / events_with[ngrams])

    def cosine(self, most_idf: float) -> _Factors:
        """This order's part of CIDEr."""
        weights = self._idf.clip(max=most_idf)
        weights /= np.sqrt(ORDERS * self._caption_sums(self._counts * weights**2))
        return self._matrix(weights), self._matrix(weights * self._counts)

    def precision(self) -> _Factors:
        """Like SODA's METEOR: mostly the share of the answer's words that match. Common ones count less."""
        weights = np.where(self._idf < 1.5, 0.25, 0.75)
        length = self._caption_sums(weights)
        return self._matrix(weights / length**0.85), self._matrix(1 / length**0.15)

    def _caption_sums(self, values: Array) -> Array:
        return np.bincount(self._rows, values).astype(float)[self._rows]

    def _matrix(self, values: Array) -> sparse.csr_array:
        return sparse.csr_array((values, (self._rows, self._columns)), self._shape, np.float32)


class _Measure:
    """The dot product of an answer and a reference, times a Gaussian of the difference in their lengths."""

    def __init__(self, parts: Sequence[_Factors], lengths: NDArray[np.int64], sigma: float) -> None:
        self._answers, self._references = (sparse.hstack(side, "csr") for side in zip(*parts, strict=True))
        distinct, self._length_of = np.unique(lengths, return_inverse=True)
        self._alike = np.exp(-((distinct[:, None] - distinct) ** 2) / (2 * sigma**2)).astype(np.float32)

    def pairs(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The scores of some answers: (references, answers)."""
        products = (self._references @ self._answers[rows].T).toarray()
        return products * self._alike[:, self._length_of[rows]][self._length_of]

    def totals(self) -> Array:
        """Each answer's sum over all the other captions, in linear time since those are summed by length."""
        by_length = self._answers @ (_groups(self._length_of) @ self._references).T
        own = self._answers.multiply(self._references).sum(axis=1)
        return by_length.multiply(self._alike[self._length_of]).sum(axis=1) - own


def _groups(group_of: NDArray[np.int64]) -> sparse.csr_array:
    """The matrix whose product with another sums that one's rows by group."""
    return sparse.csr_array((np.ones(len(group_of), np.float32), (group_of, np.arange(len(group_of)))))
