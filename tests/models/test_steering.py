import pytest
import tokenizers
import torch

from eventcap.models.describer.steering import Agreement, Brevity, rare_words

WHOLE_WORDS = ["A", "dog", "runs", "on", "the", "ground", "with", "U", '"', "gymnast", "is"]
WORDS = [".", "<end>", "on", "S", *(f"▁{word}" for word in WHOLE_WORDS)]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    return tokenizer


def logits(*rows):
    return torch.tensor([[row.get(word, -30.0) for word in WORDS] for row in rows])


@pytest.mark.parametrize(
    ("text", "odds", "is_one_sentence", "chosen"),
    [
        ("A dog runs on the ground", {"▁with": 0, ".": -3}, True, "."),
        ("A dog runs on the ground", {"▁with": 0, ".": -9}, True, "▁with"),
        ("A dog on the ground is", {"▁on": 0, ".": -3}, True, "▁on"),
        ("A dog with the dog with the dog", {"▁with": 0, "▁runs": -8}, True, "▁runs"),
        ("A dog", {"▁with": 0, ".": -3}, True, "▁with"),
        ("A dog runs on the ground", {"on": 0, ".": -3}, True, "on"),  # a word goes on
        ("A dog runs on the ground", {"▁dog": 0, ".": -3}, True, "▁dog"),  # a noun is to come
        ('A dog " runs on the ground', {"▁with": 0, ".": -3}, True, "▁with"),
        ("A dog .", {"▁A": 0, "<end>": -3}, True, "<end>"),
        ("A dog runs on the U .", {"S": 0, "<end>": -9}, True, "S"),
        ("A dog .", {"▁A": 0, "<end>": -3}, False, "▁A"),
        ("A dog runs . " * 20, {"▁A": 0, "<end>": -3}, False, "<end>"),
        ("A dog runs " * 30, {"on": 0, "<end>": -3}, False, "on"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_answer_ends_early_only_where_it_may(tokenizer, text, odds, is_one_sentence, chosen):
    brevity = Brevity(tokenizer, [1], is_one_sentence)
    tokens = torch.tensor([[WORDS.index(word if word == "." else f"▁{word}") for word in text.split()]])
    for length in range(tokens.shape[1] + 1):
        steered = brevity(tokens[:, :length], logits(odds))
    assert WORDS[steered.argmax()] == chosen


def test_a_rare_word_of_other_events_settles_only_a_close_call(tokenizer):
    rare = rare_words(tokenizer, len(WORDS))
    sure, unsure, other = {"▁gymnast": 0}, {"▁dog": 0, "▁gymnast": -1}, {"▁dog": 0, "▁gymnast": -3}

    def choices(agreement, *rows):
        return [WORDS[number] for number in agreement(None, logits(*rows)).argmax(dim=1)]

    assert choices(Agreement(rare, 1, None), unsure) == ["▁dog"]
    assert choices(Agreement(rare, 1, None), sure, unsure) == ["▁gymnast", "▁dog"]  # beams of one event
    first = Agreement(rare, 3, None)
    assert choices(first, sure, unsure, other) == ["▁gymnast", "▁gymnast", "▁dog"]
    assert choices(Agreement(rare, 1, first), unsure) == ["▁gymnast"]
    assert choices(Agreement(rare, 2, None), {"▁the": 0}, {"▁A": 0, "▁the": -1}) == ["▁the", "▁A"]
