"""The default presets' detector: a small network that scores whole spans by what the metrics reward.

It reads a video's features at their own rate, apart from the transformer. Dilated convolutions turn boundary
cues and a narrow projection of the features into a state for each edge between two rows. The video is then
cut into equal bins, and each bin offers its likeliest start and its likeliest end. Every pair of these is a
candidate, so the candidates always cover the whole video, and yet lie exactly on any boundary that shows.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.models.decoding.spans import THRESHOLDS, tiou
from eventcap.models.uedvc.boundary_cues import EDGE_CUES, SPAN_CUES, SelfSimilarity
from eventcap.models.uedvc.settings import ModelSettings

_BINS = 40
_DILATIONS = (1, 2, 4, 8, 16)
_NOISE_ROWS = 8
_PRIORS, _INNER_CUES = 5, 3  # the widths of `_edge_priors` and `_span_priors`, and of `_inner_boundaries`
_TYPICAL_VIDEO, _TYPICAL_EVENT = 128, 30  # in rows; they only centre the logarithms of lengths
_SHARPNESS = 30  # an event is shared out among the candidates by a softmax of this times their tIoU with it
_COUNT_WEIGHT, _BOUNDARY_WEIGHT, _INSIDE_WEIGHT = 0.05, 3.0, 0.6  # in the loss, beside 1 for the matches


class ScoredSpans(NamedTuple):
    spans: Tensor  # (videos, candidates, 2), as shares of the video's length
    real: Tensor  # (videos, candidates): False for an empty span, or a repeat in a video of few rows
    match_logits: Tensor  # (videos, candidates, thresholds): whether some event's tIoU with it is above each
    log_counts: Tensor  # (videos, candidates): the log of the expected number of events at the candidate
    edge_logits: Tensor  # (videos, rows + 1, 3): whether an event starts, ends, or covers the next row
    lengths: Tensor  # (videos, 1)


class SpanScorer(nn.Module):
    most_overlap: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self._dropout = settings.scorer_width, settings.dropout / 2
        self.input = nn.Linear(settings.scorer_content + EDGE_CUES + _PRIORS, width)
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, width) for _ in _DILATIONS)
        self.norm = nn.LayerNorm(width)
        self.edge_head = nn.Linear(width, 3)
        self.edge_roles = nn.Linear(width, 4 * width)  # as a span's start, end, inside and whole video
        self.span_input = nn.Linear(SPAN_CUES + _PRIORS + _INNER_CUES, width)
        self.span_hidden = nn.Linear(width, width)
        self.span_head = nn.Linear(width, len(THRESHOLDS) + 1)
        # Boundaries and matches are rare, and the biases start there so that training need not find that out.
        self.edge_head.bias.data[:2] = -3
        self.span_head.bias.data = torch.tensor([-1.0, -2, -3, -4, 0.7])
        # The largest tIoU that two detected events may have. Training measures it on the annotations.
        self.register_buffer("most_overlap", torch.zeros(()))

    def forward(self, features: Tensor, content: Tensor, lengths: Tensor, durations: Tensor) -> ScoredSpans:
        """Score the candidate spans of standardised `features`, (videos, rows, width).

        `content` is their projection. `lengths`, (videos, 1), counts each video's rows, and `durations`
        is its duration, in unaveraged rows at the training data's rate.
        """
        edge = torch.arange(features.shape[1] + 1, device=features.device)
        is_row, is_edge = (edge < lengths)[..., None].float(), (edge <= lengths)[..., None].float()
        similarity = SelfSimilarity(features, lengths)
        inputs = F.pad(content, (0, 0, 0, 1)) * is_row, similarity.edge_cues()
        states = self.input(torch.cat([*inputs, _edge_priors(edge, lengths, durations)], dim=2))
        states = self._convolve(states, is_edge)
        edge_logits = self.edge_head(states)

        # Candidate c runs from the start in bin `opens[c]` to the end in bin `closes[c]`.
        chances = edge_logits.detach()[..., :2].sigmoid()
        starts, ends, filled = _best_in_each_bin(chances, lengths)
        opens, closes = torch.triu_indices(_BINS, _BINS, device=features.device)
        first, last = starts[:, opens], ends[:, closes]
        real = filled[:, opens] & filled[:, closes] & (first < last)
        last = last.maximum(first + 1)

        as_start, as_end, inside, whole = self.edge_roles(states).chunk(4, dim=2)
        totals = F.pad(inside.cumsum(dim=1), (0, 0, 1, 0))
        video = (whole * is_edge).sum(dim=1, keepdim=True) / (lengths[..., None] + 1)

        start_chances = chances[..., 0].gather(1, starts)
        inner = _inner_boundaries(chances, start_chances, first, last, opens, closes)
        cues = [similarity.span_cues(first, last), _span_priors(first, last, lengths, durations), inner]
        hidden = (
            self.span_input(torch.cat(cues, dim=1).mT.contiguous())
            + _at(as_start + video, first)
            + _at(as_end, last)
        )
        hidden = hidden.addcmul(_at(totals, last) - _at(totals, first), 1 / (last - first)[..., None])
        logits = self.span_head(self.span_hidden(hidden.relu()).relu())
        spans = (torch.stack([first, last], dim=1).double() / lengths[..., None]).mT
        log_counts = (logits[..., -1] - real.sum(dim=1, keepdim=True).log()).clamp(max=5)
        return ScoredSpans(spans, real, logits[..., :-1], log_counts, edge_logits, lengths)

    def _convolve(self, states: Tensor, is_edge: Tensor) -> Tensor:
        """Padding is kept at zero, so that a video's result does not depend on the others in its batch."""
        states, ones = states * is_edge, torch.ones_like(states[:, :1])
        for dilation, convolution in zip(_DILATIONS, self.convolutions, strict=True):
            # As one matrix product, this is much faster on a CPU than a dilated nn.Conv1d.
            padded = F.pad(states, (0, 0, dilation, dilation))
            taps = torch.cat([padded[:, : -2 * dilation], states, padded[:, 2 * dilation :]], dim=2)
            channels = F.dropout(ones, self._dropout, self.training)
            states = states + convolution(taps).relu() * (channels * is_edge)
        return self.norm(states) * is_edge


def projected_noise(features: Tensor, projection: nn.Linear) -> Tensor:
    """What Gaussian noise on `features` would add to their projection. It changes only every few rows.

    Convolutions would average away noise on single rows. This noise drowns the faint directions by which the
    scorer could recognise a training video, and leaves the strong ones that many videos share.
    """
    videos, rows, width = features.shape
    noise = torch.randn(videos, rows // _NOISE_ROWS + 2, width, device=features.device)
    shift = int(torch.randint(_NOISE_ROWS, ()))
    return F.linear(noise, projection.weight).repeat_interleave(_NOISE_ROWS, dim=1)[:, shift : shift + rows]


def span_loss(scored: ScoredSpans, events: Tensor) -> Tensor:
    """The scorer's loss, summed over videos. `events` is (videos, events, 2), padded with empty spans.

    Each part is a proper scoring rule, so the scorer's chances stay honest where it cannot know.
    """
    real, lengths = scored.real, scored.lengths
    is_event = events[..., :1] < events[..., 1:]
    overlaps = tiou(scored.spans.float()[:, None], events[:, :, None])[..., 0]  # (videos, events, candidates)
    best = overlaps.amax(dim=1)
    matched = torch.stack([best > threshold for threshold in THRESHOLDS], dim=2).float()
    matches = F.binary_cross_entropy_with_logits(scored.match_logits, matched, reduction="none").sum(dim=2)
    matches = (matches * real).sum(dim=1) / real.sum(dim=1)

    shares = (_SHARPNESS * overlaps).where(real[:, None], -torch.inf).softmax(dim=2)
    poisson = scored.log_counts.exp() - (shares * is_event).sum(dim=1) * scored.log_counts
    counts = (poisson * real).sum(dim=1)

    # A boundary between two edges is shared between them. The offsets are (videos, events, 2, edges).
    edge = torch.arange(scored.edge_logits.shape[1], device=events.device)
    offsets = edge - (events * lengths[..., None])[..., None]
    boundaries = ((1 - offsets.abs()).clamp(min=0) * is_event[..., None]).amax(dim=1)
    covered = ((offsets[:, :, :1] > -0.5) & (offsets[:, :, 1:] < -0.5)).any(dim=1)
    targets = torch.cat([boundaries, covered], dim=1)
    edges = F.binary_cross_entropy_with_logits(scored.edge_logits.mT.contiguous(), targets, reduction="none")
    edges = _BOUNDARY_WEIGHT * edges[:, :2].sum(dim=1) + _INSIDE_WEIGHT * edges[:, 2]
    edges = (edges * (edge <= lengths) / (lengths + 1)).sum(dim=1)
    return (matches + _COUNT_WEIGHT * counts + edges).sum()


def _best_in_each_bin(chances: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's likeliest start and end, and whether it has a row at all. Each is (videos, bins)."""
    limits = torch.arange(_BINS + 1, device=lengths.device) * lengths // _BINS
    low, high = limits[:, :-1, None], limits[:, 1:, None]
    rows = (low + torch.arange(chances.shape[1] // _BINS + 1, device=low.device)).minimum(
        low.maximum(high - 1)
    )

    def likeliest(chance: Tensor, edges: Tensor) -> Tensor:
        best = chance.gather(1, edges.flatten(1)).view_as(edges).argmax(dim=2, keepdim=True)
        return edges.gather(2, best)[..., 0]

    return likeliest(chances[..., 0], rows), likeliest(chances[..., 1], rows + 1), (low < high)[..., 0]


def _inner_boundaries(
    chances: Tensor, start_chances: Tensor, first: Tensor, last: Tensor, opens: Tensor, closes: Tensor
) -> Tensor:
    """Signs that a candidate holds several events: its expected starts and ends, and its likeliest start."""
    totals, bins = chances.cumsum(dim=1), torch.arange(_BINS, device=chances.device)
    expected = _at(totals, last - 1) - _at(totals, first)
    # likeliest[v, i, j] is the largest chance of a start in the bins strictly between i and j.
    likeliest = F.pad((start_chances[:, None] * (bins > bins[:, None])).cummax(dim=2).values, (1, 0))
    return torch.cat([expected.mT.log1p(), 3 * likeliest[:, None, opens, closes]], dim=1)


def _edge_priors(edge: Tensor, lengths: Tensor, durations: Tensor) -> Tensor:
    """Where each edge lies, and how long its video is."""
    place, size = 2 * edge / lengths - 1, (durations / _TYPICAL_VIDEO).log()
    return torch.stack(torch.broadcast_tensors(place, place.abs(), edge == 0, edge == lengths, size), dim=2)


def _span_priors(first: Tensor, last: Tensor, lengths: Tensor, durations: Tensor) -> Tensor:
    """Where each candidate lies and how long it is, scaled to about unit size."""
    start, end = first / lengths, last / lengths
    share = end - start
    sizes = share.log() + 1.5, (share * durations / _TYPICAL_EVENT).log()
    return torch.stack([4 * start - 2, 4 * end - 2, 4 * share - 2, *sizes], dim=1)


def _at(values: Tensor, edges: Tensor) -> Tensor:
    """The values, (videos, edges, width), at each video's own choice of edges."""
    videos, count, width = values.shape
    places = edges + torch.arange(0, videos * count, count, device=edges.device)[:, None]
    return values.reshape(-1, width).index_select(0, places.flatten()).view(videos, -1, width)
