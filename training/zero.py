"""Whole tensors from the shares that ZeRO gives each rank, and back. Every rank takes part in each call."""

import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.distributed.world import World, start_process_group

MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's


def start_deepspeed(world: World) -> Any:
    """Import it, and make its group of ranks for gradients now, so that a time-out can be set on that."""
    start_process_group(world)
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    with redirect_stdout(sys.stderr):  # its log takes hold of standard output, which is for results
        import deepspeed

    # Or every start on a CPU compiles a shared-memory all-reduce, which takes minutes and needs ninja.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # ZeRO 3 would draw this at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.init_distributed()
    deepspeed.utils.groups._clone_world_group()
    return deepspeed


def gathered(weights: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
    """Within the block, each rank has the whole weights. Below ZeRO 3 it always has."""
    from deepspeed import zero

    return zero.GatheredParameters(list(weights))


def link_all_moments(engine: Any) -> None:
    """ZeRO 1 and 2 tie weights to their moments when only the first parameter group has any. Do it again."""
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
    else:  # where that function fails on a size that the number of ranks doesn't divide
        shares = F.pad(whole.flatten(), (0, -whole.numel() % world.size)).view(world.size, -1)
        safe_set_local_optimizer_state(weight, shares[world.rank], moment)
