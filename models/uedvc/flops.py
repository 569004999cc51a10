"""The useful floating-point operations of a training pass, counted from the rows' layout.

They are those of the matrix products that some target needs. Padding does not count, and neither does
attention among a block's own slots, the small event heads or the span scorer, so the count is a little low.
"""

from eventcap.core.tensors import Array
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.rows import Rows


def useful_operations(network: UEDVC, rows: Rows, vocabulary_size: int) -> float:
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
