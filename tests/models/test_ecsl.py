"""EC-SL's modules and losses, each against its equation in plain arithmetic."""

import math
from itertools import product

import pytest
import torch
from helpers import WIDTH, WORDS
from plain_ecsl import WAYS
from torch.testing import assert_close

from eventcap.core.types import FeatureSpace
from eventcap.datasets.text import END, SPECIAL_TOKENS, START, Vocabulary
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.ecsl.captioner import log_mask
from eventcap.models.ecsl.induced_set import top_frames
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.ecsl.network import ECSL, Sentences
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.models.protocol import VideoInput
from eventcap.weakly import losses
from eventcap.weakly.negatives import Pairs, contrastive_loss
from eventcap.weakly.objective import losses as all_losses
from eventcap.weakly.rows import UntimedRow, UntimedRows
from eventcap.weakly.settings import WeaklySettings

FRAMES, CONCEPTS = 8, 5
FEATURES = torch.randn(2, FRAMES, WIDTH, generator=torch.Generator().manual_seed(0))
TEXTS = [[5, 6, 7, 8], [9], [10, 11, 12]]
SENTENCES = Sentences.stack([0, 0, 1], TEXTS)
SPANS = torch.tensor([[(0, 2), (2, 8), (5, 7)], [(0, 8), (1, 3), (6, 8)], [(3, 4), (0, 5), (4, 8)]])
PAPER = {"word_features": "hidden", "matching": "sum", "shortcuts": False}


def ecsl(**settings):
    torch.manual_seed(0)
    sizes = {"width": 16, "heads": 2, "frames": FRAMES, "max_words": 6, "induced_set_size": 3, "dropout": 0}
    grouping = {"proposals": 4, "events": 4, "principal_components": 0, "change_points": False}
    return ECSL(EcslSettings(**sizes | grouping | settings), WIDTH, WORDS, CONCEPTS).eval()


def cosine(one, other):
    return one @ other / (one.norm() * other.norm())


def normed(values):
    return (values - values.mean()) / (values.var(correction=0) + 1e-5).sqrt()


def test_eq_1_and_2_pool_a_cosine_classifier_by_attention():
    learner, frames = ecsl().concept_learner, torch.randn(FRAMES, 16)
    head, (first, _, second) = learner.classifier, learner.attention
    chances = torch.stack([torch.stack([10 * cosine(e, w) for w in head.weight]) + head.bias for e in frames])
    alpha = torch.cat([second.weight @ (first.weight @ e + first.bias).tanh() for e in frames]).softmax(dim=0)
    assert_close(learner.contributions(frames[None])[0].sum(dim=0), alpha @ chances.sigmoid())


def test_eq_3_weighs_rare_concepts_more():
    weights = losses.concept_weights(torch.tensor([0.4, 0.1, 1e-6]))
    assert_close(weights, torch.tensor([1, 2, 10]) * 3 / 13)
    loss = losses.mil_loss(torch.tensor([[0.9, 0.2, 0.3]]), torch.tensor([[True, False, True]]), weights)
    assert loss.item() == pytest.approx(-(math.log(0.9) + 2 * math.log(0.8) + 10 * math.log(0.3)) / 13)


@pytest.mark.parametrize("matching", ["sum", "mean", "cosine"])
def test_eq_4_to_6_match_frames_with_words_and_skip_padding(matching):
    matcher, frames, words = (
        ecsl(matching=matching).matcher,
        torch.randn(2, FRAMES, 16),
        torch.randn(1, 5, 16),
    )
    match = matcher(frames, torch.tensor([1]), words, torch.tensor([[True] * 3 + [False] * 2]))

    e, s = frames[1] @ matcher.frames.weight.T, words[0, :3] @ matcher.words.weight.T
    if matching != "cosine":
        e, s = e.clamp(min=0), s.clamp(min=0)
    scores = e @ s.T / 4
    by_frame, by_word = {
        "sum": (scores.sum(dim=1), scores.sum(dim=0)),
        "mean": (scores.mean(dim=1), scores.mean(dim=0)),
        "cosine": (torch.stack([7 * cosine(frame, s.sum(dim=0)) for frame in e]), scores.mean(dim=0)),
    }[matching]
    video, sentence = by_frame.softmax(dim=0) @ e, by_word.softmax(dim=0) @ s
    assert_close(match.frame_weights[0], by_frame.softmax(dim=0))
    assert_close(match.word_weights[0], torch.cat([by_word.softmax(dim=0), torch.zeros(2)]))
    assert_close((match.video[0], match.sentence[0]), (video / video.norm(), sentence / sentence.norm()))


def test_eq_7_takes_no_negative_from_the_same_video():
    torch.manual_seed(0)
    videos, sentences = torch.nn.functional.normalize(torch.randn(2, 4, 3), dim=2)
    ids = ["a", "b", "a", "c"]
    rows = UntimedRows.stack(
        [UntimedRow(name, FEATURES[0].numpy(), [], {n: [5]}) for n, name in enumerate(ids)], 1
    )
    hinge = softmax = 0
    for i, name in enumerate(ids):
        others = [j for j in range(4) if ids[j] != name]
        own = float(videos[i] @ sentences[i])
        for rivals in (videos[i] @ sentences[others].T, videos[others] @ sentences[i]):
            hinge += sum(max(0, 0.3 - own + rival) for rival in rivals.tolist()) / len(others)
            softmax += math.log(1 + sum(math.exp(10 * (rival - own)) for rival in rivals.tolist()))
    pairs = Pairs(rows.video_ids, videos, sentences)
    for contrast, expected in (("hinge", hinge), ("softmax", softmax)):
        loss = contrastive_loss(pairs, [], WeaklySettings(contrast=contrast))
        assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_eq_8_and_9_in_the_papers_frames():
    centres, logits = torch.arange(128) + 0.5, torch.randn(128)
    mask, weights = (centres - 30).sigmoid() - (centres - 33).sigmoid(), logits.softmax(dim=0)
    assert_close(log_mask(torch.tensor([30, 33]), 128).exp(), mask)
    expected = -(mask * weights.log() + (1 - mask) * (1 - weights).log()).mean()
    assert_close(losses.localisation_loss(logits[None], torch.tensor([[30, 33]])), expected)


def test_eq_8_is_finite_where_the_softmax_saturates():
    logits = torch.tensor([[500.0, 0, 0, 0]], requires_grad=True)
    loss = losses.localisation_loss(logits, torch.tensor([[2, 4]]))
    loss.backward()
    assert loss.item() == pytest.approx((3 * 500 - math.log(3)) / 4) and logits.grad.isfinite().all()


def test_eq_10_is_attention_and_a_feedforward_layer_each_with_a_norm():
    block, x, y = ecsl().self_attention, torch.randn(16), torch.randn(5, 16)
    to_query, to_key, to_value = block.attention.in_proj_weight.chunk(3)
    query, keys, values = to_query @ x, y @ to_key.T, y @ to_value.T
    heads = [(keys[:, h] @ query[h] / 8**0.5).softmax(dim=0) @ values[:, h] for h in (slice(8), slice(8, 16))]
    hidden = normed(x + block.attention.out_proj(torch.cat(heads)))
    assert_close(block(x[None, None], y[None])[0, 0], normed(hidden + block.feedforward(hidden)))


def test_eq_13_may_pick_a_frame_twice():
    by_concept = torch.tensor([[0.1, 0.0, 0.0], [0.0, 0.1, 0.3], [0.1, 0.2, 0.6], [0.2, 0.25, 0.2]])
    assert top_frames(by_concept.T[None], 3).tolist() == [[2, 1, 2]]


@pytest.mark.parametrize(("induced_set", "gating"), [(True, True), (True, False), (False, True)])
def test_eq_14_and_15_enhance_the_frames_with_concept_features(induced_set, gating):
    network = ecsl(induced_set=induced_set, gating=gating, shortcuts=False)
    v = network.projection(FEATURES[:1])
    e, combined = network.concept_learner.features(v), network.self_attention(v, v)
    if induced_set:
        points = e[:, top_frames(network.concept_learner.contributions(e), 3)[0]]
        enhanced = network.induced_set.spread(v, network.induced_set.gather(points, e))
        if gating:
            (u_e, u_o), bias = network.gate.logit.weight[0].chunk(2), network.gate.logit.bias
            gate = (enhanced @ u_e + combined @ u_o + bias).sigmoid()[..., None]
            combined = gate * enhanced + (1 - gate) * combined
        else:
            combined = enhanced + combined
    assert_close(network.encode(FEATURES).states[:1], network.encoder(combined)[0])


def test_random_inducing_points_vary_in_training_alone():
    network = ecsl(inducing_points="random")
    assert_close(network.encode(FEATURES).states[1:], network.encode(FEATURES[1:]).states)
    network.train()
    assert not torch.allclose(network.encode(FEATURES).states, network.encode(FEATURES).states)


def plain_log_probabilities(network, video, span, words):
    """Eq. 16, a word at a time."""
    captioner, mask, found = network.captioner, log_mask(span, FRAMES).exp(), []
    first, second = (torch.zeros(16), torch.zeros(16)), None
    for previous, word in zip([START, *words], [*words, END], strict=True):
        weights = (
            mask * captioner.relevance((captioner.key(video) + captioner.query(first[0])).tanh())[:, 0].exp()
        )
        seen = weights / weights.sum() @ video
        first = captioner.watcher(seen, first)
        sight = first[0] + seen * network.settings.shortcuts
        state, second = captioner.speaker(
            torch.cat([captioner.embed(torch.tensor(previous)), sight])[None], second
        )
        found.append(captioner.output(state[0] + sight * network.settings.shortcuts).log_softmax(dim=0)[word])
    return torch.stack(found)


@pytest.mark.parametrize("shortcuts", [False, True])
def test_eq_16_and_17_score_all_proposals_as_one_at_a_time(shortcuts):
    network = ecsl(shortcuts=shortcuts)
    videos = network.encode(FEATURES)
    scores = network.confidences(videos, SENTENCES, SPANS)
    for i, j in product(range(3), repeat=2):
        expected = plain_log_probabilities(network, videos.states[SENTENCES.rows[i]], SPANS[i, j], TEXTS[i])
        assert_close(scores[i, j], expected.mean())


def test_eq_18_weighs_words_without_training_the_weights():
    scores = torch.tensor([[-1.0, -2.0, 0.0]], requires_grad=True)
    weights = torch.tensor([[0.75, 0.25, 0.0]], requires_grad=True)
    loss = losses.caption_loss(scores, torch.tensor([[7, END, 0]]), weights, gamma=2)
    loss.backward()
    assert loss.item() == (2.5 * 1 + 1.5 * 2) / 2 and weights.grad is None


@pytest.mark.parametrize(
    ("word_features", "echoes"), [("embedding", False), ("hidden", True), ("logits", True)]
)
def test_only_embeddings_hide_the_proposal_from_the_localiser(word_features, echoes):
    network = ecsl(word_features=word_features)
    videos = network.encode(FEATURES)
    one, other = (
        network.match(videos, SENTENCES, network.read(videos, SENTENCES, SPANS[:, [n]])) for n in (0, 1)
    )
    assert torch.equal(one.frame_logits, other.frame_logits) != echoes


@pytest.mark.parametrize("design", [{}, PAPER])
def test_scoring_together_gives_the_plain_loops_losses_and_gradients(design):
    network, found = ecsl(**design), []
    rows = UntimedRows(
        FEATURES, torch.eye(2, CONCEPTS).bool(), SENTENCES, None, [0, 1], SENTENCES.rows.tolist()
    )
    for way in WAYS.values():
        videos, choice = way(network, rows, SPANS)
        terms, _ = all_losses(network, videos, rows, choice, torch.ones(CONCEPTS), WeaklySettings())
        found.append(
            (choice.spans, terms, torch.autograd.grad(sum(terms.values()), list(network.parameters())))
        )
    assert not torch.equal(found[0][0], SPANS[:, 0])
    for plain in found[1:]:
        assert_close(found[0], plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("decoding", [{}, {"beam_size": 3}, {"samples": 8}])
def test_a_decoded_captions_confidence_is_eq_17(decoding):
    network = ecsl()
    vocabulary = Vocabulary([*SPECIAL_TOKENS, *(f"w{n}" for n in range(len(SPECIAL_TOKENS), WORDS))])
    model = EcslModel(
        module=network,
        vocabulary=vocabulary,
        concepts=(),
        feature_space=FeatureSpace("ours", WIDTH),
        preset="tiny",
        training_duration=FRAMES,
    )
    inputs = [
        VideoInput(FEATURES[0].numpy(), FRAMES),
        VideoInput(FEATURES[1].numpy(), FRAMES, [(5, 8), (0, 2)]),
    ]
    detected, given = model.predict(inputs, DecodingSettings(**decoding), model.feature_space)
    assert 1 <= len(detected) <= 4 and [(event.start, event.end) for event in given] == [(5, 8), (0, 2)]
    for video, events in zip(network.encode(FEATURES).states, (detected, given), strict=True):
        for event in events:
            span, words = torch.tensor([event.start, event.end]), vocabulary.encode(event.sentence)
            expected = plain_log_probabilities(network, video, span, words).mean().exp()
            assert event.confidence == pytest.approx(expected.item(), rel=1e-4)
