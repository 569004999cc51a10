"""Logits processors for a local describer. One serves one call of `generate`, whose steps it follows."""

import re
from typing import Any

import torch
from torch import Tensor

# Answers are kept short by a bonus on the logits of the tokens that end them. It starts after some tokens and
# grows with each further one. It has a ceiling, so an answer ends only where the model finds that likely.
_FREE_TOKENS = 3
_BONUS_PER_TOKEN = 2.0
_MOST_BONUS = 6.0
_LONG = 60  # tokens, after which any answer is urged to end, in whatever language
_ONE_WORD = re.compile(r"\w[\w'-]")  # across two tokens, as in "ground" and "water"
# A sentence is cut short only where a new phrase would begin, and not before a noun or a main verb.
_PHRASE_START = re.compile(
    r"(?<! is)(?<! are)(?<! next)"
    r"(,| (across|against|along|and|around|as|at|behind|beside|by|down|during|for|from|in|inside|into|near|"
    r"next|on|onto|outside|over|that|through|to|under|up|using|wearing|where|which|while|with))"
)

_AGREEMENT_BONUS = 1.5  # at most, so only a word that is a fifth as likely as the best can win
_COMMON = 4.6  # the Zipf frequency of words such as "kitchen", which tell nothing about the activity


class Brevity:
    """Ends answers early. With `is_one_sentence`, each is one English sentence, and is kept from looping."""

    def __init__(self, tokenizer: Any, ends: list[int], is_one_sentence: bool) -> None:
        self._tokenizer, self._ends, self._steps = tokenizer, ends, 0
        self._full_stop = tokenizer.get_vocab().get(".") if is_one_sentence else None

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        written = tokens[:, tokens.shape[1] - self._steps :].tolist()
        self._steps += 1
        logits = logits.clone()
        for answer, row in zip(written, logits, strict=True):
            if self._full_stop is not None:
                row[self._looping(answer)] = -torch.inf
            text, longer = (self._tokenizer.decode(each) for each in (answer, [*answer, int(row.argmax())]))
            if not text or text.count('"') % 2:  # a quotation is left to finish
                continue
            is_long = self._steps > _LONG and not _ONE_WORD.match(longer, len(text) - 1)
            # A full stop does not end the answer by itself, since it may be that of "U.S." or "2.5".
            if is_long or (self._full_stop is not None and text.endswith(".")):
                row[self._ends] += _MOST_BONUS
            elif self._full_stop is not None and _PHRASE_START.fullmatch(longer, len(text)):
                bonus = max(self._steps - _FREE_TOKENS, 0) * _BONUS_PER_TOKEN
                row[[*self._ends, self._full_stop]] += min(bonus, _MOST_BONUS)
        return logits

    def _looping(self, answer: list[int]) -> list[int]:
        """The tokens that would repeat a run of four, as in "a picture of a picture of". Digits may."""
        following = (answer[at] for at in range(3, len(answer)) if answer[at - 3 : at] == answer[-3:])
        return [token for token in following if not self._tokenizer.decode([token]).isdigit()]


class Agreement:
    """Where the model hesitates between words, it gets the one that it saw in the video's other events.

    Alone, a tumbler in mid-air may be "throwing a discus". Beside other pictures of a gym, she is a gymnast.
    The evidence is each rare word's highest probability in the other answers of this batch and the last.
    """

    def __init__(self, rare_words: Tensor, prompts: int, earlier: "Agreement | None") -> None:
        self._rare_words, self._seen = rare_words, rare_words.new_zeros(prompts, len(rare_words))
        self._earlier = 0 if earlier is None else earlier._seen.sum(dim=0)

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        beams = logits.unflatten(0, (len(self._seen), -1))
        self._seen = torch.maximum(self._seen, beams.softmax(dim=-1).amax(dim=1) * self._rare_words)
        elsewhere = (self._earlier + self._seen.sum(dim=0) - self._seen).clamp(max=1)
        return (beams + _AGREEMENT_BONUS * elsewhere[:, None]).flatten(0, 1)


def rare_words(tokenizer: Any, size: int) -> Tensor:
    """For each of `size` tokens, 1 if it is an uncommon English word or the start of one, or else 0."""
    from wordfreq import get_frequency_dict, zipf_to_freq  # takes a moment

    frequencies, common = get_frequency_dict("en", "small"), zipf_to_freq(_COMMON)
    rare = torch.zeros(size)
    for token, number in tokenizer.get_vocab().items():
        if token[:1] in "Ġ▁" and token[1:].isalpha() and number < size:  # both marks stand for a space
            rare[number] = frequencies.get(token[1:].lower(), 0) < common
    return rare
