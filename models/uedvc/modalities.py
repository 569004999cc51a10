"""The input embeddings and output heads of frames, events and words (UEDVC, sections 3.1 and 3.2)."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.tensors import Standardizing, take
from eventcap.datasets.sampling.examples import UNKNOWN_DURATION
from eventcap.models.uedvc.plan import EventsPlan, SequencesPlan, TimelinesPlan, VideoPlan, WordsPlan
from eventcap.models.uedvc.rows import EventToken, Rows, inside
from eventcap.models.uedvc.settings import ModelSettings


def sinusoids(positions: Tensor, width: int, longest_wave: float = 10_000) -> Tensor:
    """Sinusoidal position embeddings, (...) to (..., width). They set no limit on a sequence's length."""
    rates = longest_wave ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def _modality_embedding(width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(width))


class FeatureInput(Standardizing):
    """The input projections of one feature space, and MVFR's head for it."""

    rows_a_second: Tensor | None  # in a typical training video, or 0 if no duration was known

    def __init__(self, feature_width: int, settings: ModelSettings) -> None:
        super().__init__(feature_width, applies=settings.standardize_features)
        self.projection = nn.Linear(feature_width, settings.width)
        self.for_scorer = nn.Linear(feature_width, settings.scorer_content) if settings.span_scorer else None
        self.regression_bias = nn.Parameter(torch.zeros(feature_width))
        in_seconds = settings.span_scorer and settings.span_seconds
        self.register_buffer("rows_a_second", torch.zeros(()) if in_seconds else None)

    def typical_rows(self, plan: TimelinesPlan) -> Tensor:
        """Each video's rows at the training data's rate, since some features have as many for any video."""
        if self.rows_a_second is None:
            return plan.source_rows
        known = (plan.durations != UNKNOWN_DURATION) & (self.rows_a_second > 0)
        return torch.where(known, plan.durations * self.rows_a_second, plan.source_rows)

    def regress(self, states: Tensor) -> Tensor:
        """p(v_m) of Eq. 3. The head is the input projection, transposed."""
        return states @ self.projection.weight + self.regression_bias


class VideoModality(nn.Module):
    def __init__(self, settings: ModelSettings, feature_widths: Sequence[int]) -> None:
        super().__init__()
        self.noise = settings.feature_noise
        self.inputs = nn.ModuleList(FeatureInput(width, settings) for width in feature_widths)
        self.modality = _modality_embedding(settings.width)
        self.positions = _FramePositions(settings) if settings.frame_positions else None

    def input(self, space: int) -> FeatureInput:
        return cast(FeatureInput, self.inputs[space])

    def forward(self, rows: Rows, plan: VideoPlan) -> Tensor:
        """Embed and pack the frames. The features of a hidden frame become all zeros."""
        reader = self.input(rows.space)
        features = reader.standardize(rows.features)
        if self.training and self.noise:  # a video gets one offset, since noise on each frame would cancel
            features = features + self.noise * torch.randn_like(features[:, :1])
        features = take(features.flatten(0, 1), plan.frames)
        states = reader.projection(features if plan.shown is None else features * plan.shown) + self.modality
        return states if self.positions is None else states + self.positions(*plan.positions)


class _FramePositions(nn.Module):
    """Learned position embeddings. One half counts frames from the start, and the other from the end."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        waves = sinusoids(torch.arange(settings.max_frames), settings.width // 2, settings.max_frames)
        self.from_start = nn.Parameter(waves.clone())
        self.from_end = nn.Parameter(waves.clone())

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return torch.cat([F.embedding(before, self.from_start), F.embedding(after, self.from_end)], dim=-1)


class EventModality(nn.Module):
    """An event is a binary vector over the frames. In the paper, start, end and [MASK] are all zeros."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.projection = nn.Linear(settings.max_frames, settings.width)
        self.classifier = nn.Linear(settings.width, settings.max_frames)
        self.modality = _modality_embedding(settings.width)
        self.pointer = _Pointer(settings.width) if settings.event_pointer else None

    def forward(self, plan: EventsPlan, frames: Tensor) -> Tensor:
        """Embed the packed event slots. `frames` holds the video encoder's packed states."""
        vectors = inside(plan.span, self.projection.in_features).to(frames.dtype)
        states = self.projection(vectors) + self.modality
        states = states + sinusoids(plan.position, states.shape[-1])
        if self.pointer is None:
            return states
        content = F.embedding_bag(plan.frames, frames, plan.starts, mode="mean")  # zeros for an empty span
        return states + content + self.pointer.markers(plan.token)

    def frame_logits(self, states: Tensor, frames: Tensor | None, plan: SequencesPlan) -> Tensor:
        """The logits of x_i in Eq. 5, (targets, frames): whether each frame is in the target's event."""
        logits = self.classifier(states)[:, : plan.counted.shape[1]]
        if self.pointer is None or not len(states):
            return logits
        assert frames is not None
        queries = F.embedding(plan.by_block, self.pointer.query(states))
        matches = queries @ F.embedding(plan.frames, frames).mT
        return logits + take(matches.flatten(0, 1), plan.from_blocks) / math.sqrt(states.shape[-1])

    def stop_logits(self, states: Tensor) -> Tensor | None:
        """The logit that no event follows. The paper has no such head: it ends at an all-zeros vector."""
        return None if self.pointer is None else self.pointer.stop(states).squeeze(-1)


class _Pointer(nn.Module):
    """The weights that `event_pointer` adds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.markers = nn.Embedding(len(EventToken), width)
        self.query = nn.Linear(width, width)
        self.stop = nn.Linear(width, 1)


class TextModality(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(
            torch.randn(vocabulary_size, settings.width) / math.sqrt(settings.width)
        )
        self.output_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.modality = _modality_embedding(settings.width)
        # A word's state resembles its own embedding, so without this layer it would at first predict itself.
        self.to_next = nn.Linear(settings.width, settings.width) if settings.next_word else nn.Identity()

    def forward(self, plan: WordsPlan) -> Tensor:
        width, words = self.embedding.shape[1], F.embedding(plan.token, self.embedding)
        waves = sinusoids(torch.arange(plan.positions, device=words.device), width) + self.modality
        return F.embedding(plan.position, waves).add(words, alpha=math.sqrt(width))

    def logits(self, states: Tensor) -> Tensor:
        """The logits of p(t_m | ...) in Eq. 1 and Eq. 7. The head is the word embedding."""
        return F.linear(self.to_next(states), self.embedding, self.output_bias)

    @torch.no_grad()
    def start_as_unigram(self, occurrences: Sequence[int]) -> None:
        """Set the biases to the tokens' log frequencies, which a short run would never reach."""
        logs = torch.tensor(occurrences, dtype=torch.float32).log1p()
        self.output_bias.copy_(logs - logs.mean())

    @torch.no_grad()
    def grow(self, vocabulary_size: int) -> None:
        """Make room for new words. They start near the average word, so they don't upset the known ones."""
        known, width = self.embedding.shape
        noise = torch.randn(vocabulary_size - known, width) / math.sqrt(width)
        self.embedding = nn.Parameter(torch.cat([self.embedding, self.embedding.mean(dim=0) + 0.5 * noise]))
        self.output_bias = nn.Parameter(
            torch.cat([self.output_bias, self.output_bias.mean().expand(len(noise))])
        )
