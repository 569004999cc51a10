"""Times as people write them: 62.5, "62,5", "62.5 s", "1:02.5" or "00:01:02,500"."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from eventcap.core.errors import EventcapError

_NUMBER_TYPES = (float, int, str, Real, Decimal)
_UNIT = re.compile(r" ?(s|secs?|seconds?)$", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,6}):([0-5]?\d)(?:[.,](\d+))?")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 is a little over one, or over a thousand
_SPAN = re.compile(r"([\d:.,]+) ?(?:-|–|-->|to) ?([\d:.,]+)|[\[(]([\d.]+), ?([\d.]+)[\])]")


def _read_number(value: object, what: str) -> float:
    """A finite number, which may be written as a string."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, _NUMBER_TYPES) and not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise EventcapError(f"{what} should be a number of seconds, not {value!r:.60}")


def read_seconds(value: object, what: str, decimal_mark: str | None = ".") -> float:
    """Read a time. Only a value such as 1,234 needs `decimal_mark`, the mark that its file uses."""
    if isinstance(value, datetime.timedelta):  # as Parquet or a record may hold it
        return value.total_seconds()
    if not isinstance(value, str | datetime.time):
        return _read_number(value, what)
    text = _bare(str(value))
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, seconds, fraction = clock.groups("0")
        # Joined as text, so that 1:02.35 is exactly the float that 62.35 is.
        return float(f"{int(hours) * 3600 + int(minutes) * 60 + int(seconds)}.{fraction}")
    if (either := _EITHER.fullmatch(text)) and either[1] != decimal_mark:
        whole, fraction = text.split(either[1])
        raise EventcapError(
            f"{what} is {text}, whose '{either[1]}' could mark decimals or thousands. "
            f"Write {whole}{fraction} or {whole}{either[1]}{fraction}0"
        )
    if not either and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    if not _DECIMAL.fullmatch(text):
        raise EventcapError(f"{what} should be seconds or a clock time such as 1:02.5, not {value!r:.60}")
    return _read_number(text.replace(",", "."), what)


def as_seconds(value: object) -> float | None:
    """Roughly the time that a value stands for, or None if it is no time."""
    try:
        return read_seconds(value.replace(",", ".") if isinstance(value, str) else value, "it")
    except EventcapError:
        return None


def split_span(value: Any) -> Any:
    """A cell such as "0:10 - 0:20" or "[10, 20]" becomes its two times. Any other value stays as it is."""
    span = _SPAN.fullmatch(value) if isinstance(value, str) else None
    return [time for time in span.groups() if time] if span else value


def find_decimal_mark(values: Iterable[object], usual: str) -> str | None:
    """The decimal mark of a file's unambiguous numbers: `usual` if it has none, None if they use both."""
    marks = {
        mark[1]
        for text in (_bare(value) for value in values if isinstance(value, str))
        if not _EITHER.fullmatch(text) and ":" not in text and (mark := re.search(r"([.,])\d+$", text))
    }
    return None if len(marks) > 1 else next(iter(marks), usual)


def _bare(text: str) -> str:
    return _UNIT.sub("", " ".join(unicodedata.normalize("NFKC", text).split())).replace("−", "-")
