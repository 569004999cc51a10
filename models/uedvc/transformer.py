"""A pre-norm transformer encoder that skips padding, and can read keys and values computed earlier."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.errors import EventcapError
from eventcap.core.tensors import take
from eventcap.models.uedvc.attention import Attention
from eventcap.models.uedvc.plan import EncoderPlan
from eventcap.models.uedvc.settings import ModelSettings

Tables = list[Tensor]  # for each layer, the keys and values of the slots read so far: (slots, 2 × width)


class _Layer(nn.Module):
    """A transformer layer, split around its attention. States are packed without padding: (slots, width)."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.dropout = settings.dropout
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, settings.feedforward),
            nn.GELU(),
            nn.Linear(settings.feedforward, width),
        )

    def project(self, states: Tensor, asking: Tensor | None) -> tuple[Tensor, Tensor]:
        """The queries of the slots at the indices `asking` (None is all), and every slot's key and value."""
        normed, sizes = self.attention_norm(states), [states.shape[1], 2 * states.shape[1]]
        if asking is None:
            queries, table = self.query_key_value(normed).split(sizes, dim=1)
            return queries, table
        weights, biases = self.query_key_value.weight.split(sizes), self.query_key_value.bias.split(sizes)
        return F.linear(take(normed, asking), weights[0], biases[0]), F.linear(normed, weights[1], biases[1])

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention: its output projection, the feed-forward network and the residuals."""
        rate = self.dropout if self.training else 0
        states = add_with_dropout(states, self.attention_out(attended), rate)
        return add_with_dropout(states, self.feedforward(states), rate)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(layers))
        self.heads, self.compiles = settings.heads, False

    def forward(self, states: Tensor, plan: EncoderPlan, past: Tables | None = None) -> tuple[Tensor, Tables]:
        """Encode packed slots, which also attend to the `past` ones. Returns the wanted slots' states."""
        finish: Callable[..., Tensor] = (
            compiled(_Layer.finish) if self.compiles and self.training else _Layer.finish
        )
        attention, tables = Attention(plan.attention, self.heads), []
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            # The last layer drops the unwanted slots: before attention if that has its own plan, else after.
            wanted, asking = plan.wanted if depth == len(self.layers) - 1 else None, None
            if wanted is not None and plan.for_wanted:
                attention, asking = Attention(plan.for_wanted, self.heads), wanted
            queries, table = layer.project(states, asking)
            tables.append(_appended(past[depth], table) if past else table)
            if len(states := take(states, wanted)):
                attended = attention(queries, tables[-1])
                states = finish(layer, states, take(attended, wanted) if asking is None else attended)
        return states, tables


def add_with_dropout(states: Tensor, branch: Tensor, rate: float) -> Tensor:
    """`states + dropout(branch)`. torch's dropout is slow on a CPU, so there NumPy draws 16 bits a value."""
    if not (rate and branch.is_cpu) or torch.compiler.is_compiling():
        return states + F.dropout(branch, rate)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(branch.numel() // 4).view(np.uint16)  # the width is a multiple of 4
    kept = torch.from_numpy(draws >= int(rate * 2**16)).view(branch.shape)
    return torch.addcmul(states, branch, kept.view(torch.uint8), value=1 / (1 - rate))


def _appended(table: Tensor, new: Tensor) -> Tensor:
    """`table` followed by `new`. In decoding, its storage doubles when full, to save a copy a word."""
    if torch.is_grad_enabled():
        return torch.cat([table, new])
    old, (indices, width) = len(table), (len(table) + len(new), table.shape[1])
    # A table that starts at an offset still shares its storage with the queries, so it cannot grow there.
    if table.storage_offset() or table.untyped_storage().nbytes() < table.nbytes + new.nbytes:
        table = table.new_empty(2 * indices, width)[:old].copy_(table)
    table = table.as_strided((indices, width), (width, 1))
    table[old:] = new
    return table


@functools.cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` through torch.compile. The first dimension is dynamic, so one graph serves all batches."""
    from torch._dynamo.exc import BackendCompilerFailed

    graph = torch.compile(function, fullgraph=True)

    def call(*arguments: Any) -> Tensor:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if len(tensors[0]) < 2:  # torch would compile another graph for a size of 0 or 1
            return function(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return graph(*arguments)
        except BackendCompilerFailed as error:
            cause = " ".join(str(error.inner_exception).split())
            raise EventcapError(f"torch.compile failed: {cause:.200}. Leave out --compile.") from None

    return call
