"""BLEU, ROUGE-L and CIDEr as pycocoevalcap gives them, for thousands of small corpora that share pairs."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from eventcap.evaluation.metrics.meteor import Pair
from eventcap.evaluation.metrics.tally import Array

BLEU_NAMES = ("bleu_1", "bleu_2", "bleu_3", "bleu_4")
BLEU_COUNTS = 10

ORDERS = 4
CIDER_SIGMA = 6.0
# A video's pairs are scored once for each threshold and never again, so the caches hold about one video's.
_CACHED = 2**12

_Ngram = tuple[str, ...]


@lru_cache(_CACHED)
def bleu_counts(pair: Pair) -> tuple[int, ...]:
    """The two lengths, then the hypothesis's 1- to 4-grams, then how many of each are in a reference."""
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test

    hypothesis, references = pair
    counts = cook_test(hypothesis, cook_refs(references), eff="closest")
    return counts["testlen"], counts["reflen"], *counts["guess"], *counts["correct"]


def bleu_scores(counts: Array) -> Array:
    """BLEU 1 to 4 from 0 to 100, of the sum of a corpus's counts: (..., 10) gives (..., 4)."""
    tiny, small = 1e-15, 1e-9  # pycocoevalcap's smoothing, which shows in corpora of a few sentences
    length, reference_length, guessed, correct = np.split(counts, [1, 2, 2 + ORDERS], axis=-1)
    precision = np.cumprod((correct + tiny) / (guessed + small), axis=-1) ** (1 / np.arange(1, ORDERS + 1))
    brevity = np.exp(np.minimum(0, 1 - (reference_length + small) / (length + tiny)))
    return 100 * precision * brevity


@lru_cache(_CACHED)
def rouge_l(pair: Pair) -> float:
    from pycocoevalcap.rouge.rouge import Rouge

    hypothesis, references = pair
    return 100 * Rouge().calc_score([hypothesis], references)


def cider(corpus: Sequence[Pair]) -> list[float]:
    """Each pair's CIDEr, times 100, with the corpus's references as the documents.

    pycocoevalcap's scorer calls numpy for every n-gram, and would take longer than METEOR.
    """
    documents: Counter[_Ngram] = Counter()
    for _, references in corpus:
        documents.update(set().union(*map(_ngrams, references)))
    # An n-gram that no document has counts as being in one.
    idf = [math.log(len(corpus) / max(count, 1)) for count in range(len(corpus) + 1)]
    known_norms: dict[str, list[float]] = {}

    def norms(sentence: str) -> list[float]:
        if sentence not in known_norms:
            squares = [0.0] * ORDERS
            for ngram, count in _ngrams(sentence).items():
                squares[len(ngram) - 1] += (count * idf[documents.get(ngram, 0)]) ** 2
            known_norms[sentence] = [math.sqrt(square) for square in squares]
        return known_norms[sentence]

    def similarity(hypothesis: str, reference: str) -> float:
        cosines = 0.0
        for ngram, product in _shared_ngrams(hypothesis, reference):
            if weight := idf[documents[ngram]]:
                order = len(ngram) - 1
                cosines += product * weight**2 / (norms(hypothesis)[order] * norms(reference)[order])
        gap = len(hypothesis.split()) - len(reference.split())
        return cosines / ORDERS * math.exp(-(gap**2) / (2 * CIDER_SIGMA**2))

    return [
        1000 * sum(similarity(hypothesis, reference) for reference in references) / len(references)
        for hypothesis, references in corpus
    ]


@lru_cache(_CACHED)
def _ngrams(sentence: str) -> dict[_Ngram, int]:
    from pycocoevalcap.bleu.bleu_scorer import precook

    return dict(precook(sentence)[1])


@lru_cache(_CACHED)
def _shared_ngrams(hypothesis: str, reference: str) -> list[tuple[_Ngram, int]]:
    """Each n-gram that both have, with the product of its counts, the hypothesis's clipped."""
    in_reference = _ngrams(reference)
    return [
        (ngram, min(count, in_reference[ngram]) * in_reference[ngram])
        for ngram, count in _ngrams(hypothesis).items()
        if ngram in in_reference
    ]
