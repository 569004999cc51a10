"""UEDVC's network (Figure 2): a video, an event and a text encoder, and a cross encoder over all three.

With the setting `span_scorer`, it also holds the small detector of span_scorer.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from eventcap.core.tensors import pick, send
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import match_space
from eventcap.datasets.text import Vocabulary
from eventcap.models.concept_tagger import ConceptModel
from eventcap.models.uedvc.attention import AttentionMask, KVCache
from eventcap.models.uedvc.modalities import EventModality, TextModality, VideoModality
from eventcap.models.uedvc.rows import Blocks, Rows, Slots, Timelines, inside
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.models.uedvc.span_scorer import ScoredSpans, SpanScorer, projected_noise
from eventcap.models.uedvc.transformer import Encoder

# Under `event_focus`, half the heads add this to the attention logit of each frame outside the event.
_OUTSIDE_EVENT = -6.0


# What a network was trained for. A "joint" one both detects and captions.
Role = Literal["pretrained", "detector", "captioner", "joint"]


@dataclass(frozen=True)
class EncodedVideo:
    states: Tensor  # (rows, frames, width), from the video encoder
    present: Tensor  # (rows, frames), on the CPU: False for padding
    space: int  # the number of the input projection that read the features
    # With `shared_frames`, the frames go through the cross encoder once, and all blocks read the result.
    kv_cache: KVCache | None = None
    final: Tensor | None = None  # the frames' last states, which only `event_pointer` needs


@dataclass(frozen=True)
class DecodingCache:
    """What the next step of decoding needs from the earlier ones."""

    own: KVCache  # of the text encoder for a caption, and of the event encoder for an event sequence
    cross: KVCache  # of the cross encoder
    frame_bias: Tensor | None = None  # (blocks, heads, frames), from `event_focus`
    final_frames: Tensor | None = None  # (blocks, frames, width), for `event_pointer`

    def carry_on(self, blocks: Tensor) -> "DecodingCache":
        """Keep the given blocks, and forget any [MASK], which has now been filled."""
        return DecodingCache(
            self.own.carry_on(blocks),
            self.cross.carry_on(blocks),
            None if self.frame_bias is None else _select(self.frame_bias, blocks),
            None if self.final_frames is None else _select(self.final_frames, blocks),
        )


@dataclass(frozen=True)
class CaptionOutputs:
    """Predictions at the slots that have a target, in the order of `slots.target[slots.asked]`."""

    word_logits: Tensor  # (targets, vocabulary)
    features: Tensor  # (targets, feature width), standardised
    cache: DecodingCache


@dataclass(frozen=True)
class EventOutputs:
    frame_logits: Tensor  # (targets, frames)
    stop_logits: Tensor | None  # (targets,)
    cache: DecodingCache


class _Part(NamedTuple):
    """One modality's share of the cross encoder's input."""

    states: Tensor  # (blocks, slots, width)
    mask: AttentionMask
    wanted: Tensor  # (blocks, slots): the slots whose last states are needed


class UEDVC(nn.Module):
    def __init__(self, settings: ModelSettings, feature_widths: Sequence[int], vocabulary_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.video = VideoModality(settings, feature_widths)
        self.event = EventModality(settings)
        self.text = TextModality(settings, vocabulary_size)
        self.video_encoder = Encoder(settings, settings.video_layers)
        self.event_encoder = Encoder(settings, settings.event_layers)
        self.text_encoder = Encoder(settings, settings.text_layers)
        self.cross_encoder = Encoder(settings, settings.cross_layers)
        self.final_norm = nn.LayerNorm(settings.width)
        self.scorer = SpanScorer(settings) if settings.span_scorer else None

    @property
    def device(self) -> torch.device:
        return self.final_norm.weight.device

    def scorer_weights(self) -> list[nn.Parameter]:
        """The weights of the span scorer and its input projections. The transformer uses none of them."""
        modules = [self.scorer, *(self.video.input(n).for_scorer for n in range(len(self.video.inputs)))]
        return [weight for module in modules if module for weight in module.parameters()]

    def compile_layers(self) -> None:
        """From now on, training runs what follows attention in each layer through `torch.compile`."""
        for encoder in (self.video_encoder, self.event_encoder, self.text_encoder, self.cross_encoder):
            encoder.compiles = True

    def encode_video(self, rows: Rows, for_events: bool) -> EncodedVideo:
        """Do the work on the frames that all blocks share. `for_events` prepares detection too."""
        mask = AttentionMask.of_frames(rows.present)
        states, _ = self.video_encoder(self.video(rows), mask)
        if not self.settings.shared_frames:
            return EncodedVideo(states, rows.present, rows.space)
        pointed_at = for_events and self.settings.event_pointer  # only the pointer reads the last states
        final, kv_cache = self.cross_encoder(states, mask, wanted=rows.present & pointed_at)
        return EncodedVideo(
            states, rows.present, rows.space, kv_cache, self.final_norm(final) if pointed_at else None
        )

    def score_spans(self, rows: Rows, timelines: Timelines) -> ScoredSpans:
        """Run the span scorer on some of the rows' timelines. It is small, so it always runs in float32."""
        reader, width = self.video.input(rows.space), timelines.features.shape[2]
        assert self.scorer and reader.for_scorer
        features, lengths = timelines.features, timelines.lengths[:, None]
        if rows.features.shape[2] > width:  # each row of features takes the concept features of its frame
            frames = rows.present[timelines.row].sum(dim=1, keepdim=True)
            frame = (torch.arange(features.shape[1]) * frames // lengths).minimum(frames - 1)
            concepts = rows.features[
                send(timelines.row[:, None], self.device), send(frame, self.device), width:
            ]
            features = torch.cat([features, concepts], dim=2)
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            features = reader.standardize(features)
            content = reader.for_scorer(features)
            if self.training and self.settings.span_noise:
                content = content + self.settings.span_noise * projected_noise(features, reader.for_scorer)
            sizes = send(lengths, self.device), send(timelines.source_rows[:, None], self.device)
            return self.scorer(features[..., :width], content, *sizes)

    def read_captions(
        self, video: EncodedVideo, blocks: Blocks, cache: DecodingCache | None = None
    ) -> CaptionOutputs:
        """Predict the masked words and frames of captions' blocks, which may continue those in a cache."""
        mask = _attention_mask(blocks.words)
        states, own = self.text_encoder(self.text(blocks.words), mask, cache.own if cache else None)
        words = _Part(states, mask, blocks.words.asked)
        queries = self._frame_queries(video, blocks)
        if cache is None:
            parts = [self._encode_events(video, blocks, None)[0], words, queries]
            frame_bias = self._focus(video, blocks) if self.settings.event_focus else None
        else:
            parts, frame_bias = [words, queries], cache.frame_bias

        (*_, word_states, query_states), cross = self._cross(video, blocks, parts, cache, frame_bias)
        return CaptionOutputs(
            self.text.logits(self.final_norm(pick(word_states, words.wanted))),
            self.video.input(video.space).regress(self.final_norm(pick(query_states, queries.wanted))),
            DecodingCache(own, cross, frame_bias=frame_bias),
        )

    def read_events(
        self, video: EncodedVideo, blocks: Blocks, cache: DecodingCache | None = None
    ) -> EventOutputs:
        """Predict the masked events of event sequences, which may continue those in a cache."""
        events, own = self._encode_events(video, blocks, cache.own if cache else None)
        pointing = self.settings.event_pointer
        states, cross = self._cross(video, blocks, [events], cache, want_frames=pointing)
        if cache is not None or not pointing:
            frames = cache.final_frames if cache else None
        elif video.final is not None:
            frames = _select(video.final, blocks.row)
        else:
            frames = self.final_norm(states[0])

        final = self.final_norm(states[-1])
        return EventOutputs(
            pick(self.event.frame_logits(final, frames, video.present.shape[1]), events.wanted),
            self.event.stop_logits(pick(final, events.wanted)),
            DecodingCache(own, cross, final_frames=frames),
        )

    def _encode_events(
        self, video: EncodedVideo, blocks: Blocks, past: KVCache | None
    ) -> tuple[_Part, KVCache]:
        mask = _attention_mask(blocks.events)
        embedded = self.event(blocks.events, video.states, blocks.row)
        states, kv_cache = self.event_encoder(embedded, mask, past)
        return _Part(states, mask, blocks.events.asked), kv_cache

    def _frame_queries(self, video: EncodedVideo, blocks: Blocks) -> _Part:
        """The slots from which MVFR restores masked frames, since shared frames cannot attend to a caption.

        A query starts as a copy of its masked frame, and attends to all frames and to the caption.
        """
        frame = blocks.row[:, None] * video.states.shape[1] + blocks.queries.position
        states = _select(video.states.flatten(0, 1), frame.flatten()).unflatten(0, frame.shape)
        return _Part(states, _attention_mask(blocks.queries, sees_itself=False), blocks.queries.asked)

    def _cross(
        self,
        video: EncodedVideo,
        blocks: Blocks,
        parts: list[_Part],
        cache: DecodingCache | None,
        frame_bias: Tensor | None = None,
        want_frames: bool = False,
    ) -> tuple[list[Tensor], KVCache]:
        """Run the cross encoder, with the frames as its first keys. Returns each part's states."""
        if cache is not None:
            past = cache.cross
        elif video.kv_cache is not None:
            past = video.kv_cache.shared_by(blocks.row)
        else:  # The paper's layout: frames see the block too, so each block gets its own copy of them.
            past, present = None, video.present[blocks.row]
            frames = _select(video.states, blocks.row)
            parts = [_Part(frames, AttentionMask.of_frames(present), present & want_frames), *parts]

        states, kv_cache = self.cross_encoder(
            torch.cat([part.states for part in parts], dim=1),
            AttentionMask.join([part.mask for part in parts]),
            past,
            wanted=torch.cat([part.wanted for part in parts], dim=1),
            frame_bias=frame_bias,
        )
        return states.split([part.wanted.shape[1] for part in parts], dim=1), kv_cache

    def _focus(self, video: EncodedVideo, blocks: Blocks) -> Tensor:
        """An attention bias, (blocks, heads, frames), that draws half the heads to the caption's event."""
        outside = ~inside(blocks.events.span[:, 0], video.present.shape[1]) & video.present[blocks.row]
        focused = torch.arange(self.settings.heads) < self.settings.heads / 2
        return _OUTSIDE_EVENT * send(outside[:, None, :] & focused[None, :, None], self.device)


def _select(tensor: Tensor, numbers: Tensor) -> Tensor:
    return tensor.index_select(0, send(numbers, tensor.device))


def _attention_mask(slots: Slots, sees_itself: bool = True) -> AttentionMask:
    return AttentionMask(slots.present, slots.order, slots.horizon, slots.present & sees_itself)


@dataclass(frozen=True)
class Network:
    """A network with the words and the features that it knows."""

    module: UEDVC
    vocabulary: Vocabulary
    feature_spaces: tuple[FeatureSpace, ...]  # one for each input projection, the main one first
    concepts: ConceptModel | None = None  # frozen, and so kept outside the module

    def input_for(self, space: FeatureSpace) -> int:
        """The number of the projection that reads these features. The caller has checked their name."""
        known = match_space(space, self.feature_spaces, "The input", "the model", any_name=True)
        return self.feature_spaces.index(known)

    def with_concepts(self, rows: Rows) -> Rows:
        """The rows with concept features appended to each frame, if the tagger reads their feature space."""
        if self.concepts is None or self.concepts.feature_space != self.feature_spaces[rows.space]:
            return rows
        return replace(rows, features=self.concepts.appended_to(rows.features, rows.present, rows.folds))


def input_widths(spaces: Sequence[FeatureSpace], concepts: ConceptModel | None) -> list[int]:
    """The width that each input projection reads, with any concept features."""
    return [
        space.width + (concepts.module.settings.width if concepts and concepts.feature_space == space else 0)
        for space in spaces
    ]
