"""Taking out of a transcript what nobody said: speakers' labels, and the lines that Whisper got stuck on."""

import re
from collections import Counter
from collections.abc import Iterable

from eventcap.core.types import Prediction
from eventcap.datasets.speech.phrases import Speech, StoredPhrase, as_speech, spoken_words

_SHORTEST_LOOP = 4  # equal phrases in a row. People do say a thing two or three times.
_LONGEST_PAUSE = 1.0  # seconds, within a loop

# The labels of programs that tell speakers apart: "[SPEAKER_00]:", "Speaker 1:" and "(speaker ?)".
_LABEL = re.compile(r"^\s*(\[[^\[\]]*\]\s*:|speaker[ _]?\w{1,2}\s*:|\(speaker [\d?]+\))", re.IGNORECASE)
_NAMED = re.compile(r"(?P<name>([^\s:]+ ){0,7}[^\s:]+):(?P<words>( .*)?)")


def cleaned(phrases: Iterable[StoredPhrase]) -> tuple[list[Prediction], int]:
    """The spoken words, and how many phrases were left out as loops."""
    whole = as_speech((start, end, spoken_words(_LABEL.sub("", text))) for start, end, text in phrases)
    kept = _without_loops(whole)
    return _without_names(kept), len(whole) - len(kept)


def _without_loops(speech: Speech) -> list[Prediction]:
    runs: list[list[Prediction]] = []
    for phrase in speech:
        last = runs[-1][-1] if runs else None
        if last and phrase.sentence == last.sentence and phrase.start - last.end <= _LONGEST_PAUSE:
            runs[-1].append(phrase)
        else:
            runs.append([phrase])
    return [phrase for run in runs for phrase in (run if len(run) < _SHORTEST_LOOP else run[:1])]


def _without_names(speech: list[Prediction]) -> list[Prediction]:
    """Zoom puts "Name: " before each phrase. A speaker may say "Step 2: " too, but not before most phrases.

    A name shows itself by coming back, or by being two or more words with capitals.
    """
    parts = [_NAMED.fullmatch(phrase.sentence) for phrase in speech]
    counts = Counter(part["name"] for part in parts if part)
    names = {name for name, count in counts.items() if count > 1 or _is_full_name(name)}
    if 2 * sum(counts[name] for name in names) <= len(speech):
        return speech
    names = set(counts) if all(parts) else names  # such as a guest who speaks once, under the name "iPad"
    return as_speech(
        (phrase.start, phrase.end, part["words"] if part and part["name"] in names else phrase.sentence)
        for phrase, part in zip(speech, parts, strict=True)
    )


def _is_full_name(name: str) -> bool:
    return sum(word[0].isupper() for word in name.split()) > 1
