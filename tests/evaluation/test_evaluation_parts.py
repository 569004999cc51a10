"""Matching, overlap, n-gram scores and the tokenizer, each on its own."""

import random

import numpy as np
import pytest
from evaluation_cases import best_matching_by_search
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from eventcap.evaluation.metrics.ngrams import bleu_counts, bleu_scores, cider
from eventcap.evaluation.metrics.overlap import tiou
from eventcap.evaluation.metrics.soda import best_ordered_matching
from eventcap.evaluation.metrics.tokenizer import tokenize


def sentences(fewest_words):
    return st.lists(st.sampled_from(["a", "man", "runs", "far"]), min_size=fewest_words, max_size=9).map(
        " ".join
    )


corpora = st.lists(
    st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=3).map(tuple)), min_size=1, max_size=6
)


def as_coco(corpus):
    return dict(enumerate(list(texts) for _, texts in corpus)), dict(enumerate([text] for text, _ in corpus))


@given(
    arrays(
        float, st.tuples(st.integers(0, 6), st.integers(0, 6)), elements=st.floats(0, 1), fill=st.nothing()
    )
)
def test_soda_matching_equals_brute_force(weights):
    assert best_ordered_matching(weights) == pytest.approx(best_matching_by_search(weights))


def test_soda_matching_does_not_cross():
    assert best_ordered_matching(np.array([[1.0, 5.0], [4.0, 2.0]])) == 5


@given(corpora)
def test_cider_equals_pycocoevalcap(corpus):
    assert cider(corpus) == pytest.approx(100 * Cider().compute_score(*as_coco(corpus))[1])


@given(corpora)
def test_bleu_equals_pycocoevalcap(corpus):
    official = 100 * np.array(Bleu(4).compute_score(*as_coco(corpus), verbose=0)[0])
    assert bleu_scores(np.sum([bleu_counts(pair) for pair in corpus], axis=0)) == pytest.approx(official)


def test_tiou_of_nested_touching_empty_and_backward_spans():
    others = np.array([[0, 10], [5, 10], [10, 20], [5, 5], [8, 2]], dtype=float)
    [overlaps] = tiou(np.array([[0.0, 10.0]]), others)
    assert overlaps == pytest.approx([1, 0.5, 0, 0, 0])
    assert overlaps[1] < 0.5  # the official 1e-8, which makes an exact half miss the threshold


@pytest.mark.parametrize("tokenizer", ["ptb", "nltk"])
def test_words(tokenizer, request):
    if tokenizer == "ptb":
        request.getfixturevalue("java")
    expected = {
        " The man doesn't stop. He runs, fast!": "the man does n't stop he runs fast",
        "A café (open)": "a caf -lrb- open -rrb-",  # the official list of brackets to drop is in capitals
        "one\rtwo\nthree\vfour\ffive\u2028six\x85seven": "one two three four five six seven",
        'She says "go"...': "she says go",
        "一个男人": "",
        "": "",
    }
    assert tokenize(expected, tokenizer) == expected


def test_no_sentence_changes_its_neighbour(java):
    pieces = [
        "plan B.",
        "no.",
        "5",
        "1/2",
        '<a b="',
        "<a b='",
        '">',
        "'>",
        "The",
        "x",
        "\r",
        "\0",
        "|||",
        ". .",
        "'",
    ]
    chance = random.Random(0)
    texts = [" ".join(chance.choices(pieces, k=chance.randint(1, 3))) for _ in range(2000)]
    assert tokenize(texts, "ptb") == tokenize(chance.sample(texts, len(texts)), "ptb")
