"""The rows of pretraining: which words, frames and events are masked (UEDVC, section 3.2)."""

from bisect import bisect_left
from collections.abc import Sequence

from numpy.random import Generator

from eventcap.datasets.sampling.examples import Example
from eventcap.datasets.text import END, MASK, SPECIAL_TOKENS, START
from eventcap.models.uedvc.rows import (
    UNSEEN,
    Block,
    EventToken,
    Row,
    Slot,
    caption_event,
    event_sequence,
    masked,
)


def choose(candidates: Sequence[int], rate: float, rng: Generator, at_least: int = 1) -> list[int]:
    """Pick a share `rate` of the candidates. The count is rounded at random, so that its mean is right."""
    count = max(at_least, int(rate * len(candidates) + rng.random()))
    return sorted(candidates[index] for index in rng.permutation(len(candidates))[:count].tolist())


def word_sequence(words: Sequence[int]) -> list[Slot]:
    return [Slot(token, position) for position, token in enumerate([START, *words, END])]


def three_modality_row(
    example: Example, rng: Generator, *, rate: float, vocabulary_size: int, mvfr: bool = True
) -> Row:
    """MLM and MVFR: a block for each caption, with its event, its masked words and its hidden frames."""
    spans = [example.spans[caption.event] for caption in example.captions]
    # Frames are masked once for the row, since masking for each caption would hide most where events overlap.
    described = sorted({frame for span in spans for frame in range(*span)})
    hidden = choose(described, rate, rng, at_least=0) if mvfr else []
    blocks = [
        Block(
            events=[caption_event(caption.event, span)],
            words=_mask_words(caption.words, rate, vocabulary_size, rng),
            queries=[
                Slot(0, frame, order=UNSEEN, target=0) for frame in hidden if span[0] <= frame < span[1]
            ],
        )
        for caption, span in zip(example.captions, spans, strict=True)
    ]
    return Row(example.features, captions=blocks, hidden_frames=hidden)


def two_modality_row(example: Example, rng: Generator, *, rate: float) -> Row:
    """MEFM: the video's event sequence, with some events masked. The span scorer trains beside it."""
    slots = event_sequence(example.spans)
    for position in choose(range(1, len(slots) - 1), rate, rng):
        slots[position] = masked(slots[position], EventToken.MASK)
    return Row(example.features, events=Block(slots), timeline=example.timeline)


def _mask_words(words: Sequence[int], rate: float, vocabulary_size: int, rng: Generator) -> list[Slot]:
    """As in BERT, a chosen word shows as [MASK] 80% of the time, a random word 10%, and itself 10%."""
    slots = word_sequence(words)
    for position in choose(range(1, len(slots) - 1), rate, rng):
        random_word = int(rng.integers(len(SPECIAL_TOKENS), vocabulary_size))
        shown = (MASK, random_word, slots[position].token)[bisect_left((0.8, 0.9), rng.random())]
        slots[position] = masked(slots[position], shown)
    return slots
