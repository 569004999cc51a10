"""Planning an encoder's attention, so that little of the work is padding. rows.py defines the terms.

A layer keeps the keys and values of all slots in one table, without padding. For attention, the blocks that
read the same video are put end to end in a *lane*, so that they share one copy of its frames' keys. Lanes of
similar length are padded into a *group*, and each group is one call of attention.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from eventcap.core.tensors import Array
from eventcap.models.uedvc.plan import EVERYONE, AttentionPlan, EncoderPlan, LaneGroup, Selection
from eventcap.models.uedvc.rows import UNSEEN

_LANE_SLOTS = 64  # longer lanes copy the frames less often, but waste more work on masked pairs of slots
# On a CPU, a lane starts a new group if it is at most _SHORTER times as long as the current group's longest,
# and that saves _SLOTS_WORTH_A_CALL slots of padding. On a GPU, another call costs more than any padding.
_SHORTER, _SLOTS_WORTH_A_CALL = 0.7, 128
_FEW_WANTED = 0.75  # below this share of wanted slots, it pays to plan the last layer's attention apart
_SMALLEST_STEP = 32  # the least distance between two rounded sizes
_NOWHERE = -1  # the table index of a padding slot
_PADDING = -2  # a table index that no query has, for keys that must not count as a query's own


@dataclass(frozen=True)
class Packing:
    """How to pack slots for a device."""

    on_cpu: bool
    # In half precision a CPU builds a kernel for each new shape. So packed sizes are rounded up to a few,
    # with copies of the first slot whose outputs nothing reads.
    rounded: bool = False

    def size(self, slots: int) -> int:
        """The packed size of so many slots. Rounding leaves 16 sizes between two powers of 2."""
        step = max(_SMALLEST_STEP, 2 ** slots.bit_length() // 32) if self.rounded else 1
        return -(-slots // step) * step

    def fill(self, values: Array, filler: int = 0) -> Array:
        """One value for each slot, extended to the packed size."""
        missing = self.size(len(values)) - len(values)
        return np.concatenate([values, np.full(missing, filler)]) if missing else values

    def select(self, indices: Array, available: int) -> Selection:
        """The selection that packs the given indices of a tensor of length `available`."""
        if self.size(len(indices)) == available and _in_order(indices):
            return None
        return torch.from_numpy(self.fill(indices))


class AttentionMask(NamedTuple):
    """Which slots attend to which, by the rule in rows.py. Each field is (blocks, slots)."""

    present: Array
    order: Array
    horizon: Array
    sees_itself: Array

    @classmethod
    def of_frames(cls, present: Array) -> Self:
        """The mask under which every frame of a video attends to every other."""
        zeros = np.zeros(present.shape, dtype=np.int64)
        return cls(present, zeros, zeros, present)


@dataclass(frozen=True)
class CacheIndex:
    """Where each block finds its keys and values in the tables of a KV cache.

    Blocks hold only indices, so dropping or repeating a beam copies no tensor.
    """

    size: int  # of each layer's table
    place: Array  # (blocks, slots): the table index of each of the block's own slots, or _NOWHERE
    order: Array  # (blocks, slots)
    frames: Array | None = None  # (rows, frames): the table index of each shared frame, or _NOWHERE
    row: Array | None = None  # (blocks,): the row whose frames each block reads

    @classmethod
    def empty(cls, blocks: int) -> Self:
        nothing = np.empty((blocks, 0), dtype=np.int64)
        return cls(0, nothing, nothing)

    def shared_by(self, rows: Array) -> Self:
        """Turn the index of encoded frames into one for new, empty blocks. Block i reads row `rows[i]`."""
        return replace(self.empty(len(rows)), size=self.size, frames=self.place, row=rows)

    def extended(self, mask: AttentionMask, packing: Packing) -> Self:
        """The index once the slots of `mask` have been appended to the tables."""
        return replace(
            self,
            size=self.size + packing.size(int(mask.present.sum())),
            place=np.concatenate([self.place, places(mask.present, first=self.size)], axis=1),
            order=np.concatenate([self.order, mask.order], axis=1),
        )

    def reordered(self, blocks: Array) -> Self:
        """The index for the next decoding step: the given blocks, without a [MASK] that has been filled."""
        seen = (self.order != UNSEEN).any(axis=0)
        row = None if self.row is None else self.row[blocks]
        return replace(self, place=self.place[blocks][:, seen], order=self.order[blocks][:, seen], row=row)


def places(chosen: Array, first: int = 0) -> Array:
    """Number the chosen slots of a grid in their packed order. The others get -1."""
    return np.where(chosen, chosen.cumsum().reshape(chosen.shape) + (first - 1), _NOWHERE)


def plan_encoder(
    mask: AttentionMask,
    index: CacheIndex,
    packing: Packing,
    wanted: Array | None = None,
    focus: Array | None = None,
) -> EncoderPlan:
    """Plan the encoding of the slots of `mask`, which `index` already includes.

    `wanted`, (blocks, slots), is True for the slots whose last states are needed. `focus`, (3, blocks), gives
    the first and last frame of each block's event, and its video's number of frames.
    """
    attention = plan_attention(mask, mask.present, index, packing, focus)
    if wanted is None:
        return EncoderPlan(attention)
    among, slots = np.flatnonzero(wanted[mask.present]), int(mask.present.sum())
    if len(among) >= _FEW_WANTED * slots:
        return EncoderPlan(attention, packing.select(among, packing.size(slots)))
    for_wanted = plan_attention(mask, wanted, index, packing, focus)
    return EncoderPlan(attention, torch.from_numpy(packing.fill(among)), for_wanted)


def plan_attention(
    mask: AttentionMask, asking: Array, index: CacheIndex, packing: Packing, focus: Array | None = None
) -> AttentionPlan:
    """Plan attention from the slots where `asking`, (blocks, slots), is True to their keys in `index`."""
    counts = asking.sum(axis=1)
    if not counts.any():
        return AttentionPlan((), None, None, None)
    itself = np.where(mask.sees_itself, index.place[:, -asking.shape[1] :], _NOWHERE)
    readable = (index.place != _NOWHERE) & (counts > 0)[:, None]
    # Each query and each key gets a column of the facts that `LaneGroup` lists.
    block = asking.nonzero()[0]
    focused = () if focus is None else focus[:, block]
    queries = np.array([block, mask.horizon[asking], itself[asking], *focused], dtype=np.int32)
    keys = np.array([readable.nonzero()[0], index.order[readable], index.place[readable]], dtype=np.int32)

    lanes = _lanes(counts, index.row)
    query_spans, key_spans = queries[0].searchsorted(lanes), keys[0].searchsorted(lanes)
    groups, laid_out, read, outputs, done = [], [], [], np.empty(len(block), dtype=np.int64), 0
    for chosen in _groups(query_spans[:, 1] - query_spans[:, 0], packing.on_cpu):
        numbers, real = _padded(query_spans[chosen])
        key_facts, table_indices = _lane_keys(keys, key_spans[chosen], index, lanes[chosen, 0])
        groups.append(_group(queries.take(numbers, axis=1), key_facts))
        laid_out.append(numbers.ravel())
        read.append(table_indices.ravel())
        outputs[numbers[real]] = done + np.flatnonzero(real)
        done += real.size
    return AttentionPlan(
        tuple(groups),
        exactly(np.concatenate(laid_out), packing.size(len(block))),
        exactly(np.concatenate(read), index.size),
        packing.select(outputs, done),
    )


def exactly(indices: Array, available: int) -> Tensor | None:
    """The selection of just these indices of a tensor of length `available`, without rounding."""
    return None if len(indices) == available and _in_order(indices) else torch.from_numpy(indices)


def _in_order(indices: Array) -> bool:
    return bool((indices == np.arange(len(indices))).all())


def _lanes(slots: Array, rows: Array | None) -> Array:
    """Each lane's range of blocks, (lanes, 2), from each block's number of queries and its row.

    Without shared frames `rows` is None, and each block gets a lane of its own.
    """
    if rows is None:
        return np.flatnonzero(slots)[:, None] + np.arange(2)
    lanes: list[list[int]] = []
    row_before, filled = None, 0
    for block, (count, row) in enumerate(zip(slots.tolist(), rows.tolist(), strict=True)):
        if count and row == row_before and filled + count <= _LANE_SLOTS:
            lanes[-1][1], filled = block + 1, filled + count
        elif count:
            lanes.append([block, block + 1])
            row_before, filled = row, count
    return np.array(lanes)


def _groups(lengths: Array, on_cpu: bool) -> list[Array]:
    """The lanes in each group, from the lanes' lengths."""
    if not on_cpu:
        return [np.arange(len(lengths))]
    order = np.argsort(-lengths, kind="stable")
    cuts, longest = [], int(lengths[order[0]])
    for place, length in enumerate(lengths[order].tolist()):
        if length <= _SHORTER * longest and (longest - length) * (len(order) - place) >= _SLOTS_WORTH_A_CALL:
            cuts.append(place)
            longest = length
    return np.split(order, cuts)


def _padded(spans: Array) -> tuple[Array, Array]:
    """Expand (lanes, 2) ranges to (lanes, longest) indices, and a mask that is False for the padding."""
    numbers = spans[:, :1] + np.arange((spans[:, 1] - spans[:, 0]).max())
    return np.minimum(numbers, spans[:, 1:] - 1), numbers < spans[:, 1:]


def _lane_keys(keys: Array, spans: Array, index: CacheIndex, first_blocks: Array) -> tuple[Array, Array]:
    """The facts and the table indices of some lanes' keys: any shared frames, and then the blocks' own."""
    numbers, real = _padded(spans)
    facts = keys.take(numbers, axis=1)
    table_indices = facts[2].astype(np.int64)
    facts[1][~real], facts[2][~real] = UNSEEN, _PADDING
    if index.frames is None or index.row is None:
        return facts, table_indices
    frames = index.frames[index.row[first_blocks]]
    shared = np.empty((3, *frames.shape), dtype=np.int32)
    shared[0], shared[1], shared[2] = EVERYONE, np.where(frames == _NOWHERE, UNSEEN, 0), _PADDING
    return np.dstack([shared, facts]), np.hstack([np.maximum(frames, 0), table_indices])


def _group(query_facts: Array, key_facts: Array) -> LaneGroup:
    (block, horizon, _, *focus), (_, order, _) = query_facts, key_facts
    sizes = block.shape[0], block.shape[1], order.shape[1]
    if not focus and order.max() <= horizon.min() and (block == block[:, :1]).all():
        return LaneGroup(*sizes, None, None)
    return LaneGroup(*sizes, torch.from_numpy(query_facts), torch.from_numpy(key_facts))
