"""Token merging (Bolya and Hoffman 2023), which spares a picture encoder the patches that repeat others.

In each layer, the patches that are most like another share one token with it. Every patch keeps its own
state, and takes the change that the layer made to its token.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_KEPT = 11 / 16  # of the tokens. At a half, the captions' distribution moves five times as far.


class MergingLayer(nn.Module):
    """Wraps a layer of a vision transformer whose patches form a square."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, states: Tensor, padding: Tensor | None) -> Tensor:
        if padding is not None:
            return self.layer(states, padding)
        return torch.stack([self._picture(patches) for patches in states])

    def _picture(self, patches: Tensor) -> Tensor:
        tokens = _tokens_of(self.layer.layer_norm1(patches).float())
        sizes = tokens.bincount().to(patches.dtype)
        merged = (
            patches.new_zeros(len(sizes), patches.shape[1]).index_add_(0, tokens, patches) / sizes[:, None]
        )
        # A token draws as much attention as its patches would together.
        changed = self.layer(merged[None], sizes.log()[None, None, None])[0]
        return patches + (changed - merged)[tokens]


def _tokens_of(patches: Tensor) -> Tensor:
    """Each patch's token. A patch can join any anchor, and each square of two by two has one."""
    side, kept = math.isqrt(len(patches)), round(_KEPT * len(patches))
    anchors = torch.arange(len(patches)).view(side, side)[::2, ::2].flatten()
    directions = nn.functional.normalize(patches - patches.mean(dim=0))
    likeness, nearest = (directions @ directions[anchors].T).max(dim=1)
    likeness[anchors] = -math.inf
    ranks = likeness.argsort().argsort()
    return torch.where(ranks < kept, ranks, ranks[anchors[nearest]])
