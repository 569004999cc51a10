"""UEDVC's losses, each summed over its targets. Fine-tuning uses the same ones on other rows."""

import torch.nn.functional as F
from torch import Tensor

from eventcap.core.tensors import send
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.rows import Blocks, EventToken, Rows, Slots, inside
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.models.uedvc.span_scorer import span_loss
from eventcap.training.task import ForwardPass

_LOSSES = ("words", "frames", "events", "stops", "spans")


def row_losses(network: UEDVC, rows: Rows, label_smoothing: float, with_frames: bool = True) -> ForwardPass:
    """The sums over the words, frames, events, stop decisions and timelines that the rows ask for.

    Rows with only timelines need no transformer, and skip it unless `with_frames` asks for its states.
    """
    device = network.device
    losses = dict.fromkeys(_LOSSES, rows.features.new_zeros(()))
    for group in rows.timelines.groups() if rows.timelines else ():
        scored = network.score_spans(rows, group)
        losses["spans"] = losses["spans"] + span_loss(scored, send(group.events, device))
    if rows.captions is None and rows.events is None and not with_frames:
        return ForwardPass(losses, {})

    video = network.encode_video(rows, for_events=rows.events is not None)
    outputs = {"frames": video.states, "frame_mask": rows.present}
    if (blocks := rows.captions) is not None:
        captions = network.read_captions(video, blocks)
        words, queries = blocks.words, blocks.queries
        losses["words"] = word_loss(
            captions.word_logits, send(words.target[words.asked], device), label_smoothing
        )
        outputs |= {"word_logits": captions.word_logits, "words": words.target[words.asked]}
        hidden = _row_of_targets(blocks, queries), queries.position[queries.asked]
        originals = rows.features[send(hidden[0], device), send(hidden[1], device)]
        losses["frames"] = frame_loss(
            captions.features, network.video.input(rows.space).standardize(originals)
        )

    if (blocks := rows.events) is not None:
        events, slots = network.read_events(video, blocks), blocks.events
        counted = rows.present[_row_of_targets(blocks, slots)]
        if events.stop_logits is not None:  # the end is then a decision of its own, not an empty event
            ends = slots.target[slots.asked] == EventToken.END
            counted = counted & ~ends[:, None]
            losses["stops"] = F.binary_cross_entropy_with_logits(
                events.stop_logits, send(ends.float(), device), reduction="sum"
            )
        spans = send(slots.target_span[slots.asked], device)
        losses["events"] = event_loss(events.frame_logits, spans, send(counted, device))
        outputs["event_logits"] = events.frame_logits
    return ForwardPass(losses, outputs)


def row_targets(rows: Rows, settings: ModelSettings) -> dict[str, int]:
    """How many terms each sum of `row_losses` has."""
    counts = dict.fromkeys(_LOSSES, 0)
    if rows.timelines is not None:
        counts["spans"] = len(rows.timelines.row)
    if rows.captions is not None:
        counts["words"] = int(rows.captions.words.asked.sum())
        counts["frames"] = int(rows.captions.queries.asked.sum())
    if rows.events is not None:
        slots = rows.events.events
        counts["events"] = int(slots.asked.sum())
        if settings.event_pointer:
            counts["stops"] = counts["events"]
            counts["events"] -= int((slots.target == EventToken.END).sum())
    return counts


def word_loss(logits: Tensor, words: Tensor, label_smoothing: float) -> Tensor:
    """Eq. 1 (MLM) and Eq. 7 (captioning): the negative log-likelihood of the masked words."""
    return F.cross_entropy(logits, words, label_smoothing=label_smoothing, reduction="sum")


def frame_loss(predicted: Tensor, original: Tensor) -> Tensor:
    """Eq. 2 and Eq. 3 (MVFR): the squared error of the hidden frames, as a mean over the feature width."""
    return (predicted - original).square().mean(dim=-1).sum()


def event_loss(logits: Tensor, spans: Tensor, counted: Tensor) -> Tensor:
    """Eq. 4 and Eq. 5 (MEFM), and Eq. 6 (detection): binary cross-entropy, summed over the frames.

    The paper prints Eq. 5 without its minus sign.
    """
    labels = inside(spans, logits.shape[1]).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="none").where(counted, 0).sum()


def _row_of_targets(blocks: Blocks, slots: Slots) -> Tensor:
    return blocks.row[:, None].expand_as(slots.target)[slots.asked]
