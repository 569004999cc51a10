"""Events as subtitles and as chapters. A caption stays text, whatever markup it looks like."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace

from eventcap.core.types import Prediction

# SRT has no escapes, and players obey <tags>, {overrides} and \N in it. Full-width forms read the same.
_SRT_LOOKALIKES = str.maketrans("<>{}\\", "＜＞｛｝＼")
SHORTEST_LISTED_CHAPTER = 10.0  # seconds; YouTube ignores a list that has a shorter chapter
FEWEST_LISTED_CHAPTERS = 3  # and one that has fewer
_SHORTEST_CHAPTER = 0.01
_LONGEST_LIST = 5000  # the limit of a description on YouTube: characters on its pages, and bytes in its API


def to_vtt(events: Sequence[Prediction]) -> str:
    cues = (f"\n{times}\n{html.escape(text, quote=False)}\n" for times, text in _cues(events, "."))
    return "WEBVTT\n" + "".join(cues)


def to_srt(events: Sequence[Prediction]) -> str:
    return "".join(
        f"{number}\n{times}\n{text.translate(_SRT_LOOKALIKES)}\n\n"
        for number, (times, text) in enumerate(_cues(events, ","), start=1)
    )


def to_chapter_vtt(events: Sequence[Prediction]) -> str:
    """WebVTT for a <track kind="chapters">."""
    return to_vtt(chapters(events, _SHORTEST_CHAPTER))


def to_chapter_list(events: Sequence[Prediction]) -> str:
    """Lines such as "1:05 A man lifts a barbell", with chapters long enough to fit a video's description."""
    shortest = SHORTEST_LISTED_CHAPTER
    while len((text := list_chapters(events, shortest)).encode(errors="replace")) > _LONGEST_LIST:
        if text.count("\n") == 1:  # a single title is too long
            return text.encode(errors="replace")[: _LONGEST_LIST - 1].decode(errors="ignore") + "\n"
        shortest *= 1.1
    return text


def list_chapters(events: Sequence[Prediction], shortest: float = SHORTEST_LISTED_CHAPTER) -> str:
    lines = []
    for chapter in chapters(events, shortest):
        minutes, seconds = divmod(int(chapter.start), 60)
        clock = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else str(minutes)
        lines.append(f"{clock}:{seconds:02d} {' '.join(chapter.sentence.split())}\n")
    return "".join(lines)


def chapters(events: Sequence[Prediction], shortest: float) -> list[Prediction]:
    """Chapters that follow each other from time 0, without gaps or overlaps.

    An event starts a chapter unless that would leave one under `shortest` seconds. A chapter is named after
    its longest event, and neighbours of the same name are joined.
    """
    end = max((event.end for event in events), default=0.0)
    groups: list[tuple[float, list[Prediction]]] = []
    for event in sorted(events, key=lambda event: event.start):
        if not groups or groups[-1][0] + shortest <= event.start <= end - shortest:
            groups.append((event.start if groups else 0.0, []))
        groups[-1][1].append(event)
    found: list[Prediction] = []
    for start, members in groups:
        title = max(members, key=lambda event: event.end - event.start).sentence.strip().removesuffix(".")
        title = title[:1].upper() + title[1:]
        if found and found[-1].sentence == title:
            continue
        if found:
            found[-1] = replace(found[-1], end=start)
        found.append(Prediction(start, end, title))
    return found


def _cues(events: Sequence[Prediction], point: str) -> Iterator[tuple[str, str]]:
    """Each event's times and text. Cues must be in order, end after they start and hold no blank line."""
    for event in sorted(events, key=lambda event: event.start):
        start = round(1000 * event.start)
        end = max(round(1000 * event.end), start + 1)
        yield f"{_clock(start, point)} --> {_clock(end, point)}", " ".join(event.sentence.split())


def _clock(milliseconds: int, point: str) -> str:
    seconds, thousandths = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}{point}{thousandths:03d}"
