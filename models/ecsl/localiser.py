"""EC-SL's sentence localiser (section 3.1): a concept learner, and the matching of frames with words."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.models.ecsl.captioner import EMBEDDING_GAIN
from eventcap.models.ecsl.induced_set import feedforward
from eventcap.models.ecsl.settings import EcslSettings

_FIRST_SCALE = 10.0  # the initial factor on the classifier's cosines, which alone would lie within ±1
_FIRST_WORD_STD = 0.01  # word vectors start small, so that a word which is rarely trained adds little noise
_VARIANCE_FLOOR = 0.02  # as a share of the mean variance; it keeps whitening from blowing up mere noise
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

    def project(self, concept_features: Tensor) -> Tensor:
        """The frames in the joint space."""
        frames: Tensor = self.frames(concept_features)
        return frames if self._matching == "cosine" else frames.relu()

    def forward(
        self, concept_features: Tensor, rows: Tensor, word_features: Tensor, present: Tensor
    ) -> Match:
        """`rows` names each sentence's video, and `present`, (sentences, words), is False for padding."""
        frames = self.project(concept_features).index_select(0, rows)
        words = self.words(word_features) * present[..., None]
        if self._matching != "cosine":
            words = words.relu()
        scores = (frames @ words.mT).float() / math.sqrt(frames.shape[2])  # Eq. 4, (sentences, frames, words)

        if self._matching == "sum":  # Eq. 5
            frame_logits, word_logits = scores.sum(dim=2), scores.sum(dim=1)
        elif self._matching == "mean":
            frame_logits = scores.sum(dim=2) / present.sum(dim=1, keepdim=True)
            word_logits = scores.mean(dim=1)
        else:
            cosines = F.cosine_similarity(frames.float(), words.float().sum(dim=1, keepdim=True), dim=2)
            frame_logits, word_logits = _SHARPNESS * cosines, scores.mean(dim=1)
        word_weights = word_logits.masked_fill(~present, -math.inf).softmax(dim=1)
        return Match(
            frame_logits, word_weights, _pool(frame_logits.softmax(dim=1), frames), _pool(word_weights, words)
        )


class ComponentMatcher(nn.Module):
    """In place of Eq. 4 to 6: words are matched with the features' whitened principal components.

    Only the words' side is learned. A learned projection of the frames memorises the training videos.
    """

    components: Tensor  # (feature width, components)

    def __init__(self, settings: EcslSettings, feature_width: int, words: int, word_width: int) -> None:
        super().__init__()
        count = min(settings.principal_components, feature_width)
        self.register_buffer("components", torch.eye(feature_width, count))
        self.words: nn.Embedding | nn.Linear
        if settings.word_features == "embedding":
            self.words = nn.Embedding(words, count)
            nn.init.normal_(self.words.weight, std=_FIRST_WORD_STD)
        else:
            self.words = nn.Linear(word_width, count, bias=False)

    def fit(self, frames: Tensor) -> None:
        """Find the components in a sample of standardised features, (frames, feature width)."""
        centred = frames.double() - frames.double().mean(dim=0)
        variances, directions = torch.linalg.eigh(centred.T @ centred / len(frames))
        floor = _VARIANCE_FLOOR * (variances.mean().item() or 1.0)
        # An eigenvector's sign is arbitrary, and all ranks must choose the same.
        signs = directions.take_along_dim(directions.abs().argmax(dim=0, keepdim=True), dim=0).sign()
        whitening = signs * directions / (variances + floor).sqrt()
        self.components.copy_(whitening.flip(1)[:, : self.components.shape[1]])

    def forward(self, frames: Tensor, rows: Tensor, word_features: Tensor, present: Tensor) -> Match:
        """As `Matcher`, but `frames` are components already, and embeddings are looked up from word ids."""
        frames, words = frames.index_select(0, rows).float(), self.words(word_features).float()
        if isinstance(self.words, nn.Embedding):
            words = EMBEDDING_GAIN * words
        sentence = F.normalize((words * present[..., None]).sum(dim=1), dim=1)
        frame_logits = _SHARPNESS * (F.normalize(frames, dim=2) * sentence[:, None]).sum(dim=2)
        word_logits = (words * frames.mean(dim=1, keepdim=True)).sum(dim=2) / math.sqrt(frames.shape[2])
        word_weights = word_logits.masked_fill(~present, -math.inf).softmax(dim=1)
        return Match(frame_logits, word_weights, _pool(frame_logits.softmax(dim=1), frames), sentence)


def _pool(weights: Tensor, features: Tensor) -> Tensor:
    """Eq. 6. It pools the projected features, since only those are in the joint space."""
    return F.normalize((weights[:, None] @ features).squeeze(1).float(), dim=1)
