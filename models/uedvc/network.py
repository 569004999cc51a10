"""UEDVC's network (Figure 2): a video, an event and a text encoder, and a cross encoder over all three.

Each pass follows a plan (plan.py). With the setting `span_scorer`, the network also holds the small detector
of span_scorer.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from eventcap.core.tensors import send, take
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import match_space
from eventcap.datasets.text import Vocabulary
from eventcap.models.concept_tagger import ConceptModel
from eventcap.models.decoding.phrases import PhraseModel
from eventcap.models.uedvc.modalities import EventModality, TextModality, VideoModality
from eventcap.models.uedvc.plan import CaptionsPlan, CrossPlan, SequencesPlan, TimelinesPlan, VideoPlan
from eventcap.models.uedvc.rows import Rows
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.models.uedvc.span_scorer import ScoredSpans, SpanScorer, projected_noise
from eventcap.models.uedvc.transformer import Encoder, Tables

# What a network was trained for. A "joint" network both detects and captions.
Role = Literal["pretrained", "detector", "captioner", "joint"]


class EncodedVideo(NamedTuple):
    states: Tensor  # (packed frames, width), from the video encoder
    space: int  # the number of the input projection that read the features
    # With `shared_frames`, the frames go through the cross encoder once, and all blocks read the result.
    tables: Tables | None = None
    final: Tensor | None = None  # the frames' last states, which only `event_pointer` needs


class KVCache(NamedTuple):
    own: Tables  # of the text encoder for a caption, and of the event encoder for an event sequence
    cross: Tables
    final_frames: Tensor | None = None  # the frames' last states, for `event_pointer`


class CaptionOutputs(NamedTuple):
    """Predictions at the slots that have a target, in the order of `slots.target[slots.asked]`."""

    word_logits: Tensor  # (targets, vocabulary)
    features: Tensor  # (targets, feature width), standardised
    kv_cache: KVCache
    text: Tensor  # the text encoder's packed states at all slots, which have not seen the video


class EventOutputs(NamedTuple):
    frame_logits: Tensor  # (targets, frames)
    stop_logits: Tensor | None  # (targets,)
    kv_cache: KVCache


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

    def encode_video(self, rows: Rows, plan: VideoPlan) -> EncodedVideo:
        """Do the work on the frames that all blocks share."""
        states, _ = self.video_encoder(self.video(rows, plan), plan.encoder)
        if plan.cross is None:
            return EncodedVideo(states, rows.space)
        final, tables = self.cross_encoder(states, plan.cross)
        return EncodedVideo(states, rows.space, tables, self.final_norm(final) if len(final) else None)

    def score_spans(self, rows: Rows, plan: TimelinesPlan) -> ScoredSpans:
        """Run the span scorer on some of the rows' timelines. It is small, so it always runs in float32."""
        reader = self.video.input(rows.space)
        assert self.scorer and reader.for_scorer and rows.timelines
        features = rows.timelines.features[plan.videos, : plan.longest].float()
        width = features.shape[2]
        if rows.features.shape[2] > width:  # each row of features takes the concept features of its frame
            frame = torch.arange(plan.longest, device=self.device) * plan.frame_counts // plan.lengths
            frame = plan.first_frames + frame.minimum(plan.frame_counts - 1)
            features = torch.cat([features, rows.features.flatten(0, 1)[frame, width:]], dim=2)
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            features = reader.standardize(features)
            content = reader.for_scorer(features)
            if self.training and self.settings.span_noise:
                content = content + self.settings.span_noise * projected_noise(features, reader.for_scorer)
            return self.scorer(features[..., :width], content, plan.lengths, reader.typical_rows(plan))

    def read_captions(
        self, video: EncodedVideo, plan: CaptionsPlan, cache: KVCache | None = None
    ) -> CaptionOutputs:
        """Predict the masked words and frames of captions' blocks, which may continue those in a cache."""
        words, own = self.text_encoder(
            self.text(plan.words), plan.words.encoder, cache.own if cache else None
        )
        parts = [words]
        if plan.events:
            parts.insert(0, self.event_encoder(self.event(plan.events, video.states), plan.events.encoder)[0])
        final, cross = self._cross(video, parts, plan.cross, cache)

        reader = self.video.input(video.space)
        if len(plan.frame_targets):
            features = reader.regress(take(final, plan.frame_outputs))
        else:
            features = final.new_empty(0, reader.projection.in_features)
        logits = self.text.logits(take(final, plan.word_outputs))
        return CaptionOutputs(logits, features, KVCache(own, cross), words)

    def read_events(
        self, video: EncodedVideo, plan: SequencesPlan, cache: KVCache | None = None
    ) -> EventOutputs:
        """Predict the masked events of event sequences, which may continue those in a cache."""
        embedded = self.event(plan.events, video.states)
        events, own = self.event_encoder(embedded, plan.events.encoder, cache.own if cache else None)
        final, cross = self._cross(video, [events], plan.cross, cache)
        # Frames that are not shared went through the cross encoder just now, beside the first events.
        frames = cache.final_frames if cache else video.final if self.settings.shared_frames else final
        states = take(final, plan.outputs)
        return EventOutputs(
            self.event.frame_logits(states, frames, plan),
            self.event.stop_logits(states),
            KVCache(own, cross, frames),
        )

    def _cross(
        self, video: EncodedVideo, parts: list[Tensor], plan: CrossPlan, cache: KVCache | None
    ) -> tuple[Tensor, Tables]:
        """Run the cross encoder on the modalities' states. Returns the wanted slots' last states."""
        states = take(torch.cat([video.states, *parts] if plan.reads_frames else parts), plan.slots)
        states, tables = self.cross_encoder(states, plan.encoder, cache.cross if cache else video.tables)
        return self.final_norm(states), tables


@dataclass(frozen=True)
class UedvcNetwork:
    """A network with the words and the features that it knows."""

    module: UEDVC
    vocabulary: Vocabulary
    feature_spaces: tuple[FeatureSpace, ...]  # one for each input projection, the main one first
    concepts: ConceptModel | None = None  # frozen, and so kept outside the module
    phrases: Mapping[int, PhraseModel] = field(default_factory=dict)  # by input projection, on the CPU

    def input_for(self, space: FeatureSpace) -> int:
        """The number of the projection that reads these features. The caller has checked their name."""
        known = match_space(space, self.feature_spaces, "The input", "the model", any_name=True)
        return self.feature_spaces.index(known)

    def with_concepts(self, rows: Rows) -> Rows:
        """The rows with concept features appended to each frame, if the tagger reads their feature space."""
        if self.concepts is None or self.concepts.feature_space != self.feature_spaces[rows.space]:
            return rows
        plan = rows.plan.content if rows.plan else None
        present = plan.present if plan else send(rows.present, rows.features.device)
        features = self.concepts.appended_to(rows.features, present, plan.fold_rows if plan else None)
        return replace(rows, features=features)


def input_widths(spaces: Sequence[FeatureSpace], concepts: ConceptModel | None) -> list[int]:
    """The width that each input projection reads, with any concept features."""
    return [
        space.width + (concepts.module.settings.width if concepts and concepts.feature_space == space else 0)
        for space in spaces
    ]
