"""The layouts of the public clip sets: MSR-VTT, VATEX and TGIF."""

import re
from collections import defaultdict
from typing import Any, Literal

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.annotations.delimited import first_lines, read_rows
from eventcap.datasets.annotations.record import (
    RawVideo,
    check_unique,
    read_caption,
    read_field,
    read_id,
    read_list,
)
from eventcap.datasets.annotations.times import read_seconds

Language = Literal["en", "zh"]

_VATEX_KEYS: dict[Language, str] = {"en": "enCap", "zh": "chCap"}
_VATEX_SPAN = re.compile(r"_(\d{6})_(\d{6})$")
_GIF_URL = re.compile(r"https?://\S+?/([^/\s]+)\.gif(?:\?[^\s,;\"]*)?", re.IGNORECASE)
_TGIF_LINE = re.compile(rf'\s*?"?{_GIF_URL.pattern}"? *(?P<delimiter>[\t,;]|$)', re.IGNORECASE)


def is_msrvtt(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("videos"), list)


def read_msrvtt(content: Any) -> list[RawVideo]:
    entries = read_list(read_field(content, "videos", "it"), "'videos'")
    ids = [_id_of(entry, "video_id", "an entry of 'videos'") for entry in entries]
    check_unique(ids)
    if "sentences" not in content and (
        strays := [key for key in content if key != "videos" and isinstance(content[key], list)]
    ):
        raise EventcapError(f"it has {name_some(strays)}, where 'sentences' is expected")

    captions: dict[str, list[str]] = {video_id: [] for video_id in ids}
    for sentence in read_list(content.get("sentences", []), "'sentences'"):
        video_id = _id_of(sentence, "video_id", "an entry of 'sentences'")
        where = f"video {video_id}"
        if video_id not in captions:
            raise EventcapError(f"a sentence describes {where}, which 'videos' does not list")
        captions[video_id].append(
            read_caption(read_field(sentence, "caption", f"a sentence of {where}"), where)
        )

    return [
        RawVideo(
            video_id,
            _msrvtt_duration(entry, f"video {video_id}"),
            captions=tuple(captions[video_id]),
            split=str(entry["split"]) if "split" in entry else None,
        )
        for video_id, entry in zip(ids, entries, strict=True)
    ]


def is_vatex(content: Any) -> bool:
    """Its test file has ids alone."""
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and (first.keys() == {"videoID"} or "enCap" in first or "chCap" in first)


def read_vatex(content: Any, language: Language | None) -> list[RawVideo]:
    entries = read_list(content, "the file")
    ids = [_id_of(entry, "videoID", "an entry of the list") for entry in entries]
    check_unique(ids)
    present = [name for name, key in _VATEX_KEYS.items() if any(entry.get(key) for entry in entries)]
    if language and present and language not in present:
        raise EventcapError(f"it has no captions in '{language}'. Give --language {present[0]}")
    if language is None and len(present) > 1:
        say("Taking VATEX's English captions. `prepare --language zh` takes the Chinese ones.")
    key = _VATEX_KEYS[language or next(iter(present), "en")]

    accounts = []
    for video_id, entry in zip(ids, entries, strict=True):
        where = f"video {video_id}"
        sentences = read_list(read_field(entry, key, where), f"the {key} of {where}") if present else []
        span = _VATEX_SPAN.search(video_id)
        duration = float(int(span[2]) - int(span[1])) if span else None
        accounts.append(
            RawVideo(video_id, duration, captions=tuple(read_caption(s, where) for s in sentences))
        )
    return accounts


def is_tgif(text: str) -> bool:
    return any(map(_TGIF_LINE.match, first_lines(text).values()))


def read_tgif(text: str) -> list[RawVideo]:
    """Lines of a URL and a sentence. A split list has the URLs alone."""
    first = next(filter(None, map(_TGIF_LINE.match, first_lines(text).values())), None)
    if first is None:
        raise EventcapError("no line starts with the URL of a .gif, as TGIF's do")
    captions: dict[str, list[str]] = defaultdict(list)
    for number, (url, *others) in read_rows(text, first["delimiter"] or "\t"):
        sentences = [cell for cell in others if cell]
        if gif := _GIF_URL.fullmatch(url):
            if len(sentences) > 1:
                raise EventcapError(
                    f"line {number} has more than a URL and a sentence. Put the sentence in quotes"
                )
            captions[gif[1]] += sentences
        elif captions or "://" in url:  # above the first URL, it is a title or a header
            raise EventcapError(f"line {number} should start with the URL of a .gif, not {url!r:.60}")
    return [RawVideo(video_id, captions=tuple(sentences)) for video_id, sentences in captions.items()]


def _id_of(entry: object, key: str, where: str) -> str:
    return read_id(read_field(entry, key, where), where)


def _msrvtt_duration(entry: dict[str, Any], where: str) -> float | None:
    keys = ("start time", "end time")
    if not entry.keys() & keys:
        return None
    start, end = (read_seconds(read_field(entry, key, where), f"the {key} of {where}") for key in keys)
    return round(end - start, 6)
