"""Finding the records and the events in a file's content, and the field that holds each fact about them."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.datasets.annotations.layout import (
    EVENT_FIELDS,
    VIDEO_FIELDS,
    Layout,
    Record,
    entries,
    names_in,
    recognise,
    search,
)
from eventcap.datasets.annotations.times import split_span

LISTS = (list, tuple)

_LIST_IN_CELL = re.compile(r"""\[\s*([\[('"].*)?\]""", re.DOTALL)
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*,?\s*""")


class Fields:
    """Where some records keep each field: at the layout's expression, or under one of its usual names."""

    def __init__(
        self, records: list[Record], layout: Layout, wanted: Iterable[str], hidden: str = ""
    ) -> None:
        self.records = records
        self.names = dict.fromkeys(str(name) for record in records for name in record)
        # A name that one of the layout's expressions reads is not given to another field as well.
        expressions = layout.given(field for field in (*VIDEO_FIELDS, *EVENT_FIELDS) if field != "events")
        taken = {"_line", hidden}.union(*map(names_in, expressions.values())) - {"_key", "fps"}
        free = [name for name in self.names if name not in taken and name not in layout.ignore]
        self._spare = [] if "*" in layout.ignore else free

        given, usual = layout.given(wanted), dict(recognise(tuple(free)))
        if "times" in given:
            usual = {field: name for field, name in usual.items() if field not in ("start", "end")}
        elif "start" in usual | given:
            usual.pop("times", None)
        if "label" in usual and (usual | given).keys() & {"start", "times"}:
            usual.setdefault("caption", usual["label"])
        self.sources = {field: usual[field] for field in wanted if field in usual} | given
        self._columns: dict[object, list[Any]] = {}

    def column(self, field: str) -> list[Any]:
        """The field's value in each record."""
        source = self.sources.get(field)
        if not isinstance(source, str):  # a constant, or nothing
            return [source] * len(self.records)
        if source not in self._columns:
            is_name = source in self.names
            values = [each.get(source) if is_name else search(source, each) for each in self.records]
            may_hold_lists = "_line" in self.names and field in ("times", "caption")  # cells of a table
            self._columns[source] = list(map(_list_in, values)) if may_hold_lists else values
        return self._columns[source]

    def unused(self) -> list[str]:
        return [name for name in self._spare if name not in (*self.sources.values(), "_key")]


class Located:
    """Where a batch of records keeps the fields of its videos and of its events.

    If the records are `nested`, each holds a list of events. Otherwise each record is itself an event.
    """

    def __init__(self, records: list[Record], layout: Layout, in_folder: bool) -> None:
        self.layout, self.in_folder = layout, in_folder
        self._find_events(records)
        self.events = Fields([event for each in self.event_lists for event in each], layout, EVENT_FIELDS)
        sources = self.events.sources
        if not layout.length and not (self.nested and "start" in sources and "end" not in sources):
            sources.pop("length", None)
        if "times" in sources and not layout.times:
            # A column that holds single times, and no [start, end], is read as the start.
            times = [split_span(each) for each in self.events.column("times") if is_filled(each)]
            if times and not any(isinstance(each, LISTS) for each in times):
                sources["start"] = sources.pop("times")
        if list(self.videos.names) == ["_value"]:  # a plain list of ids
            if not all(isinstance(record["_value"], str) for record in records):
                raise EventcapError("not a known annotation layout. Describe it with --layout")
            self.videos.sources.setdefault("id", "_value")
            sources.pop("caption", None)
        self.keyed = "_key" in self.videos.names
        self.only_starts = sources.keys() & {"start", "end", "length"} == {"start"}

    def unused(self) -> list[str]:
        """The events' fields from which nothing is read."""
        of_video = () if self.nested else self.videos.sources.values()
        return [name for name in self.events.unused() if name not in of_video]

    def _find_events(self, records: list[Record]) -> None:
        # In a folder, a file's name gives the video, and a column `id` only numbers the rows.
        videos = self.videos = Fields(records, self.layout, VIDEO_FIELDS, "id" if self.in_folder else "")
        videos.sources.pop("events", None)
        if source := self.layout.events or _list_of_events(videos, self.layout):
            videos.sources["events"] = source
        self.nested = bool(source)
        lists = map(_as_records, videos.column("events")) if source else ([record] for record in records)
        self.event_lists = list(lists)
        if source and "id" not in videos.sources and not self.layout.events:
            inner = [event for each in self.event_lists for event in each]
            id_name = Fields(inner, self.layout, ["id"]).sources.get("id")
            if source == "videos" or id_name not in (None, "id", "_key"):  # the list holds the real records
                self._find_events(inner)


def find_records(content: Any, layout: Layout) -> list[Record]:
    content = layout.respell(content)
    if layout.videos:
        content = search(layout.videos, content)
        if not isinstance(content, dict | list):
            raise EventcapError(f"it has no videos at `{layout.videos:.60}`")
    is_mapping = layout.videos or "_key" in names_in(layout.id)
    return entries(content) if is_mapping else _as_records(content, layout.names())


def is_filled(value: Any) -> bool:
    if value is None:
        return False
    if isinstance(value, LISTS):
        return len(value) > value.count(None)
    return bool(value.strip()) if isinstance(value, str) else value != {}


def _list_in(cell: Any) -> Any:
    """pandas writes a list into a table's cell as Python spells it. Any other cell stays as it is."""
    if isinstance(cell, str) and _LIST_IN_CELL.fullmatch(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy leaves out the commas, and Python would then join the strings.
            return ast.literal_eval(_STRING.sub(r"\1,", cell))
    return cell


def _as_records(value: Any, expected: Iterable[str] = ()) -> list[Record]:
    """An object with fields that we know is one record. Any other object maps keys to records."""
    if isinstance(value, dict):
        simple = tuple(str(name) for name, item in value.items() if not isinstance(item, dict))
        usual = recognise(simple) if len(simple) < 500 else {}
        has_id = "id" in usual and not isinstance(value[usual["id"]], list)
        if has_id or usual.keys() - {"id", "label", "split"} or value.keys() & set(expected):
            return [value]
    return entries(value)


def _list_of_events(videos: Fields, layout: Layout) -> str | None:
    """The field in which the records list their events, if they have one and are not events themselves."""
    own = recognise(tuple(videos.names)) | layout.given(EVENT_FIELDS)
    for name in videos.names:
        if "events" not in recognise((name,)) or name in layout.ignore:
            continue
        values = [record.get(name) for record in videos.records]
        first = next(filter(is_filled, values), None)
        has_caption = own.get("caption", name) != name
        if first is None and [] in values and "caption" not in own:
            return name
        if isinstance(first[0] if isinstance(first, LISTS) else first, dict):
            has_times = own.keys() >= {"start", "end"} or own.get("times", name) != name
            inner = recognise(tuple(map(str, _as_records(first)[0])))
            if not has_caption or (not has_times and inner.keys() & {"start", "times"}):
                return name
    return None
