"""How stretches of a video resemble each other: the span scorer's evidence of where events begin and end.

All cues come from cosine similarities between rows of features. They have no weights, so they mean the same
for any extractor and cannot be learned by heart. Edge t is the point between rows t - 1 and t.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCALES = [2**power for power in range(6)]  # the numbers of rows that are compared on each side of an edge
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
        scales, around = 2 ** torch.arange(len(_SCALES), device=edge.device), edge[..., None]
        first, last = (around - scales).clamp(min=0), (around + scales).minimum(self._lengths[..., None])
        contrasts = self._contrast(first, around.expand_as(first), last)
        best, totals = self._best_matches()
        means = totals / around.clamp(min=1).minimum(scales[1:])
        wider = torch.cat([contrasts[:, :, 1:], torch.stack([best, means], dim=3)], dim=3)
        found = torch.cat([contrasts[:, :, 0], wider.flatten(2)], dim=2)
        inner = ((edge > 0) & (edge < self._lengths))[..., None]
        cues, count = found * inner, inner.sum(dim=1, keepdim=True).clamp(min=1)
        deviations = (cues - cues.sum(dim=1, keepdim=True) / count) * inner
        variances = deviations.square().sum(dim=1, keepdim=True) / count
        return torch.cat([cues, deviations / (variances + 1e-3).sqrt()], dim=2)

    def span_cues(self, first: Tensor, last: Tensor) -> Tensor:
        """(videos, spans, SPAN_CUES): a span's scatter, its contrast to each side, and that of its halves."""
        length = last - first
        before, after = (first - length).clamp(min=0), (last + length).minimum(self._lengths)
        cuts = (before, first, last), (first, last, after), (first, first + length // 2, last)
        contrasts = self._contrast(*(torch.stack(each, dim=2) for each in zip(*cuts, strict=True)))
        scatter = (1 - self._mean((first, last), (first, last))) / self._variance
        return torch.cat([scatter[..., None], contrasts.flatten(2)], dim=2)

    def _best_matches(self) -> tuple[Tensor, Tensor]:
        """Give each row before an edge its best match after it. Returns the largest of those, and their sum.

        A shot that returns after an edge shows that the edge is only a cut within an event.
        Both results are (videos, edges, scales), for all scales but the first.
        """
        margin = _SCALES[-1]
        padded = F.pad(self._matrix, (margin, 2 * margin, margin, 0))
        videos, rows, side = padded.shape
        # band[v, i, d] compares row i - margin with the row d + 1 after it, and then with a run from there.
        band = padded.as_strided((videos, rows, 2 * margin - 1), (rows * side, side + 1, 1), 1)
        best, totals = [], []
        for scale in _SCALES[1:]:
            band = band[..., : -scale // 2].maximum(band[..., scale // 2 :]).contiguous()
            width = band.shape[2]
            shape, strides = (videos, self._edges, scale), (rows * width, width, width - 1)
            matches = band.as_strided(shape, strides, (margin - scale) * width + scale - 1)
            best.append(matches.amax(dim=2))
            totals.append(matches.sum(dim=2))
        return torch.stack(best, dim=2), torch.stack(totals, dim=2)

    def _contrast(self, first: Tensor, edge: Tensor, last: Tensor) -> Tensor:
        """The distance and the cosine between the mean rows before and after `edge`, or 0 if one is empty.

        The arguments are (videos, ...), and the result is (videos, ..., 2).
        """
        shape, (first, edge, last) = edge.shape, (each.flatten(1) for each in (first, edge, last))
        before, after = (first, edge), (edge, last)
        left, right, across = self._mean(before, before), self._mean(after, after), self._mean(before, after)
        distance = ((left + right - 2 * across).clamp(min=0) / self._variance).sqrt()
        cosine = across / (left * right).clamp(min=1e-6).sqrt()
        both_sides = ((first < edge) & (edge < last))[..., None]
        return (torch.stack([distance, cosine], dim=2) * both_sides).view(*shape, 2)

    def _mean(self, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]) -> Tensor:
        """The mean similarity between two ranges of rows, which is the dot product of their mean rows."""
        (top, bottom), (left, right) = rows, columns

        def corner(row: Tensor, column: Tensor) -> Tensor:
            return self._sums.gather(1, column.add(row, alpha=self._edges))

        total = corner(bottom, right) - corner(top, right) - corner(bottom, left) + corner(top, left)
        return total.float() / ((bottom - top) * (right - left)).clamp(min=1)
