"""A pre-norm transformer encoder that skips padding, and can read keys and values computed earlier."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.errors import EventcapError
from eventcap.core.tensors import pick, send
from eventcap.models.uedvc.attention import Attention, AttentionMask, KVCache, appended, with_new_slots
from eventcap.models.uedvc.settings import ModelSettings


class _Layer(nn.Module):
    """A transformer layer, split around its attention. States are packed without padding: (slots, width)."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads, self.dropout = settings.heads, settings.dropout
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
        weights, biases = self.query_key_value.weight.split(sizes), self.query_key_value.bias.split(sizes)
        askers = normed if asking is None else normed.index_select(0, asking)
        return F.linear(askers, weights[0], biases[0]), F.linear(normed, weights[1], biases[1])

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention: its output projection, the feed-forward network and the residuals."""
        rate = self.dropout if self.training else 0
        states = add_with_dropout(states, self.attention_out(attended), rate)
        return add_with_dropout(states, self.feedforward(states), rate)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(layers))
        self.compiles = False

    def forward(
        self,
        grid: Tensor,
        mask: AttentionMask,
        cache: KVCache | None = None,
        *,
        wanted: Tensor | None = None,
        frame_bias: Tensor | None = None,
    ) -> tuple[Tensor, KVCache]:
        """Encode `grid`, (blocks, slots, width), whose slots also attend to those in `cache`.

        The last layer works only on the `wanted` slots, and the others come back as zeros.
        `frame_bias`, (blocks, heads, frames), is added to the attention logits of the frames.
        """
        keys = with_new_slots(cache, mask)
        after = replace(cache, tables=[], own=keys) if cache else KVCache([], keys)
        finish: Callable[..., Tensor] = (
            compiled(_Layer.finish) if self.compiles and self.training else _Layer.finish
        )
        states = grid.flatten(0, 1) if mask.present.all() else pick(grid, mask.present)
        asking, attention = mask.present, None
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            among = None
            if depth == len(self.layers) - 1 and wanted is not None and not wanted.equal(asking):
                among = send(wanted[asking].nonzero()[:, 0], grid.device)
                asking, attention = wanted, None
            queries, table = layer.project(states, among)
            after.tables.append(appended(cache.tables[depth], table) if cache else table)
            states = states if among is None else states.index_select(0, among)
            if len(states):
                attention = attention or Attention(mask, asking, after, frame_bias, grid.device)
                states = finish(layer, states, attention(queries, after.tables[-1], layer.heads))
        return _padded(states, asking), after


def add_with_dropout(states: Tensor, branch: Tensor, rate: float) -> Tensor:
    """`states + dropout(branch)`. torch's dropout is slow on a CPU, so there NumPy draws 16 bits a value."""
    if not (rate and branch.is_cpu) or torch.compiler.is_compiling():
        return states + F.dropout(branch, rate)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(branch.numel() // 4).view(np.uint16)  # the width is a multiple of 4
    kept = torch.from_numpy(draws >= int(rate * 2**16)).view(branch.shape)
    return torch.addcmul(states, branch, kept.view(torch.uint8), value=1 / (1 - rate))


def _padded(states: Tensor, chosen: Tensor) -> Tensor:
    """Unpack states to (blocks, slots, width), with zeros where `chosen` is False."""
    if len(states) < chosen.numel():
        places = send(chosen.flatten().nonzero()[:, 0], states.device)
        states = states.new_zeros(chosen.numel(), states.shape[1]).index_copy_(0, places, states)
    return states.unflatten(0, chosen.shape)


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
