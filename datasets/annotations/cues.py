"""Reading the cues of subtitles, in SRT, WebVTT, SBV or ASS, or from a track inside a video file."""

import html
import re
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.annotations.names import choose_language
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.files import open_container

SUBTITLED_VIDEOS = (".mkv", ".webm", ".mp4", ".m4v", ".mov")

_TIMING = re.compile(r"^[^\S\n]*(\d[\d:.,]*)[^\S\n]*-->[^\S\n]*(\d[\d:.,]*)(?:[^\S\n].*)?$", re.MULTILINE)
_SBV_TIMING = re.compile(r"^[^\S\n]*(\d+:\d\d:\d\d\.\d+), ?(\d+:\d\d:\d\d\.\d+)[^\S\n]*$", re.MULTILINE)
_ASS = re.compile(r"^[^\S\n]*\[Script Info\]", re.MULTILINE | re.IGNORECASE)
_BROKEN_TIMING = re.compile(r"^.*\d:\d\d[.,]\d+\W*[-–—]>.*|^\W*\d+:\d\d:\d\d[.,]\d{3}\b.*", re.MULTILINE)
_COMMENT = re.compile(r"\n\s*\n(NOTE|STYLE|REGION)\b.*(\n.*\S.*)*")
_MARKUP = re.compile(
    r"</?(?:[biu]|c|v|font|lang|ruby|rt)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    marked_up: str = ""  # the text as the file has it


def has_cues(text: str) -> bool:
    head = text.lstrip()[:2000]
    return head.startswith("WEBVTT") or bool(_TIMING.search(head) or _ASS.search(head) or _is_sbv(head))


def read_cues(text: str) -> list[Event]:
    """Each cue that has words, as an event whose one caption is the cue's lines without their markup."""
    return _events(_ass_cues(text) if _ASS.search(text.lstrip()[:2000]) else _timed_blocks(text))


def read_subtitle_track(video: Path) -> list[Event]:
    """As `read_cues`, for the subtitles inside a video file."""
    import av  # slow to import, and seldom needed

    try:
        with open_container(video) as file:
            tracks = {
                track.language or "und": track
                for track in reversed(file.streams.subtitles)  # so that a language's first track is taken
                # A forced track has only the signs and the foreign speech.
                if track.codec_context
                and track.codec.text_sub
                and not track.disposition & track.disposition.forced
            }
            if not tracks:
                raise EventcapError(
                    "it is a video with no subtitles as text. Transcribe it with `eventcap extract --speech`"
                )
            track, origin = tracks[choose_language(tracks, "it")], (file.start_time or 0) / av.time_base
            cues = []
            packet: Any  # its time may be None, but only in the empty packet at the end
            for packet in file.demux(track):
                if text := "\n".join(each.dialogue.decode(errors="replace") for each in packet.decode()):
                    ticks = packet.pts, packet.pts + (packet.duration or 0)
                    start, end = (round(float(tick * packet.time_base) - origin, 3) for tick in ticks)
                    cues.append(_Cue(start, end, _lines(text)))
    except (OSError, av.FFmpegError) as error:
        raise EventcapError(f"it cannot be read as a video ({error.strerror})") from None
    return _events(cues)


def _is_sbv(head: str) -> bool:
    """Whether a line holds only two times. If a comma comes before that line, the text is a CSV table."""
    first = _SBV_TIMING.search(head)
    return first is not None and "," not in head[: first.start()]


def _timed_blocks(text: str) -> list[_Cue]:
    is_vtt, timing = text.lstrip().startswith("WEBVTT"), _TIMING if _TIMING.search(text) else _SBV_TIMING
    head, *parts = timing.split(_COMMENT.sub("", text) if is_vtt else text)
    if broken := _BROKEN_TIMING.search("\n".join([head, *parts[2::3]])):
        raise EventcapError(f"{broken[0]!r:.60} should be a cue's times, as in 00:00:01,500 --> 00:00:04,000")
    # What stands just above a cue's times is its number or its name, and no part of the cue before.
    numbered = re.search(r"(^|\n)\s*\d+\s*$", head)
    next_name = re.compile(r"\n\s*\n.+\n\Z" + (r"|\n\s*\d+\s*\Z" if numbered else ""))
    cues = []
    for place in range(0, len(parts), 3):
        start, end = (read_seconds(time, "a cue's time", None) for time in parts[place : place + 2])
        body = next_name.sub("", parts[place + 2]) if place + 3 < len(parts) else parts[place + 2]
        lines = _lines(_MARKUP.sub("", body))
        cues.append(_Cue(start, end, list(map(html.unescape, lines)) if is_vtt else lines, body.strip()))
    return cues


def _ass_cues(text: str) -> list[_Cue]:
    import pysubs2  # seldom needed

    # pysubs2 takes the ten usual fields for granted, and finds no text in a shorter line.
    if short := re.search(r"^[^\S\n]*Dialogue:(?!([^,\n]*,){9}).*", text, re.MULTILINE):
        raise EventcapError(f"{short[0]!r:.60} lacks some of ASS's ten fields. Convert the file to SRT")
    try:
        with warnings.catch_warnings(action="ignore"):  # pysubs2 warns about styles, which are not read
            events = pysubs2.SSAFile.from_string(text, "ssa" if "[V4 Styles]" in text else "ass")
    except (ValueError, LookupError) as error:
        raise EventcapError(f"it is a damaged ASS file ({error}). Correct that line") from None
    # A line with an outline or a shadow is repeated on several layers.
    shown = dict.fromkeys((each.start, each.end, each.plaintext) for each in events if each.is_text)
    return [_Cue(start / 1000, end / 1000, _lines(words)) for start, end, words in shown]


def _lines(text: str) -> list[str]:
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def _events(cues: list[_Cue]) -> list[Event]:
    cues = [cue for cue in cues if cue.lines]
    if any("><c>" in cue.marked_up for cue in cues) or any(map(_is_scroll, cues, cues[1:])):
        cues = _without_repeats(cues)
    return [Event(cue.start, cue.end, (" ".join(cue.lines),)) for cue in _without_highlights(cues)]


def _without_highlights(cues: list[_Cue]) -> list[_Cue]:
    """Whisper's --highlight_words shows a cue again for each word, and changes only what is underlined."""
    kept = cues[:1]
    for before, cue in pairwise(cues):
        if cue.lines == before.lines and cue.marked_up != before.marked_up and cue.start - before.end < 1:
            kept[-1] = kept[-1]._replace(end=cue.end)
        else:
            kept.append(cue)
    return kept


def _is_scroll(before: _Cue, cue: _Cue) -> bool:
    """Whether a cue only repeats a finished line for 10 ms, as YouTube's automatic subtitles do to scroll.

    Their other sign, a <c> tag for each word, is lost in a conversion to SRT.
    """
    return cue.end - cue.start < 0.02 and cue.lines == before.lines[-1:]


def _without_repeats(cues: list[_Cue]) -> list[_Cue]:
    """Rolling subtitles show the previous line again above each new one."""
    kept = cues[:1]
    for before, cue in pairwise(cues):
        if lines := cue.lines[1:] if cue.lines[0] == before.lines[-1] else cue.lines:
            kept.append(cue._replace(lines=lines))
    return kept
