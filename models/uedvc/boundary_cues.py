"""How stretches of a video resemble each other: the span scorer's evidence of where events begin and end.

All cues come from cosine similarities between rows of features. They have no weights, so they mean the same
for any extractor and cannot be learned by heart. Edge t is the point between rows t - 1 and t.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCALES = (1, 2, 4, 8, 16, 32)  # the numbers of rows that are compared on each side of an edge
EDGE_CUES, SPAN_CUES = 8 * len(_SCALES) - 4, 7


class SelfSimilarity:
    """The similarity of every row to every other, with a summed-area table for the mean of any block."""

    def __init__(self, features: Tensor, lengths: Tensor) -> None:
        """`features` is (videos, rows, width), with zeros after each video's length, (videos, 1)."""
        unit = F.normalize(features, dim=2)
        self._lengths, self._edges = lengths, features.shape[1] + 1
        self._matrix = unit @ unit.mT
        # In float32, a small block's sum would drown in the rounding of the large sums around it.
        self._sums = F.pad(self._matrix, (1, 0, 1, 0)).double().cumsum_(2).cumsum_(1).flatten(1)
        whole = torch.zeros_like(lengths), lengths
        self._variance = (1 - self._mean(whole, whole)).clamp(min=1e-3)

    def edge_cues(self) -> Tensor:
        """(videos, rows + 1, EDGE_CUES): how the two sides of each edge differ, at each scale.

        Each cue comes twice: as it is, and in standard deviations from its mean over the video.
        """
        edge = torch.arange(self._edges, device=self._lengths.device).minimum(self._lengths)
        margin = _SCALES[-1]
        padded = F.pad(self._matrix, (margin,) * 4)
        side, found = padded.shape[1], []
        for scale in _SCALES:
            found += self._contrast((edge - scale).clamp(min=0), edge, (edge + scale).minimum(self._lengths))
            if scale > 1:
                # A shot that returns after an edge shows that the edge is only a cut within an event. So each
                # row before the edge is given its best match after it, from a view of blocks by the diagonal.
                shape, strides = (len(padded), self._edges, scale, scale), (side * side, side + 1, side, 1)
                matches = padded.as_strided(shape, strides, (margin - scale) * side + margin).amax(dim=3)
                found += [matches.amax(dim=2), matches.sum(dim=2) / edge.clamp(1, scale)]
        inner = ((edge > 0) & (edge < self._lengths))[..., None]
        cues, count = torch.stack(found, dim=2) * inner, inner.sum(dim=1, keepdim=True).clamp(min=1)
        deviations = (cues - cues.sum(dim=1, keepdim=True) / count) * inner
        variances = deviations.square().sum(dim=1, keepdim=True) / count
        return torch.cat([cues, deviations / (variances + 1e-3).sqrt()], dim=2)

    def span_cues(self, first: Tensor, last: Tensor) -> Tensor:
        """(videos, spans, SPAN_CUES): a span's scatter, its contrast to each side, and that of its halves."""
        length = last - first
        cues = [
            (1 - self._mean((first, last), (first, last))) / self._variance,
            *self._contrast((first - length).clamp(min=0), first, last),
            *self._contrast(first, last, (last + length).minimum(self._lengths)),
            *self._contrast(first, first + length // 2, last),
        ]
        return torch.stack(cues, dim=2)

    def _contrast(self, first: Tensor, edge: Tensor, last: Tensor) -> list[Tensor]:
        """The distance and the cosine between the mean rows before and after `edge`, or 0 if one is empty."""
        before, after = (first, edge), (edge, last)
        left, right, across = self._mean(before, before), self._mean(after, after), self._mean(before, after)
        distance = ((left + right - 2 * across).clamp(min=0) / self._variance).sqrt()
        cosine = across / (left * right).clamp(min=1e-6).sqrt()
        return [cue * ((first < edge) & (edge < last)) for cue in (distance, cosine)]

    def _mean(self, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]) -> Tensor:
        """The mean similarity between two ranges of rows, which is the dot product of their mean rows."""
        (top, bottom), (left, right) = rows, columns

        def corner(row: Tensor, column: Tensor) -> Tensor:
            return self._sums.gather(1, row * self._edges + column)

        total = corner(bottom, right) - corner(top, right) - corner(bottom, left) + corner(top, left)
        return total.float() / ((bottom - top) * (right - left)).clamp(min=1)
