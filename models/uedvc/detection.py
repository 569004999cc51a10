"""Finding a video's events: with the span scorer, or by generating them in turn (UEDVC, section 3.3)."""

from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.datasets.frames import Span
from eventcap.models.decoding.spans import Detection, choose_events
from eventcap.models.uedvc.network import EventOutputs
from eventcap.models.uedvc.reader import Reader
from eventcap.models.uedvc.rows import (
    Block,
    Blocks,
    EventToken,
    Slot,
    caption_event,
    inside,
    left_to_right,
    mask_beside,
)
from eventcap.models.uedvc.span_scorer import ScoredSpans


class Generated(NamedTuple):
    span: Span
    confidence: float


@torch.no_grad()
def detect_by_scoring(reader: Reader, max_events: int) -> dict[int, list[Detection]]:
    """The events of each row that has a timeline, in the order of their starts."""
    assert reader.network.scorer and reader.rows.timelines
    found, most_overlap = [], float(reader.network.scorer.most_overlap)
    for group in reader.spans():
        scored = ScoredSpans(*(part.cpu() for part in group))
        chances, counts = scored.match_logits.sigmoid(), scored.log_counts.exp()
        for video, real in enumerate(scored.real):
            candidates = scored.spans[video, real], chances[video, real], counts[video, real]
            found.append(choose_events(*candidates, most_overlap, max_events))
    return dict(zip(reader.rows.timelines.row.tolist(), found, strict=True))


@torch.no_grad()
def generate_events(reader: Reader, max_events: int) -> list[list[Generated]]:
    """The events of each row, in the order generated. A row drops out of the batch when it ends."""
    found: list[list[Generated]] = [[] for _ in reader.rows.present]
    newest = dict.fromkeys(range(len(found)), Slot(EventToken.START, 0))  # each unfinished row's last slot
    cache = None
    for number in range(max_events):
        rows = list(newest)
        mask = mask_beside(Slot(EventToken.SPAN, number + 1), EventToken.MASK)
        blocks = Blocks.stack(rows, [Block([left_to_right(slot), mask]) for slot in newest.values()])
        outputs, cache = reader.events(blocks, cache)

        newest, unfinished = {}, []
        for place, (row, event) in enumerate(
            zip(rows, _read_events(outputs, reader.rows.present[rows]), strict=True)
        ):
            # A model that repeats a span has run out of events, and would go on repeating it.
            if event is not None and all(event.span != earlier.span for earlier in found[row]):
                found[row].append(event)
                newest[row] = caption_event(number, event.span)
                unfinished.append(place)
        if not unfinished:
            break
        cache = cache.reordered(torch.tensor(unfinished))
    return found


def best_expected_span(logits: Tensor) -> Tensor:
    """The span with the best expected tIoU: its expected overlap with the event over their expected union.

    The likeliest span would shrink to one frame wherever no frame reaches a probability of 0.5.
    """
    totals = torch.nn.functional.pad(logits.sigmoid().cumsum(dim=1), (1, 0))
    first, last = torch.triu_indices(totals.shape[1], totals.shape[1], offset=1, device=logits.device)
    overlap = totals[:, last] - totals[:, first]
    best = (overlap / (last - first + totals[:, -1:] - overlap)).argmax(dim=1)
    return torch.stack([first[best], last[best]], dim=1)


def first_to_last(logits: Tensor) -> Tensor:
    """The paper's rule: from the first frame that is predicted 1 to the last."""
    ones = (logits > 0).int()
    return torch.stack([ones.argmax(dim=1), logits.shape[1] - ones.flip(1).argmax(dim=1)], dim=1)


def _read_events(outputs: EventOutputs, present: Tensor) -> list[Generated | None]:
    """Each row's next event, or None where the sequence ends."""
    logits = outputs.frame_logits.float().masked_fill(~present.to(outputs.frame_logits.device), -1e4)
    if outputs.stop_logits is None:
        spans, goes_on = first_to_last(logits), logits.amax(dim=1).sigmoid()
    else:
        spans, goes_on = best_expected_span(logits), (-outputs.stop_logits.float()).sigmoid()

    # The confidence is the chance that there is an event, times the tIoU that the model expects of its span.
    chances, chosen = logits.sigmoid(), inside(spans, logits.shape[1])
    overlap = (chances * chosen).sum(dim=1)
    confidence = goes_on * overlap / (chosen.sum(dim=1) + chances.sum(dim=1) - overlap)
    return [
        Generated((first, last), score) if chance > 0.5 else None
        for (first, last), chance, score in zip(
            spans.tolist(), goes_on.tolist(), confidence.tolist(), strict=True
        )
    ]
