"""The rows of fine-tuning and generative pretraining: a slot sees only what precedes it (Eq. 6 and 7)."""

from dataclasses import dataclass
from typing import NamedTuple

from numpy.random import Generator

from eventcap.datasets.sampling.examples import Example
from eventcap.datasets.text import END, MASK, START
from eventcap.models.uedvc.rows import (
    NO_TARGET,
    Block,
    EventToken,
    Row,
    Slot,
    caption_event,
    event_sequence,
    left_to_right,
    mask_beside,
    masked,
    predicting,
)
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.pretrain.masked_task import RowLayout
from eventcap.pretrain.masking import choose, word_sequence


@dataclass(frozen=True)
class CausalRows:
    all_targets: bool
    mask_rate: float
    next_word: bool = False

    def detection(self, example: Example, rng: Generator) -> Row:
        return Row(example.features, events=self._events(example, rng), timeline=example.timeline)

    def captioning(self, example: Example, rng: Generator) -> Row:
        return Row(example.features, captions=self._captions(example, rng))

    def joint(self, example: Example, rng: Generator) -> Row:
        """A row that trains detection and captioning from one pass over the frames."""
        events = self._events(example, rng)
        return Row(example.features, self._captions(example, rng), events, timeline=example.timeline)

    def _events(self, example: Example, rng: Generator) -> Block | None:
        """The event sequence. A clip has none to learn, and a timeline trains the span scorer instead."""
        if example.clip or example.timeline:
            return None
        return Block(self._with_targets(event_sequence(example.spans), EventToken.MASK, rng))

    def _captions(self, example: Example, rng: Generator) -> list[Block]:
        return [
            Block([caption_event(event, example.spans[event])], self._words(words, rng))
            for event, words in example.captions
        ]

    def _words(self, words: list[int], rng: Generator) -> list[Slot]:
        if not self.next_word:
            return self._with_targets(word_sequence(words), MASK, rng)
        targets = [*words, END]
        if not self.all_targets:
            chosen = choose(range(len(targets)), self.mask_rate, rng)
            targets = [word if position in chosen else NO_TARGET for position, word in enumerate(targets)]
        return predicting([START, *words], targets)

    def _with_targets(self, sequence: list[Slot], mask: int, rng: Generator) -> list[Slot]:
        """Any slot after the start marker can be a target, the end marker included."""
        slots = [left_to_right(slot) for slot in sequence]
        if self.all_targets:
            return slots[:-1] + [mask_beside(slot, mask) for slot in slots[1:]]
        for position in choose(range(1, len(slots)), self.mask_rate, rng):
            slots[position] = masked(slots[position], mask)
        return slots


class CausalLayouts(NamedTuple):
    detection: RowLayout
    captioning: RowLayout
    joint: RowLayout


def causal_layouts(design: ModelSettings, mask_rate: float) -> CausalLayouts:
    """The kinds of batch that teach a network of this design to detect and to caption."""
    rows, captions = CausalRows(design.all_targets, mask_rate, design.next_word), {"captioning": "words"}
    events = {"detection": "spans" if design.span_scorer else "events"}
    if design.event_pointer and not design.span_scorer:
        events["stop"] = "stops"
    return CausalLayouts(
        RowLayout("detection", rows.detection, event_losses=events),
        RowLayout("captioning", rows.captioning, caption_losses=captions),
        RowLayout("joint", rows.joint, caption_losses=captions, event_losses=events),
    )
