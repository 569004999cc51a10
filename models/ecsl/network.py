"""EC-SL's network: an event captioner and a sentence localiser, with the bridges between them (Fig. 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from eventcap.core.precision import LSTM
from eventcap.core.tensors import Standardizing, Tensors
from eventcap.datasets.text import END, PAD
from eventcap.models.ecsl.captioner import EventCaptioner, confidence, log_mask
from eventcap.models.ecsl.induced_set import AttentionBlock, Gate, InducedSetAttention, top_frames
from eventcap.models.ecsl.localiser import ComponentMatcher, ConceptLearner, Match, Matcher
from eventcap.models.ecsl.settings import EcslSettings


class Videos(NamedTuple):
    """A batch of videos, encoded once for all their sentences and proposals."""

    states: Tensor  # Ṽ, which the captioner reads: (videos, frames, width)
    localiser_features: Tensor  # E, or else the principal components: (videos, frames, their width)
    concepts: Tensor  # p̄, (videos, concepts)


@dataclass(frozen=True)
class Sentences(Tensors):
    rows: Tensor  # (sentences,): the video of each
    words: Tensor  # (sentences, words): each ends with END, and then PAD

    @classmethod
    def stack(cls, rows: Sequence[int], sentences: Sequence[Sequence[int]]) -> "Sentences":
        longest = max(map(len, sentences))
        words = [[*each, END] + [PAD] * (longest - len(each)) for each in sentences]
        return cls(torch.tensor(rows), torch.tensor(words))


class ECSL(Standardizing):
    def __init__(self, settings: EcslSettings, feature_width: int, words: int, concepts: int) -> None:
        super().__init__(feature_width, settings.standardize_features)
        self.settings, width = settings, settings.width
        self.projection = nn.Linear(feature_width, width)
        self.concept_learner = ConceptLearner(width, concepts)
        word_width = words if settings.word_features == "logits" else width
        self.matcher = (
            ComponentMatcher(settings, feature_width, words, word_width)
            if settings.principal_components
            else Matcher(settings, word_width)
        )
        self.self_attention = AttentionBlock(settings)
        self.encoder = LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.captioner = EventCaptioner(settings, words)
        self.dropout = nn.Dropout(settings.dropout)
        # The optional modules are made last, so that ablating them leaves the others' initial weights alone.
        self.induced_set = InducedSetAttention(settings) if settings.induced_set else None
        self.gate = Gate(width) if settings.induced_set and settings.gating else None

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def encode(self, features: Tensor) -> Videos:
        """Encode features of the shape (videos, frames, feature width)."""
        features = self.standardize(features)
        frames = self.projection(self.dropout(features))
        concept_features = self.concept_learner.features(frames)
        contributions = self.concept_learner.contributions(concept_features)

        combined = self.self_attention(frames, frames)
        if self.induced_set:
            enhanced = self.induced_set(
                frames, concept_features, self._inducing_frames(contributions.detach())
            )
            combined = self.gate(enhanced, combined) if self.gate else enhanced + combined
        states = self.encoder(combined)[0]
        if self.settings.shortcuts:
            states = states + combined
        localiser_features = concept_features
        if isinstance(self.matcher, ComponentMatcher):
            localiser_features = self.dropout(features @ self.matcher.components)
        return Videos(states, localiser_features, contributions.sum(dim=1))

    @torch.no_grad()
    def embed_segments(self, means: Tensor) -> Tensor:
        """From segments' mean features, (segments, feature width), to unit vectors in the joint space."""
        features = self.standardize(means)
        if isinstance(self.matcher, ComponentMatcher):
            joint = features @ self.matcher.components
        else:
            joint = self.matcher.project(self.concept_learner.features(self.projection(features)))
        return nn.functional.normalize(joint.float(), dim=1)

    def read(self, videos: Videos, sentences: Sentences, spans: Tensor) -> Tensor:
        """The captioner's states for each sentence under each of its spans, (sentences, proposals, 2)."""
        masks = log_mask(spans, self.settings.frames)
        return self.captioner(videos.states.index_select(0, sentences.rows), masks, sentences.words)

    @torch.no_grad()
    def confidences(self, videos: Videos, sentences: Sentences, spans: Tensor) -> Tensor:
        """Eq. 17 for all the proposals of a batch in one pass: (sentences, proposals)."""
        states = self.read(videos, sentences, spans)
        return confidence(self.captioner.log_probabilities(states, sentences.words), sentences.words)

    def match(self, videos: Videos, sentences: Sentences, states: Tensor | None = None) -> Match:
        """`states` are the captioner's, (sentences, 1, words, width): by default, under the whole video."""
        if self.settings.word_features == "embedding":
            has_own_embeddings = isinstance(self.matcher, ComponentMatcher)
            features = sentences.words if has_own_embeddings else self.captioner.embed(sentences.words)
        else:
            if states is None:
                states = self.read(videos, sentences, self.whole_video(sentences))
            features = states[:, 0]
            if self.settings.word_features == "logits":
                features = self.captioner.output(features)
        return self.matcher(videos.localiser_features, sentences.rows, features, sentences.words != PAD)

    def whole_video(self, sentences: Sentences) -> Tensor:
        """The whole video as each sentence's only proposal: (sentences, 1, 2)."""
        return sentences.rows.new_tensor([0, self.settings.frames]).expand(len(sentences.rows), 1, 2)

    def _inducing_frames(self, contributions: Tensor) -> Tensor:
        (videos, frames, _), size = contributions.shape, self.settings.induced_set_size
        if self.settings.inducing_points == "top":
            return top_frames(contributions, size)
        # Outside training every video gets the same draw, so that a prediction can be repeated.
        generator = None if self.training else torch.Generator().manual_seed(0)
        drawn = torch.randint(frames, (videos if self.training else 1, size), generator=generator)
        return drawn.expand(videos, size).to(contributions.device)
