"""Applying a layout: from a file's records to videos, with times in seconds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event
from eventcap.datasets.annotations import unused
from eventcap.datasets.annotations.layout import (
    EVENT_FIELDS,
    VIDEO_FIELDS,
    Layout,
    Record,
    entries,
    names_in,
    plain,
    recognise,
    search,
)
from eventcap.datasets.annotations.record import RawVideo, merge_pieces
from eventcap.datasets.annotations.sources import Batch
from eventcap.datasets.annotations.times import find_decimal_mark, read_seconds, split_span
from eventcap.datasets.annotations.unused import Ambiguous

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_MILLISECONDS = re.compile(r"(?<!ss)(ms|msec|millis|milliseconds)$")
_LISTS = (list, tuple)


class _Fields:
    """Where records keep each field: at the layout's expression, or under one of its usual names."""

    def __init__(
        self, records: Sequence[Record], layout: Layout, wanted: Iterable[str], hidden: str = ""
    ) -> None:
        self.names = dict.fromkeys(name for record in records for name in record)
        spoken_for = layout.given(field for field in (*VIDEO_FIELDS, *EVENT_FIELDS) if field != "events")
        taken = {"_line", hidden}.union(*map(names_in, spoken_for.values())) - {"_key", "fps"}
        self._free = [
            name
            for name in map(str, self.names)
            if name not in taken and not any(fnmatchcase(name, each) for each in layout.ignore if each != "*")
        ]
        self._ignores_all = "*" in layout.ignore
        given, usual = layout.given(wanted), dict(recognise(tuple(self._free)))
        if "times" in given:
            usual = {field: name for field, name in usual.items() if field not in ("start", "end")}
        elif "start" in usual | given:
            usual.pop("times", None)
        if "label" in usual and (usual | given).keys() & {"start", "times"}:
            usual.setdefault("caption", usual["label"])
        self.sources = {field: usual[field] for field in wanted if field in usual} | given

    def column(self, field: str, records: Sequence[Record]) -> list[Any]:
        source = self.sources.get(field)
        if not isinstance(source, str):  # a constant, or nothing
            return [source] * len(records)
        if source in self.names:
            return [record.get(source) for record in records]
        return [search(source, record) for record in records]

    def unused(self) -> list[str]:
        used = (*self.sources.values(), "_key")
        return [] if self._ignores_all else [name for name in self._free if name not in used]


class BatchReader:
    """Reads one batch with one layout. `notes` then holds what the user should be told."""

    def __init__(
        self, batch: Batch, file_id: str | None, in_folder: bool, predictions: bool, layout: Layout
    ) -> None:
        self._file_id, self._in_folder = file_id, in_folder
        self._batch, self._layout, self._predictions = batch, layout, predictions
        self.notes: list[str] = []
        self._find_records(find_records(batch.content, layout))
        self._find_fields()

    def _find_records(self, records: list[Record]) -> None:
        """A record describes a video. It is a single event too, unless it holds a list of events."""
        layout = self._layout
        # In a folder of label files, a plain `id` numbers the rows.
        outer = _Fields(records, layout, VIDEO_FIELDS, hidden="id" if self._in_folder else "")
        if layout.events is None:
            outer.sources.pop("events", None)
            if name := _list_of_events(records, layout, list(outer.names)):
                outer.sources["events"] = name
        self._nested = "events" in outer.sources
        lists = outer.column("events", records)
        self._events = [_as_records(each) for each in lists] if self._nested else [[each] for each in records]
        self._records, self._outer = records, outer
        self._all_events = [event for events in self._events for event in events]
        if self._nested and "id" not in outer.sources:
            names = tuple({str(name): None for event in self._all_events for name in event})
            if recognise(names).get("id", "id") not in ("id", "_key"):  # the events name their own videos
                self._find_records(self._all_events)

    def _find_fields(self) -> None:
        inner = self._inner = _Fields(self._all_events, self._layout, EVENT_FIELDS)
        sources = inner.sources
        if not self._layout.length and ("end" in sources or "start" not in sources or not self._nested):
            sources.pop("length", None)
        if "times" in sources and not self._layout.times:
            filled = [
                split_span(each) for each in inner.column("times", self._all_events) if each not in (None, "")
            ]
            if filled and not any(isinstance(each, _LISTS) for each in filled):
                sources["start"] = sources.pop("times")
        if "id" not in self._outer.sources and list(self._outer.names) == ["_value"]:  # a plain list of ids
            if not all(isinstance(record["_value"], str) for record in self._records):
                raise EventcapError("not a known annotation layout. Describe it with --layout")
            self._outer.sources["id"] = "_value"
        if sources.get("caption") == "_value" and "_key" not in self._outer.names and not self._nested:
            del sources["caption"]

    def videos(self) -> list[RawVideo]:
        pieces = defaultdict(list)
        for piece in (rows := self._pieces()):
            pieces[piece.id].append(piece)
        if self._layout.unique:
            if repeated := [video_id for video_id, each in pieces.items() if len(each) > 1]:
                raise EventcapError(f"it lists {name_some(repeated)} more than once")
            lacking = [row.id for row in rows if row.duration is None]
            if "_key" in self._outer.names and 0 < len(lacking) < len(rows) and not self._predictions:
                raise EventcapError(f"video {name_some(lacking)} has no 'duration', though the others do")
        self._check_units(rows, len(pieces))
        return [merge_pieces(each, limited=not self._predictions) for each in pieces.values()]

    def _pieces(self) -> list[RawVideo]:
        """What each record says about its video."""
        inner, outer, layout = self._inner, self._outer, self._layout
        cells = {field: inner.column(field, self._all_events) for field in EVENT_FIELDS}
        facts = {field: outer.column(field, self._records) for field in VIDEO_FIELDS[:-1]}
        if outer.sources.get("id", "_file") == "_file":
            facts["id"] = [self._file_id] * len(self._records)
        self._check_unused(cells)
        if self._predictions and not self._has_only_starts():  # scoring goes by the references' durations
            facts["split"] = [None] * len(self._records)
            facts["duration"] = facts["duration"] if "fps" in outer.sources else facts["split"]
        numbers = (*cells["start"], *cells["end"], *facts["duration"])
        self._mark = find_decimal_mark(numbers, self._batch.decimal_mark)
        self._units = {field: self._unit(field) for field in ("times", "start", "end", "length")}
        self._has_times = any(_is_filled(each) for each in cells["times"])
        has_room_for_times = bool(inner.sources.keys() & {"times", "start"})
        clips = layout.clips or (not has_room_for_times and any(map(_is_filled, cells["caption"])))

        pieces, event_cells = [], zip(*cells.values(), strict=True)
        rows = zip(self._records, self._events, *facts.values(), strict=True)
        for number, (record, own_events, name, duration, split, fps, by_model) in enumerate(rows, 1):
            if record.get("_value", "") is None:
                raise EventcapError(f"video {name} has None in place of an event")
            if not self._nested and "_key" not in record and not any(map(_is_filled, record.values())):
                next(event_cells)
                continue
            row = (
                f"line {record['_line']}" if "_line" in record else f"row {self._batch.rows_before + number}"
            )
            video_id = name if "_key" in record and name == record["_key"] else _read_id(name, row)
            where = f"video {video_id}" if "_key" in record else f"{row} (video {video_id})"
            events: list[Event] = []
            confidences, timeless = [], []
            for _ in own_events:
                times, start, end, length, caption, confidence = next(event_cells)
                if "_line" in record and not caption and _SUMMARY.fullmatch(video_id):
                    raise EventcapError(f"{row} is a row of totals ('{video_id}'), not a video. Delete it")
                spans, parallel = self._spans(times, start, end, length, caption, fps, where)
                captions = _read_captions(caption, where)
                if parallel and isinstance(caption, _LISTS):
                    if len(spans) != len(captions):
                        raise EventcapError(
                            f"{where} has {len(spans)} timestamps but {len(captions)} sentences"
                        )
                    events += [Event(*span, (text,)) for span, text in zip(spans, captions, strict=True)]
                elif spans:
                    events += [Event(*span, captions) for span in spans]
                elif "_line" not in record or caption:  # a blank cell is no caption
                    timeless += captions
                if self._predictions:
                    confidences += [_read_confidence(confidence, where)] * len(spans)
            if events and timeless:
                raise EventcapError(
                    f"{where} has a caption without times, and others with them. Fill them in"
                )
            pieces.append(
                RawVideo(
                    video_id,
                    self._duration(duration, where),
                    tuple(events),
                    tuple(timeless) if timeless or (clips and not events) else None,
                    bool(timeless) and not clips,
                    str(split).strip() if _is_filled(split) else None,
                    by_model in (True, "true", "True", "TRUE"),
                    tuple(confidences),
                    where,
                )
            )
        return pieces

    def _spans(
        self, times: Any, start: Any, end: Any, length: Any, caption: Any, fps: Any, where: str
    ) -> tuple[list[tuple[float, float]], bool]:
        """An event's spans in seconds, and whether they came as a list that runs parallel to the captions."""
        sources = self._inner.sources
        if "times" in sources:
            times = split_span(times)
            if not _is_filled(times):
                return [], self._has_times and not self._nested and sources["times"] == "timestamps"
            parallel = isinstance(times, _LISTS) and (
                isinstance(times[0], _LISTS)
                or (sources["times"] == "timestamps" and isinstance(caption, _LISTS))
            )
            spans = []
            for span in times if parallel else [times]:
                if not isinstance(span, _LISTS) or len(span) != 2:
                    raise EventcapError(f"a timestamp of {where} should be [start, end], not {span!r:.60}")
                spans.append(
                    (self._seconds(span[0], "times", fps, where), self._seconds(span[1], "times", fps, where))
                )
            return spans, parallel

        last_field, last = ("length", length) if "length" in sources else ("end", end)
        if not _is_filled(start):
            if _is_filled(last):
                raise EventcapError(f"{where} has an end but no start")
            return [], False
        parallel = isinstance(start, _LISTS)
        starts = [self._seconds(each, "start", fps, where) for each in (start if parallel else [start])]
        if last_field not in sources:
            return [(each, math.inf) for each in starts], parallel
        lasts = last if isinstance(last, _LISTS) else [last] if _is_filled(last) else []
        if len(lasts) != len(starts):
            raise EventcapError(f"{where} has a start but no {last_field}")
        ends = [self._seconds(each, last_field, fps, where) for each in lasts]
        pairs = zip(starts, ends, strict=True)
        return [
            (first, round(first + it, 6) if last_field == "length" else it) for first, it in pairs
        ], parallel

    def _unit(self, field: str) -> str | float:
        """The layout's unit, or the one that the field's name states, as start_ms and stop_frame do."""
        name = plain(str(self._inner.sources.get(field)))
        by_name = "milliseconds" if _MILLISECONDS.search(name) else "frames" if "frame" in name else "seconds"
        return self._layout.unit or by_name

    def _seconds(self, value: Any, field: str, fps: Any, where: str) -> float:
        unit = self._units[field]
        time = read_seconds(
            value, f"{'a time' if field == 'times' else 'the ' + field} in {where}", self._mark
        )
        if unit == "seconds" or ":" in str(value):
            return time
        if unit == "milliseconds":
            return time / 1000
        if not isinstance(unit, str):
            return round(time * unit, 6)
        if not _is_filled(fps):
            message = (
                f"its times are frame numbers, and {where} has no frame rate. Give the true one as `fps`"
            )
            raise Ambiguous(message, {"fps": 30.0})
        if (rate := read_seconds(fps, f"the fps of {where}", self._mark)) <= 0:
            raise EventcapError(f"the fps of {where} should be above 0, not {fps}")
        return round(time / rate, 6)

    def _duration(self, value: Any, where: str) -> float | None:
        """A duration may be given as the [start, end] at which a clip was cut from a longer video."""
        if not _is_filled(value):
            return None
        what = f"the duration of {where}"
        if isinstance(value, _LISTS) and len(value) == 2:
            return round(
                read_seconds(value[1], what, self._mark) - read_seconds(value[0], what, self._mark), 6
            )
        return read_seconds(value, what, self._mark)

    def _has_only_starts(self) -> bool:
        return self._inner.sources.keys() & {"start", "end", "length"} == {"start"}

    def _check_unused(self, cells: dict[str, list[Any]]) -> None:
        """Refuse a file in which something is missing, while an unused field could hold it."""
        inner, outer, events = self._inner, self._outer, self._all_events
        spare = [name for name in inner.unused() if self._nested or name not in outer.sources.values()]
        timed = [_is_filled(a) or _is_filled(b) for a, b in zip(cells["times"], cells["start"], strict=True)]
        worded = list(map(_is_filled, cells["caption"]))
        # A set of clips may list its videos apart from their captions.
        in_use = worded if self._layout.clips and any(worded) else [True] * len(events)
        timeless = [
            event
            for event, is_timed, used in zip(events, timed, in_use, strict=True)
            if used and not is_timed
        ]
        has_times = any(timed) or inner.sources.get("start") in inner.names
        if "end" in inner.sources and "start" not in inner.sources:
            message = f"it has {inner.sources['end']}, but no 'start'"
            raise Ambiguous(message, *({"start": name} for name in spare[:10]))
        if timeless:
            unused.refuse_unused_times(timeless, spare, nested_only=has_times)
        if self._has_only_starts() and any(timed):
            unused.refuse_unused_ends(events, spare, inner.sources["start"])
            self.notes.append("The events have starts and no ends, so each lasts until the next one starts.")
        if wordless := [
            event for event, has, used in zip(events, worded, in_use, strict=True) if used and not has
        ]:
            unused.refuse_unused_captions(wordless, spare, nested_only=any(worded))
        if self._nested and (
            empty := [each for each, own in zip(self._records, self._events, strict=True) if not own]
        ):
            unused.refuse_unused_times(empty, outer.unused(), nested_only=True)
        if (
            "id" not in outer.sources
            and not self._in_folder
            and not (self._nested and len(self._records) == 1)
        ):
            unused.refuse_unused_ids(outer.unused() if self._nested else spare)
        if (
            spare
            and not self._nested
            and "_key" not in inner.names
            and not (self._layout.when or self._predictions)
        ):
            self.notes.append(f"These columns are not used: {name_some(spare, 10)}.")

    def _check_units(self, rows: list[RawVideo], video_count: int) -> None:
        """Refuse times that may be frame numbers, and a `duration` that may be each event's own."""
        timed = [(event, row.duration) for row in rows for event in row.events]
        if (
            timed
            and "fps" in self._outer.sources
            and not self._layout.unit
            and set(self._units.values()) == {"seconds"}
        ):
            times = {field: name for field, name in self._inner.sources.items() if field in self._units}
            whole = all(
                event.start.is_integer() and (event.end % 1 == 0 or event.end == math.inf)
                for event, _ in timed
            )
            clocks = any(
                ":" in str(each) for field in times for each in self._inner.column(field, self._all_events)
            )
            past_end = any(not duration or 2 * duration < event.end < math.inf for event, duration in timed)
            if whole and past_end and not clocks:
                message = (
                    "its times are whole numbers beside a frame rate, so they could be frames or seconds"
                )
                raise Ambiguous(message, times | {"unit": "frames"}, times | {"unit": "seconds"})

        name = self._outer.sources.get("duration", "")
        if self._nested or self._layout.duration or "video" in plain(name) or "_key" in self._outer.names:
            return
        known = [(event, duration) for event, duration in timed if duration is not None]
        if any(event.start > 0 and duration < event.end < math.inf for event, duration in known) and all(
            math.isclose(event.end - event.start, duration, abs_tol=0.011) for event, duration in known
        ):
            raise Ambiguous(f"its '{name}' is each event's length, and not the video's", {"ignore": [name]})
        if known and self._has_only_starts():
            facts = {(row.id, row.duration) for row in rows if row.duration is not None}
            if (
                len(facts) > video_count
                or len(known) == video_count == len(timed)
                or any(event.start >= duration for event, duration in known)
            ):
                message = f"it has no ends, and its '{name}' could be each event's length or the video's"
                raise Ambiguous(message, {"length": name}, {"duration": name})


def find_records(content: Any, layout: Layout) -> list[Record]:
    content = layout.respell(content)
    if layout.videos:
        content = search(layout.videos, content)
        if not isinstance(content, dict | list):
            raise EventcapError(f"it has no videos at `{layout.videos:.60}`")
        return entries(content)
    if (
        isinstance(content, dict)
        and layout.id
        and "_key" not in layout.id
        and _is_filled(content.get(layout.id))
    ):
        return [content]
    return entries(content) if layout.id and "_key" in layout.id else _as_records(content, layout.names())


def _as_records(value: Any, expected: Iterable[str] = ()) -> list[Record]:
    """An object with fields that we know is one record. Any other object maps keys to records."""
    if isinstance(value, dict):
        simple = tuple(str(name) for name, item in value.items() if not isinstance(item, dict))
        usual = recognise(simple) if len(simple) < 500 else {}
        has_id = "id" in usual and not isinstance(value[usual["id"]], list)
        if has_id or usual.keys() - {"id", "label", "split"} or value.keys() & set(expected):
            return [value]
    return entries(value)


def _list_of_events(records: list[Record], layout: Layout, names: list[str]) -> str | None:
    """The field in which the records list their events, if they have one and are not events themselves."""
    usual = recognise(tuple(map(str, names))) | layout.given(EVENT_FIELDS)
    if (
        "caption" in usual
        and (usual.keys() >= {"start", "end"} or "times" in usual)
        and usual.get("times") != usual.get("events")
    ):
        return None
    for name in names:
        if "events" in recognise((str(name),)):
            values = [record[name] for record in records if _is_filled(record.get(name))]
            inside = (each[0] if isinstance(each, _LISTS) else each for each in values)
            if any(isinstance(each, dict) for each in inside) or (
                not values
                and "caption" not in recognise((name,))
                and any(isinstance(record.get(name), list) for record in records)
            ):
                return name
    return None


def _is_filled(value: Any) -> bool:
    if isinstance(value, _LISTS):
        return any(item is not None for item in value)
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != {}


def _read_id(value: object, row: str) -> str:
    if not _is_filled(value):
        raise EventcapError(f"{row} names no video. Repeat the video's id in each of its rows")
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise EventcapError(f"the video id of {row} should be text, not {value!r:.60}")
    return str(value).strip()


def _read_captions(value: Any, where: str) -> tuple[str, ...]:
    captions = tuple(value) if isinstance(value, _LISTS) else () if value is None else (value,)
    for caption in captions:
        if not isinstance(caption, str):
            raise EventcapError(f"a sentence of {where} should be text, not {caption!r:.60}")
    return captions


def _read_confidence(value: Any, where: str) -> float:
    try:
        confidence = (
            float(value.replace(",", ".") if isinstance(value, str) else value) if _is_filled(value) else 1.0
        )
    except (TypeError, ValueError, OverflowError):
        confidence = math.nan
    if math.isnan(confidence):
        raise EventcapError(f"a confidence in {where} should be a number, not {value!r:.60}")
    return confidence
