"""The words and key phrases of a text. How common a word is in its language comes from wordfreq's lists."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import regex

_COMMON = 5e-4  # a word of this frequency, such as "the" or "going", says nothing about a topic
_ENGLISH_PRIOR = 10  # log-odds. Without it, many a short caption is taken for Galician or Latin.
_WORDFREQ_CODES = {"no": "nb", "nn": "nb", "hr": "sh", "bs": "sh", "sr": "sh", "tl": "fil"}
_STEM = 5  # letters. Cutting words short joins most inflected forms, in any language.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUN = regex.compile(rf"([{_UNSPACED}]+)|[\w--[{_UNSPACED}]]+(?:['’-]\w+)*", regex.VERSION1)
_SCRAP = regex.compile(r"\d+|[a-z]{1,2}|n't")  # a number, "uh", or what some transcribers split off "we're"
_LONGEST_UNSPACED = 6  # characters of a word in a script without spaces
_RARE = 3e-6  # a rarer word weighs no more, since it is often a name or misheard
_LEAST_WEIGHT = 2.0  # since an everyday word, such as "music", can name a topic too
_DOUBT = 0.5  # the share of its weight that an unknown word keeps, if it is said only once
_LONGEST_PHRASE = 6  # words
# The common words that a phrase may have inside it, as in "game of chess".
_LINK = regex.compile(
    r" ((an?|the|and|of|with|on|in|into|at|to|from|und|de[rs]?|von|mit|im|di|del|d[aou]|et?|y) ){1,2}|的|の"
)
# Transcribers mishear harmless words, such as "nigiri", as these, and a key phrase may be published unread.
_OFFENSIVE = regex.compile(r"\b(nigg[ae]|neger|fagg?ot|cunt|fuck|shit\b|bitch|whore)", regex.IGNORECASE)


class Word(NamedTuple):
    start: int  # its place in the text
    end: int
    stem: str
    frequency: float  # its share of the language's running words, or 0 if it is rare

    @property
    def is_common(self) -> bool:
        return self.frequency >= _COMMON

    @property
    def weight(self) -> float:
        return 0 if self.is_common else _LEAST_WEIGHT + math.log(_COMMON / max(self.frequency, _RARE))


def language_of(text: str) -> str:
    import py3langid  # imported late, since a served model's environment may lack it

    scores: dict[str, float] = dict(py3langid.rank(text.lower()))
    return max(scores, key=lambda code: scores[code] + _ENGLISH_PRIOR * (code == "en"))


def words_of(text: str, language: str) -> Iterator[Word]:
    frequencies = _frequencies(language)
    for run in _RUN.finditer(text):
        start = run.start()
        while start < run.end():
            end = _end_of_word(text, start, run.end(), frequencies) if run[1] else run.end()
            word = text[start:end].casefold().replace("’", "'")
            is_scrap = _SCRAP.fullmatch(text, start, end)
            yield Word(start, end, word[:_STEM], _COMMON if is_scrap else frequencies.get(word, 0.0))
            start = end


def key_phrases(texts: Sequence[str], language: str) -> dict[str, float]:
    """The texts' phrases of a few words, the best first. A score favours rare words and repetition."""
    phrases = [each for text in texts for each in _phrases(text, language) if not _OFFENSIVE.search(each[0])]
    uses = Counter(word.stem for text in texts for word in words_of(text, language))
    repeats = Counter(phrase.casefold() for phrase, _ in phrases)

    def weight(word: Word) -> float:
        is_doubtful = not word.frequency and uses[word.stem] == 1  # it may well be misheard
        return word.weight * math.sqrt(uses[word.stem]) * (_DOUBT if is_doubtful else 1)

    scores = {
        phrase: sum({word.stem: weight(word) for word in words}.values())
        * math.sqrt(repeats[phrase.casefold()])
        for phrase, words in phrases
    }
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def topic_words(language: str) -> list[str]:
    """The words of a language that are neither common nor rare."""
    frequencies = _frequencies(language).items()
    words = (word for word, frequency in frequencies if _RARE < frequency < _COMMON and word.isalpha())
    return [word for word in words if not (_OFFENSIVE.search(word) or _SCRAP.fullmatch(word))]


def _phrases(text: str, language: str) -> Iterator[tuple[str, list[Word]]]:
    """Each part of each run of uncommon words, and each two runs that a link joins."""
    runs: list[list[Word]] = []
    for word in words_of(text, language):
        if not word.is_common:
            if not runs or text[runs[-1][-1].end : word.start] not in ("", " "):
                runs.append([])
            runs[-1].append(word)
    lengths = range(1, _LONGEST_PHRASE + 1)
    found = [run[first : first + n] for run in runs for n in lengths for first in range(len(run) - n + 1)]
    for one, other in pairwise(runs):
        link = text[one[-1].end : other[0].start]
        is_whole = not text.startswith(",", other[-1].end)  # unlike "a stage with a large, ornate statue"
        if is_whole and _LINK.fullmatch(link) and len(one + other) + len(link.split()) <= _LONGEST_PHRASE:
            found.append(one + other)
    for words in found:
        if language != "de" or text.islower() or text[words[-1].start].isupper():  # it then ends in a noun
            yield text[words[0].start : words[-1].end], words


def _end_of_word(text: str, start: int, limit: int, known: Mapping[str, float]) -> int:
    """In a script without spaces, a word is the longest known one, or else two characters."""
    ends = range(min(start + _LONGEST_UNSPACED, limit), start, -1)
    return next((end for end in ends if text[start:end] in known), min(start + 2, limit))


@cache
def _frequencies(language: str) -> Mapping[str, float]:
    """wordfreq has about 40 languages. In another, no word counts as common."""
    import wordfreq

    code = _WORDFREQ_CODES.get(language, language)
    return wordfreq.get_frequency_dict(code, "small") if code in wordfreq.available_languages("small") else {}
