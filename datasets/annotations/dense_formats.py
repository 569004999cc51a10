"""The JSON layouts of untrimmed videos: ActivityNet Captions and YouCook2."""

from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event
from eventcap.datasets.annotations.record import (
    RawVideo,
    check_unique,
    read_caption,
    read_field,
    read_id,
    read_list,
)
from eventcap.datasets.annotations.times import read_seconds


def is_activitynet(content: Any) -> bool:
    """A plain list of ids counts too: that is how its test set comes."""
    if isinstance(content, list):
        return all(isinstance(entry, str) for entry in content)
    return isinstance(content, dict) and (
        all(entry == {} for entry in content.values())
        or any(
            isinstance(entry, dict) and entry.keys() & {"duration", "timestamps", "sentences"}
            for entry in content.values()
        )
    )


def read_activitynet(content: Any) -> list[RawVideo]:
    if isinstance(content, list):
        ids = [read_id(entry, "an entry of the list") for entry in content]
        check_unique(ids)
        return [RawVideo(video_id) for video_id in ids]
    entries = _by_id(content, "the file")
    has_times = any(entry.get("timestamps") for entry in entries.values())
    return _check_durations(
        [_activitynet_video(video_id, entry, has_times) for video_id, entry in entries.items()]
    )


def is_youcook2(content: Any) -> bool:
    database = content.get("database") if isinstance(content, dict) else None
    return isinstance(database, dict) and "duration" not in database


def read_youcook2(content: Any) -> list[RawVideo]:
    entries = _by_id(read_field(content, "database", "it"), "'database'")
    return _check_durations([_youcook2_video(video_id, entry) for video_id, entry in entries.items()])


def _activitynet_video(video_id: str, entry: dict[str, Any], file_has_times: bool) -> RawVideo:
    where = f"video {video_id}"
    timestamps, sentences = (
        read_list([] if entry.get(key) is None else entry[key], f"the {key} of {where}")
        for key in ("timestamps", "sentences")
    )
    captions = tuple(read_caption(sentence, where) for sentence in sentences)
    if not timestamps:
        _check_no_strays(entry, ("timestamps", "sentences"), where)
        if captions and not file_has_times:
            return RawVideo(video_id, _duration(entry, where), captions=captions, untimed=True)
    elif entry.get("sentences") is None:  # times alone, which can teach and score detection
        _check_no_strays(entry, ("timestamps", "sentences"), where)
        return RawVideo(
            video_id, _duration(entry, where), tuple(Event(*_span(span, where), ()) for span in timestamps)
        )
    if len(timestamps) != len(captions):
        raise EventcapError(f"{where} has {len(timestamps)} timestamps but {len(captions)} sentences")
    events = (Event(*_span(span, where), (text,)) for span, text in zip(timestamps, captions, strict=True))
    return RawVideo(video_id, _duration(entry, where), tuple(events))


def _youcook2_video(video_id: str, entry: dict[str, Any]) -> RawVideo:
    where = f"video {video_id}"
    annotations = read_list(entry.get("annotations", []), f"the annotations of {where}")
    if not annotations:
        _check_no_strays(entry, ("annotations",), where)
    events = []
    for annotation in annotations:
        span = _span(read_field(annotation, "segment", f"an annotation of {where}"), where)
        if annotation.keys() <= {"segment", "id"}:  # the test set's segments come without sentences
            events.append(Event(*span, ()))
        else:
            sentence = read_field(annotation, "sentence", f"an annotation of {where}")
            events.append(Event(*span, (read_caption(sentence, where),)))
    split = str(entry["subset"]) if "subset" in entry else None
    return RawVideo(video_id, _duration(entry, where), tuple(events), split=split)


def _by_id(content: Any, what: str) -> dict[str, dict[str, Any]]:
    if not isinstance(content, dict):
        raise EventcapError(f"{what} should map ids to videos")
    for video_id, entry in content.items():
        if not isinstance(entry, dict):
            raise EventcapError(f"video {video_id} should be an object, not {entry!r:.60}")
    return content


def _check_no_strays(entry: dict[str, Any], expected: tuple[str, ...], where: str) -> None:
    """Events under other names must not pass for a video without any."""
    if strays := [
        key for key in entry if key not in expected and isinstance(entry[key], list) and entry[key]
    ]:
        raise EventcapError(f"{where} has {name_some(strays)}, where {' and '.join(expected)} are expected")


def _check_durations(accounts: list[RawVideo]) -> list[RawVideo]:
    """A file may give no durations at all. A gap among them is a fault."""
    lacking = [account.id for account in accounts if account.duration is None]
    if 0 < len(lacking) < len(accounts):
        raise EventcapError(f"video {name_some(lacking)} has no 'duration', though the others do")
    return accounts


def _duration(entry: dict[str, Any], where: str) -> float | None:
    if entry.get("duration") is not None:
        return read_seconds(entry["duration"], f"the duration of {where}")
    if misspelt := [key for key in entry if key != "duration" and "duration" in key.lower()]:
        raise EventcapError(f"{where} has '{misspelt[0]}', where 'duration' is expected")
    return None


def _span(span: object, where: str) -> tuple[float, float]:
    if not isinstance(span, list) or len(span) != 2:
        raise EventcapError(f"a timestamp of {where} should be [start, end], not {span!r:.60}")
    return read_seconds(span[0], f"a time in {where}"), read_seconds(span[1], f"a time in {where}")
