"""Making plans from a batch's layout. This is NumPy on the CPU, and reads no weight and no feature."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from eventcap.core.tensors import Array, Bundle
from eventcap.models.uedvc.lanes import (
    AttentionMask,
    CacheIndex,
    Packing,
    exactly,
    places,
    plan_attention,
    plan_encoder,
)
from eventcap.models.uedvc.plan import (
    CaptionsPlan,
    CrossPlan,
    EncoderPlan,
    EventsPlan,
    Plan,
    SequencesPlan,
    TimelinesPlan,
    VideoPlan,
    WordsPlan,
)
from eventcap.models.uedvc.rows import NO_TARGET, Blocks, EventToken, Rows, Slots
from eventcap.models.uedvc.settings import ModelSettings

# On a CPU the span scorer reads this many videos at a time, which saves padding. On a GPU it reads them all.
_VIDEOS_A_GROUP = 8


@dataclass(frozen=True)
class History:
    """What planning the next step of decoding needs to know of the earlier ones."""

    own: CacheIndex  # of the text encoder for a caption, and of the event encoder for an event sequence
    cross: CacheIndex
    focus: Array | None = None  # (3, blocks), as `plan_encoder` takes it
    frames: Array | None = None  # as in `SequencesPlan`

    def reordered(self, blocks: Array) -> "History":
        """Keep the given blocks, and forget any [MASK], which has now been filled."""
        return History(
            self.own.reordered(blocks),
            self.cross.reordered(blocks),
            None if self.focus is None else self.focus[:, blocks],
            None if self.frames is None else self.frames[blocks],
        )


class _Part(NamedTuple):
    """One modality's share of the cross encoder's input."""

    mask: AttentionMask
    wanted: Array  # (blocks, slots): the slots whose last states are needed
    frames: Array | None = None  # (blocks, slots): the packed frame that each slot starts as, if it does


class _Crossing(NamedTuple):
    plan: CrossPlan
    cached: CacheIndex
    outputs: list[Array]  # for each part, (blocks, slots): where its wanted slots are among the outputs
    size: int  # the number of outputs


class Planner:
    """Plans passes over the videos of one batch of rows."""

    def __init__(self, settings: ModelSettings, rows: Rows, device: torch.device, half: bool = False) -> None:
        """`half` says that the passes will run in half precision."""
        packing = Packing(on_cpu=device.type == "cpu", rounded=half and device.type == "cpu")
        self._settings, self._rows, self._packing = settings, rows, packing
        self._present = rows.present.numpy()
        self._frame_counts = self._present.sum(axis=1)
        self._mask = AttentionMask.of_frames(self._present)
        self._frames = CacheIndex.empty(len(self._present)).extended(self._mask, packing)

    def planned(self, fold_rows: tuple[Tensor, ...] | None = None) -> Rows:
        """The rows, with the plan for their losses."""
        rows = self._rows
        plan = Plan(
            rows.present,
            from_numpy(np.maximum(self._frames.place, 0)),
            fold_rows,
            self.video(for_events=rows.events is not None),
            self.captions(rows.captions)[0] if rows.captions else None,
            self.sequences(rows.events)[0] if rows.events else None,
            self.timelines(),
        )
        return replace(rows, plan=Bundle.of(plan))

    def video(self, for_events: bool) -> VideoPlan:
        """Plan the work on the frames that all blocks share. `for_events` prepares detection too."""
        packing, present = self._packing, self._present
        row, frame = map(packing.fill, present.nonzero())
        hidden = self._rows.hidden.numpy()[row, frame]
        encoder = cross = plan_encoder(self._mask, self._frames, packing)
        if not (for_events and self._settings.event_pointer):  # only the pointer reads the last states
            nothing = plan_attention(self._mask, np.zeros_like(present), self._frames, packing)
            cross = EncoderPlan(encoder.attention, from_numpy(row[:0]), nothing)
        return VideoPlan(
            packing.select(np.flatnonzero(present), present.size),
            from_numpy(~hidden[:, None]) if hidden.any() else None,
            from_numpy(np.array([frame, self._frame_counts[row] - 1 - frame])),
            encoder,
            cross if self._settings.shared_frames else None,
        )

    def captions(self, blocks: Blocks, history: History | None = None) -> tuple[CaptionsPlan, History]:
        """Plan predicting the masked words and frames of captions, which may continue those of a history."""
        packing, queries = self._packing, blocks.queries
        words, own = self._words(blocks.words, history.own if history else None)
        # Shared frames cannot attend to a caption, so MVFR restores a hidden frame from a query: a slot that
        # starts as a copy of that frame, and attends to all frames and to the caption.
        hidden = self._frames.place[blocks.row[:, None], queries.position]
        parts = [_part(blocks.words), _Part(_mask(queries, sees_itself=False), queries.asked, hidden)]
        events, focus = None, history.focus if history else None
        if history is None:
            events, _ = self._events(blocks, None)
            parts.insert(0, _part(blocks.events))
            if self._settings.event_focus:
                focus = np.array([*blocks.events.span[:, 0].T, self._frame_counts[blocks.row]])

        cross = self._cross(blocks, parts, history, focus)
        targets = blocks.words.target[blocks.words.asked]
        originals = blocks.row[:, None] * self._present.shape[1] + queries.position
        plan = CaptionsPlan(
            words,
            events,
            cross.plan,
            packing.select(cross.outputs[-2][blocks.words.asked], cross.size),
            from_numpy(packing.fill(targets, NO_TARGET)),
            len(targets),
            exactly(cross.outputs[-1][queries.asked], cross.size),
            from_numpy(originals[queries.asked]),
        )
        return plan, History(own, cross.cached, focus=focus)

    def sequences(self, blocks: Blocks, history: History | None = None) -> tuple[SequencesPlan, History]:
        """Plan predicting the masked events of event sequences, which may continue those of a history."""
        slots, asked, pointing = blocks.events, blocks.events.asked, self._settings.event_pointer
        events, own = self._events(blocks, history.own if history else None)
        cross = self._cross(blocks, [_part(slots)], history, want_frames=pointing)
        if history and history.frames is not None:
            frames = history.frames
        else:
            frames = self._frames.place[blocks.row] if self._settings.shared_frames else cross.outputs[0]

        # With the pointer, the end is a decision of its own, and not an empty event.
        ends = slots.target[asked] == EventToken.END
        counted = self._present[blocks.row[asked.nonzero()[0]]] & ~(ends & pointing)[:, None]
        plan = SequencesPlan(
            events,
            cross.plan,
            exactly(cross.outputs[-1][asked], cross.size),
            *map(from_numpy, (np.maximum(frames, 0), np.maximum(places(asked), 0), np.flatnonzero(asked))),
            *map(from_numpy, (slots.target_span[asked], ends, counted)),
        )
        return plan, History(own, cross.cached, frames=frames)

    def timelines(self) -> tuple[TimelinesPlan, ...]:
        if (timelines := self._rows.timelines) is None:
            return ()
        row, lengths = timelines.row[:, None], timelines.lengths[:, None]
        first_frames, frame_counts = row * self._present.shape[1], self._frame_counts[row]
        sizes = timelines.source_rows[:, None], timelines.durations[:, None]
        facts = lengths, *sizes, timelines.events, first_frames, frame_counts
        size = _VIDEOS_A_GROUP if self._packing.on_cpu else len(row)
        return tuple(
            TimelinesPlan(videos, int(lengths[videos].max()), *(from_numpy(each[videos]) for each in facts))
            for videos in (slice(first, first + size) for first in range(0, len(row), size))
        )

    def _words(self, slots: Slots, past: CacheIndex | None) -> tuple[WordsPlan, CacheIndex]:
        packed, encoder, index = self._encode(slots, past)
        token, position = from_numpy(slots.token[packed]), slots.position[packed]
        return WordsPlan(token, from_numpy(position), int(position.max()) + 1, encoder), index

    def _events(self, blocks: Blocks, past: CacheIndex | None) -> tuple[EventsPlan, CacheIndex]:
        slots = blocks.events
        packed, encoder, index = self._encode(slots, past)
        span = slots.span[packed]
        lengths, first = span[:, 1] - span[:, 0], self._frames.place[blocks.row[packed[0]], 0] + span[:, 0]
        starts = lengths.cumsum() - lengths
        frames = np.arange(lengths.sum()) + np.repeat(first - starts, lengths)
        token, position = from_numpy(slots.token[packed]), from_numpy(slots.position[packed])
        spans = from_numpy(span), from_numpy(frames), from_numpy(starts)
        return EventsPlan(token, position, *spans, encoder), index

    def _encode(
        self, slots: Slots, past: CacheIndex | None
    ) -> tuple[tuple[Array, Array], EncoderPlan, CacheIndex]:
        """Plan a modality's own encoder. The first result indexes the packed slots in (blocks, slots)."""
        mask = _mask(slots)
        index = (past or CacheIndex.empty(len(mask.present))).extended(mask, self._packing)
        block, slot = (self._packing.fill(each, each[0]) for each in mask.present.nonzero())
        return (block, slot), plan_encoder(mask, index, self._packing), index

    def _cross(
        self,
        blocks: Blocks,
        parts: list[_Part],
        history: History | None,
        focus: Array | None = None,
        want_frames: bool = False,
    ) -> _Crossing:
        """Plan the cross encoder, with the frames as each block's first keys."""
        packing = self._packing
        if history is not None:
            past = history.cross
        elif self._settings.shared_frames:
            past = self._frames.shared_by(blocks.row)
        else:  # The paper's layout: frames see the block too, so each block gets its own copy of them.
            past, present = CacheIndex.empty(len(blocks.row)), self._present[blocks.row]
            copies = self._frames.place[blocks.row]
            parts = [_Part(AttentionMask.of_frames(present), present & want_frames, copies), *parts]

        reads_frames = any(part.frames is not None and part.frames.size for part in parts)
        sources, states = [], self._frames.size if reads_frames else 0
        for part in parts:
            if part.frames is None:
                sources.append(places(part.mask.present, first=states))
                states += packing.size(int(part.mask.present.sum()))
            else:
                sources.append(part.frames)

        mask = AttentionMask(*map(np.hstack, zip(*(part.mask for part in parts), strict=True)))
        wanted, index = np.hstack([part.wanted for part in parts]), past.extended(mask, packing)
        slots = packing.select(np.hstack(sources)[mask.present], states)
        plan = CrossPlan(reads_frames, slots, plan_encoder(mask, index, packing, wanted, focus))
        outputs = np.hsplit(
            places(wanted), np.cumsum([part.wanted.shape[1] for part in parts[:-1]], dtype=int)
        )
        return _Crossing(plan, index, outputs, packing.size(int(wanted.sum())))


def _mask(slots: Slots, sees_itself: bool = True) -> AttentionMask:
    present = slots.present
    return AttentionMask(present, slots.order, slots.horizon, present & sees_itself)


def _part(slots: Slots) -> _Part:
    return _Part(_mask(slots), slots.asked)
