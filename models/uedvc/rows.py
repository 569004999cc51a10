"""The layout of UEDVC's input, and the rule that gives its attention masks.

A *slot* is one position in the transformer: a word, an event or a masked frame. A *block* is the slots of one
caption, or of one sequence of events. A *row* is a video's frames and its blocks, which never attend to each
other, so one pass over the frames serves them all:

    frames | event, words, frame queries | event, words, frame queries | start, events, end
             a caption's block             another caption's             the event sequence's

A slot attends to the frames, to itself, and to each slot of its block whose `order` is at most its own
`horizon`. That one rule gives all the attention masks:

                                  order     horizon
    both ways (pretraining)       0        0
    left to right, at position p  p        p
    a [MASK] beside position p    UNSEEN   p - 1
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from eventcap.core.tensors import Array, Bundle, Tensors
from eventcap.datasets.frames import Features, Span, in_float32
from eventcap.datasets.sampling.examples import Timeline
from eventcap.models.uedvc.plan import Plan
from eventcap.training.task import RowLabels

UNSEEN = 2**30  # an order beyond every horizon, for a slot that no other attends to
NO_TARGET = -1
_ABSENT = -1  # the token of a padding slot


class EventToken(IntEnum):
    """What an event slot holds."""

    SPAN = 0
    START = 1
    END = 2
    MASK = 3


class Slot(NamedTuple):
    """One position of a block: what it shows to the network, and what the network must predict there."""

    token: int  # a word id or an EventToken; unused by a frame query
    position: int  # in the caption, in the event sequence, or among the frames
    order: int = 0
    horizon: int = 0
    target: int = NO_TARGET  # the token to predict here
    first: int = 0  # an EventToken.SPAN covers the frames from `first` up to, but not including, `last`
    last: int = 0
    target_first: int = 0  # the span to predict here, in the same form
    target_last: int = 0


@dataclass(frozen=True)
class Block:
    events: Sequence[Slot]
    words: Sequence[Slot] = ()
    queries: Sequence[Slot] = ()  # one for each hidden frame that the block has to restore


@dataclass(frozen=True)
class Row:
    features: Features  # (frames, width)
    captions: Sequence[Block] = ()
    events: Block | None = None
    hidden_frames: Sequence[int] = ()
    timeline: Timeline | None = None  # for the span scorer


@dataclass(frozen=True)
class Slots:
    """The slots of one modality in many blocks. Fields are (blocks, slots), and spans (blocks, slots, 2)."""

    token: Array
    position: Array
    order: Array
    horizon: Array
    target: Array
    span: Array
    target_span: Array

    @classmethod
    def stack(cls, runs: Sequence[Sequence[Slot]]) -> Self:
        lengths, fields = np.array([len(run) for run in runs]), len(Slot._fields)
        grid = np.empty((len(runs), lengths.max(), fields), dtype=np.int64)
        grid[:] = Slot(_ABSENT, 0, order=UNSEEN)
        values = np.fromiter(chain.from_iterable(chain.from_iterable(runs)), np.int64, lengths.sum() * fields)
        grid[np.arange(grid.shape[1]) < lengths[:, None]] = values.reshape(-1, fields)
        token, position, order, horizon, target = grid.transpose(2, 0, 1)[:5]
        return cls(token, position, order, horizon, target, grid[..., 5:7], grid[..., 7:9])

    @property
    def present(self) -> Array:
        return self.token != _ABSENT

    @property
    def asked(self) -> Array:
        """Which slots have a target."""
        return self.target != NO_TARGET


@dataclass(frozen=True)
class Blocks:
    row: Array  # (blocks,): the row that each block belongs to
    events: Slots
    words: Slots
    queries: Slots

    @classmethod
    def stack(cls, rows: Sequence[int], blocks: Sequence[Block]) -> Self:
        return cls(
            np.array(rows),
            Slots.stack([block.events for block in blocks]),
            Slots.stack([block.words for block in blocks]),
            Slots.stack([block.queries for block in blocks]),
        )


@dataclass(frozen=True)
class Timelines(Tensors):
    """The span scorer's input: the timelines of a batch, longest first."""

    row: Array  # (videos,): the row that each belongs to
    features: Tensor  # (videos, rows of features, width), in float16 if all came so
    lengths: Array  # (videos,)
    source_rows: Array  # (videos,)
    durations: Array  # (videos,)
    events: Array  # (videos, events, 2), padded with empty spans

    @classmethod
    def stack(cls, timelines: dict[int, Timeline]) -> Self:
        rows = sorted(timelines, key=lambda row: -len(timelines[row].features))
        ordered = [timelines[row] for row in rows]
        half = all(each.features.dtype == np.float16 for each in ordered)
        most = max(1, *(len(each.events) for each in ordered))
        events = [[*each.events, *repeat((0, 0), most - len(each.events))] for each in ordered]
        return cls(
            np.array(rows),
            _padded([each.features for each in ordered], np.float16 if half else np.float32),
            np.array([len(each.features) for each in ordered]),
            np.array([each.source_rows for each in ordered]),
            np.array([each.duration for each in ordered], dtype=np.float32),
            np.array(events, dtype=np.float32),
        )


@dataclass(frozen=True)
class Rows(Tensors):
    """A batch of rows. Only the features and the plan go to the device. The rest is the layout."""

    features: Tensor  # (rows, frames, width)
    present: Tensor  # (rows, frames): False for padding
    hidden: Tensor  # (rows, frames): the frames that MVFR masks
    captions: Blocks | None
    events: Blocks | None
    space: int = 0  # which of the network's input projections reads the features
    timelines: Timelines | None = None
    plan: Bundle[Plan] | None = None  # from `Planner.planned`
    labels: Sequence[RowLabels] = ()  # of each row, for a user's own losses

    @classmethod
    def stack(cls, rows: Sequence[Row], space: int = 0) -> Self:
        features = _padded([row.features for row in rows], np.float32)
        present = np.arange(features.shape[1]) < np.array([[len(row.features)] for row in rows])
        hidden = np.zeros_like(present)
        for number, row in enumerate(rows):
            if row.hidden_frames:
                hidden[number, list(row.hidden_frames)] = True

        def stack_blocks(blocks_of_row: list[Sequence[Block]]) -> Blocks | None:
            owners = [number for number, blocks in enumerate(blocks_of_row) for _ in blocks]
            return Blocks.stack(owners, [b for blocks in blocks_of_row for b in blocks]) if owners else None

        captions = stack_blocks([row.captions for row in rows])
        events = stack_blocks([[row.events] if row.events else [] for row in rows])
        timelines = {number: row.timeline for number, row in enumerate(rows) if row.timeline}
        frames = features, torch.from_numpy(present), torch.from_numpy(hidden)
        return cls(*frames, captions, events, space, Timelines.stack(timelines) if timelines else None)

    def _with_each(self, change: Callable[[Any], Any]) -> Self:
        timelines, plan = self.timelines and change(self.timelines), self.plan and change(self.plan)
        return replace(self, features=change(self.features), timelines=timelines, plan=plan)


def _padded(videos: Sequence[Features], dtype: type[np.floating]) -> Tensor:
    """The videos' features as (videos, longest, width), with zeros after each video's end."""
    padded = np.empty((len(videos), max(map(len, videos)), videos[0].shape[1]), dtype)
    for video, features in zip(padded, videos, strict=True):
        video[: len(features)] = features if features.dtype == dtype else in_float32(features)
        video[len(features) :] = 0
    return torch.from_numpy(padded)


def caption_event(number: int, span: Span) -> Slot:
    """The one event in a caption's block. The video's other events are hidden by leaving them out."""
    return Slot(EventToken.SPAN, number + 1, first=span[0], last=span[1])


def event_sequence(spans: Sequence[Span]) -> list[Slot]:
    """A video's events between the start and end markers."""
    events = [caption_event(number, span) for number, span in enumerate(spans)]
    return [Slot(EventToken.START, 0), *events, Slot(EventToken.END, len(spans) + 1)]


def masked(slot: Slot, shown: int) -> Slot:
    """The slot with the token `shown` in place of its content, which becomes its target."""
    return Slot(shown, slot.position, slot.order, slot.horizon, slot.token, 0, 0, slot.first, slot.last)


def left_to_right(slot: Slot) -> Slot:
    """The slot under a causal mask: it attends only to earlier positions."""
    return Slot(slot.token, slot.position, slot.position, slot.position, *slot[4:])


def mask_beside(slot: Slot, mask: int) -> Slot:
    """A [MASK] that predicts the slot from what precedes it, and that no other slot attends to."""
    return Slot(mask, slot.position, UNSEEN, slot.position - 1, slot.token, 0, 0, slot.first, slot.last)


def predicting(words: Sequence[int], following: Sequence[int], first: int = 0) -> list[Slot]:
    """Words under a causal mask, from the position `first` on. Each slot predicts the following word."""
    positions, no_spans = range(first, first + len(words)), [repeat(0)] * 4
    fields = zip(words, positions, positions, positions, following, *no_spans, strict=False)
    # Most slots are made here, and `tuple.__new__` takes a third of the time that calling `Slot` would.
    return list(map(tuple.__new__, repeat(Slot), fields))


def inside(spans: Tensor, frames: int) -> Tensor:
    """The paper's binary event vectors: (..., 2) to (..., frames)."""
    frame = torch.arange(frames, device=spans.device)
    return (spans[..., :1] <= frame) & (frame < spans[..., 1:])
