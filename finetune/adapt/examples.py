"""The labelled events that a describer learns from, and those that are held out to judge it."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eventcap.core.types import Event
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import pictured_events

_SHARE, _FEWEST, _MOST = 0.2, 8, 200  # of the events are held out


class Example(NamedTuple):
    shards: Shards
    video: int
    number: int  # among the video's `pictured_events`

    @property
    def video_id(self) -> str:
        return self.shards.entries.id(self.video)

    @property
    def event(self) -> Event:
        return pictured_events(self.shards.references(self.video))[self.number]

    @property
    def span(self) -> str:
        return f"{self.event.start:.1f}-{self.event.end:.1f} s"

    @property
    def pictures(self) -> list[bytes]:
        return self.shards.pictures(self.video, self.number)


def held_out(shards: Shards) -> NDArray[np.int64]:
    """How many of each video's last events are held out. The ids decide, so every seed has the same.

    Whole videos are held out, unless each has so many of the events that too few would be left.
    """
    events, held = shards.entries.events, np.zeros(len(shards), np.int64)
    total = int(events.sum())
    wanted = min(max(round(_SHARE * total), min(_FEWEST, (total + 1) // 3)), _MOST)
    room = min(2 * wanted, total // 2)
    for video in shuffled_videos(shards):
        if events[video] <= room:
            held[video], wanted, room = events[video], wanted - events[video], room - events[video]
        if wanted <= 0:
            return held
    return np.maximum(held, np.ceil(events * (wanted / total)).astype(np.int64))


def shuffled_videos(shards: Shards) -> list[int]:
    digests = [hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8] for name in shards.ids()]
    return sorted(range(len(shards)), key=digests.__getitem__)


def last_examples(shards: Shards, counts: NDArray[np.int64]) -> Iterator[Example]:
    """So many of each video's last events."""
    events = shards.entries.events
    for video in np.flatnonzero(counts).tolist():
        yield from (Example(shards, video, n) for n in range(events[video] - counts[video], events[video]))
