"""Attention over packed slots: who sees whom, and how the work is laid out so that little is padding.

Blocks that read one video's frames stand side by side in a *lane*, which fetches those frames once. Lanes of
like length form a *group*, and a group is one call of fused attention. The host plans all of it from the
layout alone, once for all layers, so it never waits for the device.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eventcap.core.tensors import send
from eventcap.models.uedvc.rows import UNSEEN

Array = NDArray[Any]

_BLOCKED = -1e4  # a weight of exactly 0 after the softmax, and still finite in float16
_LANE_SLOTS = 64  # longer lanes fetch frames less often, but hold more slots that cannot see each other
_SHORTER = 0.7  # a lane of this share of a group's length may start the next group,
_SLOTS_WORTH_A_CALL = 128  # if that saves so much padding. On a GPU a call costs more than any padding.
_NOWHERE = -1  # the place of a slot that is absent
_PADDING = -2  # the place of a key that is no slot's own
_EVERYONE = -3  # the block of shared frames
# Not cuDNN's kernel, which makes a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionMask:
    """Who takes part and who sees whom, as rows.py describes. Each field is (blocks, slots), on the host."""

    present: Tensor
    order: Tensor
    horizon: Tensor
    sees_itself: Tensor

    @classmethod
    def of_frames(cls, present: Tensor) -> Self:
        zeros = torch.zeros_like(present, dtype=torch.long)
        return cls(present, zeros, zeros, present)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        columns = zip(*((p.present, p.order, p.horizon, p.sees_itself) for p in parts), strict=True)
        return cls(*(torch.cat(column, dim=1) for column in columns))


class Keys(NamedTuple):
    """Slots that can be read. Each field is (blocks, slots)."""

    place: Array  # in a layer's table of keys and values, or _NOWHERE for padding
    order: Array


@dataclass(frozen=True)
class KVCache:
    """The keys and values of the slots read so far. Blocks point into the tables, so choosing is free.

    Decoding appends to the tables in place, so it may go on from a step's memory only once.
    """

    tables: list[Tensor]  # for each layer, (slots, 2 × width)
    own: Keys
    frames: Keys | None = None  # of rows, not of blocks
    row: Array | None = None  # (blocks,): whose frames each reads

    def shared_by(self, rows: Tensor) -> "KVCache":
        """The memory of frames, for new blocks that read those of `rows`."""
        nothing = np.empty((len(rows), 0), dtype=np.int64)
        return KVCache(self.tables, Keys(nothing, nothing), self.own, rows.numpy())

    def carry_on(self, blocks: Tensor) -> "KVCache":
        """Keep the given blocks, and forget their last slot."""
        kept = blocks.numpy()
        own = Keys(self.own.place[kept, :-1], self.own.order[kept, :-1])
        return KVCache(self.tables, own, self.frames, None if self.row is None else self.row[kept])


def appended(table: Tensor, new: Tensor) -> Tensor:
    """Without gradients, a table gets room to grow, or decoding would copy all of it for every word."""
    if torch.is_grad_enabled():
        return torch.cat([table, new])
    old, (lines, width) = len(table), (len(table) + len(new), table.shape[1])
    if table.untyped_storage().nbytes() < table.nbytes + new.nbytes:
        table = table.new_empty(2 * lines, width)[:old].copy_(table)
    table = table.as_strided((lines, width), (width, 1))
    table[old:] = new
    return table


def with_new_slots(memory: KVCache | None, sight: AttentionMask) -> Keys:
    """Each block's keys, once its present slots have been appended to the tables."""
    present = sight.present.numpy()
    first = len(memory.tables[0]) if memory else 0
    new = Keys(
        np.where(present, first + present.cumsum().reshape(present.shape) - 1, _NOWHERE), sight.order.numpy()
    )
    return Keys(*map(np.hstack, zip(memory.own, new, strict=True))) if memory else new


class _Group(NamedTuple):
    queries: Array  # (lanes, slots), among the packed ones
    keys: Array  # (lanes, keys), in the table
    bias: Tensor | None  # (lanes, 1 or heads, slots, keys)


class Attention:
    """The plan by which the `asking` slots, a mask of (blocks, slots), attend to the keys in `memory`."""

    def __init__(
        self,
        sight: AttentionMask,
        asking: Tensor,
        memory: KVCache,
        preference: Tensor | None,
        device: torch.device,
    ) -> None:
        """`preference`, (blocks, heads, frames), is added to the logits of each block's first keys."""
        self._memory, self._preference, self._device = memory, preference, device
        asks, own = asking.numpy(), memory.own
        itself = np.where(sight.sees_itself.numpy(), own.place[:, -asks.shape[1] :], _NOWHERE)
        readable = (own.place != _NOWHERE) & asks.any(axis=1, keepdims=True)
        # A column for each packed slot: its block, how far it sees or its order, and its own place.
        self._queries = np.stack([asks.nonzero()[0], sight.horizon.numpy()[asks], itself[asks]])
        self._keys = np.stack([readable.nonzero()[0], own.order[readable], own.place[readable]])

        lanes = _lanes(asks.sum(axis=1), memory.row)
        query_spans, key_spans = (np.searchsorted(each[0], lanes) for each in (self._queries, self._keys))
        self._groups, answers, done = [], np.empty(asks.sum(), dtype=np.int64), 0
        for chosen in _groups(np.diff(query_spans)[:, 0], device):
            queries, real = _padded(query_spans[chosen])
            self._groups.append(self._group(lanes[chosen, 0], queries, *_padded(key_spans[chosen])))
            answers[queries[real]] = done + np.flatnonzero(real)
            done += real.size
        self._fetch_queries = _Fetch(np.concatenate([g.queries.ravel() for g in self._groups]), device)
        self._fetch_keys = _Fetch(np.concatenate([g.keys.ravel() for g in self._groups]), device)
        self._fetch_answers = _Fetch(answers, device)

    def __call__(self, queries: Tensor, table: Tensor, heads: int) -> Tensor:
        """(asking slots, width) to the same."""
        asked = _split(self._fetch_queries(queries), [group.queries.size for group in self._groups])
        read = _split(self._fetch_keys(table), [group.keys.size for group in self._groups])
        answers = []
        for group, some_queries, some_table in zip(self._groups, asked, read, strict=True):
            keys, values = some_table.view(*group.keys.shape, 2, heads, -1).unbind(2)
            lanes = some_queries.view(*group.queries.shape, heads, -1)
            q, k, v = (part.transpose(1, 2) for part in (lanes, keys, values))
            bias = None if group.bias is None else group.bias.to(queries.dtype)
            with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
                attended = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
            answers.append(attended.transpose(1, 2).reshape(some_queries.shape))
        return self._fetch_answers(torch.cat(answers) if len(answers) > 1 else answers[0])

    def _group(self, first_blocks: Array, queries: Array, own: Array, real: Array) -> _Group:
        askers, (owner, order, place) = self._queries[:, queries], self._keys[:, own]
        keys = np.stack([owner, np.where(real, order, UNSEEN), np.where(real, place, _PADDING)])
        if (frames := self._memory.frames) is not None and self._memory.row is not None:
            shared = frames.place[self._memory.row[first_blocks]]
            orders = np.where(shared == _NOWHERE, UNSEEN, 0)
            keys = np.dstack([np.stack(np.broadcast_arrays(_EVERYONE, orders, _PADDING)), keys])
            place = np.hstack([shared.clip(min=0), place])
        one_block_a_lane = (askers[0] == askers[0, :, :1]).all()
        if one_block_a_lane and keys[1].max() <= askers[1].min() and self._preference is None:
            return _Group(queries, place, None)
        return _Group(queries, place, self._bias(send(askers, self._device), send(keys, self._device)))

    def _bias(self, askers: Tensor, keys: Tensor) -> Tensor:
        """It is large, and so is made on the device."""
        (block, horizon, itself), (owner, order, place) = askers[..., None], keys[:, :, None]
        sees = ((owner == block) | (owner == _EVERYONE)) & (order <= horizon) | (place == itself)
        bias = torch.where(sees, 0.0, _BLOCKED)[:, None]
        if self._preference is None:
            return bias
        preference = F.pad(self._preference, (0, keys.shape[2] - self._preference.shape[2]))
        return preference[block[..., 0]].transpose(1, 2).add_(bias)


class _Fetch:
    """Chosen lines of a tensor. Where that is all in order, as for whole videos, it copies nothing."""

    def __init__(self, lines: Array, device: torch.device) -> None:
        self._lines, self._in_order = send(lines, device), np.array_equal(lines, np.arange(len(lines)))

    def __call__(self, source: Tensor) -> Tensor:
        if self._in_order and len(source) == len(self._lines):
            return source
        return source.index_select(0, self._lines)


def _lanes(slots: Array, rows: Array | None) -> Array:
    """(lanes, 2): each one's first block, and the one after its last. Without frames to share, it has one."""
    lanes: list[list[int]] = []
    row_before, filled = None, 0
    for block, count in enumerate(slots.tolist()):
        row = block if rows is None else rows[block]
        if count and row == row_before and filled + count <= _LANE_SLOTS:
            lanes[-1][1], filled = block + 1, filled + count
        elif count:
            lanes.append([block, block + 1])
            row_before, filled = row, count
    return np.array(lanes)


def _groups(lengths: Array, device: torch.device) -> list[Array]:
    order = np.argsort(-lengths, kind="stable")
    cuts, longest = [], lengths[order[0]]
    for place, length in enumerate(lengths[order].tolist() if device.type == "cpu" else []):
        if length <= _SHORTER * longest and (longest - length) * (len(order) - place) >= _SLOTS_WORTH_A_CALL:
            cuts.append(place)
            longest = length
    return np.split(order, cuts)


def _padded(spans: Array) -> tuple[Array, Array]:
    """Each span's numbers in a line, padded with its last, and which of them are real."""
    numbers = spans[:, :1] + np.arange(np.diff(spans).max())
    return np.minimum(numbers, spans[:, 1:] - 1), numbers < spans[:, 1:]


def _split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """The gradient of a split is a copy, even of a split into one."""
    return tensor.split(sizes) if len(sizes) > 1 else (tensor,)
