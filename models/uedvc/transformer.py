"""A pre-norm transformer encoder that skips padding, and can read keys and values computed earlier."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from eventcap.core.errors import EventcapError
from eventcap.core.tensors import take
from eventcap.models.uedvc.plan import EVERYONE, AttentionPlan, EncoderPlan, LaneGroup
from eventcap.models.uedvc.settings import ModelSettings

Tables = list[Tensor]  # for each layer, the keys and values of the slots read so far: (slots, 2 × width)

_BLOCKED = -1e4  # this logit gets a weight of exactly 0 from the softmax, yet is finite in float16
# Under `event_focus`, half the heads add this to the attention logit of each frame outside the event.
OUTSIDE_EVENT = -6.0
# cuDNN's kernel is left out, because it makes a new plan for each shape and our shapes keep changing.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


class Attention:
    """One pass's attention, in the lanes that lanes.py planned. An encoder's layers share its masks."""

    def __init__(self, plan: AttentionPlan, heads: int) -> None:
        self._plan, self._heads = plan, heads
        self._biases: list[Tensor | None] = []

    def __call__(self, queries: Tensor, table: Tensor) -> Tensor:
        """The output of each packed query, (slots, width), from one layer's `table` of keys and values."""
        plan, heads = self._plan, self._heads
        if queries.is_cpu and queries.requires_grad:
            # A CPU's fused attention trains two to three times as fast in float32 as in bf16.
            queries, table = queries.float(), table.float()
        self._biases = self._biases or [_bias(group, heads, queries.dtype) for group in plan.groups]
        asked = _split(take(queries, plan.queries), [group.lanes * group.slots for group in plan.groups])
        read = _split(take(table, plan.keys), [group.lanes * group.keys for group in plan.groups])
        outputs = []
        for group, bias, some_queries, some_table in zip(plan.groups, self._biases, asked, read, strict=True):
            keys, values = some_table.view(group.lanes, group.keys, 2, heads, -1).unbind(2)
            lanes = some_queries.view(group.lanes, group.slots, heads, -1)
            attended = _attend(lanes.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), bias)
            outputs.append(attended.transpose(1, 2).reshape(some_queries.shape))
        return take(torch.cat(outputs) if len(outputs) > 1 else outputs[0], plan.outputs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Fused attention in the precision of its inputs, whatever autocast would choose."""
    with sdpa_kernel(_KERNELS) if queries.is_cuda else torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)


def _bias(group: LaneGroup, heads: int, dtype: torch.dtype) -> Tensor | None:
    """A group's attention mask, as a bias on the logits: (lanes, 1 or heads, slots, keys).

    It is large, so it is computed on the device and not sent there.
    """
    if group.query_facts is None or group.key_facts is None:
        return None
    block, horizon, itself, *focus = group.query_facts[:, :, None, :, None]
    owner, order, place = group.key_facts[:, :, None, None, :]
    sees = ((owner == block) | (owner == EVERYONE)) & (order <= horizon) | (place == itself)
    bias = torch.full_like(sees, _BLOCKED, dtype=dtype).masked_fill_(sees, 0)
    if not focus:
        return bias
    (first, last, frames), frame = focus, torch.arange(group.keys, dtype=owner.dtype, device=owner.device)
    focused = bias.add((frame < first) | (last <= frame) & (frame < frames), alpha=OUTSIDE_EVENT)
    return torch.cat([focused.expand(-1, heads - heads // 2, -1, -1), bias.expand(-1, heads // 2, -1, -1)], 1)


def _split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """`tensor.split`, but a single part is left alone, since the backward pass of any split makes a copy."""
    return tensor.split(sizes) if len(sizes) > 1 else (tensor,)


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
