"""DeepSpeed's config: what follows from the settings, and what a user's own JSON may add to it."""

from fnmatch import fnmatchcase
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.precision import FIRST_SCALE_POWER, SMALLEST_SCALE, STEPS_TO_DOUBLE_SCALE
from eventcap.core.settings import flatten, nest
from eventcap.core.types import Precision
from eventcap.training.settings import LoopSettings

# The keys that a user may set, which tune memory, traffic and logs. DeepSpeed ignores misspelt keys, and
# most of its other keys change what a step learns or keep state that a checkpoint would lack.
_TUNABLE = (
    "zero_optimization.allgather_*",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.offload_*",
    "zero_optimization.overlap_comm",
    "zero_optimization.reduce_*",
    "zero_optimization.round_robin_gradients",
    "zero_optimization.stage3_*",
    "zero_optimization.sub_group_size",
    "zero_allow_untested_optimizer",
    "communication_data_type",
    "gradient_predivide_factor",
    "prescale_gradients",
    "comms_logger.*",
    "steps_per_print",
    "wall_clock_breakdown",
)
_REDUCTION_KEYS = (
    "communication_data_type",
    "gradient_predivide_factor",
    "prescale_gradients",
    "comms_logger.enabled",
)
_REMEDIES = {
    "optimizer": "The optimiser is AdamW, set by --learning-rate and weight_decay.",
    "scheduler": "The schedule is set by warmup and decay.",
}
_BUCKET_SIZE = 2**25  # gradient elements; DeepSpeed's default takes 2 GB of every GPU


def deepspeed_config(settings: LoopSettings, micro_batch_size: int, micro_batches: int) -> dict[str, Any]:
    """Build DeepSpeed's config for ranks that each run `micro_batches` micro-batches in a step."""
    ours = {  # each key's value, and the flag or setting that it comes from
        "train_batch_size": (settings.batch_size, "--batch-size"),
        "train_micro_batch_size_per_gpu": (micro_batch_size, "--micro-batch-size"),
        "gradient_accumulation_steps": (micro_batches, "the batch sizes and the number of ranks"),
        "gradient_clipping": (settings.clip_norm, "clip_norm"),
        "zero_optimization.stage": (settings.zero_stage, "--zero-stage"),
        "zero_force_ds_cpu_optimizer": (False, "eventcap's optimiser"),
    }
    fixed = ours | _half_precision(settings)
    chosen: dict[str, Any] = {"zero_optimization.reduce_bucket_size": _BUCKET_SIZE}
    for name, value in _given(settings.deepspeed).items():
        if name not in fixed:
            _require_tunable(name, value)
            chosen[name] = value
        elif value != fixed[name][0]:
            expected, origin = fixed[name]
            raise EventcapError(
                f"The DeepSpeed config sets {name} to {value}, against {expected} from {origin}. "
                'Make them agree, or set it to "auto".'
            )
    chosen |= {name: value for name, (value, _) in ours.items()}
    # DeepSpeed's timer and clipping both make the host wait for the device. Without ZeRO, Adam clips instead.
    chosen["timers.throughput.enabled"] = False
    return nest(chosen if settings.zero_stage else chosen | {"gradient_clipping": 0.0}, "DeepSpeed's config")


def implied_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The ZeRO stage and the precision that a user's DeepSpeed config asks for, where it does."""
    given = _given(config)
    precision = next((name for name in ("bf16", "fp16") if given.get(f"{name}.enabled")), None)
    implied = {"precision": precision, "zero_stage": given.get("zero_optimization.stage")}
    return {name: value for name, value in implied.items() if value is not None}


def asked_precision(config: dict[str, Any]) -> tuple[Precision, str] | None:
    """What a user's config makes of `--precision auto`, and the reason. It overrides `choose_precision`."""
    if asked := implied_settings(config).get("precision"):
        return asked, "the DeepSpeed config enables it"
    if _given(config).get("bf16.enabled") is False:
        return "float32", "the DeepSpeed config disables bf16"
    return None


def sets_micro_batches(config: dict[str, Any]) -> bool:
    return bool(_given(config).keys() & {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps"})


def tunes_reduction(config: dict[str, Any]) -> bool:
    """Whether a user's config says how gradients are to be reduced, which only DeepSpeed's own code obeys."""
    given = _given(config)
    return given.get("zero_optimization.overlap_comm") is False or any(map(given.get, _REDUCTION_KEYS))


def _half_precision(settings: LoopSettings) -> dict[str, tuple[object, str]]:
    """Describe core/precision.py's behaviour in DeepSpeed's keys, to check a user's config against it."""
    scaling = {
        "loss_scale": 0,
        "initial_scale_power": FIRST_SCALE_POWER,
        "loss_scale_window": STEPS_TO_DOUBLE_SCALE,
        "min_loss_scale": SMALLEST_SCALE,
        "hysteresis": 1,
    }
    flag = f"--precision {settings.precision}"
    return {f"{name}.enabled": (settings.precision == name, flag) for name in ("bf16", "fp16")} | {
        f"fp16.{name}": (value, "eventcap's loss scaling") for name, value in scaling.items()
    }


def _given(config: dict[str, Any]) -> dict[str, Any]:
    """Flatten a user's config to dotted names, without "auto" values and sections that are switched off."""
    flat = flatten(config)
    off = [name.removesuffix("enabled") for name in flat if name.endswith(".enabled") and flat[name] is False]
    return {
        name: value
        for name, value in flat.items()
        if value != "auto" and (name.endswith(".enabled") or not name.startswith(tuple(off)))
    }


def _require_tunable(name: str, value: object) -> None:
    if value == "nvme":
        raise EventcapError(f'The DeepSpeed config sets {name} to nvme, which is not supported. Use "cpu".')
    if not any(fnmatchcase(name, pattern) for pattern in _TUNABLE):
        remedy = _REMEDIES.get(name.partition(".")[0], "docs/clusters.md lists what it may set.")
        raise EventcapError(f"The DeepSpeed config cannot set {name}. Take it out. {remedy}")
