"""Joining neighbouring events that turn out to be one, once they have been described."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Features
from eventcap.models.describer.scenes import Scene

# These are cosines, chosen on ActivityNet. "Cutting onions" and "cutting tomatoes" are at 0.65.
_SAME_MEANING = 0.7
_SAME_LOOK = 0.55


def merge_repeats(
    events: Sequence[Prediction], scenes: Sequence[Scene], embed: Callable[[Sequence[str]], Features] | None
) -> list[Prediction]:
    """Join neighbours that have the same sentence, or that both look alike and mean the same.

    A run of them keeps the sentence of its longest. Without `embed`, meanings are not compared.
    """

    def repeats(first: str, second: str, scene: Scene) -> bool:
        if first.casefold() == second.casefold():
            return True
        same_numbers = re.findall(r"\d+", first) == re.findall(r"\d+", second)  # embedders hardly see them
        if embed is None or scene.likeness < _SAME_LOOK or not same_numbers:
            return False
        return bool(embed([first, second]).prod(axis=0).sum() >= _SAME_MEANING)

    runs: list[list[Prediction]] = []
    for event, scene in zip(events, scenes, strict=True):
        # An event must match the whole run, or one activity could drift into another in small steps.
        if (
            runs
            and not scene.stands_apart
            and all(repeats(each.sentence, event.sentence, scene) for each in runs[-1])
        ):
            runs[-1].append(event)
        else:
            runs.append([event])
    longest = (max(run, key=lambda event: event.end - event.start) for run in runs)
    return [
        replace(kept, start=run[0].start, end=run[-1].end) for run, kept in zip(runs, longest, strict=True)
    ]
