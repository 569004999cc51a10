"""A video's speech, as timed phrases, and the words that are spoken between two times."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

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


def shifted(speech: Speech, seconds: float) -> list[Prediction]:
    return [replace(phrase, start=phrase.start + seconds, end=phrase.end + seconds) for phrase in speech]


def words_between(speech: Speech, start: float, end: float) -> str:
    """The words from `start` up to `end`. Only phrases are timed, so their words are spread evenly."""
    spoken = []
    for phrase in speech:
        if phrase.start < end and phrase.end >= start:
            words = phrase.sentence.split()
            pace = (phrase.end - phrase.start) / len(words)
            spoken += [word for n, word in enumerate(words) if start <= phrase.start + (n + 0.5) * pace < end]
    return " ".join(spoken)
