"""Events as WebVTT and SRT. A caption stays text, whatever markup it looks like."""

import html
from collections.abc import Iterator, Sequence

from eventcap.core.types import Prediction

# SRT has no escapes, and players obey <tags>, {overrides} and \N in it. Full-width forms read the same.
_SRT_LOOKALIKES = str.maketrans("<>{}\\", "＜＞｛｝＼")


def to_vtt(events: Sequence[Prediction]) -> str:
    cues = (f"\n{times}\n{html.escape(text, quote=False)}\n" for times, text in _cues(events, "."))
    return "WEBVTT\n" + "".join(cues)


def to_srt(events: Sequence[Prediction]) -> str:
    return "".join(
        f"{number}\n{times}\n{text.translate(_SRT_LOOKALIKES)}\n\n"
        for number, (times, text) in enumerate(_cues(events, ","), start=1)
    )


def _cues(events: Sequence[Prediction], point: str) -> Iterator[tuple[str, str]]:
    """Both formats want cues in order, that end after they start, and have no blank line inside."""
    for event in sorted(events, key=lambda event: event.start):
        start = round(1000 * event.start)
        end = max(round(1000 * event.end), start + 1)
        yield f"{_clock(start, point)} --> {_clock(end, point)}", " ".join(event.sentence.split())


def _clock(milliseconds: int, point: str) -> str:
    seconds, thousandths = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}{point}{thousandths:03d}"
