"""`--precision auto`: turning it into the precision that a run records, and resumes with on any machine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from eventcap.core.console import say
from eventcap.core.distributed.world import World
from eventcap.core.precision import has_fast_bf16
from eventcap.launch.config import Config
from eventcap.training.precision_choice import choose_precision, is_wide
from eventcap.training.run_folder import stored_identity

# UEDVC trains on a few rounded sizes, so on a CPU it gains from bf16 at a lower width than other networks do.
_LEAST_UEDVC_WIDTH = 128


def with_precision(
    config: Config,
    stages: Sequence[str],
    world: World,
    out: Path | None,
    network: nn.Module | None = None,
    remote: bool = False,
    tell: Callable[[str], None] = say,
) -> Config:
    """The config with a definite precision for each of `stages`. All ranks call this, and agree.

    A run in the folder `out` keeps the one that it began with. That holds under `--overwrite` too, or a job
    that is requeued on other hardware would delete its own run. `network` is a user's own, which the config
    does not describe. `remote` says that other machines will train, whose hardware is unknown here.
    `tell` gets the sentence that says what was chosen, and why.
    """
    fast = all(world.gather(has_fast_bf16(world.device)))
    earlier = _earlier_run(config, out) if out else {}
    choices: dict[str, list[str]] = {}
    for stage in stages:
        settings = getattr(config, stage)
        if settings.precision != "auto":
            continue
        if kept := earlier.get(stage, {}).get("precision"):
            precision, reason = kept, "the run began with it"
        else:
            wide = _trains_wide_network(config, stage) if network is None else is_wide(network)
            precision, reason = choose_precision(settings, world.device, None if remote else fast, wide)
        config = config.model_copy(update={stage: settings.model_copy(update={"precision": precision})})
        choices.setdefault(f"{precision}, since {reason}", []).append(stage)
    if len(choices) == 1:
        tell(f"The precision is {next(iter(choices))}.")
    elif choices:
        clauses = (f"of {' and '.join(names)} is {choice}" for choice, names in choices.items())
        tell(f"The precision {'; that '.join(clauses)}.")
    return config


def _earlier_run(config: Config, out: Path) -> dict[str, Any]:
    """The identity of the run in `out`. It is empty for a run of another network, which cannot resume."""
    earlier = stored_identity(out) or {}
    network = earlier.get("model", {}).get("width"), earlier.get("language_model")
    return earlier if network == (config.model.width, config.language_model) else {}


def _trains_wide_network(config: Config, stage: str) -> bool:
    """Whether the stage trains a language model or a wide UEDVC. EC-SL and the tagger gain nothing."""
    trains_uedvc = stage in ("pretrain", "finetune")
    return trains_uedvc and (bool(config.language_model) or config.model.width >= _LEAST_UEDVC_WIDTH)
