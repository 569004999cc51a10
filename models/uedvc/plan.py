"""A plan holds all the indices that a pass of the network needs. rows.py defines the terms.

The network keeps its states *packed*, as (slots, width) without padding, block after block. It never looks at
a batch's layout: it follows a plan, which planner.py makes from the layout on the CPU. In training the
loader's workers do that, and the whole plan reaches the device in one copy.

A field of the type `Selection` indexes the first dimension of a tensor. None selects all of it, in order.
"""

from typing import NamedTuple

from torch import Tensor

Selection = Tensor | None

EVERYONE = -3  # the block number of shared frames, which all blocks of their row may read


class LaneGroup(NamedTuple):
    """One call of attention. The two tensors give its attention mask, and are None if nothing is masked."""

    lanes: int
    slots: int
    keys: int
    # (3, lanes, slots): each query's block, its horizon, and the index of its own key. Under `event_focus`
    # three more follow: its event's first and last frame, and the number of frames that lead its keys.
    query_facts: Tensor | None
    key_facts: Tensor | None  # (3, lanes, keys): each key's block, its order, and its index


class AttentionPlan(NamedTuple):
    groups: tuple[LaneGroup, ...]
    queries: Selection  # lays the packed queries out in the groups' lanes
    keys: Selection  # likewise for a layer's table of keys and values
    outputs: Selection  # packs the lanes' outputs again


class EncoderPlan(NamedTuple):
    attention: AttentionPlan
    wanted: Selection = None  # the slots that the last layer works on, and that the encoder returns
    for_wanted: AttentionPlan | None = None  # the last layer's own attention, if few slots are wanted


class VideoPlan(NamedTuple):
    frames: Selection  # packs the features, (rows × frames, feature width)
    shown: Tensor | None  # (packed frames, 1): False where MVFR hides a frame
    positions: Tensor  # (2, packed frames): each frame's number from its video's start, and from its end
    encoder: EncoderPlan
    cross: EncoderPlan | None  # with `shared_frames`, the frames' own pass through the cross encoder


class WordsPlan(NamedTuple):
    token: Tensor
    position: Tensor
    positions: int  # more than any position
    encoder: EncoderPlan


class EventsPlan(NamedTuple):
    token: Tensor
    position: Tensor
    span: Tensor
    frames: Tensor  # the packed frames of the first slot's span, then those of the second's, and so on
    starts: Tensor  # where each slot's share of `frames` starts
    encoder: EncoderPlan


class CrossPlan(NamedTuple):
    """The cross encoder's input is selected from the states of the frames, the events and the words."""

    reads_frames: bool  # False if the frames are only keys, and so are left out of those states
    slots: Selection
    encoder: EncoderPlan


class CaptionsPlan(NamedTuple):
    words: WordsPlan
    events: EventsPlan | None  # None in decoding, once the events are in the KV cache
    cross: CrossPlan
    word_outputs: Selection  # the cross encoder's outputs that predict a word
    word_targets: Tensor  # NO_TARGET for any slots that round the size up, which come last
    word_count: int  # without those slots
    frame_outputs: Selection  # the cross encoder's outputs that restore a hidden frame
    frame_targets: Tensor  # those frames' indices in the features, (rows × frames, feature width)


class SequencesPlan(NamedTuple):
    """The plan for blocks that hold a video's sequence of events."""

    events: EventsPlan
    cross: CrossPlan
    outputs: Selection  # the cross encoder's outputs that predict an event
    # For `event_pointer`, which compares each block's outputs with the last states of its frames:
    frames: Tensor  # (blocks, frames): the indices of those states
    by_block: Tensor  # (blocks, slots): the indices of the block's outputs
    from_blocks: Tensor  # packs (blocks × slots) again
    target_spans: Tensor
    ends: Tensor  # (targets,): whether the target is the end of the sequence
    counted: Tensor  # (targets, frames): the frames that count in the loss


class TimelinesPlan(NamedTuple):
    """Some consecutive timelines of a batch, which the span scorer reads in one pass."""

    videos: slice
    longest: int
    lengths: Tensor  # (videos, 1)
    source_rows: Tensor  # (videos, 1)
    durations: Tensor  # (videos, 1)
    events: Tensor  # (videos, events, 2), padded with empty spans
    first_frames: Tensor  # (videos, 1): where each video starts in the features, (rows × frames, width)
    frame_counts: Tensor  # (videos, 1)


class Plan(NamedTuple):
    """The plan for the losses of a batch of rows."""

    present: Tensor  # (rows, frames): False for padding
    frame_places: Tensor  # (rows, frames): each frame's index among the packed ones
    fold_rows: tuple[Tensor, ...] | None  # in training, the rows in each fold of the concept tagger
    video: VideoPlan
    captions: CaptionsPlan | None
    sequences: SequencesPlan | None
    timelines: tuple[TimelinesPlan, ...]
