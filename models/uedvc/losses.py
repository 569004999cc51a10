"""UEDVC's losses, each summed over its targets, and the counts of their targets and operations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eventcap.core.tensors import Array, send, take
from eventcap.models.uedvc.lanes import places
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.planner import Planner
from eventcap.models.uedvc.rows import NO_TARGET, UNSEEN, EventToken, Rows, inside
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.models.uedvc.span_scorer import span_loss
from eventcap.training.task import ForwardPass

_LOSSES = ("words", "frames", "events", "stops", "spans")


def row_losses(network: UEDVC, rows: Rows, label_smoothing: float, with_states: bool = False) -> ForwardPass:
    """The sums over the words, frames, events, stop decisions and timelines that the rows ask for.

    Rows that come without a plan are planned here. `with_states` adds the states of the frames and of the
    text to the outputs. Without it, rows that have only timelines skip the transformer.
    """
    if rows.plan is None:
        rows = Planner(network.settings, rows, network.device).planned().to(network.device)
    assert rows.plan
    plan, losses = rows.plan.content, dict.fromkeys(_LOSSES, rows.features.new_zeros(()))
    for group in plan.timelines:
        losses["spans"] = losses["spans"] + span_loss(network.score_spans(rows, group), group.events)
    if not (plan.captions or plan.sequences or with_states):
        return ForwardPass(losses, {})

    video, outputs = network.encode_video(rows, plan.video), {"frame_mask": plan.present}
    if with_states:
        outputs["frames"] = F.embedding(plan.frame_places, video.states) * plan.present[..., None]
    if captions := plan.captions:
        logits, features, _, text = network.read_captions(video, captions)
        words, count = captions.word_targets, captions.word_count
        losses["words"] = word_loss(logits, words, label_smoothing)
        outputs |= {"word_logits": logits[:count], "words": words[:count]}
        if with_states and rows.captions:
            slots = rows.captions.words  # those that no other slot attends to are padding, or an added [MASK]
            shown, packed = (send(a, text.device) for a in (slots.order != UNSEEN, places(slots.present)))
            outputs |= {"text": F.embedding(packed * shown, text) * shown[..., None], "text_mask": shown}
        if len(features):
            originals = take(rows.features.flatten(0, 1), captions.frame_targets)
            losses["frames"] = frame_loss(features, network.video.input(rows.space).standardize(originals))

    if sequences := plan.sequences:
        logits, stops, _ = network.read_events(video, sequences)
        if stops is not None:
            losses["stops"] = F.binary_cross_entropy_with_logits(
                stops, sequences.ends.float(), reduction="sum"
            )
        losses["events"] = event_loss(logits, sequences.target_spans, sequences.counted)
        outputs["event_logits"] = logits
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


def useful_operations(network: UEDVC, rows: Rows, vocabulary_size: int) -> float:
    """The FLOPs of the matrix products that some target needs in a training pass, from the rows' layout.

    Padding, attention among a block's own slots, the event heads and the span scorer are not counted.
    """
    if rows.captions is None and rows.events is None:  # only the span scorer runs
        return 0
    settings, frames = network.settings, rows.present.numpy().sum(axis=1)
    width, feature_width = settings.width, network.video.input(rows.space).projection.in_features

    def encoder(layers: int, given: Array, wanted: Array, seen: Array | int = 0) -> int:
        """An encoder's multiplications. A block has `given` slots, `wanted` outputs and `seen` frames."""
        after_keys = 2 * width * (width + settings.feedforward + seen)
        return int((layers * given * 2 * width**2 + ((layers - 1) * given + wanted) * after_keys).sum())

    def crossing(row: Array, given: Array, wanted: Array, want_frames: bool) -> int:
        if not settings.shared_frames:
            given, wanted = given + frames[row], wanted + frames[row] * want_frames
        return encoder(settings.cross_layers, given, wanted, frames[row])

    total = encoder(settings.video_layers, frames, frames, frames)
    pointing = rows.events is not None and settings.event_pointer
    if settings.shared_frames:
        total += encoder(settings.cross_layers, frames, frames * pointing, frames)
    if (blocks := rows.captions) is not None:
        events, words = blocks.events.present.sum(axis=1), blocks.words.present.sum(axis=1)
        targets, queries = blocks.words.asked.sum(axis=1), blocks.queries.asked.sum(axis=1)
        total += encoder(settings.event_layers, events, events) + encoder(settings.text_layers, words, words)
        total += crossing(blocks.row, events + words + queries, targets + queries, want_frames=False)
        head = vocabulary_size + width * settings.next_word
        total += width * int(targets.sum() * head + queries.sum() * feature_width)
    if (blocks := rows.events) is not None:
        events = blocks.events.present.sum(axis=1)
        total += encoder(settings.event_layers, events, events)
        total += crossing(blocks.row, events, blocks.events.asked.sum(axis=1), pointing)
    # A multiply-add is 2 operations and its backward pass 4, or only 2 where the input needs no gradient.
    return 6.0 * total + 4.0 * int(frames.sum()) * feature_width * width


def word_loss(logits: Tensor, words: Tensor, label_smoothing: float) -> Tensor:
    """Eq. 1 (MLM) and Eq. 7 (captioning): the negative log-likelihood of the masked words."""
    return _CrossEntropy.apply(logits, words, label_smoothing)


class _CrossEntropy(torch.autograd.Function):
    """The summed cross-entropy with label smoothing, in float32.

    Autograd would build the gradient from several tensors as large as the logits, which takes a tenth of a
    narrow network's step. Here it is one: the predicted distribution less the smoothed target.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, words: Tensor, smoothing: float) -> Tensor:
        counted, words = words[:, None] != NO_TARGET, words[:, None].clamp(min=0)
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        context.save_for_backward(logits, words, counted)
        context.smoothing = smoothing
        return -logs.gather(1, words).lerp(logs.mean(dim=1, keepdim=True), smoothing).where(counted, 0).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        (logits, words, counted), smoothing = context.saved_tensors, context.smoothing
        errors = logits.softmax(dim=1, dtype=torch.float32).sub_(smoothing / logits.shape[1])
        errors.scatter_add_(1, words, errors.new_full(words.shape, smoothing - 1))
        return errors.mul_(scale * counted), None, None


def frame_loss(predicted: Tensor, original: Tensor) -> Tensor:
    """Eq. 2 and Eq. 3 (MVFR): the squared error of the hidden frames, as a mean over the feature width."""
    return (predicted - original).square().mean(dim=-1).sum()


def event_loss(logits: Tensor, spans: Tensor, counted: Tensor) -> Tensor:
    """Eq. 4 and Eq. 5 (MEFM), and Eq. 6 (detection): binary cross-entropy, summed over the frames.

    The paper prints Eq. 5 without its minus sign.
    """
    labels = inside(spans, logits.shape[1]).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="none").where(counted, 0).sum()
