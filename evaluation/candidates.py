"""The training captions that a rival may answer with, and what each would score on the training events."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from eventcap.core.types import Event
from eventcap.evaluation.metrics.ngrams import CIDER_SIGMA, ORDERS

_MOST_CAPTIONS = 40_000  # events with many captions give only their first ones, to stay within this
_CANDIDATES_A_BATCH = 128


@dataclass(frozen=True)
class Candidates:
    """Scores are like CIDEr's. Those on a caption's own video would flatter it, and are left out."""

    captions: list[str]
    expected: NDArray[np.float32]  # (captions,): each one's mean score
    gains: NDArray[np.float32]  # (events, captions): the score on each event, minus the mean


def score_candidates(events: Sequence[tuple[str, Event]], most: int) -> Candidates:
    """Score the `most` likeliest captions of some captioned events, each given with its video's id."""
    written = [
        [" ".join(text.split()) for text in event.captions if text.strip()][: _MOST_CAPTIONS // len(events)]
        for _, event in events
    ]
    texts, sizes = [text for each in written for text in each], np.array(list(map(len, written)))
    event_of = np.repeat(np.arange(len(events)), sizes)
    video_of = np.unique([video_id for video_id, _ in events], return_inverse=True)[1]
    words = [re.findall(r"\w+", text.lower()) for text in texts]
    vectors = _ngram_vectors(words, event_of)
    lengths, length_of = np.unique(list(map(len, words)), return_inverse=True)
    alike = np.exp(-((lengths[:, None] - lengths) ** 2) / (2 * CIDER_SIGMA**2)).astype(np.float32)

    # A caption's total over all the others takes linear time if those are first summed by length.
    totals = (vectors @ (_groups(length_of) @ vectors).T).multiply(alike[length_of]).sum(axis=1)
    ranked = np.argsort(-np.round(totals - vectors.power(2).sum(axis=1), 4), kind="stable")
    chosen = np.array(list({tuple(words[row]): row for row in ranked.tolist()}.values())[:most])

    scores, by_event = np.empty((len(events), len(chosen)), np.float32), _groups(event_of)
    for first in range(0, len(chosen), _CANDIDATES_A_BATCH):
        rows = chosen[first : first + _CANDIDATES_A_BATCH]
        pairs = (vectors @ vectors[rows].T).toarray() * alike[:, length_of[rows]][length_of]
        scores[:, first : first + len(rows)] = by_event @ pairs / sizes[:, None]
    counts = video_of[:, None] != video_of[event_of[chosen]]
    expected = scores.sum(axis=0, where=counts) / counts.sum(axis=0).clip(min=1).astype(np.float32)
    scores -= expected
    scores *= counts
    return Candidates([texts[row] for row in chosen], expected, scores)


def _ngram_vectors(words: Sequence[list[str]], event_of: NDArray[np.int64]) -> sparse.csr_array:
    """A row of TF-IDF weights for each caption. A dot product is the mean cosine of the 1- to 4-grams."""
    parts = []
    for order in range(1, ORDERS + 1):
        column: defaultdict[tuple[str, ...], int] = defaultdict(count().__next__)
        ngrams = (zip(*(each[skip:] for skip in range(order)), strict=False) for each in words)
        columns = [[column[ngram] for ngram in each] for each in ngrams]
        rows = np.repeat(np.arange(len(words)), list(map(len, columns)))
        places = rows, np.array([each for row in columns for each in row], dtype=int)
        counts = sparse.csr_array((np.ones(len(rows)), places), shape=(len(words), len(column)))
        events_with = ((_groups(event_of) @ counts) > 0).sum(axis=0)
        weights = counts.multiply(np.log((event_of[-1] + 2) / events_with)).tocsr()
        norms = np.sqrt(ORDERS * weights.power(2).sum(axis=1)).clip(min=1e-12)
        parts.append(weights.multiply(1 / norms[:, None]))
    return sparse.hstack(parts, format="csr", dtype=np.float32)


def _groups(group_of: NDArray[np.int64]) -> sparse.csr_array:
    """The matrix whose product with another sums that one's rows by group."""
    return sparse.csr_array((np.ones(len(group_of), np.float32), (group_of, np.arange(len(group_of)))))
