"""A layout says where a file keeps its ids, times and captions, in JMESPath expressions."""

# JMESPath's `signature` has no types.
# mypy: allow-untyped-decorators

import json
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions, signature
from pydantic import Field

from eventcap.core.errors import EventcapError
from eventcap.core.files import read_text
from eventcap.core.settings import Settings
from eventcap.core.settings_file import parse_yaml

Record = dict[str, Any]  # a JSON object, or a row of text with its number in `_line`
Positive = Annotated[float, Field(gt=0)]

VIDEO_FIELDS = ("id", "duration", "split", "fps", "model_labelled", "drafts", "events")
EVENT_FIELDS = ("times", "start", "end", "length", "caption", "confidence")


class Layout(Settings):
    """docs/data.md describes each key. A field that is left out is found by its usual names."""

    when: str | None = None
    pattern: re.Pattern[str] | None = None
    skip: re.Pattern[str] | None = None
    videos: str | None = None
    id: str | None = None
    duration: str | None = None
    split: str | None = None
    model_labelled: bool | str | None = None
    drafts: str | None = None
    events: str | None = None
    times: str | None = None
    start: str | None = None
    end: str | None = None
    length: str | None = None
    caption: str | dict[str, str] | None = None
    confidence: str | None = None
    unit: Literal["seconds", "milliseconds", "frames"] | Positive | None = None
    fps: Positive | str | None = None
    ignore: tuple[str, ...] = ()
    clips: bool = False
    unique: bool = False

    def given(self, fields: Iterable[str] = ("videos", *VIDEO_FIELDS, *EVENT_FIELDS)) -> dict[str, Any]:
        return {field: getattr(self, field) for field in fields if getattr(self, field) is not None}

    def names(self) -> set[str]:
        """The names of the file's fields that the layout's expressions read."""
        return {name for expression in self.given().values() for name in names_in(expression)}

    def respell(self, content: Any) -> Any:
        """Spell a table's header as this layout does, since its case and spacing mean nothing."""
        if not (
            isinstance(content, list) and content and isinstance(content[0], dict) and "_line" in content[0]
        ):
            return content
        ours = {plain(name): name for name in sorted(self.names() | names_in(self.when))}
        changed = {
            name: ours[plain(name)] for name in content[0] if ours.get(plain(name), name) not in content[0]
        }
        return [{changed.get(key, key): row[key] for key in row} for row in content] if changed else content

    def fits(self, sample: Any) -> bool:
        with suppress(EventcapError):
            return self.when is None or bool(search(self.when, self.respell(sample)))
        return False


def read_layout(path: Path) -> Layout:
    return Layout.parse(parse_yaml(read_text(path), path), path)


@cache
def built_in_layouts() -> dict[str, Layout]:
    return {name: Layout.parse(entry, name) for name, entry in _built_in()["layouts"].items()}


@cache
def _built_in() -> Any:
    path = Path(__file__).with_name("layouts.yaml")
    return parse_yaml(path.read_bytes(), path)


@lru_cache(maxsize=256)
def recognise(names: tuple[str, ...]) -> dict[str, str]:
    """Map each field, such as `start`, to the first of its usual names that is among `names`."""
    found: dict[str, str] = {}
    plain_names = [(name, plain(name)) for name in names]
    for field, patterns in _built_in()["names"].items():
        for pattern in map(re.compile, patterns):
            for name, spelling in plain_names:
                if pattern.fullmatch(spelling):
                    found.setdefault(field, name)
    return found


def plain(name: str) -> str:
    """A field's name in lower case, without spaces or punctuation."""
    return name if name in ("_key", "_value") else re.sub(r"[\W_]", "", name.casefold())


def entries(value: Any) -> list[Record]:
    """Turn a list or a mapping into records, with a key in `_key` and a bare item in `_value`."""
    if isinstance(value, dict):
        return [
            {"_key": key, **(item if isinstance(item, dict) else {"_value": item})}
            for key, item in value.items()
        ]
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [item if isinstance(item, dict) else {"_value": item} for item in items]


def search(expression: str, value: Any) -> Any:
    try:
        return jmespath.search(expression, value, _OPTIONS)
    except (JMESPathError, ValueError, TypeError, ArithmeticError, re.error) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise EventcapError(f"the layout's expression `{expression:.80}` fails on it: {cause:.200}") from None


def names_in(expression: object) -> set[str]:
    """The fields that an expression reads. A column's name is an expression too, even with spaces."""
    if not isinstance(expression, str):
        return set().union(*map(names_in, expression.values())) if isinstance(expression, dict) else set()
    try:
        nodes = [jmespath.compile(expression).parsed]
    except JMESPathError:
        return {expression}
    for node in nodes:
        nodes += [child for child in node["children"] if isinstance(child, dict)]
    return {node["value"] for node in nodes if node["type"] == "field"}


class _Functions(Functions):  # type: ignore[misc]
    """The functions that layouts have beside JMESPath's own."""

    @signature({"types": []})
    def _func_entries(self, value: Any) -> list[Record]:
        return entries(value)

    @signature({"types": ["object"]}, {"types": ["string"]})
    def _func_without(self, record: Record, pattern: str) -> Record:
        return {name: value for name, value in record.items() if not re.search(pattern, name)}

    @signature({"types": []}, {"types": ["string"]})
    def _func_find(self, text: Any, pattern: str) -> str | list[str] | None:
        if text is None:
            return None
        # The text as written comes first, so that an id in full-width letters keeps its spelling.
        match = re.search(pattern, str(text)) or re.search(pattern, unicodedata.normalize("NFKC", str(text)))
        return match and (list(match.groups()) if match.re.groups > 1 else match[match.re.groups])

    @signature({"types": ["string", "null"]})
    def _func_from_json(self, text: str | None) -> Any:
        return json.loads(text or "null")

    @signature({"types": ["number"]}, {"types": ["number"]})
    def _func_divide(self, dividend: float, divisor: float) -> float:
        return dividend / divisor

    @signature({"types": ["array"]})
    def _func_most_common(self, items: list[Any]) -> Any:
        return max(items, key=items.count, default=None)

    @signature({"types": ["array"]}, {"types": ["expref"]})
    def _func_distinct(self, items: list[Any], key: Any) -> list[Any]:
        first: dict[str, Any] = {}
        for item in items:
            first.setdefault(repr(key.visit(key.expression, item)), item)
        return list(first.values())


_OPTIONS = jmespath.Options(custom_functions=_Functions())
