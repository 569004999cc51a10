"""Between captions and word ids."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

PAD, START, END, MASK, UNKNOWN = range(5)
SPECIAL_TOKENS = ("[PAD]", "[SOS]", "[EOS]", "[MASK]", "[UNK]")

# Chinese and Japanese leave no space between words, so each character is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_LETTERS = rf"(?:(?!{_UNSPACED})\w)+"
_TOKEN = regex.compile(rf"{_UNSPACED}|{_LETTERS}(?:(?:['-]|(?<=\d)[.,:](?=\d)){_LETTERS})*")
_SPACE_INSIDE_UNSPACED = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})")


def tokenize(caption: str) -> list[str]:
    """Lower-case words, without the punctuation between them."""
    return _TOKEN.findall(unicodedata.normalize("NFC", caption).lower().replace("’", "'"))


class Vocabulary:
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

    def extended(self, captions: Iterable[str], most: int) -> "Vocabulary":
        """Add whichever of the captions' `most` commonest words are new. Known words keep their ids."""
        counts = Counter(word for caption in captions for word in tokenize(caption))
        commonest = sorted(counts, key=lambda word: (-counts[word], word))[:most]
        tokens = [*self.tokens, *(word for word in commonest if word not in self._ids)]
        # The new captions decide what is common. Words that are equally common in them keep their order.
        earlier = [*self.by_frequency, *range(len(self), len(tokens))]
        return Vocabulary(tokens, sorted(earlier, key=lambda word: -counts[tokens[word]]))

    def rarity(self, token: int) -> float:
        """The log of a word's place by frequency, which by Zipf's law is its log inverse frequency."""
        return math.log(self._places[token] + 2)

    def encode(self, caption: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in tokenize(caption)]

    def decode(self, ids: Iterable[int]) -> str:
        return _SPACE_INSIDE_UNSPACED.sub("", " ".join(self.tokens[number] for number in ids))
