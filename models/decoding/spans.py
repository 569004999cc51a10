"""Choosing a video's events from scored candidate spans, for the best expected F1."""

from typing import NamedTuple

import torch
from torch import Tensor

THRESHOLDS = (0.3, 0.5, 0.7, 0.9)  # the tIoUs that recall and precision are averaged over
_APART = 0.1  # the largest tIoU between two spans that cannot be guesses at one event
_SAMPLES = 200  # spans drawn to stand for where the true events may be


class Detection(NamedTuple):
    start: float  # this and `end` are shares of the video's length
    end: float
    confidence: float


def tiou(first: Tensor, second: Tensor) -> Tensor:
    """The temporal IoU of each span with each: (..., m, 2) and (..., n, 2) give (..., m, n)."""
    start, end = first[..., None, :].unbind(-1)
    other_start, other_end = second[..., None, :, :].unbind(-1)
    overlap = (end.minimum(other_end) - start.maximum(other_start)).clamp(min=0)
    return overlap / (end - start + other_end - other_start - overlap).clamp(min=1e-9)


def choose_events(
    spans: Tensor, chances: Tensor, counts: Tensor, most_overlap: float, max_events: int
) -> list[Detection]:
    """Add the span that most raises the expected F1, until none does. Returns the events by their starts.

    `chances`, (spans, thresholds), are each span's chances of matching a true event, and give the expected
    precision. `counts`, (spans,), are the expected numbers of true events at each span, and give the recall.
    No two chosen events have a tIoU above `most_overlap`. A confidence is the chance of a tIoU above 0.5.
    """
    expected, confidences = float(counts.sum()), chances[:, THRESHOLDS.index(0.5)]
    if not expected:
        return []
    quantiles = (torch.arange(_SAMPLES) + 0.5) / _SAMPLES
    drawn, repeats = torch.searchsorted(counts.cumsum(0), quantiles * expected).unique(return_counts=True)
    # passed[s, d] is the share of the thresholds at which span s matches a true event at the drawn span d.
    passed = torch.bucketize(tiou(spans, spans[drawn]), torch.tensor(THRESHOLDS)) / len(THRESHOLDS)
    weights, precisions = repeats / _SAMPLES, chances.mean(dim=1)

    chosen: list[int] = []
    covered, overlaps, best = torch.zeros(len(drawn)), torch.zeros(len(spans)), 0.0
    allowed, guesses = torch.ones(len(spans), dtype=torch.bool), round(expected) + 1 if expected >= 0.5 else 0
    while len(chosen) < max_events:
        # F1 alone would reward many overlapping guesses, so they are limited to about the expected count.
        # That count is too low on unfamiliar videos, so a likely span apart from the others is still allowed.
        if len(chosen) >= guesses:
            allowed &= (confidences > 0.5) & (overlaps <= _APART)
        recall = passed.maximum(covered) @ weights
        precision = (precisions[chosen].sum() + precisions) / (len(chosen) + 1)
        f1 = allowed * 2 * recall * precision / (recall + precision).clamp(min=1e-9)
        if f1.max() <= best:
            break
        span, best = int(f1.argmax()), float(f1.max())
        chosen.append(span)
        covered = covered.maximum(passed[span])
        overlaps = overlaps.maximum(tiou(spans, spans[span, None])[:, 0])
        allowed &= overlaps <= most_overlap
        allowed[span] = False
    return sorted(
        Detection(start, end, confidence)
        for (start, end), confidence in zip(spans[chosen].tolist(), confidences[chosen].tolist(), strict=True)
    )
