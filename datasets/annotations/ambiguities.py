"""Refusing a file that could be misread."""

import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.annotations.fields import Located, is_filled
from eventcap.datasets.annotations.layout import Record, plain
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.times import as_seconds, split_span

_ABOUT_TIME = re.compile(
    r"^(start|begin|end|stop|finish|onset|offset|span|segment|window|moment)|(start|end)$|time"
    r"|^(from|to|until|in|out|at|t\d?|secs?|seconds|ms|frame|position)$"
)
_DATE = re.compile(r"\d{4}-\d\d-|\d+/\d+/")
_ABOUT_LENGTH = re.compile(r"dur|^len|length$")
# Fields with these names hold neither times nor captions.
_IRRELEVANT = re.compile(
    r"(ids?|idx|index|url|link|path|width|height|size|resolution|scores?|count|fps)$|^(num|category)"
)


class Ambiguous(EventcapError):
    """The file could be misread, and only the user's layout can settle what it means."""

    def with_advice(self, found: Located) -> EventcapError:
        """Show where the file keeps its values. A layout guessed from them would often be wrong."""
        records = found.videos.records[:20]
        if found.keyed and len(records) == 1 and not found.layout.videos:  # the key may wrap the videos
            records = [{records[0]["_key"]: records[0]}]
        paths = (path[1:] for record in records for path, _ in _leaves(record))
        keys = dict.fromkeys(path for path in paths if not path.endswith(("_line", "_key")))
        under = f" under `videos: {found.layout.videos}`" if found.layout.videos else ""
        return EventcapError(
            f"{self}. Its keys{under} are {name_some(keys, 40)}. "
            "Say what they hold with --layout (see docs/data.md)"
        )


def check_unused(found: Located) -> None:
    """Refuse a file that lacks times, ends, captions or ids while an unused field could hold them."""
    events, sources, unused = found.events.records, found.events.sources, found.unused()
    timed = list(map(is_filled, found.events.column("times" if "times" in sources else "start")))
    captioned = list(map(is_filled, found.events.column("caption")))
    if "end" in sources and "start" not in sources:
        raise Ambiguous(f"it has {sources['end']}, but no 'start'")

    lists_videos_apart = found.layout.clips and any(captioned)  # as MSR-VTT does, in records without captions
    checked = [place for place in range(len(events)) if captioned[place] or not lists_videos_apart]
    if untimed := [events[place] for place in checked if not timed[place]]:
        _refuse_unused_times(untimed, unused, any(timed) or sources.get("start") in found.events.names)
    if found.only_starts and any(timed):
        _refuse_unused_ends(events, unused, sources["start"])
    if uncaptioned := [events[place] for place in checked if not captioned[place]]:
        _refuse_unused_captions(uncaptioned, unused, nested_only=any(captioned))
    empty = [record for record, own in zip(found.videos.records, found.event_lists, strict=True) if not own]
    _refuse_unused_times(empty, found.videos.unused(), nested_only=True)

    is_one_video = found.in_folder or (found.nested and len(found.videos.records) == 1)
    if "id" not in found.videos.sources and not is_one_video:
        _refuse_unused_ids(found.videos.unused() if found.nested else unused)


def check_frames(found: Located, rows: list[RawVideo]) -> None:
    """Refuse whole-number times beside a frame rate, unless a duration shows that they are seconds."""
    times = {
        field: name for field, name in found.events.sources.items() if field in ("times", "start", "end")
    }
    states_unit = found.layout.unit or any(re.search("frame|ms|sec", plain(name)) for name in times.values())
    if "fps" not in found.videos.sources or states_unit:
        return
    has_fractions = any(
        time % 1 > 0 for row in rows for event in row.events for time in (event.start, event.end)
    )
    has_clocks = any(":" in str(value) for field in times for value in found.events.column(field))
    may_overrun = any(
        not row.duration or 2 * row.duration < event.end < math.inf for row in rows for event in row.events
    )
    if may_overrun and not (has_fractions or has_clocks):
        raise Ambiguous(
            "its times are whole numbers beside a frame rate, so their `unit` may be frames or seconds"
        )


def check_durations(found: Located, rows: list[RawVideo]) -> None:
    """Refuse a table whose column `duration` may be each event's length, and not the video's."""
    name = found.videos.sources.get("duration", "")
    timed = [
        (row.id, event, row.duration) for row in rows for event in row.events if row.duration is not None
    ]
    if not timed or found.nested or found.keyed or found.layout.duration or "video" in plain(name):
        return
    overruns = any(event.start > 0 and duration < event.end for _, event, duration in timed)
    if overruns and all(
        math.isclose(event.end - event.start, duration, abs_tol=0.011) for _, event, duration in timed
    ):
        raise Ambiguous(f"its '{name}' is each event's length, and not the video's, so `ignore` it")
    if found.only_starts:
        # The column is shown to be the video's when each video's rows agree on it, and start within it.
        durations = {(video_id, duration) for video_id, _, duration in timed}
        agree = len(durations) == len(dict(durations)) < sum(len(row.events) for row in rows)
        if not agree or any(event.start >= duration for _, event, duration in timed):
            raise Ambiguous(
                f"it has no ends, and its '{name}' could be each event's `length` or the video's `duration`"
            )


def _refuse_unused_times(records: list[Record], unused: list[str], nested_only: bool) -> None:
    """`records` gave no times. With `nested_only`, only lists and objects are suspected of holding some."""
    columns = _columns(records, unused)
    if nested := [name for name, values in columns.items() if any(map(_holds_times, values))]:
        holder = next(record for record in records if _holds_times(record.get(nested[0])))
        raise _refusal(nested, "times", holder.get("_key") if nested_only else None)
    if nested_only:
        return
    named = [name for name in columns if _ABOUT_TIME.search(plain(name)) or _is_clock(columns[name][0])]
    for start, end in permutations(sorted(columns, key=lambda name: name not in named)[:30], 2):
        if _comes_after(records, start, end):
            raise _refusal([start, end], "times")
    if named:
        raise _refusal(named, "times")


def _refuse_unused_ends(records: list[Record], unused: list[str], start: str) -> None:
    """`records` have their starts in the field `start`, and gave no ends."""
    for name, values in _columns(records, unused).items():
        if _ABOUT_LENGTH.search(plain(name)) and "video" not in plain(name):
            raise _refusal([name], "the events' lengths")
        if _comes_after(records, start, name) or (
            _ABOUT_TIME.search(plain(name)) and not _DATE.match(str(values[0]))
        ):
            raise _refusal([name], "the events' ends")


def _refuse_unused_captions(records: list[Record], unused: list[str], nested_only: bool) -> None:
    """`records` gave no captions. With `nested_only`, only lists and objects are suspected of holding any."""
    if names := [
        name
        for name, values in _columns(records, unused).items()
        for value in values[:20]
        if isinstance(value, list | dict) or not nested_only
        for path, leaf in _relevant_leaves(value)
        if isinstance(leaf, str) and re.search(r"[^\W\d]", leaf) and "://" not in leaf
        # In a mapping of ids to videos, a title or a single word is a fact about the video.
        if path or "_key" not in records[0] or (" " in leaf and name != "title")
    ]:
        raise _refusal(list(dict.fromkeys(names)), "captions")


def _refuse_unused_ids(unused: list[str]) -> None:
    """The records name no video, so the file's own name would be taken for the id."""
    other = re.compile(r"^(speaker|tier|notes?|comments?|remarks?|index|no?|number|)$|score|dur|confidence")
    if names := [
        name for name in unused if not (other.search(plain(name)) or _ABOUT_TIME.search(plain(name)))
    ]:
        raise Ambiguous(
            f"it has no column 'video', but {name_some(names)} could hold the videos' ids "
            "(`id: _file` takes the file's name instead)"
        )


def _refusal(names: list[str], what: str, video: str | None = None) -> Ambiguous:
    fault = f"{name_some(names)}, which could hold {what} and would go unused (`ignore` allows that)"
    return Ambiguous(f"video {video} has {fault}" if video else f"it has {fault}")


def _holds_times(value: Any) -> bool:
    """Whether a list or an object has a time inside: in a list, as a clock time, or under a time's name."""
    return isinstance(value := split_span(value), list | dict) and any(
        as_seconds(leaf) is not None
        and ("[]" in path or _is_clock(leaf) or _ABOUT_TIME.search(plain(path.rpartition(".")[2])))
        for path, leaf in _relevant_leaves(value)
    )


def _columns(records: list[Record], names: list[str]) -> dict[str, list[Any]]:
    """The values that are filled in, for each field that might matter and has some."""
    columns = {
        name: [record[name] for record in records if record.get(name) not in (None, "", [], {})]
        for name in names
        if not _IRRELEVANT.search(plain(name))
    }
    return {name: values for name, values in columns.items() if values}


def _relevant_leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves that are not under a name such as `id` or `url`."""
    for path, leaf in _leaves(value):
        if not any(_IRRELEVANT.search(plain(key)) for key in path.split(".")):
            yield path, leaf


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The numbers and texts inside a value, and the keys that are times, each with its path: .steps[].text"""
    if isinstance(value, dict):
        for key, item in value.items():
            if _is_clock(key):
                yield f"{path}.*", key
            yield from _leaves(item, f"{path}.{'*' if _is_clock(key) else key}")
    elif isinstance(value, list):
        for item in value[:5]:
            yield from _leaves(item, f"{path}[]")
    else:
        yield path, value


def _is_clock(value: Any) -> bool:
    return isinstance(value, str) and ":" in value and as_seconds(value) is not None


def _comes_after(records: list[Record], start: str, end: str) -> bool:
    """Whether two fields could be starts and ends: both are times, and no end lies before its start."""
    spans = [(as_seconds(record.get(start)), as_seconds(record.get(end))) for record in records[:200]]
    lengths = [last - first for first, last in spans if first is not None and last is not None]
    return any(lengths) and min(lengths) >= 0
