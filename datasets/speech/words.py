"""The words of a text in any language, and how common each is there, by the lists of wordfreq."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

_COMMON = 5e-4  # a word of this frequency, such as "the" or "going", says nothing about a topic
_STEM = 5  # letters. Cutting words short joins most inflected forms, in any language.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUN = regex.compile(rf"([{_UNSPACED}]+)|[\w--[{_UNSPACED}]]+(?:['’-]\w+)*", regex.VERSION1)
_LONGEST_UNSPACED = 6  # characters of a word in a script without spaces


class Word(NamedTuple):
    start: int  # its place in the text
    end: int
    stem: str
    frequency: float  # its share of the language's running words, or 0 if it is rare

    @property
    def is_common(self) -> bool:
        return self.frequency >= _COMMON


def language_of(text: str) -> str:
    import py3langid  # imported late, since a served model's environment may lack it

    return str(py3langid.classify(text.lower())[0])


def words_of(text: str, language: str) -> Iterator[Word]:
    frequencies = _frequencies(language)
    for run in _RUN.finditer(text):
        start = run.start()
        while start < run.end():
            end = _end_of_word(text, start, run.end(), frequencies) if run[1] else run.end()
            word = text[start:end].casefold().replace("’", "'")
            yield Word(start, end, word[:_STEM], frequencies.get(word, 0.0))
            start = end


def _end_of_word(text: str, start: int, limit: int, known: Mapping[str, float]) -> int:
    """In a script without spaces, a word is the longest known one, or else two characters."""
    ends = range(min(start + _LONGEST_UNSPACED, limit), start, -1)
    return next((end for end in ends if text[start:end] in known), min(start + 2, limit))


def _frequencies(language: str) -> Mapping[str, float]:
    import wordfreq

    try:
        return wordfreq.get_frequency_dict(language, "small")
    except LookupError:  # wordfreq has about 40 languages. In another, no word counts as common.
        return {}
