"""From the fields that a layout has found to videos, with times in seconds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.types import Event
from eventcap.datasets.annotations import ambiguities
from eventcap.datasets.annotations.fields import LISTS, Located, is_filled
from eventcap.datasets.annotations.layout import VIDEO_FIELDS, Layout, Record, plain
from eventcap.datasets.annotations.record import RawVideo, merge_pieces, with_ends
from eventcap.datasets.annotations.sources import Batch
from eventcap.datasets.annotations.times import find_decimal_mark, read_seconds, split_span

_MILLISECONDS = re.compile(r"(?<!ss)(ms|msec|millis|milliseconds)$")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


def read_batch(batch: Batch, found: Located, file_id: str | None, predictions: bool) -> list[RawVideo]:
    """The videos of one batch. `file_id` is the id of a video that its record does not name."""
    ambiguities.check_unused(found)
    rows = list(_read_records(batch, found, file_id, predictions))
    ambiguities.check_frames(found, rows)
    ambiguities.check_durations(found, rows)
    pieces = defaultdict(list)
    for row in rows:
        pieces[row.id].append(row)
    if found.layout.unique:
        if repeated := [video_id for video_id, each in pieces.items() if len(each) > 1]:
            raise EventcapError(f"it lists {name_some(repeated)} more than once")
        lacking = [row.id for row in rows if row.duration is None]
        if found.keyed and 0 < len(lacking) < len(rows):
            raise EventcapError(f"video {name_some(lacking)} has no 'duration', though the others do")
    return [merge_pieces(each, limited=not predictions) for each in pieces.values()]


def _read_records(batch: Batch, found: Located, file_id: str | None, predictions: bool) -> Iterator[RawVideo]:
    """Yield what each record says about its video."""
    sources, blank = found.events.sources, [None] * len(found.videos.records)
    cells = _Values(*map(found.events.column, _Values._fields))
    facts = {field: found.videos.column(field) for field in VIDEO_FIELDS if field != "events"}
    if found.videos.sources.get("id", "_file") == "_file":
        facts["id"] = [file_id] * len(blank)
    if predictions and not found.only_starts and "fps" not in found.videos.sources:
        facts |= {"duration": blank, "split": blank}  # scoring takes both from the references
    mark = find_decimal_mark((*cells.start, *cells.end, *facts["duration"]), batch.decimal_mark)
    reader = _EventReader(found.layout, sources, mark)
    has_room_for_times = "times" in sources or "start" in sources
    clips = found.layout.clips or (not has_room_for_times and any(map(is_filled, cells.caption)))
    needs_times = sources.get("times") == "timestamps" and any(map(is_filled, cells.times))

    all_values = map(_Values, *cells)
    rows = zip(found.videos.records, found.event_lists, *facts.values(), strict=True)
    for number, (record, own_events, name, duration, split, fps, by_model, drafts) in enumerate(rows, 1):
        own_values = list(islice(all_values, len(own_events)))
        if name is None and not any(map(is_filled, record.values())):
            continue
        video_id, where = _identify(record, name, batch.rows_before + number)
        events: list[Event] = []
        confidences: list[float] = []
        untimed: list[str] = []
        for values in own_values:
            if "_line" in record and not values.caption and _SUMMARY.fullmatch(video_id):
                raise EventcapError(f"line {record['_line']} is a row of totals, not a video. Delete it")
            timed, captions = reader.read(values, fps, where)
            events += timed
            untimed += captions if "_line" not in record or values.caption else ()
            if predictions:
                confidences += [_read_confidence(values.confidence, where)] * len(timed)
        if untimed and (events or needs_times):
            raise _unequal(where, len(events), len(events) + len(untimed))
        yield RawVideo(
            video_id,
            reader.duration(duration, where),
            with_ends(events, math.inf) if len(events) > 1 else tuple(events),
            tuple(untimed) if untimed or (clips and not events) else None,
            bool(untimed) and not clips,
            str(split).strip() if is_filled(split) else None,
            by_model in (True, "true", "True", "TRUE"),
            tuple(confidences),
            where,
            drafts=tuple(map(str, drafts)) if isinstance(drafts, LISTS) else (),
        )


def _identify(record: Record, name: Any, number: int) -> tuple[str, str]:
    """The id of a record's video, and what messages call the record."""
    if record.get("_value", "") is None:
        raise EventcapError(f"video {name} has None in place of an event")
    if "_key" in record and name == record["_key"]:
        return name, f"video {name}"
    row = f"line {record['_line']}" if "_line" in record else f"row {number}"
    if not is_filled(name):
        raise EventcapError(f"{row} names no video. Repeat the video's id in each of its rows")
    if isinstance(name, bool) or not isinstance(name, (str, Integral)):
        raise EventcapError(f"the video id of {row} should be text, not {name!r:.60}")
    return str(name).strip(), f"{row} (video {name})"


class _Values(NamedTuple):
    """What one event, or one set of parallel lists of events, has in each field. Any may be None."""

    times: Any
    start: Any
    end: Any
    length: Any
    caption: Any
    confidence: Any


class _EventReader:
    """Reads one event's values. `sources` says where each field was found."""

    def __init__(self, layout: Layout, sources: Mapping[str, Any], decimal_mark: str | None) -> None:
        self._sources, self._mark = sources, decimal_mark
        self._units = {field: layout.unit or _unit_in(sources.get(field, "")) for field in _Values._fields}
        # A query may have several answers, which all share its one caption.
        is_query = "window" in sources.get("times", "") or sources.get("caption") == "query"
        self._shares_caption = is_query or bool(layout.times or layout.start)

    def read(self, values: _Values, fps: Any, where: str) -> tuple[list[Event], tuple[str, ...]]:
        """Return the events, or else the captions that have no times."""
        spans, parallel = (self._pairs if "times" in self._sources else self._starts)(values, fps, where)
        is_list = isinstance(values.caption, LISTS)
        captions = tuple(values.caption) if is_list else () if values.caption is None else (values.caption,)
        for caption in captions:
            if not isinstance(caption, str):
                raise EventcapError(f"a sentence of {where} should be text, not {caption!r:.60}")
        if not spans:
            return [], captions
        if captions and not is_list and len(spans) > 1 and not self._shares_caption:
            # A paragraph stands for all the events, with a sentence for each.
            captions, is_list = tuple(re.split(r"(?<=[.!?])\s+", captions[0].strip())), True
        if not (parallel and is_list):
            return [Event(start, end, captions) for start, end in spans], ()
        if len(spans) != len(captions):
            raise _unequal(where, len(spans), len(captions))
        return [Event(*span, (text,)) for span, text in zip(spans, captions, strict=True)], ()

    def duration(self, value: Any, where: str) -> float | None:
        """A duration may be given as the [start, end] at which a clip was cut from a longer video."""
        if not is_filled(value):
            return None
        what = f"the duration of {where}"
        if isinstance(value, LISTS) and len(value) == 2:
            start, end = (read_seconds(time, what, self._mark) for time in value)
            return round(end - start, 6)
        return read_seconds(value, what, self._mark)

    def _pairs(self, values: _Values, fps: Any, where: str) -> tuple[list[tuple[float, float]], bool]:
        """The spans in `times`, and whether they came as a list that runs parallel to the captions."""
        if not is_filled(times := split_span(values.times)):
            return [], False
        lists_expected = self._sources["times"] == "timestamps" and isinstance(values.caption, LISTS)
        parallel = isinstance(times, LISTS) and (isinstance(times[0], LISTS) or lists_expected)
        spans = []
        for span in times if parallel else [times]:
            if not isinstance(span, LISTS) or len(span) != 2:
                raise EventcapError(f"a timestamp of {where} should be [start, end], not {span!r:.60}")
            start, end = (self._seconds(time, "times", fps, where) for time in span)
            spans.append((start, end))
        return spans, parallel

    def _starts(self, values: _Values, fps: Any, where: str) -> tuple[list[tuple[float, float]], bool]:
        """As `_pairs`, from `start` and either `end` or `length`. Without those, a span ends at infinity."""
        field = "length" if "length" in self._sources else "end"
        starts, lasts = _as_list(values.start), _as_list(getattr(values, field))
        if field in self._sources and len(starts) != len(lasts):
            fault = f"a start but no {field}" if len(starts) > len(lasts) else "an end but no start"
            raise EventcapError(f"{where} has {fault}")
        spans = []
        for number, value in enumerate(starts):
            start = self._seconds(value, "start", fps, where)
            end = self._seconds(lasts[number], field, fps, where) if lasts else math.inf
            spans.append((start, round(start + end, 6) if field == "length" else end))
        return spans, isinstance(values.start, LISTS)

    def _seconds(self, value: Any, field: str, fps: Any, where: str) -> float:
        unit = self._units[field]
        what = "a time" if field == "times" else f"the {field}"
        time = read_seconds(value, f"{what} in {where}", self._mark)
        if unit == "seconds" or ":" in str(value):
            return time
        if unit == "milliseconds":
            return time / 1000
        if not isinstance(unit, str):
            return round(time * unit, 6)
        if not is_filled(fps):
            raise EventcapError(
                f"its times are frame numbers, and {where} has no frame rate. Give it as `fps` with --layout"
            )
        if (rate := read_seconds(fps, f"the fps of {where}", self._mark)) <= 0:
            raise EventcapError(f"the fps of {where} should be above 0, not {fps}")
        return round(time / rate, 6)


def _unequal(where: str, spans: int, captions: int) -> EventcapError:
    return EventcapError(f"{where} has {counted(spans, 'timestamp')} but {counted(captions, 'sentence')}")


def _read_confidence(value: Any, where: str) -> float:
    if not is_filled(value):
        return 1.0
    with suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(confidence := float(value.replace(",", ".") if isinstance(value, str) else value)):
            return confidence
    raise EventcapError(f"a confidence in {where} should be a number, not {value!r:.60}")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, LISTS) else [value] if is_filled(value) else []


def _unit_in(name: str) -> str:
    """The unit that a field's name states, as start_ms and stop_frame do."""
    if _MILLISECONDS.search(plain(name)):
        return "milliseconds"
    return "frames" if "frame" in plain(name) else "seconds"
