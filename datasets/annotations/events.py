"""From the values that a layout found for one event to events with times in seconds."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.annotations.layout import Layout, plain
from eventcap.datasets.annotations.times import read_seconds, split_span
from eventcap.datasets.annotations.unused import Ambiguous

LISTS = (list, tuple)
TIME_FIELDS = ("times", "start", "end", "length")
_MILLISECONDS = re.compile(r"(?<!ss)(ms|msec|millis|milliseconds)$")


class Values(NamedTuple):
    """What one event, or one set of parallel lists of events, has in each field. Any may be None."""

    times: Any
    start: Any
    end: Any
    length: Any
    caption: Any
    confidence: Any


class EventReader:
    """`sources` says where each field was found, and `decimal_mark` is the one that the file uses."""

    def __init__(self, layout: Layout, sources: Mapping[str, Any], decimal_mark: str | None) -> None:
        self._sources, self._mark = sources, decimal_mark
        self.units = {field: layout.unit or _unit_in(sources.get(field, "")) for field in TIME_FIELDS}
        # A query may have several answers, which all share its one caption.
        is_query = "window" in sources.get("times", "") or sources.get("caption") == "query"
        self._shares_caption = is_query or bool(layout.times or layout.start)

    def read(self, values: Values, fps: Any, where: str) -> tuple[list[Event], tuple[str, ...]]:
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
            raise EventcapError(f"{where} has {len(spans)} timestamps but {len(captions)} sentences")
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

    def _pairs(self, values: Values, fps: Any, where: str) -> tuple[list[tuple[float, float]], bool]:
        """The spans in `times`, and whether they came as a list that runs parallel to the captions."""
        if not is_filled(times := split_span(values.times)):
            return [], False
        lists_expected = self._sources["times"] == "timestamps" and isinstance(values.caption, LISTS)
        parallel = isinstance(times, LISTS) and (isinstance(times[0], LISTS) or lists_expected)
        spans = []
        for span in times if parallel else [times]:
            if not isinstance(span, LISTS) or len(span) != 2:
                raise EventcapError(f"a timestamp of {where} should be [start, end], not {span!r:.60}")
            spans.append(
                (self._seconds(span[0], "times", fps, where), self._seconds(span[1], "times", fps, where))
            )
        return spans, parallel

    def _starts(self, values: Values, fps: Any, where: str) -> tuple[list[tuple[float, float]], bool]:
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
        unit = self.units[field]
        time = read_seconds(
            value, f"a time in {where}" if field == "times" else f"the {field} in {where}", self._mark
        )
        if unit == "seconds" or ":" in str(value):
            return time
        if unit == "milliseconds":
            return time / 1000
        if not isinstance(unit, str):
            return round(time * unit, 6)
        if not is_filled(fps):
            message = (
                f"its times are frame numbers, and {where} has no frame rate. Give the true one as `fps`"
            )
            raise Ambiguous(message, {"fps": 30.0})
        if (rate := read_seconds(fps, f"the fps of {where}", self._mark)) <= 0:
            raise EventcapError(f"the fps of {where} should be above 0, not {fps}")
        return round(time / rate, 6)


def is_filled(value: Any) -> bool:
    if value is None:
        return False
    if isinstance(value, LISTS):
        return len(value) > value.count(None)
    return bool(value.strip()) if isinstance(value, str) else value != {}


def read_confidence(value: Any, where: str) -> float:
    try:
        confidence = (
            float(value.replace(",", ".") if isinstance(value, str) else value) if is_filled(value) else 1.0
        )
    except (TypeError, ValueError, OverflowError):
        confidence = math.nan
    if math.isnan(confidence):
        raise EventcapError(f"a confidence in {where} should be a number, not {value!r:.60}")
    return confidence


def _as_list(value: Any) -> Any:
    return value if isinstance(value, LISTS) else [value] if is_filled(value) else []


def _unit_in(name: str) -> str:
    """The unit that a field's name states, as start_ms and stop_frame do."""
    return (
        "milliseconds"
        if _MILLISECONDS.search(plain(name))
        else "frames"
        if "frame" in plain(name)
        else "seconds"
    )
