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

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eventcap.core.tensors import Tensors, send
from eventcap.datasets.frames import Features, Span
from eventcap.datasets.sampling.examples import Timeline

UNSEEN = 2**30  # an order beyond every horizon, for a slot that no other attends to
NO_TARGET = -1
_ABSENT = -1  # the token of a padding slot
_VIDEOS_A_GROUP = 8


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
class Slots(Tensors):
    """The slots of one modality in many blocks. Fields are (blocks, slots), and spans (blocks, slots, 2)."""

    token: Tensor
    position: Tensor
    order: Tensor
    horizon: Tensor
    target: Tensor
    span: Tensor
    target_span: Tensor

    @classmethod
    def stack(cls, runs: Sequence[Sequence[Slot]]) -> Self:
        lengths, fields = np.array([len(run) for run in runs]), len(Slot._fields)
        grid = np.empty((len(runs), lengths.max(), fields), dtype=np.int64)
        grid[:] = Slot(_ABSENT, 0, order=UNSEEN)
        values = np.fromiter(chain.from_iterable(chain.from_iterable(runs)), np.int64)
        grid[np.arange(grid.shape[1]) < lengths[:, None]] = values.reshape(-1, fields)
        table = torch.from_numpy(grid)
        token, position, order, horizon, target = table[..., :5].unbind(-1)
        return cls(token, position, order, horizon, target, table[..., 5:7], table[..., 7:9])

    @property
    def present(self) -> Tensor:
        return self.token != _ABSENT

    @property
    def asked(self) -> Tensor:
        """Which slots have a target."""
        return self.target != NO_TARGET


@dataclass(frozen=True)
class Blocks(Tensors):
    row: Tensor  # (blocks,): the row that each block belongs to
    events: Slots
    words: Slots
    queries: Slots

    @classmethod
    def stack(cls, rows: Sequence[int], blocks: Sequence[Block]) -> Self:
        return cls(
            torch.tensor(rows),
            Slots.stack([block.events for block in blocks]),
            Slots.stack([block.words for block in blocks]),
            Slots.stack([block.queries for block in blocks]),
        )


@dataclass(frozen=True)
class Timelines(Tensors):
    """The span scorer's input: the timelines of a batch, longest first."""

    row: Tensor  # (videos,): the row that each belongs to
    features: Tensor  # (videos, rows of features, width)
    lengths: Tensor  # (videos,)
    source_rows: Tensor  # (videos,)
    events: Tensor  # (videos, events, 2), padded with empty spans

    @classmethod
    def stack(cls, timelines: dict[int, Timeline]) -> Self:
        rows = sorted(timelines, key=lambda row: -len(timelines[row].features))
        ordered = [timelines[row] for row in rows]
        events = [torch.tensor([*each.events, (0, 0)], dtype=torch.float32) for each in ordered]
        return cls(
            torch.tensor(rows),
            pad_sequence([torch.from_numpy(each.features) for each in ordered], batch_first=True),
            torch.tensor([len(each.features) for each in ordered]),
            torch.tensor([each.source_rows for each in ordered]),
            pad_sequence(events, batch_first=True),
        )

    def groups(self) -> Iterator["Timelines"]:
        """On a CPU, a few videos of similar length at a time, which saves padding. A GPU takes them all."""
        size = _VIDEOS_A_GROUP if self.features.is_cpu else len(self.row)
        for first in range(0, len(self.row), size):
            part = slice(first, first + size)
            features = self.features[part, : int(self.lengths[first])]
            yield Timelines(
                self.row[part], features, self.lengths[part], self.source_rows[part], self.events[part]
            )


@dataclass(frozen=True)
class Rows(Tensors):
    """A batch of rows. Only the features go to the GPU: the CPU plans attention from the other fields."""

    features: Tensor  # (rows, frames, width)
    present: Tensor  # (rows, frames): False for padding
    hidden: Tensor  # (rows, frames): the frames that MVFR masks
    captions: Blocks | None
    events: Blocks | None
    space: int = 0  # which of the network's input projections reads the features
    folds: Tensor | None = None  # (rows,): in training, the concept tagger's fold that each video is in
    timelines: Timelines | None = None

    @classmethod
    def stack(cls, rows: Sequence[Row], space: int = 0) -> Self:
        counts = torch.tensor([len(row.features) for row in rows])
        present = torch.arange(int(counts.max())) < counts[:, None]
        features = np.zeros((*present.shape, rows[0].features.shape[1]), dtype=np.float32)
        hidden = np.zeros(present.shape, dtype=bool)
        for number, row in enumerate(rows):
            features[number, : len(row.features)] = row.features
            hidden[number, list(row.hidden_frames)] = True

        def stack_blocks(blocks_of_row: list[Sequence[Block]]) -> Blocks | None:
            owners = [number for number, blocks in enumerate(blocks_of_row) for _ in blocks]
            return Blocks.stack(owners, [b for blocks in blocks_of_row for b in blocks]) if owners else None

        captions = stack_blocks([row.captions for row in rows])
        events = stack_blocks([[row.events] if row.events else [] for row in rows])
        timelines = {number: row.timeline for number, row in enumerate(rows) if row.timeline}
        frames = torch.from_numpy(features), present, torch.from_numpy(hidden)
        return cls(*frames, captions, events, space, None, Timelines.stack(timelines) if timelines else None)

    def to(self, device: torch.device) -> Self:
        timelines = self.timelines and replace(self.timelines, features=send(self.timelines.features, device))
        return replace(self, features=send(self.features, device), timelines=timelines)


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


def predicting(word: int, position: int, following: int) -> Slot:
    """A word under a causal mask, whose own slot predicts the word that follows it."""
    return Slot(word, position, position, position, following)


def inside(spans: Tensor, frames: int) -> Tensor:
    """The paper's binary event vectors: (..., 2) to (..., frames)."""
    frame = torch.arange(frames, device=spans.device)
    return (spans[..., :1] <= frame) & (frame < spans[..., 1:])
