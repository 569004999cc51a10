"""The settings of the training loop, which every stage has."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from eventcap.core.settings import Probability, Settings, read_number
from eventcap.core.types import Precision

_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}


class LoopSettings(Settings):
    steps: PositiveInt = 20_000
    epochs: PositiveFloat | None = None  # passes over the data, which become `steps` when a run starts
    patience: PositiveInt | None = None  # stop after this many validations in a row are worse than the best
    batch_size: PositiveInt = 64  # rows a step, over all ranks
    micro_batch_size: PositiveInt | None = None  # rows a forward pass; None chooses automatically
    learning_rate: PositiveFloat = 3e-4
    warmup: Probability = 0.05  # as a share of the steps
    least_warmup_steps: NonNegativeInt = 0  # a wide network diverges without warm-up, even in a short run
    decay: Literal["cosine", "linear", "trapezoid", "none"] = "cosine"
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: NonNegativeFloat = 1.0  # 0 switches clipping off
    validate_every: PositiveInt = 1000
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: PositiveFloat = 15  # the longest time between checkpoints
    keep_checkpoints: PositiveInt = 2  # how many of the newest to keep, besides the best by validation
    stop_after_minutes: PositiveFloat | None = None  # a job's time budget
    timeout_minutes: PositiveFloat = 30  # a job of several ranks ends if one is stuck for this long
    workers: NonNegativeInt | None = None  # loader processes a rank; None chooses by the device
    # The precision of computing, as weights are always float32. A run replaces "auto" when it starts.
    precision: Literal["auto", Precision] = "auto"
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    deepspeed: dict[str, Any] = Field(default_factory=dict)  # the user's own DeepSpeed config

    @field_validator("deepspeed")
    @classmethod
    def _read_deepspeed_values(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Parse switches and numbers in DeepSpeed's untyped settings, or it would take "no" for true."""

        def read(value: object) -> Any:
            if isinstance(value, dict):
                return {key: read(item) for key, item in value.items()}
            if isinstance(value, str):
                return _SWITCH_WORDS.get(value.lower(), read_number(value, int))
            return value

        return read(config)


# A resumed run may change these: they decide how long it runs and how, not what a step learns from.
FREE_ON_RESUME = frozenset(
    {
        "steps",
        "epochs",
        "patience",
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
        "cache",
        "meteor",
        "compile",
        "predict_on_windows",
    }
)
