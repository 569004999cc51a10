"""The base of all settings, and those of the training loop."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from eventcap.core.errors import EventcapError, name_some

Probability = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["float32", "bf16", "fp16"]


class Settings(pydantic.BaseModel):
    """Frozen, and strict about names, so that a misspelt key is an error instead of a default."""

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


class LoopSettings(Settings):
    steps: PositiveInt = 20_000
    batch_size: PositiveInt = 64  # rows a step, over all ranks
    micro_batch_size: PositiveInt | None = None  # rows a forward pass; None chooses
    learning_rate: PositiveFloat = 3e-4
    warmup: Probability = 0.05  # as a share of the steps
    least_warmup_steps: NonNegativeInt = 0  # a wide network diverges without some, however short its run
    decay: Literal["cosine", "linear", "none"] = "cosine"
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: NonNegativeFloat = 1.0  # 0 switches clipping off
    validate_every: PositiveInt = 1000
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: PositiveFloat = 15  # the longest time between checkpoints
    keep_checkpoints: PositiveInt = 2  # the newest; the best by validation is kept as well
    stop_after_minutes: PositiveFloat | None = None  # a job's time budget
    timeout_minutes: PositiveFloat = 30  # within which a stuck rank ends a job of several
    workers: NonNegativeInt | None = None  # loader processes a rank; None chooses by the device
    precision: Precision = "float32"  # of the forward and backward passes; weights are always float32
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    deepspeed: dict[str, Any] = {}  # the user's own DeepSpeed config


# A resumed run may change these: they decide how long it runs and how, not what a step learns from.
FREE_ON_RESUME = frozenset(
    {
        "steps",
        "micro_batch_size",
        "validate_every",
        "checkpoint_every",
        "checkpoint_minutes",
        "keep_checkpoints",
        "stop_after_minutes",
        "timeout_minutes",
        "workers",
        "zero_stage",
        "deepspeed",
    }
)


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


def _describe(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"{key} is not a known setting"
    if fault["type"] == "missing":
        return f"{key} is missing"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return f"{key or 'the content'} {fault['msg'].removeprefix('Input ')}, not {fault['input']!r:.60}"
