"""The default sentence embedder, from the hub."""

import numpy as np
import pytest

from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER, SentenceEmbedder


def test_vectors_follow_meaning_whatever_else_is_in_the_batch():
    embedder = SentenceEmbedder()
    texts = ["Someone is preparing a meal.", "A chef cooks.", "A car crashes.", "", "\ud83d", "word " * 600]
    vectors = embedder.embed(texts)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert embedder.embed(texts[1:2])[0] == pytest.approx(vectors[1], abs=1e-5)
    assert embedder.embed([]).shape == (0, 384) and embedder.identity == DEFAULT_EMBEDDER
