"""EC-SL's attention blocks (section 3.2), through which the localiser's concepts reach the captioner."""

import torch
from torch import Tensor, nn

from eventcap.models.ecsl.settings import EcslSettings


class AttentionBlock(nn.Module):
    """Eq. 10, MAB(X, Y), read as LN(H + FFN(H)). With Y = X it is Eq. 11's SAB."""

    def __init__(self, settings: EcslSettings) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(settings.width, settings.heads, batch_first=True)
        self.feedforward = feedforward(settings.width)
        self.first_norm, self.second_norm = nn.LayerNorm(settings.width), nn.LayerNorm(settings.width)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        hidden = self.first_norm(queries + self.attention(queries, keys, keys, need_weights=False)[0])
        return self.second_norm(hidden + self.feedforward(hidden))


class InducedSetAttention(nn.Module):
    """Eq. 14: Eq. 12's block, with concept features for its inducing points."""

    def __init__(self, settings: EcslSettings) -> None:
        super().__init__()
        self.gather = AttentionBlock(settings)
        self.spread = AttentionBlock(settings)

    def forward(self, frames: Tensor, concept_features: Tensor, chosen: Tensor) -> Tensor:
        """Both kinds of features are (videos, frames, width). `chosen`, (videos, K), names frames."""
        points = concept_features.take_along_dim(chosen[..., None], dim=1)
        return self.spread(frames, self.gather(points, concept_features))


class Gate(nn.Module):
    """Eq. 15: each frame's own mixture of the enhanced and the original features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.logit = nn.Linear(2 * width, 1)

    def forward(self, enhanced: Tensor, original: Tensor) -> Tensor:
        gate = self.logit(torch.cat([enhanced, original], dim=-1)).sigmoid()
        return gate * enhanced + (1 - gate) * original


def top_frames(contributions: Tensor, count: int) -> Tensor:
    """Eq. 13: for each of a video's top concepts, the frame that gives most to it. A frame may come twice.

    From (videos, frames, concepts) to (videos, count).
    """
    top = contributions.sum(dim=1).topk(min(count, contributions.shape[2])).indices
    return contributions.take_along_dim(top[:, None], dim=2).argmax(dim=1)


def feedforward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
