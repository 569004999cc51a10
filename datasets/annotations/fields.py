"""Applying a layout: from a file's records to videos, with times in seconds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from numbers import Integral
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event
from eventcap.datasets.annotations import unused
from eventcap.datasets.annotations.events import LISTS, EventReader, Values, is_filled, read_confidence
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
from eventcap.datasets.annotations.record import RawVideo, merge_pieces, with_ends
from eventcap.datasets.annotations.sources import Batch
from eventcap.datasets.annotations.times import find_decimal_mark, split_span
from eventcap.datasets.annotations.unused import Ambiguous

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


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
            if filled and not any(isinstance(each, LISTS) for each in filled):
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
        inner, outer = self._inner, self._outer
        cells = {field: inner.column(field, self._all_events) for field in Values._fields}
        facts = {field: outer.column(field, self._records) for field in VIDEO_FIELDS if field != "events"}
        if outer.sources.get("id", "_file") == "_file":
            facts["id"] = [self._file_id] * len(self._records)
        self._check_unused(cells)
        if self._predictions and not self._has_only_starts():  # scoring goes by the references' durations
            for field in ("split",) if "fps" in outer.sources else ("split", "duration"):
                facts[field] = [None] * len(self._records)
        mark = find_decimal_mark(
            (*cells["start"], *cells["end"], *facts["duration"]), self._batch.decimal_mark
        )
        self._reader = reader = EventReader(self._layout, inner.sources, mark)
        has_room_for_times = bool(inner.sources.keys() & {"times", "start"})
        clips = self._layout.clips or (not has_room_for_times and any(map(is_filled, cells["caption"])))
        needs_times = inner.sources.get("times") == "timestamps" and any(map(is_filled, cells["times"]))

        pieces, all_values = [], map(Values, *cells.values())
        rows = zip(self._records, self._events, *facts.values(), strict=True)
        for number, (record, own_events, name, duration, split, fps, by_model) in enumerate(rows, 1):
            own_values = list(islice(all_values, len(own_events)))
            if name is None and not any(map(is_filled, record.values())):
                continue
            video_id, where = _identify(record, name, self._batch.rows_before + number)
            events: list[Event] = []
            confidences: list[float] = []
            timeless: list[str] = []
            for values in own_values:
                if "_line" in record and not values.caption and _SUMMARY.fullmatch(video_id):
                    raise EventcapError(f"line {record['_line']} is a row of totals, not a video. Delete it")
                timed, captions = reader.read(values, fps, where)
                events += timed
                timeless += captions if "_line" not in record or values.caption else ()
                if self._predictions:
                    confidences += [read_confidence(values.confidence, where)] * len(timed)
            if timeless and (events or needs_times):
                raise EventcapError(
                    f"{where} has {len(events)} timestamps but {len(events) + len(timeless)} sentences"
                )
            pieces.append(
                RawVideo(
                    video_id,
                    reader.duration(duration, where),
                    with_ends(events, math.inf) if len(events) > 1 else tuple(events),
                    tuple(timeless) if timeless or (clips and not events) else None,
                    bool(timeless) and not clips,
                    str(split).strip() if is_filled(split) else None,
                    by_model in (True, "true", "True", "TRUE"),
                    tuple(confidences),
                    where,
                )
            )
        return pieces

    def _has_only_starts(self) -> bool:
        return self._inner.sources.keys() & {"start", "end", "length"} == {"start"}

    def _check_unused(self, cells: dict[str, list[Any]]) -> None:
        """Refuse a file in which something is missing, while an unused field could hold it."""
        inner, outer, events = self._inner, self._outer, self._all_events
        spare = [name for name in inner.unused() if self._nested or name not in outer.sources.values()]
        timed = [is_filled(a) or is_filled(b) for a, b in zip(cells["times"], cells["start"], strict=True)]
        worded = list(map(is_filled, cells["caption"]))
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
            and set(self._reader.units.values()) == {"seconds"}
        ):
            times = {
                field: name for field, name in self._inner.sources.items() if field in self._reader.units
            }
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
        and is_filled(content.get(layout.id))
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
            values = [record[name] for record in records if is_filled(record.get(name))]
            inside = (each[0] if isinstance(each, LISTS) else each for each in values)
            if any(isinstance(each, dict) for each in inside) or (
                not values
                and "caption" not in recognise((name,))
                and any(isinstance(record.get(name), list) for record in records)
            ):
                return name
    return None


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
