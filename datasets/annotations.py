"""Reading annotation files as they are. `repair` makes them fit to train on."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json
from eventcap.core.types import Annotations, Event, Video


def read_annotations(path: Path, split: str | None = None) -> Annotations:
    """Read an ActivityNet or MSR-VTT file. Times, order and text stay exactly as annotated."""
    content = read_json(path)
    try:
        if _is_msrvtt(content):
            videos = _read_msrvtt(content, split)
        elif _is_activitynet(content):
            if split is not None:
                raise EventcapError("an ActivityNet file has no splits. Leave out --split")
            videos = [_activitynet_video(video_id, entry) for video_id, entry in content.items()]
        elif content in ({}, []):
            videos = []
        else:
            raise EventcapError(
                "not a known annotation layout. Expected ActivityNet's, {id: {duration, timestamps, "
                "sentences}}, or MSR-VTT's, {videos: [...], sentences: [...]}"
            )
        if not videos:
            raise EventcapError("it lists no videos")
    except EventcapError as error:
        raise EventcapError(f"{path}: {error}.") from None
    return {video.id: video for video in videos}


def read_number(value: object, what: str) -> float:
    """A finite number, which may be written as a string."""
    try:
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            number = float(value)
            if math.isfinite(number):
                return number
    except (ValueError, OverflowError):
        pass
    raise EventcapError(f"{what} should be a number of seconds, not {value!r:.60}")


def _is_activitynet(content: Any) -> bool:
    return isinstance(content, dict) and any(
        isinstance(entry, dict) and entry.keys() & {"duration", "timestamps", "sentences"}
        for entry in content.values()
    )


def _activitynet_video(video_id: str, entry: Any) -> Video:
    where = f"video {video_id}"
    duration = read_number(_field(entry, "duration", where), f"the duration of {where}")
    timestamps, sentences = entry.get("timestamps", []), entry.get("sentences", [])
    if not isinstance(timestamps, list) or not isinstance(sentences, list):
        raise EventcapError(f"the timestamps and sentences of {where} should be lists")
    if len(timestamps) != len(sentences):
        raise EventcapError(f"{where} has {len(timestamps)} timestamps but {len(sentences)} sentences")
    if not timestamps and (strays := [key for key in entry if isinstance(entry[key], list) and entry[key]]):
        raise EventcapError(f"{where} has {name_some(strays)}, where timestamps and sentences are expected")

    events = []
    for span, sentence in zip(timestamps, sentences, strict=True):
        if not isinstance(span, list) or len(span) != 2:
            raise EventcapError(f"a timestamp of {where} should be [start, end], not {span!r:.60}")
        start, end = (read_number(time, f"a time in {where}") for time in span)
        events.append(Event(start, end, (_text(sentence, where),)))
    return Video(video_id, duration, tuple(events))


def _is_msrvtt(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("videos"), list)


def _read_msrvtt(content: dict[str, Any], split: str | None) -> list[Video]:
    ids = [str(_field(entry, "video_id", "an entry of 'videos'")) for entry in content["videos"]]
    if repeated := [video_id for video_id, count in Counter(ids).items() if count > 1]:
        raise EventcapError(f"'videos' lists {name_some(repeated)} more than once")
    entries = dict(zip(ids, content["videos"], strict=True))

    sentences = content.get("sentences", [])
    if not isinstance(sentences, list):
        raise EventcapError("'sentences' should be a list")
    captions = defaultdict(list)
    for sentence in sentences:
        video_id = str(_field(sentence, "video_id", "an entry of 'sentences'"))
        where = f"video {video_id}"
        if video_id not in entries:
            raise EventcapError(f"a sentence describes {where}, which 'videos' does not list")
        captions[video_id].append(_text(_field(sentence, "caption", f"a sentence of {where}"), where))

    splits = sorted({str(entry.get("split")) for entry in entries.values()})
    if split is None and len(splits) > 1:
        warn(f"Taking the splits {name_some(splits)} together. Choose one with --split.")
    if split is not None and split not in splits:
        raise EventcapError(f"it has no split '{split}'. Give --split one of {name_some(splits)}")

    videos = []
    for video_id, entry in entries.items():
        if split in (None, entry.get("split")):
            where = f"video {video_id}"
            start, end = (
                read_number(_field(entry, key, where), f"the {key} of {where}")
                for key in ("start time", "end time")
            )
            duration = round(end - start, 6)
            videos.append(Video(video_id, duration, (Event(0.0, duration, tuple(captions[video_id])),), True))
    return videos


def _field(entry: object, key: str, where: str) -> Any:
    if not isinstance(entry, dict) or key not in entry:
        raise EventcapError(f"{where} has no '{key}'")
    return entry[key]


def _text(sentence: object, where: str) -> str:
    if not isinstance(sentence, str):
        raise EventcapError(f"a sentence of {where} should be text, not {sentence!r:.60}")
    return sentence
