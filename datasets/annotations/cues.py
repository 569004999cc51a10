"""Reading the cues of subtitles, in SRT or WebVTT."""

import html
import re
from itertools import pairwise
from typing import NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.annotations.times import read_seconds

_TIMING = re.compile(r"^[^\S\n]*(\d[\d:.,]*)[^\S\n]*-->[^\S\n]*(\d[\d:.,]*)(?:[^\S\n].*)?$", re.MULTILINE)
_BROKEN_TIMING = re.compile(r"^.*\d:\d\d[.,]\d+\W*[-–—]>.*|^\W*\d+:\d\d:\d\d[.,]\d{3}\b.*", re.MULTILINE)
_COMMENT = re.compile(r"\n\s*\n(NOTE|STYLE|REGION)\b.*(\n.*\S.*)*")
_MARKUP = re.compile(
    r"</?(?:[biu]|c|v|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def has_cues(text: str) -> bool:
    return text.lstrip().startswith("WEBVTT") or bool(_TIMING.search(text, 0, 2000))


def read_cues(text: str) -> list[Event]:
    """Each cue that has words, as an event whose one caption is the cue's lines without their markup."""
    is_vtt = text.lstrip().startswith("WEBVTT")
    head, *parts = _TIMING.split(_COMMENT.sub("", text) if is_vtt else text)
    if broken := _BROKEN_TIMING.search("\n".join([head, *parts[2::3]])):
        raise EventcapError(f"{broken[0]!r:.60} should be a cue's times, as in 00:00:01,500 --> 00:00:04,000")
    # What stands just above a cue's times is its number or its name, and no part of the cue before.
    numbered = re.search(r"(^|\n)\s*\d+\s*$", head)
    next_name = re.compile(r"\n\s*\n.+\n\Z" + (r"|\n\s*\d+\s*\Z" if numbered else ""))
    cues = []
    for place in range(0, len(parts), 3):
        start, end = (read_seconds(time, "a cue's time", None) for time in parts[place : place + 2])
        body = next_name.sub("", parts[place + 2]) if place + 3 < len(parts) else parts[place + 2]
        if lines := [" ".join(line.split()) for line in _MARKUP.sub("", body).split("\n") if line.strip()]:
            cues.append(_Cue(start, end, lines))
    if "><c>" in text or any(map(_is_scroll, cues, cues[1:])):
        cues = _without_repeats(cues)
    joined = ((start, end, " ".join(lines)) for start, end, lines in cues)
    return [Event(start, end, (html.unescape(line) if is_vtt else line,)) for start, end, line in joined]


def _is_scroll(before: _Cue, cue: _Cue) -> bool:
    """YouTube's automatic subtitles time each word with a <c> tag, which a conversion to SRT drops.

    They still show each finished line alone for 10 ms, as it scrolls up.
    """
    return cue.end - cue.start < 0.02 and cue.lines == before.lines[-1:]


def _without_repeats(cues: list[_Cue]) -> list[_Cue]:
    """Rolling subtitles show the previous line again above each new one."""
    kept = cues[:1]
    for before, cue in pairwise(cues):
        if lines := cue.lines[1:] if cue.lines[0] == before.lines[-1] else cue.lines:
            kept.append(cue._replace(lines=lines))
    return kept
