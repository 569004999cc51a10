"""What a sweep tries: the settings that it varies, their values, and the points that it picks among them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Discriminator, Field, PositiveInt, Tag, ValidationInfo, field_validator, model_validator

from eventcap.core.errors import EventcapError
from eventcap.core.migrations import current_version, migrated
from eventcap.core.settings import Settings, read_number
from eventcap.core.settings_file import read_settings_file
from eventcap.core.types import AnyPath

MOST_TRIALS = 10_000

Point = dict[str, Any]  # a value for each swept setting

_PATHS = ("train", "val", "init", "concept_model")  # in these settings, 2024/1 is a path, not a fraction
_PAPERS = {
    # UEDVC's Figure 3
    "lambda": {"command": "train", "space": {"pretrain.lambda": [0, 1 / 4, 1 / 3, 1 / 2, 3 / 4, 1]}},
    # EC-SL's Table 4
    "induced-set": {"command": "weakly", "space": {"weakly.network.induced_set_size": [8, 16, 32, 64]}},
}


class Range(Settings):
    integer: bool = False  # declared first, since it decides how `low` and `high` are parsed
    low: float
    high: float
    log: bool = False

    @field_validator("low", "high", mode="before")
    @classmethod
    def _read_whole_ends(cls, end: object, info: ValidationInfo) -> object:
        return read_number(end, int) if info.data.get("integer") else end

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(
                f"the range {self.low:g} to {self.high:g} should rise, and with log, start above 0"
            )
        if self.integer and not (self.low.is_integer() and self.high.is_integer()):
            raise ValueError(f"the integer range {self.low:g} to {self.high:g} should have whole ends")
        return self

    def draw(self, rng: np.random.Generator) -> float:
        low, high = self.low, self.high + self.integer
        value = math.exp(rng.uniform(math.log(low), math.log(high))) if self.log else rng.uniform(low, high)
        if self.integer:
            return min(max(math.floor(value), int(self.low)), int(self.high))
        return min(max(float(f"{value:.4g}"), low), high)  # four digits are easy to read and retype


_Values = Annotated[
    Annotated[list[Any], Field(min_length=1), Tag("values")] | Annotated[Range, Tag("range")],
    Discriminator(lambda given: "range" if isinstance(given, dict | Range) else "values"),
]


class Sweep(Settings):
    """Which settings to vary, and how. Make one with `load_sweep`."""

    format_version: int = current_version("sweep")
    command: str = "train"  # what a trial runs: train, or a stage that can be swept
    space: Annotated[dict[str, _Values], Field(min_length=1)]  # by dotted name
    search: Literal["grid", "random"] = "grid"
    trials: Annotated[int, Field(gt=0, le=MOST_TRIALS)] | None = None  # the number of points, not of runs
    seeds: PositiveInt = 1
    asha: bool = False
    best_by: str | None = None

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_name(cls, space: object) -> object:
        return _flat(space) if isinstance(space, dict) else space

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        ranges = [name for name, values in self.space.items() if isinstance(values, Range)]
        if self.search == "grid" and ranges:
            raise ValueError(f"a grid cannot cover the range of {ranges[0]}. List values, or search: random")
        if self.search == "random" and self.trials is None:
            raise ValueError("a random search needs a number of trials")
        if (total := (self.trials or math.prod(map(len, self._lists()))) * self.seeds) > MOST_TRIALS:
            raise ValueError(f"that makes {total:,} trials, and the limit is {MOST_TRIALS:,}")
        return self

    def points(self, seed: int) -> list[Point]:
        """Choose the points to try. Raising `trials` adds points and keeps the earlier ones."""
        if self.search == "random":
            generators = (np.random.default_rng([seed, number]) for number in range(self.trials or 0))
            return [{name: _draw(each, rng) for name, each in self.space.items()} for rng in generators]
        lists = self._lists()
        size = math.prod(map(len, lists))
        if self.trials is None or self.trials >= size:
            return [dict(zip(self.space, values, strict=True)) for values in product(*lists)]
        indices = _bisecting_indices(size) if len(lists) == 1 else _random_indices(size, seed)
        chosen: set[int] = set()
        while len(chosen) < self.trials:
            chosen.add(next(indices))
        places = (np.unravel_index(number, [len(values) for values in lists]) for number in sorted(chosen))
        return [{n: each[i] for n, each, i in zip(self.space, lists, at, strict=True)} for at in places]

    def _lists(self) -> list[list[Any]]:
        return [values for values in self.space.values() if isinstance(values, list)]


def load_sweep(
    sweep: AnyPath | Mapping[str, object],
    *,
    values: Sequence[object] = (),
    trials: int | None = None,
    seeds: int | None = None,
    asha: bool | None = None,
    best_by: str | None = None,
) -> Sweep:
    """Load a sweep from "lambda", "induced-set", a YAML file, or a mapping with such a file's content.

    The other arguments override the sweep's own. `values` applies only to a sweep over one setting.
    """
    source = "The sweep"
    if isinstance(sweep, Mapping):
        content = dict(sweep)
    elif sweep in _PAPERS:
        content = dict(_PAPERS[str(sweep)])
    elif Path(sweep).exists():
        content, source = read_settings_file(Path(sweep)), f"{sweep} and the flags"
    else:
        raise EventcapError(f"'{sweep}' is no sweep. Name lambda, induced-set, or a YAML file that exists.")
    content = migrated("sweep", content, source)

    if values:
        space = content.get("space")
        try:
            names = _flat(space) if isinstance(space, dict) else {}
        except ValueError as error:
            raise EventcapError(f"{source}: {error}.") from None
        if len(names) != 1:
            raise EventcapError("--values suits a sweep over one setting. List the values in the file.")
        content["space"] = {name: list(values) for name in names}
    given = {"trials": trials, "seeds": seeds, "asha": asha, "best_by": best_by}
    return Sweep.parse(content | {key: value for key, value in given.items() if value is not None}, source)


def _flat(space: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a search space to dotted names, and turn fractions such as 1/3 into numbers."""
    flat: dict[str, Any] = {}
    for key, values in space.items():
        name = f"{prefix}{key}"
        if isinstance(values, dict) and values and not values.keys() & Range.model_fields.keys():
            found = _flat(values, f"{name}.")
        elif isinstance(values, list | tuple):
            found = {name: [value if name in _PATHS else _fraction(value) for value in values]}
        else:
            found = {name: values}
        if repeated := found.keys() & flat.keys():
            raise ValueError(f"{min(repeated)} is given twice. Keep one of them")
        flat |= found
    return flat


def _fraction(value: object) -> object:
    return read_number(value, float) if isinstance(value, str) and "/" in value else value


def _bisecting_indices(size: int) -> Iterator[int]:
    """Indices that cover a list ever more finely: its middle, then its quarters, its eighths and so on."""
    return (odd * size // 2**level for level in count(1) for odd in range(1, 2**level, 2))


def _random_indices(size: int, seed: int) -> Iterator[int]:
    """Random indices into a grid of several settings, where even steps could always hit the same value."""
    rng = np.random.default_rng(seed)
    return (int(rng.integers(size)) for _ in count())


def _draw(values: list[Any] | Range, rng: np.random.Generator) -> object:
    return values.draw(rng) if isinstance(values, Range) else values[rng.integers(len(values))]
