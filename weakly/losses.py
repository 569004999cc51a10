"""EC-SL's four losses. Each is in float32, and all but Eq. 7 come summed over videos or sentences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from eventcap.datasets.text import PAD
from eventcap.models.ecsl.captioner import log_mask

_WEIGHT_RANGE = 10  # a concept's weight is at most this many times the commonest concept's
_EPSILON = 1e-6  # the floor under a likelihood, which keeps its log finite
_TEMPERATURE = 0.1


def concept_weights(shares: Tensor) -> Tensor:
    """Eq. 3's μ, which the paper does not define: the clipped inverse root of frequency, with mean 1."""
    weights = (shares.max() / shares).sqrt().clamp(max=_WEIGHT_RANGE)
    return weights / weights.mean()


def mil_loss(probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Eq. 3, from (videos, concepts)."""
    likelihoods = torch.where(labels, probabilities, 1 - probabilities).clamp(min=_EPSILON)
    return -(weights * likelihoods.log()).mean(dim=1).sum()


def hinge_loss(similarities: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """Eq. 7 for each pair of a video and a sentence, as its mean over all the pair's negatives.

    `similarities` holds the cosine of each V̄ with each S̄. It and `negatives` are (sentences, sentences).
    """
    slack = margin - similarities.diagonal()[:, None]
    hinges = F.relu(slack + similarities) + F.relu(slack + similarities.T)
    return (hinges * negatives).sum(dim=1) / negatives.sum(dim=1).clamp(min=1)


def softmax_loss(similarities: Tensor, negatives: Tensor) -> Tensor:
    """In place of Eq. 7: a video picks its sentence from among the negatives, and a sentence its video."""
    candidates = negatives | torch.eye(len(negatives), dtype=torch.bool, device=negatives.device)
    logits = (similarities / _TEMPERATURE).masked_fill(~candidates, -math.inf)
    return -(logits.log_softmax(dim=0).diagonal() + logits.log_softmax(dim=1).diagonal())


def localisation_loss(frame_logits: Tensor, spans: Tensor) -> Tensor:
    """Eq. 8, from (sentences, frames) and (sentences, 2)."""
    frames = frame_logits.shape[1]
    mask, log_weights = log_mask(spans, frames).exp(), frame_logits.log_softmax(dim=1)
    # 1 − W is the weight of the other frames. Their sum has a finite log even where W rounds to 1.
    itself = torch.eye(frames, dtype=torch.bool, device=spans.device)
    log_others = log_weights[:, None].masked_fill(itself, -math.inf).logsumexp(dim=2)
    return -(mask * log_weights + (1 - mask) * log_others).mean(dim=1).sum()


def caption_loss(log_probabilities: Tensor, words: Tensor, word_weights: Tensor, gamma: float) -> Tensor:
    """Eq. 18, from (sentences, words). Wˢ is detached, or it would move to the easiest words."""
    weighted = (1 + gamma * word_weights.detach()) * log_probabilities
    return -(weighted.sum(dim=1) / (words != PAD).sum(dim=1)).sum()
