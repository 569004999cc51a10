"""The base class of all settings, and helpers to compare, flatten and nest them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import pydantic
from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from eventcap.core.errors import EventcapError, name_some

Probability = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]

MOST_LEVELS = 20  # the limit on how deeply settings may nest


class Settings(pydantic.BaseModel):
    """Immutable settings that refuse unknown names, so that a misspelt key is an error."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True
    )

    @classmethod
    def parse(cls, values: object, source: str | Path) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            faults = [_describe(fault) for fault in error.errors()]
            raise EventcapError(f"{source}: {name_some(faults, most=3)}.") from None

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """Parse text such as 1/3 in numeric settings only, so that a path such as 2024/1 stays text."""
        kind = _number_type(cls, info.field_name)
        if kind is None:
            return value
        if isinstance(value, list | tuple):
            return [read_number(item, kind) for item in value]
        return read_number(value, kind)


def differences(before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> list[str]:
    """Describe each value that differs between two nested mappings."""
    found = []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new, f"{prefix}{key}.")
        elif old != new:
            found.append(f"{prefix}{key} ({old}, now {new})")
    return found


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of a nested mapping, by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def nest(settings: Mapping[str, object], source: str | Path) -> dict[str, Any]:
    """Turn dotted names, at any level, into nested mappings. An error names `source`."""
    nested: dict[str, Any] = {}

    def place(path: list[str], value: object) -> None:
        if len(path) > MOST_LEVELS:
            raise EventcapError(f"{source}: {path[0]} is nested more than {MOST_LEVELS} levels deep.")
        section = nested
        for level, key in enumerate(path, 1):
            is_section = level < len(path) or isinstance(value, dict)
            if key in section and not (is_section and isinstance(section[key], dict)):
                raise EventcapError(f"{source}: {'.'.join(path[:level])} is given twice. Keep one of them.")
            section = section.setdefault(key, {} if is_section else value)
        for name, item in value.items() if isinstance(value, dict) else ():
            place(path + str(name).split("."), item)

    for name, value in settings.items():
        place(name.split("."), value)
    return nested


def read_number(value: object, kind: type) -> object:
    """Parse text such as 1/3 or 2e4 as an int or a float. Other values are left for pydantic to judge."""
    if isinstance(value, bool):
        raise PydanticCustomError("number", "should be a number")
    if not isinstance(value, str):
        return value
    if kind is int and re.fullmatch(r"[-+]?[1-9]\d*\.000", value):
        raise PydanticCustomError(
            "number", "should be a whole number without a dot, which may mark thousands"
        )
    # YAML may read 010 as octal. And 000 is what remains when a list splits 1,000 at its comma.
    if re.fullmatch(r"[-+]?0+[1-7][0-7]+|000", value):
        raise PydanticCustomError("number", "should be a number without leading zeros or a thousands comma")
    if kind is int:
        with suppress(ValueError):
            return int(value)  # a float would lose the last digits of a long seed
    with suppress(ValueError, ZeroDivisionError):
        above, slash, below = value.partition("/")
        number = float(above) / (float(below) if slash else 1)
        return int(number) if kind is int and number.is_integer() else number
    return value


@cache
def _number_type(settings: type[Settings], name: str) -> type | None:
    """The type, int or float, of a setting that holds a number or a list of numbers. Otherwise None."""
    types: list[Any] = [settings.model_fields[name].annotation]
    for each in types:
        if get_origin(each) not in (dict, Literal):
            types += get_args(each)
    return next((kind for kind in (float, int) if kind in types), None)


def _describe(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"{key} is not a known setting"
    if fault["type"] == "missing":
        return f"{key} is missing"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if fault["type"] in ("string_type", "path_type") and isinstance(fault["input"], int | float):
        return f"{key} should be text, not {fault['input']}. Put it in quotes"
    return f"{key or 'the content'} {fault['msg'].removeprefix('Input ')}, not {fault['input']!r:.60}"
