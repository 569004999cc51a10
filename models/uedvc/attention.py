"""Attention over packed slots, in the lanes and groups that lanes.py has planned."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eventcap.core.tensors import take
from eventcap.models.uedvc.plan import EVERYONE, AttentionPlan, LaneGroup

_BLOCKED = -1e4  # this logit gets a weight of exactly 0 from the softmax, yet is finite in float16
# Under `event_focus`, half the heads add this to the attention logit of each frame outside the event.
OUTSIDE_EVENT = -6.0
# cuDNN's kernel is left out, because it makes a new plan for each shape and our shapes keep changing.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention:
    """The attention of one pass through an encoder. Its layers share the attention masks."""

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
