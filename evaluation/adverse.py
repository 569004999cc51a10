"""The four operations of UEDVC's Table 1. Each makes predictions worse, so a sound score should fall."""

import random
from typing import NamedTuple

from eventcap.core.types import Predictions


class Operation(NamedTuple):
    copy_first: float  # the chance that a video's first event is repeated
    drop_later: float  # the chance that each of its other events is removed

    def runs(self, predictions: Predictions, seed: int) -> list[Predictions]:
        """The changed predictions: three random draws, as in the paper, or one if nothing is random."""
        draws = 1 if set(self) <= {0, 1} else 3
        return [self.apply(predictions, random.Random(f"{seed} {draw}")) for draw in range(draws)]

    def apply(self, predictions: Predictions, chance: random.Random) -> Predictions:
        changed: Predictions = {}
        for video_id, events in predictions.items():
            first = min(range(len(events)), key=lambda index: events[index].start, default=None)
            changed[video_id] = []
            for index, event in enumerate(events):
                if index == first:
                    changed[video_id] += [event, event] if chance.random() < self.copy_first else [event]
                elif chance.random() >= self.drop_later:
                    changed[video_id].append(event)
        return changed


OPERATIONS = {
    "increase": Operation(0.4, 0),
    "reduce": Operation(0, 0.15),
    "exchange": Operation(0.4, 0.15),
    "extreme": Operation(0, 1),
}
