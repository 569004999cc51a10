"""A user's own table, as delimited text or JSON records: a row for each caption."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event
from eventcap.datasets.annotations.columns import find_columns, find_header
from eventcap.datasets.annotations.delimited import read_rows
from eventcap.datasets.annotations.record import RawVideo, read_caption, read_id
from eventcap.datasets.annotations.times import find_decimal_mark, read_seconds

_TIMES = ("start", "end", "duration")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)

_Cells = Mapping[str, object]  # by column


class _Row(NamedTuple):
    where: str
    video: str
    captions: tuple[str, ...]  # one, or none
    span: tuple[float, float] | None
    duration: float | None
    split: str | None


def read_delimited(text: str) -> list[RawVideo]:
    header = find_header(text)
    if header is None:
        return _read_bare_ids(text)
    start = header.start
    (_, names), *rows = read_rows(text[start:], header.delimiter, first_line=text.count("\n", 0, start) + 1)
    places = find_columns(names)
    _check_title(text[:start], header.delimiter, places)

    last_needed = max(place for column, place in places.items() if column not in ("duration", "split"))
    unnamed = [place for place, name in enumerate(names) if not name and place > min(places.values())]
    for number, cells in rows:
        if any(cells[len(names) :]) or any(cells[place] for place in unnamed if place < len(cells)):
            raise EventcapError(
                f"line {number} has more cells than the header has names. "
                f"Put a cell that holds {header.delimiter!r} in quotes"
            )
        if len(cells) <= last_needed:
            raise EventcapError(f"line {number} ends before its '{names[last_needed]}': {cells[0]!r:.60}")
    body = {
        f"line {number}": {column: cells[place] for column, place in places.items() if place < len(cells)}
        for number, cells in rows
        if cells != names  # files that were joined repeat their header
    }
    return _read_table(places, body, usual_mark="," if header.delimiter == ";" else ".")


def read_records(records: Any) -> list[RawVideo]:
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise EventcapError("a table in JSON should hold an object for each row")
    names = list(dict.fromkeys(key for record in records for key in record))
    places = find_columns(names)
    body = {
        f"row {number}": {column: record.get(names[place]) for column, place in places.items()}
        for number, record in enumerate(records, 1)
    }
    return _read_table(places, body, usual_mark=".")


def _read_bare_ids(text: str) -> list[RawVideo]:
    ids = [line.strip() for line in text.split("\n") if line.strip()]
    if any(re.search(r"[\s,;|<\0]", video_id) for video_id in ids):
        raise EventcapError(
            "not a known annotation layout. Expected the JSON of ActivityNet, YouCook2, MSR-VTT or VATEX, "
            "TGIF's URLs, or a table under a header such as video,caption,start,end,duration"
        )
    return [RawVideo(video_id) for video_id in dict.fromkeys(ids)]


def _check_title(title: str, delimiter: str, places: dict[str, int]) -> None:
    """Sorting a sheet moves its header in among the rows, and those above must not pass for a title."""
    lines = [line for line in title.split("\n") if line.strip(f' "{delimiter}')]
    for line in lines:
        cells = line.split(delimiter)
        if len(places) > 2 and all(
            place < len(cells) and cells[place].strip(' "') for place in places.values()
        ):
            raise EventcapError(f"a row stands above the header: {line!r:.60}. Move the header to the top")
    if lines:
        say(f"Skipped what stands above the header: {name_some((f'{line!r:.60}' for line in lines), 3)}.")


def _read_table(columns: Container[str], body: Mapping[str, _Cells], usual_mark: str) -> list[RawVideo]:
    """`body` has each row's cells, by where the row is."""
    mark = find_decimal_mark((cells.get(column) for cells in body.values() for column in _TIMES), usual_mark)
    rows = [
        _read_row(where, filled, "caption" in columns, mark)
        for where, cells in body.items()
        if (filled := _filled(cells))
    ]
    _check_durations(rows)

    by_video = defaultdict(list)
    for row in rows:
        by_video[row.video].append(row)
    clips = "start" not in columns and any(row.captions for row in rows)
    return [_account(each, clips) for each in by_video.values()]


def _filled(cells: _Cells) -> _Cells:
    stripped = {column: cell.strip() if isinstance(cell, str) else cell for column, cell in cells.items()}
    return {column: cell for column, cell in stripped.items() if cell not in (None, "")}


def _read_row(where: str, cells: _Cells, has_captions: bool, mark: str | None) -> _Row:
    if "video" not in cells:
        raise EventcapError(f"{where} names no video. Repeat the video's id in each of its rows")
    video = read_id(cells["video"], where)
    if "caption" not in cells and _SUMMARY.fullmatch(video):
        raise EventcapError(f"{where} is a row of totals ('{video}'), not a video. Delete it")
    where = f"{where} (video {video})"
    start, end, duration = (
        read_seconds(cells[column], f"the {column} in {where}", mark) if column in cells else None
        for column in _TIMES
    )
    if (start is None) != (end is None):
        raise EventcapError(f"{where} has {'an end but no start' if start is None else 'a start but no end'}")
    span = None if start is None or end is None else (start, end)
    # A timed row's blank caption is kept, as in the other layouts, so that it is counted.
    says = "caption" in cells or (has_captions and span)
    captions = (read_caption(cells.get("caption", ""), where),) if says else ()
    return _Row(where, video, captions, span, duration, str(cells["split"]) if "split" in cells else None)


def _check_durations(rows: list[_Row]) -> None:
    timed = [(*row.span, row.duration) for row in rows if row.span and row.duration is not None]
    if any(start > 0 and end > duration for start, end, duration in timed) and all(
        math.isclose(end - start, duration, abs_tol=0.011) for start, end, duration in timed
    ):
        raise EventcapError(
            "its 'duration' is each event's length. Give the whole video's, or delete the column"
        )


def _account(rows: list[_Row], clip: bool) -> RawVideo:
    video, duration, split = rows[0].video, _agreed(rows, "duration"), _agreed(rows, "split")
    events = tuple(Event(*row.span, row.captions) for row in rows if row.span)
    timeless = [row for row in rows if row.captions and not row.span]
    if events and timeless:
        raise EventcapError(f"{timeless[0].where} has no times, and the video's other rows do. Fill them in")
    if clip or timeless:
        captions = tuple(row.captions[0] for row in timeless)
        return RawVideo(video, duration, captions=captions, untimed=not clip, split=split)
    return RawVideo(video, duration, events, split=split)


def _agreed(rows: list[_Row], column: str) -> Any:
    """A fact about a video may stand in any of its rows, or in all."""
    agreed = None
    for row in rows:
        value = getattr(row, column)
        if agreed is not None and value not in (None, agreed):
            raise EventcapError(f"{row.where} gives the {column} {value}, and an earlier row {agreed}")
        agreed = agreed if value is None else value
    return agreed
