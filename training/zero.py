"""Gathering full tensors from ZeRO's shards, and sharding them again. Every rank takes part in each call."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.distributed.world import World, start_process_group

MOMENTS = ("exp_avg", "exp_avg_sq")  # the names of Adam's two moments


def start_deepspeed(world: World) -> Any:
    """Import DeepSpeed, and create its process group for gradients now, so that it can get a time-out."""
    start_process_group(world)
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    with redirect_stdout(sys.stderr):  # DeepSpeed would log to standard output, which is for results
        import deepspeed

    # Skip the shared-memory all-reduce, whose compilation at each start on a CPU takes minutes and ninja.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # ZeRO 3 would trigger this warning at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.init_distributed()
    deepspeed.utils.groups._clone_world_group()
    return deepspeed


@contextmanager
def restoring_linear() -> Iterator[None]:
    """Put `F.linear` back after the block, since ZeRO 3 replaces it for the whole process.

    The replacement rounds differently, so a later run would not equal the same run in a new process.
    """
    linear = F.linear
    try:
        yield
    finally:
        F.linear = linear


def gathered(weights: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
    """Gather the full weights on each rank within the block. Below ZeRO 3, they are never sharded anyway."""
    from deepspeed import zero

    return zero.GatheredParameters(list(weights))


def link_all_moments(engine: Any) -> None:
    """Link weights to their moments again: ZeRO 1 and 2 do so when only the first group has any moments."""
    engine.optimizer._hp_optimizer_states_linked = False
    engine.optimizer._lazy_init_hp_params_optimizer_state()


def whole_moment(optimizer: torch.optim.Optimizer, weight: nn.Parameter, moment: str, stage: int) -> Tensor:
    from deepspeed.utils import safe_get_full_optimizer_state

    return safe_get_full_optimizer_state(weight, moment) if stage else optimizer.state[weight][moment]


def set_moment(
    optimizer: torch.optim.Optimizer,
    weight: nn.Parameter,
    moment: str,
    whole: Tensor,
    stage: int,
    world: World,
) -> None:
    from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

    if stage == 0:
        optimizer.state[weight][moment].copy_(whole)
    elif stage < 3:
        safe_set_full_optimizer_state(weight, whole, moment)
    else:  # at ZeRO 3, the call above fails on a size that the number of ranks doesn't divide
        shards = F.pad(whole.flatten(), (0, -whole.numel() % world.size)).view(world.size, -1)
        safe_set_local_optimizer_state(weight, shards[world.rank], moment)
