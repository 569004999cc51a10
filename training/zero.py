"""Starting DeepSpeed, and gathering ZeRO's shards of weights and moments. All ranks make each call."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
    """Link each weight to its moments. ZeRO 1 and 2 link too early, when only the first group has any."""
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


class GatheredLayer(nn.Module):
    """A proxy that holds one layer's weights, so that ZeRO 3 gathers them only while that layer runs.

    DeepSpeed's hooks are on this proxy and not on the layer. So outside `gathering`, as in validation,
    each rank can run the layer as often as it likes without waiting for the others.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, weight in layer.named_parameters():
            if weight.requires_grad:
                self.register_parameter(name.replace(".", "/"), weight)

    def forward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Autograd and autocast would both keep the gathered weights alive until the pass ends. So the layer
        # saves nothing, and runs again in the backward pass, for which DeepSpeed gathers it again.
        output = checkpoint(run, *args, use_reentrant=False, **kwargs)
        torch.clear_autocast_cache()
        return output


def layer_by_layer(config: dict[str, Any], proxies: nn.ModuleList, others: int) -> dict[str, Any]:
    """DeepSpeed's config, made to release each layer and to fetch one ahead, unless the user says otherwise.

    By default DeepSpeed keeps up to a billion weights gathered, which is the whole of most language models.
    `others` counts the weights outside the layers, which stay gathered throughout.
    """
    if not proxies:
        return config
    largest = max(sum(weight.numel() for weight in each.parameters()) for each in proxies)
    ours = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": others + 2 * largest}
    return config | {"zero_optimization": ours | config["zero_optimization"]}


@contextmanager
def gathering(layers: Sequence[nn.Module], proxies: nn.ModuleList) -> Iterator[None]:
    """Within the block, each layer runs through its proxy."""
    for layer, proxy in zip(layers, proxies, strict=True):
        vars(layer)["forward"] = partial(proxy, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
