from itertools import combinations, product

import pytest
import torch
from helpers import DESIGNS, WORDS, causal, example, network
from hypothesis import given
from hypothesis import strategies as st

from eventcap.datasets.sampling.examples import Caption, Example
from eventcap.datasets.text import END, MASK, SPECIAL_TOKENS, UNKNOWN, Vocabulary
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.sequences import Request
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.uedvc.detection import best_expected_span, first_to_last, generate_events
from eventcap.models.uedvc.predict import UedvcDecoder
from eventcap.models.uedvc.reader import Reader
from eventcap.models.uedvc.rows import Row, Rows
from eventcap.pretrain.causal_rows import CausalRows

CAUSAL = CausalRows(all_targets=True, mask_rate=0.15)
VIDEOS = [
    example(),
    example(frames=7, spans=[(0, 2), (1, 7)], seed=1),
    example(frames=1, spans=[(0, 1)], seed=2),
]
REQUESTS = [
    Request(row, number, span) for row, video in enumerate(VIDEOS) for number, span in enumerate(video.spans)
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def lively(design, **settings):
    """An untrained network says one thing whatever it sees. Larger weights make it depend on its input."""
    model = network(design, **settings)
    for name, weight in model.named_parameters():
        if "encoder" in name and weight.ndim == 2:
            weight.mul_(4)
    return model


def reader(model):
    return Reader(model, Rows.stack([Row(video.features) for video in VIDEOS]), for_events=True)


def decoder(model):
    return UedvcDecoder(
        reader(model), Vocabulary([*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), WORDS))])
    )


def uncached_log_probabilities(model, request, words):
    """One pass over the whole caption, on its own, as in training."""
    video = VIDEOS[request.row]
    batch = Rows.stack(
        [
            causal(model).captioning(
                Example("", video.features, video.spans, [Caption(request.number, words)]), None
            )
        ]
    )
    return Reader(model, batch).captions(batch.captions)[0].word_logits.log_softmax(dim=1)


def uncached_score(model, request, words):
    return (
        uncached_log_probabilities(model, request, words)[range(len(words) + 1), [*words, END]].sum().item()
    )


@pytest.mark.parametrize("design", DESIGNS)
def test_cached_greedy_captions_equal_uncached(design):
    model = lively(design)
    model.text.output_bias[END] = 1
    found = describe(decoder(model), REQUESTS, DecodingSettings(no_repeat=0))
    for request, description in zip(REQUESTS, found, strict=True):
        words = []
        while len(words) < model.settings.max_words:
            scores = uncached_log_probabilities(model, request, words)[-1]
            word = max(
                [END] * bool(words) + list(range(len(SPECIAL_TOKENS), len(scores))), key=lambda w: scores[w]
            )
            if word == END:
                break
            words.append(word)
        assert list(description.words) == words
        assert description.log_probability == pytest.approx(uncached_score(model, request, words), abs=1e-4)
    assert len({description.words for description in found}) > 1


@pytest.mark.parametrize("design", DESIGNS)
def test_cached_beams_keep_their_own_history(design):
    model = lively(design)
    found = describe(decoder(model), REQUESTS, DecodingSettings(beam_size=4))
    expected = [
        uncached_score(model, request, each.words) for request, each in zip(REQUESTS, found, strict=True)
    ]
    assert [each.log_probability for each in found] == pytest.approx(expected, abs=1e-4)


def test_a_beam_wide_enough_finds_the_best_caption():
    model = lively("base", max_words=3)
    model.text.output_bias[8:] = -50  # leaves the words 5, 6 and 7
    found = describe(decoder(model), REQUESTS[:3], DecodingSettings(beam_size=200, no_repeat=0))
    captions = [words for length in (1, 2, 3) for words in product((5, 6, 7), repeat=length)]
    for request, description in zip(REQUESTS[:3], found, strict=True):
        assert description.words == max(
            captions, key=lambda w: uncached_score(model, request, w) / (len(w) + 1)
        )


@pytest.mark.parametrize("beam_size", [1, 3])
def test_no_special_token_and_no_repeated_phrase(beam_size):
    model = network(max_words=30)
    model.text.output_bias[[UNKNOWN, MASK, 5, 6, END]] = torch.tensor([30.0, 30, 20, 10, -30])
    for words, _ in describe(decoder(model), REQUESTS, DecodingSettings(beam_size=beam_size)):
        phrases = list(zip(words, words[1:], words[2:], strict=False))
        assert len(words) == 30 and min(words) >= len(SPECIAL_TOKENS)
        assert len(set(phrases)) == len(phrases)


def test_a_caption_is_never_empty():
    model = network()
    model.text.output_bias[END] = 30
    assert {len(words) for words, _ in describe(decoder(model), REQUESTS, DecodingSettings())} == {1}


@pytest.mark.parametrize("design", DESIGNS)
def test_cached_detection_equals_uncached(design):
    model = lively(design)
    if model.event.pointer:
        model.event.pointer.stop.bias.fill_(-5)
        for head in (model.event.classifier, model.event.pointer.query):
            head.weight.mul_(8)  # an unsure network gives the whole video every time, which ends its events
    found = generate_events(reader(model), max_events=6)
    assert max(map(len, found)) > 1 and len(found[2]) <= 1

    for video, detections in zip(VIDEOS, found, strict=True):
        spans = [detection.span for detection in detections]
        batch = Rows.stack([CAUSAL.detection(Example("", video.features, spans, []), None)])
        outputs, _ = Reader(model, batch, for_events=True).events(batch.events)
        rule = best_expected_span if model.event.pointer else first_to_last
        assert list(map(tuple, rule(outputs.frame_logits)[:-1].tolist())) == spans
        for step, ((first, last), confidence) in enumerate(detections):
            chances = outputs.frame_logits[step].sigmoid()
            goes_on = 1 - outputs.stop_logits[step].sigmoid() if model.event.pointer else chances.max()
            overlap = chances[first:last].sum()
            expected = goes_on * overlap / (last - first + chances.sum() - overlap)
            assert confidence == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("design", ["base", "paper"])
def test_detection_can_end_at_once(design):
    model = network(design)
    (model.event.pointer.stop.bias.fill_(20) if design == "base" else model.event.classifier.bias.fill_(-20))
    assert generate_events(reader(model), max_events=6) == [[], [], []]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=15))
def test_the_span_with_the_best_expected_tiou_equals_brute_force(logits):
    chances = torch.tensor(logits, dtype=torch.float).sigmoid()

    def expected_tiou(first, last):
        overlap = chances[first:last].sum()
        return (overlap / (last - first + chances.sum() - overlap)).item()

    [[first, last]] = best_expected_span(torch.tensor([logits], dtype=torch.float)).tolist()
    best = max(expected_tiou(*span) for span in combinations(range(len(logits) + 1), 2))
    assert expected_tiou(first, last) == pytest.approx(best, rel=1e-3)


def test_an_unsure_span_does_not_shrink_to_one_frame():
    assert best_expected_span(torch.tensor([[-9.0, -1, -0.5, -1, -1, -9]])).tolist() == [[1, 5]]


def test_the_papers_rule_spans_the_first_one_to_the_last():
    assert first_to_last(torch.tensor([[-1.0, 2, -9, -9, 1, -1]])).tolist() == [[1, 5]]
