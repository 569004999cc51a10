"""The largest micro-batch that a run chooses by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted
from eventcap.training.deepspeed_config import sets_micro_batches
from eventcap.training.settings import LoopSettings

USUAL_MOST_ROWS = 32  # on a CPU, more rows are no faster
_USABLE_SHARE = 0.8  # of a GPU's memory; the rest is for the allocator's gaps, CUDA and NCCL
_STATE_BYTES_A_WEIGHT = 20  # the weight, its gradient, the gradient's copy for other ranks, and two moments
# A row's activations grow with the network. These estimates are about twice what `base` takes in float32.
_ROW_BYTES_A_WEIGHT = 4
_LEAST_ROW_BYTES = 2**26


def most_rows(network: nn.Module, settings: LoopSettings, world: World) -> int:
    """The most rows that are expected to fit the smallest of the ranks' GPUs. All ranks call this."""
    # The sizes in a user's DeepSpeed config are checked before the network exists, against the usual limit.
    if world.device.type != "cuda" or sets_micro_batches(settings.deepspeed):
        return USUAL_MOST_ROWS
    # The total memory is used and not the free memory, so that the same command repeats its losses.
    memory = min(world.gather(torch.cuda.get_device_properties(world.device).total_memory))
    weights = sum(weight.numel() for weight in network.parameters())
    room = _USABLE_SHARE * memory - _STATE_BYTES_A_WEIGHT * weights
    return max(1, int(room // max(_ROW_BYTES_A_WEIGHT * weights, _LEAST_ROW_BYTES)))


@contextmanager
def explaining_full_memory(micro_batch_size: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EventcapError(
            f"The GPU ran out of memory, with micro-batches of {counted(micro_batch_size, 'row')}. "
            "Pass a smaller --micro-batch-size or a higher --zero-stage, and the run resumes."
        ) from None
