"""EC-SL's sentence localiser (section 3.1): a concept learner, and the matching of frames with words."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.models.ecsl.induced_set import feedforward
from eventcap.models.ecsl.settings import EcslSettings

_FIRST_SCALE = 10.0  # a cosine alone could move a logit by only 1
_SHARPNESS = 7.0  # the inverse temperature of the softmax over the frames' cosines


class ConceptLearner(nn.Module):
    """Multiple-instance learning: a video is a bag of frames, and only the bag has labels."""

    def __init__(self, width: int, concepts: int) -> None:
        super().__init__()
        self.feedforward = feedforward(width)
        self.classifier = nn.Linear(width, concepts)
        self.log_scale = nn.Parameter(torch.tensor([math.log(_FIRST_SCALE)]))
        self.attention = nn.Sequential(
            nn.Linear(width, width // 4), nn.Tanh(), nn.Linear(width // 4, 1, bias=False)
        )

    def features(self, frames: Tensor) -> Tensor:
        """Ω, which works on each frame alone."""
        return frames + self.feedforward(frames)

    def contributions(self, features: Tensor) -> Tensor:
        """The terms of Eq. 2, (videos, frames, concepts). Summed over the frames, they are probabilities."""
        directions = self.log_scale.exp() * F.normalize(self.classifier.weight, dim=1)
        logits = F.linear(F.normalize(features, dim=2), directions, self.classifier.bias)  # Eq. 1
        return self.attention(features).float().softmax(dim=1) * logits.float().sigmoid()


class Match(NamedTuple):
    """How each sentence matches its video, in float32."""

    frame_logits: Tensor  # (sentences, frames); their softmax is Wᵛ
    word_weights: Tensor  # Wˢ, (sentences, words)
    video: Tensor  # V̄ and S̄, as unit vectors: (sentences, width)
    sentence: Tensor

    @property
    def frame_weights(self) -> Tensor:
        return self.frame_logits.softmax(dim=1)


class Matcher(nn.Module):
    """Eq. 4 to 6: frames and words weigh each other, and are pooled into one vector each."""

    def __init__(self, settings: EcslSettings, word_width: int) -> None:
        super().__init__()
        self.frames = nn.Linear(settings.width, settings.width, bias=False)
        self.words = nn.Linear(word_width, settings.width, bias=False)
        self._matching = settings.matching

    def forward(
        self, concept_features: Tensor, rows: Tensor, word_features: Tensor, present: Tensor
    ) -> Match:
        """`rows` names each sentence's video, and `present`, (sentences, words), is False for padding."""
        frames = self.frames(concept_features).index_select(0, rows)
        words = self.words(word_features) * present[..., None]
        if self._matching != "cosine":
            frames, words = frames.relu(), words.relu()
        scores = (frames @ words.mT).float() / math.sqrt(frames.shape[2])  # Eq. 4, (sentences, frames, words)

        if self._matching == "sum":  # Eq. 5
            frame_logits, word_logits = scores.sum(dim=2), scores.sum(dim=1)
        elif self._matching == "mean":
            frame_logits, word_logits = (
                scores.sum(dim=2) / present.sum(dim=1, keepdim=True),
                scores.mean(dim=1),
            )
        else:
            cosines = F.cosine_similarity(frames.float(), words.float().sum(dim=1, keepdim=True), dim=2)
            frame_logits, word_logits = _SHARPNESS * cosines, scores.mean(dim=1)
        word_weights = word_logits.masked_fill(~present, -math.inf).softmax(dim=1)
        return Match(
            frame_logits, word_weights, _pool(frame_logits.softmax(dim=1), frames), _pool(word_weights, words)
        )


def _pool(weights: Tensor, features: Tensor) -> Tensor:
    """Eq. 6. It pools the projected features, since only those are in the joint space."""
    return F.normalize((weights[:, None] @ features).squeeze(1).float(), dim=1)
