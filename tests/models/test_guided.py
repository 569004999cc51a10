"""The phrase model, and the decoding that it guides."""

import numpy as np
import pytest
import torch
from helpers import WIDTH, entry, make_shards, tiny
from test_decoding import REQUESTS, decoder, lively, uncached_score

import eventcap
from eventcap.datasets.sampling.examples import Caption, Example
from eventcap.datasets.text import SPECIAL_TOKENS
from eventcap.finetune.task import Finetuning
from eventcap.launch.resolve import open_data
from eventcap.models.decoding import phrases
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.guided import describe_guided
from eventcap.models.decoding.phrases import RARE, Expected, PhraseModel
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_model
from eventcap.models.start import starting_model
from eventcap.pretrain.phrase_fit import with_phrase_models

LOOKS = np.eye(WIDTH, dtype=np.float32)[:2] * 4
SAID = [(5, 6, 7), (8, 9, 10, 11, 12, 13, 14, 15, 16)]  # of each look
WORDS = range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 6)
KNOWN = {(word,): (place, RARE) for place, word in enumerate(WORDS)}


def examples(videos, signal=1):
    """Videos with both looks in a random order, and a caption for each."""
    rng = np.random.default_rng(0)
    for _ in range(videos):
        order = rng.permutation(2)
        frames = signal * LOOKS[order] + rng.standard_normal((2, WIDTH), dtype=np.float32)
        captions = [Caption(event, list(SAID[look])) for event, look in enumerate(order)]
        yield Example("", frames, [(0, 1), (1, 2)], captions)


def test_phrases_and_lengths_follow_the_features():
    model = PhraseModel.fit(examples(60))
    first, second = model.expected([(LOOKS, (0, 1)), (LOOKS, (1, 2))])
    place, _ = model.known[SAID[0]]  # it is the caption's only trigram, so its true value is 1 or 0
    assert first.phrases[place] > 0.8 and second.phrases[place] < 0.2
    assert (first.lengths.argmax(), second.lengths.argmax()) == pytest.approx((3, 9), abs=1)


def test_features_that_say_nothing_are_shrunk_away():
    model = PhraseModel.fit(examples(60, signal=0))
    found = model.expected([(example.features, (0, 1)) for example in examples(20, signal=0)])
    assert [each.phrases[model.known[SAID[0]][0]] for each in found] == pytest.approx([0.5] * 20, abs=0.1)


def test_fitting_is_bounded_and_leaves_the_random_numbers_alone(monkeypatch):
    monkeypatch.setattr(phrases, "_MOST_EVENTS", 120)
    many, state = examples(100), torch.get_rng_state()
    model = PhraseModel.fit(many)
    assert len(list(many)) == 40 and torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(model.coefficients, PhraseModel.fit(examples(60)).coefficients)
    assert PhraseModel.fit(examples(49)) is None


def expecting(word, length):
    lengths = np.exp(-np.abs(np.arange(9.0) - length))
    return Expected(np.array([each == word for each in WORDS], np.float32), lengths)


@torch.no_grad()
def test_an_unsure_network_writes_the_expected_word_at_the_expected_length():
    model = lively("base")
    model.text.embedding.mul_(0.1)
    model.text.output_bias[WORDS.stop :] = -10
    wanted = list(zip(WORDS, (2, 3, 4, 5, 6, 7), strict=True))
    found = describe_guided(decoder(model), REQUESTS, KNOWN, [expecting(*each) for each in wanted], 3)
    for request, caption, (word, length) in zip(REQUESTS, found, wanted, strict=True):
        assert caption.words.count(word) == 1 and len(caption.words) == length
        assert caption.log_probability == pytest.approx(
            uncached_score(model, request, caption.words), abs=1e-4
        )


@torch.no_grad()
def test_a_sure_network_is_not_overruled():
    model = lively("base")
    model.final_norm.weight.mul_(1e4)
    guided = describe_guided(decoder(model), REQUESTS, KNOWN, [expecting(WORDS[0], 2)] * len(REQUESTS), 3)
    assert guided == describe(decoder(model), REQUESTS, DecodingSettings())


def test_validation_judges_the_network_alone(tmp_path):
    shards = make_shards(tmp_path, {f"video{number}": entry() for number in range(50)})
    config = tiny(shards, model__phrase_model=True)
    data = open_data(config)
    model = with_phrase_models(starting_model(config, data.train, "joint"), "joint", data.train)
    task = Finetuning(model, "both", data, config.finetune, 0)
    assert task.model.captioner.phrases and not task.scored_part.captioner.phrases
    assert task.scored_part.captioner.module is task.module


def test_a_trained_model_is_guided_by_default_and_keeps_its_phrases_through_a_few_corrections(tmp_path):
    events = (0, 5, "a man runs"), (5, 10, "the dog sits by the old door")
    names = [f"video{number}" for number in range(50)]
    shards = make_shards(tmp_path, dict.fromkeys(names, entry(10, events)), dict.fromkeys(names, LOOKS))
    few = make_shards(tmp_path / "few", {"one": entry(10, events)}, {"one": LOOKS})
    settings = {"model__phrase_model": True, "model__unigram_start": True, "model__next_word": True}
    first = eventcap.run_finetuning(tiny(shards, 1, **settings), tmp_path / "first")
    second = eventcap.run_finetuning(tiny(few, 1, init=first), tmp_path / "second")

    def captions(model, **options):
        return [event.sentence for event in eventcap.predict(model, few, given_events=True, **options)["one"]]

    for model in (first, second):
        man, dog = (set(caption.split()) for caption in captions(model))
        assert "man" in man - dog and "dog" in dog - man
        assert captions(model) != captions(model, beam_size=1)


def test_fine_tuning_keeps_the_phrases_of_pretraining_on_more_data_but_not_on_other_data(tmp_path):
    def shards(word):
        return make_shards(tmp_path / word, {f"{word}{n}": entry(10, [(0, 5, word)]) for n in range(50)})

    own, extra, other = map(shards, ("own", "extra", "other"))
    settings = {"model__phrase_model": True, "pretrain__generative": 1, "pretrain__lambda": 1}
    pretrained = eventcap.run_pretraining(tiny([own, extra], 1, **settings), tmp_path / "pretrained")

    def phrases_after(train):
        out = eventcap.run_finetuning(tiny(train, 1, init=pretrained), train.with_name("run"))
        network = load_model(out).captioner
        return {network.vocabulary.decode(phrase) for phrase in network.phrases[0].known}

    assert (phrases_after(own), phrases_after(other)) == ({"own", "extra"}, {"other"})
