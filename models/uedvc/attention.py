"""Attention over packed slots, arranged so that little of the work is padding. rows.py defines the terms.

A layer keeps the keys and values of all slots in one table, without padding. For attention, the blocks that
read the same video are put end to end in a *lane*, so that they share one copy of its frames' keys. Lanes of
similar length are padded into a *group*, and each group is one call of fused attention.

The CPU plans all this from the batch's layout, once for all layers, and so never waits for the GPU.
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

_BLOCKED = -1e4  # this logit gets a weight of exactly 0 from the softmax, yet is finite in float16
_LANE_SLOTS = 64  # longer lanes copy the frames less often, but waste more work on masked pairs of slots
# On a CPU, a lane starts a new group if it is at most _SHORTER times as long as the current group's longest,
# and that saves _SLOTS_WORTH_A_CALL slots of padding. On a GPU, another call costs more than any padding.
_SHORTER, _SLOTS_WORTH_A_CALL = 0.7, 128
_NOWHERE = -1  # the table index of a padding slot
_PADDING = -2  # a table index that no query has, for keys that must not count as a query's own
_EVERYONE = -3  # the block number of shared frames, which all blocks of their row may read
# cuDNN's kernel is left out, because it makes a new plan for each shape and our shapes keep changing.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionMask:
    """Which slots attend to which, by the rule in rows.py. Each field is (blocks, slots), on the CPU."""

    present: Tensor
    order: Tensor
    horizon: Tensor
    sees_itself: Tensor

    @classmethod
    def of_frames(cls, present: Tensor) -> Self:
        """The mask under which every frame of a video attends to every other."""
        zeros = torch.zeros_like(present, dtype=torch.long)
        return cls(present, zeros, zeros, present)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """The mask of blocks whose slots are those of `parts`, one part after another."""
        columns = zip(*((p.present, p.order, p.horizon, p.sees_itself) for p in parts), strict=True)
        return cls(*(torch.cat(column, dim=1) for column in columns))


class Keys(NamedTuple):
    """Where each block finds its slots' keys and values. Each field is (blocks, slots)."""

    place: Array  # the index in a layer's table of keys and values, or _NOWHERE for padding
    order: Array


@dataclass(frozen=True)
class KVCache:
    """The keys and values of the slots read so far.

    Blocks hold only indices into the tables, so dropping or repeating a beam copies no tensor. Decoding
    appends to the tables in place, so each step's cache may be continued only once.
    """

    tables: list[Tensor]  # for each layer, (slots, 2 × width)
    own: Keys  # each block's own slots
    frames: Keys | None = None  # the shared frames, as (rows, frames)
    row: Array | None = None  # (blocks,): the row whose frames each block reads

    def shared_by(self, rows: Tensor) -> "KVCache":
        """Turn a cache of encoded frames into one for new, empty blocks. Block i reads row `rows[i]`."""
        nothing = np.empty((len(rows), 0), dtype=np.int64)
        return KVCache(self.tables, Keys(nothing, nothing), self.own, rows.numpy())

    def carry_on(self, blocks: Tensor) -> "KVCache":
        """The cache for the next decoding step: the given blocks, without a [MASK] that has been filled."""
        kept, seen = blocks.numpy(), (self.own.order != UNSEEN).any(axis=0)
        own = Keys(self.own.place[kept][:, seen], self.own.order[kept][:, seen])
        return KVCache(self.tables, own, self.frames, None if self.row is None else self.row[kept])


def appended(table: Tensor, new: Tensor) -> Tensor:
    """`table` followed by `new`. In decoding, its storage doubles when full, to save a copy a word."""
    if torch.is_grad_enabled():
        return torch.cat([table, new])
    old, (indices, width) = len(table), (len(table) + len(new), table.shape[1])
    if table.untyped_storage().nbytes() < table.nbytes + new.nbytes:
        table = table.new_empty(2 * indices, width)[:old].copy_(table)
    table = table.as_strided((indices, width), (width, 1))
    table[old:] = new
    return table


def with_new_slots(cache: KVCache | None, mask: AttentionMask) -> Keys:
    """Each block's keys, once the slots of `mask` have been appended to the tables."""
    present = mask.present.numpy()
    first = len(cache.tables[0]) if cache else 0
    new = Keys(
        np.where(present, first + present.cumsum().reshape(present.shape) - 1, _NOWHERE), mask.order.numpy()
    )
    return Keys(*map(np.hstack, zip(cache.own, new, strict=True))) if cache else new


class _Group(NamedTuple):
    queries: Array  # (lanes, slots): indices into the packed queries
    keys: Array  # (lanes, keys): indices into the table of keys and values
    bias: Tensor | None  # (lanes, 1 or heads, slots, keys), added to the logits; None if nothing is masked


class Attention:
    """A plan for attention from some slots to the keys in a KV cache. Every layer calls the same plan."""

    def __init__(
        self,
        mask: AttentionMask,
        asking: Tensor,
        cache: KVCache,
        frame_bias: Tensor | None,
        device: torch.device,
    ) -> None:
        """`asking`, (blocks, slots), is True for the slots that need an output.

        `frame_bias`, (blocks, heads, frames), is added to the logits of each block's first keys, its frames.
        """
        self._cache, self._frame_bias, self._device = cache, frame_bias, device
        asks, own = asking.numpy(), cache.own
        itself = np.where(mask.sees_itself.numpy(), own.place[:, -asks.shape[1] :], _NOWHERE)
        readable = (own.place != _NOWHERE) & asks.any(axis=1, keepdims=True)
        # Each query has a column (block, horizon, table index), and each key a column (block, order, index).
        self._queries = np.stack([asks.nonzero()[0], mask.horizon.numpy()[asks], itself[asks]])
        self._keys = np.stack([readable.nonzero()[0], own.order[readable], own.place[readable]])

        lanes = _lanes(asks.sum(axis=1), cache.row)
        query_spans, key_spans = (np.searchsorted(each[0], lanes) for each in (self._queries, self._keys))
        self._groups, outputs, done = [], np.empty(asks.sum(), dtype=np.int64), 0
        for chosen in _groups(np.diff(query_spans)[:, 0], device):
            queries, real = _padded(query_spans[chosen])
            self._groups.append(self._group(lanes[chosen, 0], queries, *_padded(key_spans[chosen])))
            outputs[queries[real]] = done + np.flatnonzero(real)
            done += real.size
        self._select_queries = _Select(np.concatenate([g.queries.ravel() for g in self._groups]), device)
        self._select_keys = _Select(np.concatenate([g.keys.ravel() for g in self._groups]), device)
        self._select_outputs = _Select(outputs, device)

    def __call__(self, queries: Tensor, table: Tensor, heads: int) -> Tensor:
        """The attention output of each packed query, (asking slots, width), from one layer's `table`."""
        asked = _split(self._select_queries(queries), [group.queries.size for group in self._groups])
        read = _split(self._select_keys(table), [group.keys.size for group in self._groups])
        outputs = []
        for group, some_queries, some_table in zip(self._groups, asked, read, strict=True):
            keys, values = some_table.view(*group.keys.shape, 2, heads, -1).unbind(2)
            lanes = some_queries.view(*group.queries.shape, heads, -1)
            q, k, v = (part.transpose(1, 2) for part in (lanes, keys, values))
            bias = None if group.bias is None else group.bias.to(queries.dtype)
            with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
                attended = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
            outputs.append(attended.transpose(1, 2).reshape(some_queries.shape))
        return self._select_outputs(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def _group(self, first_blocks: Array, queries: Array, own: Array, real: Array) -> _Group:
        """Put the shared frames before each lane's `own` keys, of which only the `real` are not padding."""
        askers, (owner, order, place) = self._queries[:, queries], self._keys[:, own]
        keys = np.stack([owner, np.where(real, order, UNSEEN), np.where(real, place, _PADDING)])
        if (frames := self._cache.frames) is not None and self._cache.row is not None:
            shared = frames.place[self._cache.row[first_blocks]]
            orders = np.where(shared == _NOWHERE, UNSEEN, 0)
            keys = np.dstack([np.stack(np.broadcast_arrays(_EVERYONE, orders, _PADDING)), keys])
            place = np.hstack([shared.clip(min=0), place])
        one_block_a_lane = (askers[0] == askers[0, :, :1]).all()
        if one_block_a_lane and keys[1].max() <= askers[1].min() and self._frame_bias is None:
            return _Group(queries, place, None)
        return _Group(queries, place, self._bias(send(askers, self._device), send(keys, self._device)))

    def _bias(self, askers: Tensor, keys: Tensor) -> Tensor:
        """A group's attention mask, as a bias on the logits. It is large, so it is computed on the device."""
        (block, horizon, itself), (owner, order, place) = askers[..., None], keys[:, :, None]
        sees = ((owner == block) | (owner == _EVERYONE)) & (order <= horizon) | (place == itself)
        bias = torch.where(sees, 0.0, _BLOCKED)[:, None]
        if self._frame_bias is None:
            return bias
        frame_bias = F.pad(self._frame_bias, (0, keys.shape[2] - self._frame_bias.shape[2]))
        return frame_bias[block[..., 0]].transpose(1, 2).add_(bias)


class _Select:
    """Selects fixed indices of a tensor's first dimension. Selecting all, in order, copies nothing."""

    def __init__(self, indices: Array, device: torch.device) -> None:
        self._indices, self._in_order = (
            send(indices, device),
            np.array_equal(indices, np.arange(len(indices))),
        )

    def __call__(self, source: Tensor) -> Tensor:
        if self._in_order and len(source) == len(self._indices):
            return source
        return source.index_select(0, self._indices)


def _lanes(slots: Array, rows: Array | None) -> Array:
    """Each lane's range of blocks, (lanes, 2), from each block's number of queries and its row.

    Without shared frames `rows` is None, and each block gets a lane of its own.
    """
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
    """The lanes in each group, from the lanes' lengths."""
    order = np.argsort(-lengths, kind="stable")
    cuts, longest = [], lengths[order[0]]
    for place, length in enumerate(lengths[order].tolist() if device.type == "cpu" else []):
        if length <= _SHORTER * longest and (longest - length) * (len(order) - place) >= _SLOTS_WORTH_A_CALL:
            cuts.append(place)
            longest = length
    return np.split(order, cuts)


def _padded(spans: Array) -> tuple[Array, Array]:
    """Expand (lanes, 2) ranges to (lanes, longest) indices, and a mask that is False for the padding."""
    numbers = spans[:, :1] + np.arange(np.diff(spans).max())
    return np.minimum(numbers, spans[:, 1:] - 1), numbers < spans[:, 1:]


def _split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """`tensor.split`, but a single part is left alone, since the backward pass of any split makes a copy."""
    return tensor.split(sizes) if len(sizes) > 1 else (tensor,)
