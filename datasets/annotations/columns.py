"""Finding a table's header, and what each of its columns holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.annotations.delimited import first_lines

_SECONDS = "(in)?(s|secs?|seconds|hhmmss|mmss)?"
# The names that each column goes by, in lower case without spaces or punctuation. An earlier one wins.
_NAMES = {
    "video": ["video", "videoid", "video(name|file|filename)", "vid", "clip(id|name)?", "file(name)?", "id"],
    "caption": ["captions?", "sentences?", "description", "(caption)?text"],
    "start": [f"(start|begin)(time)?{_SECONDS}"],
    "end": [f"(end|stop)(time)?{_SECONDS}"],
    "duration": [f"video(duration|length){_SECONDS}", f"duration{_SECONDS}"],
    "split": ["split", "subset"],
}
_ABOUT_TIME = re.compile(
    r"^(start|begin|end|stop|onset|offset|span|segment)|(start|end)$|time|^(from|to|in|out)$"
)


class Header(NamedTuple):
    start: int  # in the text
    delimiter: str
    known: int  # how many columns were recognised


def find_header(text: str) -> Header | None:
    """The first line that names the most columns. A title may stand above it."""
    candidates = (
        Header(start, delimiter, len(_recognise(line.split(delimiter))))
        for start, line in first_lines(text).items()
        for delimiter in ",\t;|"
    )
    best = max(candidates, key=lambda header: header.known, default=None)
    return best if best and best.known else None


def find_columns(names: Sequence[str]) -> dict[str, int]:
    """Each known column's place. A column that might matter and is not understood is an error."""
    places = _recognise(names)
    plain = [_plain(name) for name in names]
    unused = [name for place, name in enumerate(names) if name and place not in places.values()]
    if twice := [names[place] for place in places.values() if plain.count(plain[place]) > 1]:
        raise EventcapError(f"it has two columns named {twice[0]}. Rename or delete one")
    if "video" not in places:
        raise EventcapError(f"it has no column 'video', among {name_some(filter(None, names), 10)}")
    if ("start" in places) != ("end" in places):
        raise EventcapError(
            f"it needs both 'start' and 'end', or neither, and has {name_some(filter(None, names), 10)}"
        )
    if "start" not in places and (timely := [name for name in unused if _ABOUT_TIME.search(_plain(name))]):
        raise EventcapError(
            f"it has {name_some(timely)}, but no 'start' and 'end'. "
            "Give times in two columns of those names, in seconds or as clock times, or delete the column"
        )
    if "caption" not in places and unused:
        raise EventcapError(
            f"it has no column 'caption'. Give that name to one of {name_some(unused)}, or delete them"
        )
    if unused:
        say(f"These columns are not used: {name_some(unused, 10)}.")
    return places


def _recognise(names: Sequence[str]) -> dict[str, int]:
    plain = [_plain(name) for name in names]
    places: dict[str, int] = {}
    for column, patterns in _NAMES.items():
        for pattern in patterns:
            for place, name in enumerate(plain):
                if re.fullmatch(pattern, name):
                    places.setdefault(column, place)
    return places


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
