"""Captions as words: tokenizers, which give words their ids, and the concepts that words stand for."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol, Self

import regex

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json

PAD, START, END, MASK, UNKNOWN = range(5)
SPECIAL_TOKENS = ("[PAD]", "[SOS]", "[EOS]", "[MASK]", "[UNK]")

# Chinese and Japanese leave no space between words, so each character is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_LETTERS = rf"(?:(?!{_UNSPACED})\w)+"
_TOKEN = regex.compile(rf"{_UNSPACED}|{_LETTERS}(?:(?:['-]|(?<=\d)[.,:](?=\d)){_LETTERS})*")
# The same rule for ASCII text, which Python's own module matches several times as fast.
_ASCII_TOKEN = re.compile(r"\w+(?:(?:['-]|(?<=\d)[.,:](?=\d))\w+)*", re.ASCII)
_SPACE_INSIDE_UNSPACED = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})")

# The dictionary lists these as nouns or verbs too, which in a caption they seldom are.
_STOP_WORDS = frozenset(
    """be have do can may will must he she it they we you i me him her his hers its them their theirs this
    that these those who what which there here while up down out off back over around near past then now
    other another one ones some any each both all many few several more most well like still even""".split()  # noqa: SIM905
)


def tokenize(caption: str) -> list[str]:
    """Lower-case words, without the punctuation between them."""
    if caption.isascii():
        return _ASCII_TOKEN.findall(caption.lower())
    return _TOKEN.findall(unicodedata.normalize("NFC", caption).lower().replace("’", "'"))


@dataclass
class CaptionCounts:
    """What vocabularies and concept lists are built from. Shards store it, so no run reads every caption."""

    captions: int = 0
    words: Counter[str] = field(default_factory=Counter)  # how often each word occurs
    concepts: Counter[str] = field(default_factory=Counter)  # how many captions name each concept

    @classmethod
    def of(cls, captions: "Iterable[str] | CaptionCounts") -> "CaptionCounts":
        if isinstance(captions, CaptionCounts):
            return captions
        counts = cls()
        for caption in captions:
            counts.captions += 1
            counts.words.update(words := tokenize(caption))
            counts.concepts.update(filter(None, set(map(concept_of, words))))
        return counts

    def add(self, other: "CaptionCounts") -> None:
        self.captions += other.captions
        self.words.update(other.words)
        self.concepts.update(other.concepts)


class Tokenizer(Protocol):
    """The interface between captions and token ids. `Vocabulary` is the one whose tokens are words."""

    end: int  # the token that ends a caption
    special: Sequence[int]  # the other special tokens, which decoding must never produce

    def __len__(self) -> int: ...

    def encode(self, caption: str) -> list[int]: ...

    def decode(self, ids: Iterable[int]) -> str: ...

    def rarity(self, token: int) -> float:
        """A weight above 0 that grows as a token gets rarer, like an inverse document frequency."""

    def save(self, stem: Path) -> None:
        """Write files whose paths are `stem` with extensions of the tokenizer's choice."""


class Vocabulary(Tokenizer):
    end, special = END, (PAD, START, MASK, UNKNOWN)

    def __init__(
        self, tokens: Sequence[str] = SPECIAL_TOKENS, by_frequency: Sequence[int] | None = None
    ) -> None:
        """`by_frequency` lists the words' ids from the commonest down. By default that is their order."""
        self.tokens = tuple(tokens)
        self.by_frequency = tuple(by_frequency or range(len(SPECIAL_TOKENS), len(self.tokens)))
        self._places = {word: place for place, word in enumerate(self.by_frequency)}
        self._ids = {token: number for number, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, captions: Iterable[str] | CaptionCounts, most: int) -> "Vocabulary":
        """Add whichever of the captions' `most` commonest words are new. Known words keep their ids."""
        counts = CaptionCounts.of(captions).words
        commonest = _commonest_first(counts)[:most]
        tokens = [*self.tokens, *(word for word in commonest if word not in self._ids)]
        # The new captions decide what is common. Words that are equally common in them keep their order.
        earlier = [*self.by_frequency, *range(len(self), len(tokens))]
        return Vocabulary(tokens, sorted(earlier, key=lambda word: -counts[tokens[word]]))

    def occurrences(self, counts: CaptionCounts) -> list[int]:
        """How often each token is a target in the counted captions."""
        targets = [counts.words[token] for token in self.tokens]
        targets[UNKNOWN], targets[END] = counts.words.total() - sum(targets), counts.captions
        return targets

    def rarity(self, token: int) -> float:
        """The log of a word's place by frequency, which by Zipf's law is its log inverse frequency."""
        return math.log(self._places[token] + 2)

    def save(self, stem: Path) -> None:
        write_words(self.tokens, stem)
        if self.by_frequency != tuple(sorted(self.by_frequency)):
            Path(f"{stem}.frequency.json").write_bytes(json_bytes(self.by_frequency))

    @classmethod
    def load(cls, stem: Path) -> Self:
        order = Path(f"{stem}.frequency.json")
        return cls(read_words(stem, SPECIAL_TOKENS), read_json(order) if order.exists() else None)

    def encode(self, caption: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in tokenize(caption)]

    def decode(self, ids: Iterable[int]) -> str:
        return _SPACE_INSIDE_UNSPACED.sub("", " ".join(self.tokens[number] for number in ids))


def write_words(words: Sequence[str], stem: Path) -> None:
    Path(f"{stem}.vocabulary.json").write_bytes(json_bytes(words, indent=0))


def read_words(stem: Path, first: Sequence[str] = ()) -> tuple[str, ...]:
    """The stored list of words, which must begin with `first`."""
    words = read_json(file := Path(f"{stem}.vocabulary.json"))
    if not isinstance(words, list) or words[: len(first)] != list(first):
        raise EventcapError(f"{file} is not a vocabulary. Copy the model again.")
    return tuple(words)


@cache
def concept_of(word: str) -> str | None:
    """The lemma of an English noun or verb. The verb's wins, so "dance" and "dancing" are one concept."""
    from lemminflect import getAllLemmas  # imported late, since it loads a dictionary

    lemmas = getAllLemmas(word)
    lemma = next(iter(lemmas.get("VERB") or lemmas.get("NOUN") or ()), None)
    return None if word in _STOP_WORDS or lemma in _STOP_WORDS else lemma


def concept_shares(captions: Iterable[str] | CaptionCounts, fewest: int) -> dict[str, float]:
    """Each concept that is in `fewest` captions or more, with its share of them, commonest first."""
    counted = CaptionCounts.of(captions)
    counts, total = counted.concepts, counted.captions
    return {name: counts[name] / total for name in _commonest_first(counts) if counts[name] >= fewest}


def _commonest_first(counts: Counter[str]) -> list[str]:
    """Equally common words come in alphabetical order."""
    return sorted(sorted(counts), key=counts.__getitem__, reverse=True)
