"""Reading the cues of subtitles, in SRT or WebVTT."""

import html
import re

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.annotations.times import read_seconds

_TIMING = re.compile(r"^[^\S\n]*(\d[\d:.,]*)[^\S\n]*-->[^\S\n]*(\d[\d:.,]*)(?:[^\S\n].*)?$", re.MULTILINE)
_BROKEN_TIMING = re.compile(r"^.*\d:\d\d[.,]\d+\W*[-–—]>.*|^\W*\d+:\d\d:\d\d[.,]\d{3}\b.*", re.MULTILINE)
_COMMENT = re.compile(r"\n\s*\n(NOTE|STYLE|REGION)\b.*(\n.*\S.*)*")
_MARKUP = re.compile(
    r"</?(?:[biu]|c|v|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)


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
    # YouTube's automatic subtitles time each word, and show the previous line again above each new one.
    rolling = "><c>" in text
    cues, shown = [], ""
    for place in range(0, len(parts), 3):
        start, end, body = parts[place : place + 3]
        body = _MARKUP.sub("", next_name.sub("", body) if place + 3 < len(parts) else body)
        lines = [" ".join(line.split()) for line in body.split("\n") if line.strip()]
        if lines := lines[1:] if rolling and lines[:1] == [shown] else lines:
            shown, caption = lines[-1], " ".join(lines)
            times = (read_seconds(time, "a cue's time", None) for time in (start, end))
            cues.append(Event(next(times), next(times), (html.unescape(caption) if is_vtt else caption,)))
    return cues
