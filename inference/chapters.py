"""Grouping events into chapters, and naming a chapter after its captions. This needs no model.

A chapter is a `Prediction` whose sentence is its title. titles.py finds better titles in slides and speech.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Self

from eventcap.core.types import Prediction
from eventcap.datasets.speech.words import key_phrases, language_of, words_of
from eventcap.inference.subtitles import FEWEST_LISTED_CHAPTERS, SHORTEST_LISTED_CHAPTER

LONGEST_TITLE = 70  # characters

_CHAPTERS_BY_ROOT = 0.4  # times the root of the seconds: 4 in two minutes, 10 in ten, and 24 in an hour
_SHORT_CAPTION = 30  # characters, up to which a caption is a title as it is


@dataclass(frozen=True)
class Group:
    """Events in the order of their starts, which stand for the time until the next group."""

    start: float
    end: float
    events: tuple[Prediction, ...]

    def __add__(self, other: Self) -> "Group":
        return Group(self.start, other.end, self.events + other.events)

    @property
    def length(self) -> float:
        return self.end - self.start

    @cached_property
    def words(self) -> dict[str, float]:
        """The captions' stems as a vector of unit length, in which rare words and long events count most."""
        weights: dict[str, float] = defaultdict(float)
        language = language_of(" ".join(event.sentence for event in self.events))
        for event in self.events:
            for word in words_of(event.sentence, language):
                weights[word.stem] += word.weight * (event.end - event.start)
        norm = math.hypot(*weights.values()) or 1
        return {stem: weight / norm for stem, weight in weights.items()}

    @property
    def typical_event(self) -> Prediction:
        """The event whose caption has most in common with the others, and the longest of equals."""

        def rank(event: Prediction) -> tuple[float, float]:
            return round(self.likeness(Group(0, 0, (event,))), 3), event.end - event.start

        return max(self.events, key=rank)

    def likeness(self, other: "Group") -> float:
        return sum(weight * self.words.get(stem, 0) for stem, weight in other.words.items())


def most_chapters(duration: float) -> int:
    return max(round(_CHAPTERS_BY_ROOT * math.sqrt(max(duration, 0))), FEWEST_LISTED_CHAPTERS)


def groups_at(starts: Collection[float], events: Sequence[Prediction], start: float = 0.0) -> list[Group]:
    """A group from `start`, and one from each of the later `starts`, which must be those of events."""
    events = sorted(events, key=lambda event: event.start)
    firsts = [start, *sorted({time for time in starts if time > events[0].start})]
    runs = groupby(events, key=lambda event: bisect_right(firsts, event.start, lo=1))
    spans = pairwise([*firsts, max(event.end for event in events)])
    return [Group(*span, tuple(run)) for span, (_, run) in zip(spans, runs, strict=True)]


def merged(groups: Sequence[Group], most: int, firm: Collection[float] = ()) -> list[Group]:
    """Merge neighbours until at most `most` are left, each long enough for YouTube.

    As in Ward's clustering, those go first that are short, and whose captions are alike. The `firm` starts
    go last.
    """

    def cost(one: Group, other: Group) -> tuple[bool, bool, float]:
        size = one.length * other.length / max(one.length + other.length, 1e-9)
        may_stay = min(one.length, other.length) >= SHORTEST_LISTED_CHAPTER
        return may_stay, other.start in firm, size * (1.1 - one.likeness(other))

    groups, costs = list(groups), [cost(*pair) for pair in pairwise(groups)]
    while costs and (len(groups) > most or not min(costs)[0]):
        place = costs.index(min(costs))
        groups[place : place + 2] = [groups[place] + groups[place + 1]]
        before = max(place - 1, 0)
        costs[before : place + 2] = [cost(*pair) for pair in pairwise(groups[before : place + 2])]
    return groups


def shortened(text: str, longest: int = _SHORT_CAPTION) -> str:
    """The text, or its key phrase if it is longer than a title."""
    if len(text) <= longest:
        return text
    return next(iter(key_phrases([text], language_of(text))), text)[:LONGEST_TITLE]


def chapters_of(
    events: Sequence[Prediction], drafts: Sequence[Prediction], drafted: Sequence[Prediction]
) -> list[Prediction]:
    """The chapters of `events`, which are the `drafts` or a person's correction of them.

    Each of the `drafted` chapters keeps its title while most of it keeps its captions, unless the title says
    what the person took out. The other events are grouped and titled anew, by their captions. A person's own
    caption is a title as it is, if it fits.
    """
    if not events or (drafted and events == drafts):
        return list(drafted) if events else []
    starts, unchanged = [each.start for each in drafted], {event.sentence.strip() for event in drafts}
    duration, chapters = max(event.end for event in events), list[Prediction]()

    def number(event: Prediction) -> int:
        return bisect_right(starts, (event.start + event.end) / 2, lo=1) - 1

    for place, run in groupby(sorted(events, key=lambda event: event.start), key=number):
        own = list(run)
        start, end = own[0].start if chapters else 0.0, max(event.end for event in own)
        kept = sum(event.end - event.start for event in own if event.sentence.strip() in unchanged)
        is_kept = drafted and 2 * kept >= sum(event.end - event.start for event in own)
        if is_kept and not _is_corrected(
            drafted[place].sentence, [each for each in drafts if number(each) == place], own
        ):
            chapters.append(Prediction(start, end, drafted[place].sentence))
            continue
        most = math.ceil(most_chapters(duration) * (end - start) / (duration or 1))
        for group in merged(groups_at([event.start for event in own], own, start), most):
            caption = group.typical_event.sentence.strip()
            title = shortened(caption) if caption in unchanged else shortened(caption, LONGEST_TITLE)
            chapters.append(Prediction(group.start, group.end, title))
    return chapters


def _is_corrected(title: str, drafts: Sequence[Prediction], events: Sequence[Prediction]) -> bool:
    """Whether a title is that of a draft which `events` lack, or has a word that was taken out of one."""

    def stems(texts: Iterable[str]) -> set[str]:
        text = " ".join(texts)
        return {word.stem for word in words_of(text, language_of(text)) if word.weight}

    before, after = ({event.sentence.strip() for event in each} for each in (drafts, events))
    gone, written = before - after, after - before
    return title in map(shortened, gone) or bool(stems([title]) & (stems(gone) - stems(written)))
