"""EC-SL's proposals from change points, and its matching of words with principal components."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.testing import assert_close

from eventcap.core.types import FeatureSpace
from eventcap.datasets.text import SPECIAL_TOKENS, Vocabulary
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.ecsl.localiser import ComponentMatcher
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.ecsl.network import ECSL
from eventcap.models.ecsl.segments import assign, cut, fit_penalty, place
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.models.protocol import VideoInput

SPANS = [(0, 7), (7, 30), (30, 41)]
THREE_SCENES = np.repeat(np.eye(3, dtype=np.float32), [7, 23, 11], axis=0)


def three_word_model(**changes):
    """Each of its words points at one of the three scenes. Its four frames are too coarse for their edges."""
    sizes = {"width": 8, "heads": 2, "frames": 4, "max_words": 3, "principal_components": 8}
    design = EcslSettings(**sizes | changes, change_points=True, change_penalty=1)
    vocabulary = Vocabulary([*SPECIAL_TOKENS, "dog", "cat", "fish"])
    network = ECSL(design, 3, len(vocabulary), 2).eval()
    network.matcher.words.weight.data = torch.cat([torch.zeros(len(SPECIAL_TOKENS), 3), torch.eye(3)])
    return EcslModel(
        module=network,
        vocabulary=vocabulary,
        concepts=(),
        feature_space=FeatureSpace("ours", 3),
        preset="tiny",
        training_duration=41,
    )


def times(events):
    return [(round(event.start, 6), round(event.end, 6)) for event in events]


def test_sentences_are_found_at_the_features_own_rate_whatever_their_order():
    model, video = three_word_model(), VideoInput(THREE_SCENES, 41)
    texts = [["fish", "dog", "cat"], [], ["dog cat"], ["emu", "yak"], ["yak", "emu"]]
    each, none, both, unknown, reordered = model.localise([video] * 5, texts)
    assert (times(each), none, times(both)) == ([SPANS[2], SPANS[0], SPANS[1]], [], [(0, 30)])
    assert (each[0].confidence, both[0].confidence) == pytest.approx((1, 0.5**0.5))
    assert unknown == reordered[::-1]


def test_the_events_are_the_segments_up_to_their_limit():
    def detected(**changes):
        model = three_word_model(**changes)
        inputs = [VideoInput(THREE_SCENES, 41), VideoInput(THREE_SCENES[:1], 0.5)]
        return [times(each) for each in model.predict(inputs, DecodingSettings(), model.feature_space)]

    assert detected() == [SPANS, [(0, 0.5)]]
    assert set(detected(events=2)[0]) < set(SPANS)


def test_a_sentence_gives_way_only_where_another_segment_is_nearly_as_good():
    assert assign(np.array([[0.9, 0.1], [0.5, 0.4]])) == [0, 1]
    assert assign(np.array([[0.9, 0.1], [0.5, 0.2]])) == [0, 0]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(arrays(float, st.tuples(st.integers(1, 4), st.integers(1, 3)), elements=st.floats(-1, 1)))
def test_the_assignment_is_the_best_of_all(cosines):
    def worth(chosen):
        return sum(row[own] for row, own in zip(cosines, chosen, strict=True)) + 0.2 * len(set(chosen))

    best = max(map(worth, product(range(cosines.shape[1]), repeat=len(cosines))))
    assert worth(assign(cosines)) == pytest.approx(best)


def test_further_proposals_are_the_next_best_segments():
    [placements] = place(np.array([[0.3, -0.2, 0.6]]), SPANS, most=2)
    assert placements == [(SPANS[2], 0.6), (SPANS[0], 0.3)]


def test_the_penalty_follows_the_number_of_sentences():
    generator = np.random.default_rng(0)
    scenes = generator.normal(size=(8, 2, 1, 16)) + 0.4 * generator.normal(size=(8, 2, 3, 16))  # of 3 shots
    videos = np.repeat(scenes.reshape(8, 6, 16), 10, axis=1) + 0.1 * generator.normal(size=(8, 60, 16))
    for sentences in (2, 6):
        design = EcslSettings(change_penalty=fit_penalty((video, sentences) for video in videos))
        assert [len(cut(video, design)) for video in videos] == [sentences] * 8


def test_the_components_are_the_strongest_directions_whitened():
    torch.manual_seed(0)
    frames = torch.randn(2000, 4) * torch.tensor([1.0, 0.0, 3.0, 2.0])
    matcher = ComponentMatcher(EcslSettings(principal_components=2), 4, 9, 8)
    matcher.fit(frames)
    assert matcher.components.argmax(dim=0).tolist() == [2, 3]
    assert_close((frames @ matcher.components).T.cov(), torch.eye(2), atol=0.03, rtol=0)
    matcher.fit(torch.zeros(1, 4))
    assert matcher.components.isfinite().all()
