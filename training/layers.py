"""Letting ZeRO 3 gather a large network one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class GatheredLayer(nn.Module):
    """Stands in for a layer before DeepSpeed, which gathers a module's weights while the module runs.

    DeepSpeed's hooks are on this stand-in and not on the layer. So outside `gathering`, as in validation,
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


def layer_by_layer(config: dict[str, Any], stand_ins: nn.ModuleList, others: int) -> dict[str, Any]:
    """DeepSpeed's config, made to release each layer and to fetch one ahead, unless the user says otherwise.

    By default DeepSpeed keeps up to a billion weights gathered, which is the whole of most language models.
    `others` counts the weights outside the layers, which stay gathered throughout.
    """
    if not stand_ins:
        return config
    largest = max(sum(weight.numel() for weight in each.parameters()) for each in stand_ins)
    ours = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": others + 2 * largest}
    return config | {"zero_optimization": ours | config["zero_optimization"]}


@contextmanager
def gathering(layers: Sequence[nn.Module], stand_ins: nn.ModuleList) -> Iterator[None]:
    """Within the block, each layer runs through its stand-in."""
    for layer, stand_in in zip(layers, stand_ins, strict=True):
        vars(layer)["forward"] = partial(stand_in, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
