"""How stretches of a video resemble each other: the span scorer's evidence of where events begin and end.

All cues come from cosine similarities between rows of features. They have no weights, so they mean the same
for any extractor and cannot be learned by heart. Edge t is the point between rows t - 1 and t.
Edges and spans lie along the last dimension while cues are computed, since a CPU vectorises only along that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCALES = [2**power for power in range(6)]  # the numbers of rows that are compared on each side of an edge
EDGE_CUES, SPAN_CUES = 8 * len(_SCALES) - 4, 7


class SelfSimilarity:
    """The similarity of every row to every other, with a summed-area table for the mean of any block."""

    def __init__(self, features: Tensor, lengths: Tensor) -> None:
        """`features` is (videos, rows, width), and `lengths` is (videos, 1)."""
        is_row = (torch.arange(features.shape[1], device=lengths.device) < lengths)[..., None].float()
        # Rows are measured from their own video's mean. From the training set's, all the rows of an
        # unfamiliar video would lie in one direction, and so look alike.
        centre = is_row.mT @ features / lengths[..., None]
        unit = F.normalize((features - centre) * is_row, dim=2)
        self._lengths, self._edges = lengths, features.shape[1] + 1
        self._matrix = unit @ unit.mT
        # In float32, a small block's sum would drown in the rounding of the large sums around it.
        self._sums = F.pad(self._matrix, (1, 0, 1, 0)).double().cumsum_(2).cumsum_(1).flatten(1)
        mean = self._sums.gather(1, lengths * (self._edges + 1)).float() / lengths.square()
        self._variance = (1 - mean).clamp(min=1e-3)[..., None]

    def edge_cues(self) -> Tensor:
        """(videos, rows + 1, EDGE_CUES): how the two sides of each edge differ, at each scale.

        Each cue comes twice: as it is, and in standard deviations from its mean over the video.
        """
        lengths = self._lengths[..., None]
        edge = torch.arange(self._edges, device=lengths.device).minimum(lengths)
        scales = 2 ** torch.arange(len(_SCALES), device=edge.device)[:, None]
        first, last = (edge - scales).clamp(min=0), (edge + scales).minimum(lengths)
        contrasts, _ = self._compare(torch.stack([first, edge.expand_as(first), last], dim=1))
        best, totals = self._best_matches()
        means = totals / edge.clamp(min=1).minimum(scales[1:])
        wider = torch.cat([contrasts[:, 1:], best[:, :, None], means[:, :, None]], dim=2)
        inner = ((edge > 0) & (edge < lengths)).float()
        cues = torch.cat([contrasts[:, 0], wider.flatten(1, 2)], dim=1) * inner
        count = (lengths - 1).clamp(min=1)
        deviations = (cues - cues.sum(dim=2, keepdim=True) / count) * inner
        variances = deviations.square().sum(dim=2, keepdim=True) / count
        return torch.cat([cues, deviations / (variances + 1e-3).sqrt()], dim=1).mT

    def span_cues(self, first: Tensor, last: Tensor) -> Tensor:
        """(videos, SPAN_CUES, spans): a span's scatter, and the contrasts to each side and of its halves."""
        length = last - first
        before, after = (first - length).clamp(min=0), (last + length).minimum(self._lengths)
        cuts = [before, first, first], [first, last, first + (length >> 1)], [last, after, last]
        stacked = torch.stack([edge for each in cuts for edge in each], dim=1)
        contrasts, alike = self._compare(stacked.unflatten(1, (3, 3)))
        scatter = (1 - alike[:, :1]) / self._variance
        return torch.cat([scatter, contrasts.flatten(1, 2)], dim=1)

    def _best_matches(self) -> tuple[Tensor, Tensor]:
        """Give each row before an edge its best match after it. Returns the largest of those, and their sum.

        A shot that returns after an edge shows that the edge is only a cut within an event.
        Both results are (videos, scales, edges), for all scales but the first.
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
        return torch.stack(best, dim=1), torch.stack(totals, dim=1)

    def _compare(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        """Compare neighbouring stretches of rows. `cuts`, (videos, 3, kinds, places), has their three edges.

        Returns the distance and the cosine between the two stretches' mean rows, (videos, kinds, 2, places),
        which are 0 if one is empty. The second result is the mean similarity within the later stretch.
        """
        corners = cuts[:, None].add(cuts[:, :, None], alpha=self._edges)
        sums = self._sums.gather(1, corners.flatten(1)).view_as(corners).diff(dim=1).diff(dim=2)
        sizes = cuts.diff(dim=1).float()
        areas = sizes[:, None] * sizes[:, :, None]
        # The mean similarity between two stretches is the dot product of their mean rows.
        left, across, _, right = (sums.float() / areas.clamp(min=1)).flatten(1, 2).unbind(1)
        distance = ((left + right).sub(across, alpha=2).clamp(min=0) / self._variance).sqrt()
        cosine = across * (left * right).clamp(min=1e-6).rsqrt()
        both_sides = areas[:, 0, 1, :, None].clamp(max=1)
        return torch.stack([distance, cosine], dim=2) * both_sides, right
