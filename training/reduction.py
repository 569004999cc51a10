"""Averaging gradients over the ranks while the backward pass runs. At ZeRO 0, DeepSpeed waits for its end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from eventcap.core.errors import EventcapError

_BUCKET_SIZE = 2**22  # gradient elements, so 16 MB


class Reduction:
    """Sends each bucket of gradients as soon as it is complete and the buckets before it have been sent.

    The buckets and their order are fixed. So ranks agree even if their micro-batches use different weights,
    and a resumed run adds the same numbers in the same order.
    """

    def __init__(self, weights: Sequence[nn.Parameter], group: Any) -> None:
        self._group = group
        self._buckets: list[list[nn.Parameter]] = []
        size = _BUCKET_SIZE
        for weight in reversed(weights):  # the backward pass tends to reach a network's last weights first
            if size >= _BUCKET_SIZE:
                self._buckets.append([])
                size = 0
            self._buckets[-1].append(weight)
            size += weight.numel()

    @contextmanager
    def during_backward(self, loss: Tensor) -> Iterator[None]:
        """Wrap the last backward pass of a step. After the block, each gradient is the ranks' average."""
        used = _weights_behind(loss)
        awaited = [used.intersection(bucket) for bucket in self._buckets]
        sent: list[tuple[Tensor, Any]] = []

        def arrived(number: int, weight: Tensor) -> None:
            if weight not in awaited[number]:
                raise EventcapError(
                    "A weight got a gradient from outside the loss's graph, which several ranks cannot "
                    "average. If your network calls torch's checkpoint, pass it use_reentrant=False."
                )
            awaited[number].remove(weight)
            while len(sent) < len(awaited) and not awaited[len(sent)]:
                sent.append(self._send(self._buckets[len(sent)]))

        with ExitStack() as hooks:
            for number, bucket in enumerate(self._buckets):
                for weight in bucket:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(arrived, number)))
            yield
        sent += [self._send(bucket) for bucket in self._buckets[len(sent) :]]
        for bucket, (total, sending) in zip(self._buckets, sent, strict=True):
            sending.wait()  # on a GPU, this makes the device wait and not the host
            gradients = _gradients(bucket)
            averages = total.mul_(1 / self._group.size()).split([each.numel() for each in gradients])
            torch._foreach_copy_(gradients, list(map(Tensor.view_as, averages, gradients)))

    def _send(self, bucket: list[nn.Parameter]) -> tuple[Tensor, Any]:
        total = torch.cat([gradient.flatten() for gradient in _gradients(bucket)])
        return total, dist.all_reduce(total, group=self._group, async_op=True)


def _gradients(weights: list[nn.Parameter]) -> list[Tensor]:
    """The weights' gradients. A weight that this rank has not used is given zeros."""
    gradients = []
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradients.append(weight.grad)
    return gradients


def _weights_behind(loss: Tensor) -> set[Tensor]:
    """The weights that the backward pass will reach, so that no bucket waits for an unused one."""
    unvisited = [loss.grad_fn] if loss.grad_fn else []
    seen = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    return {node.variable for node in seen if hasattr(node, "variable")}
