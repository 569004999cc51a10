"""`torch.compile` for functions of packed slots, whose number is all that changes from batch to batch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from eventcap.core.errors import EventcapError


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The tensors' first dimension is left free, so one graph serves every batch and every layer."""
    from torch._dynamo.exc import BackendCompilerFailed

    graph = torch.compile(function, fullgraph=True)

    def call(*arguments: Any) -> Tensor:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if len(tensors[0]) < 2:  # torch would compile again for these
            return function(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return graph(*arguments)
        except BackendCompilerFailed as error:
            cause = " ".join(str(error.inner_exception).split())
            raise EventcapError(f"torch.compile failed: {cause:.200}. Leave out --compile.") from None

    return call
