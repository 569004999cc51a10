"""Narration as labels: in a video without annotations, each spoken sentence is an event and its caption."""

from eventcap.core.types import Event, Prediction, Video
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.text import tokenize

_LONGEST_PAUSE = 1.0  # seconds, within one sentence
_ENOUGH_WORDS = 12  # automatic subtitles have no full stops, so a sentence also ends at this length
_SENTENCE_ENDS = tuple(".!?…。！？")
_COPIED_RUN = 4  # a phrase that shares this many words in a row with a caption gives it away


def narrated_events(speech: Speech, duration: float) -> tuple[Event, ...]:
    """The sentences spoken within the video. Subtitles split sentences, so their pieces are joined."""
    events: list[Event] = []
    for phrase in speech:
        start, end, text = max(phrase.start, 0.0), min(phrase.end, duration), phrase.sentence
        if start >= end or not tokenize(text):
            continue
        if events and _goes_on(last := events[-1], start):
            events[-1] = Event(last.start, max(last.end, end), (f"{last.captions[0]} {text}",))
        else:
            events.append(Event(start, end, (text,)))
    return tuple(events)


def without_target(speech: Speech, target: Event) -> list[Prediction]:
    """The speech that a captioner may read while it learns to write a spoken sentence.

    Left out are the phrases that overlap the sentence in time, and those that repeat its words at another
    time, as a speaker or rolling subtitles do.
    """
    words = tokenize(target.captions[0])
    return [
        phrase
        for phrase in speech
        if (phrase.end <= target.start or phrase.start >= target.end)
        and not _share_a_run(words, tokenize(phrase.sentence))
    ]


def repeats(video: Video, speech: Speech) -> bool:
    """Whether most of the video's captions are spoken in it word for word, as subtitles are."""
    spoken = _runs([word for phrase in speech for word in tokenize(phrase.sentence)], _COPIED_RUN)
    captions = (tokenize(text) for event in video.events for text in event.captions)
    written = {run for words in captions for run in _runs(words, _COPIED_RUN)}
    # Cues that are too short for a run give themselves away by starting with their phrase.
    phrases = {(phrase.start, *tokenize(phrase.sentence)) for phrase in speech}
    copies = sum((each.start, *tokenize(text)) in phrases for each in video.events for text in each.captions)
    return 2 * len(written & spoken) > len(written) or 2 * copies > len(video.events)


def _goes_on(sentence: Event, next_start: float) -> bool:
    [text] = sentence.captions
    is_whole = text.rstrip("\"'”’)»").endswith(_SENTENCE_ENDS) or len(tokenize(text)) >= _ENOUGH_WORDS
    return not is_whole and next_start - sentence.end <= _LONGEST_PAUSE


def _share_a_run(first: list[str], second: list[str]) -> bool:
    """Whether the two have `_COPIED_RUN` words in a row in common, or all the words of the shorter one."""
    size = min(_COPIED_RUN, len(first), len(second))
    return not _runs(first, size).isdisjoint(_runs(second, size))


def _runs(words: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[n : n + size]) for n in range(len(words) - size + 1)}
