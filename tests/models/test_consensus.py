"""Sampling captions, and choosing among them."""

import math
from collections import Counter

import pytest
import torch
from helpers import make_shards, msrvtt, random_features, tiny
from test_decoding import REQUESTS, decoder, lively, uncached_log_probabilities, uncached_score

import eventcap
from eventcap.datasets.text import SPECIAL_TOKENS, Vocabulary
from eventcap.models.decoding.consensus import _TEMPERATURE, describe_by_consensus, most_central, sample
from eventcap.models.decoding.sequences import Description
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_model

SETTINGS = DecodingSettings()
RARITY = Vocabulary([*SPECIAL_TOKENS, *"abcdefghijklmnopqrstuvwxyz"]).rarity


@pytest.mark.parametrize("design", ["base", "paper"])
@torch.no_grad()
def test_samples_follow_the_models_probabilities(design):
    model = lively(design, max_words=3)
    for request, drawn in zip(REQUESTS, sample(decoder(model), REQUESTS[:2], 100, SETTINGS), strict=False):
        assert drawn.total() == 100
        for each, _ in drawn.most_common(5):
            assert each.log_probability == pytest.approx(uncached_score(model, request, each.words), abs=1e-4)
        first_words = Counter(each.words[0] for each in drawn.elements())
        scores = uncached_log_probabilities(model, request, [])[0, len(SPECIAL_TOKENS) :]
        for word, chance in enumerate((scores / _TEMPERATURE).softmax(dim=0).tolist(), len(SPECIAL_TOKENS)):
            assert first_words[word] == pytest.approx(100 * chance, abs=1)


@torch.no_grad()
def test_a_consensus_does_not_depend_on_the_rest_of_the_batch():
    model = lively("base")
    together = describe_by_consensus(decoder(model), REQUESTS, 16, SETTINGS)
    alone = [describe_by_consensus(decoder(model), [each], 16, SETTINGS)[0] for each in REQUESTS]
    assert [each.words for each in together] == [each.words for each in alone]
    assert len({each.words for each in together}) > 1


def test_the_consensus_is_the_central_caption_not_the_likeliest():
    outlier, left, centre, right = (20,), (5, 6, 7, 8), (6, 7, 8, 9), (7, 8, 9, 10)
    drawn = Counter(Description(words, math.log(0.1)) for words in (left, centre, right))
    drawn[Description(outlier, math.log(0.7))] = 1
    assert most_central(drawn, RARITY).words == centre
    drawn[Description(outlier, math.log(0.7))] = 9
    assert most_central(drawn, RARITY).words == outlier


def test_a_word_that_fine_tuning_adds_is_as_rare_as_the_new_captions_make_it(tmp_path):
    def train(name, captions, init=None):
        shards = make_shards(tmp_path / name, msrvtt({"clip": captions}), random_features(["clip"]))
        return eventcap.run_finetuning(tiny(shards, 1, init=init), tmp_path / name / "run")

    first = train("first", ["dog dog runs"])
    vocabulary = load_model(train("second", ["onion onion onion runs runs pan"], first)).captioner.vocabulary
    assert vocabulary.tokens[-2:] == ("onion", "pan")
    by_rarity = sorted(vocabulary.encode("dog runs onion pan"), key=vocabulary.rarity)
    assert vocabulary.decode(by_rarity) == "onion runs pan dog"


def test_clips_get_a_consensus_unless_told_otherwise(tmp_path):
    clips = {f"clip{n}": [f"one {n} red", f"two {n} green blue", "three four"] for n in range(6)}
    shards = make_shards(tmp_path, msrvtt(clips), random_features(clips))
    model = eventcap.run_finetuning(tiny(shards, 2, model__clip_samples=8), tmp_path / "run")
    default, sampled, greedy = (
        eventcap.predict(model, shards, **options) for options in ({}, {"samples": 8}, {"beam_size": 1})
    )
    assert default == sampled != greedy
    with pytest.raises(eventcap.EventcapError, match="give one of them"):
        eventcap.predict(model, shards, samples=8, beam_size=2)
