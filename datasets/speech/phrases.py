"""A video's speech, as timed phrases, and the words that are spoken between two times."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from eventcap.core.types import Prediction

Speech = Sequence[Prediction]  # phrases, sorted by start
StoredPhrase = tuple[float, float, str]  # the start, the end and the text

_NOT_SPOKEN = re.compile(r"\[[^\[\]]*\]|>>+")  # a sound such as [Music], or the mark of a new speaker


def spoken_words(text: str) -> str:
    return _NOT_SPOKEN.sub(" ", unicodedata.normalize("NFC", text))


def as_speech(phrases: Iterable[StoredPhrase]) -> list[Prediction]:
    """Sort the phrases, put each on one line, and leave out those without text."""
    speech = [Prediction(start, end, " ".join(text.split())) for start, end, text in phrases if text.strip()]
    return sorted(speech, key=lambda phrase: phrase.start)


def as_stored(speech: Speech) -> list[StoredPhrase]:
    return [(phrase.start, phrase.end, phrase.sentence) for phrase in speech]


@dataclass(frozen=True)
class IndexedSpeech(Sequence[Prediction]):
    """Speech that is shifted in time without a copy, and searched without reading all of it."""

    phrases: Speech
    latest_ends: list[float]  # for each phrase, the latest end up to it
    shift: float = 0.0

    def __len__(self) -> int:
        return len(self.phrases)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[number] for number in range(len(self))[place]]
        phrase = self.phrases[place]
        return replace(phrase, start=phrase.start + self.shift, end=phrase.end + self.shift)


def indexed(speech: Speech) -> IndexedSpeech:
    if isinstance(speech, IndexedSpeech):
        return speech
    return IndexedSpeech(speech, list(accumulate((phrase.end for phrase in speech), max)))


def shifted(speech: Speech, seconds: float) -> IndexedSpeech:
    whole = indexed(speech)
    return replace(whole, shift=whole.shift + seconds)


def overlapping(speech: Speech, start: float, end: float) -> list[Prediction]:
    """The phrases that overlap or touch a span. To ask about many spans, pass `indexed(speech)`."""
    whole = indexed(speech)
    first = bisect_left(whole.latest_ends, start, key=lambda time: time + whole.shift)
    last = bisect_right(whole.phrases, end, key=lambda phrase: phrase.start + whole.shift)
    return [whole[n] for n in range(first, last) if whole.phrases[n].end + whole.shift >= start]


def words_between(speech: Speech, start: float, end: float) -> str:
    """The words from `start` up to `end`. Only phrases are timed, so their words are spread evenly."""
    spoken = []
    for phrase in overlapping(speech, start, end):
        words = phrase.sentence.split()
        pace = (phrase.end - phrase.start) / len(words)
        spoken += [word for n, word in enumerate(words) if start <= phrase.start + (n + 0.5) * pace < end]
    return " ".join(spoken)
