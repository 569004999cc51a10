"""What each step trains on: a kind of batch, then a source that has rows for it, then the rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.mixture import Mixture, Source
from eventcap.datasets.sampling.order import BatchType, Draw, Order

_ROWS_AHEAD = 64  # of remote shards, that a process asks for before it needs them


class BatchKind(NamedTuple):
    name: str
    probability: float
    rows_a_video: Callable[[Source], ArrayLike]  # 0 for a video that is of no use to this kind


class Feed:
    """Draws each step's rows. The sources' weights only divide a kind's probability among them."""

    def __init__(
        self, train: Mixture, kinds: Sequence[BatchKind], *, seed: int, steps: int, batch_size: int
    ) -> None:
        self._streams: list[tuple[str, int]] = []
        types = []
        for kind in kinds:
            rows = [np.asarray(kind.rows_a_video(source), np.int64) for source in train.sources]
            weights = {
                number: source.weight or int(rows[number].sum())
                for number, source in enumerate(train.sources)
                if rows[number].any()
            }
            if not weights:
                raise EventcapError(f"{train.label} has no annotations for {kind.name} batches.")
            for number, weight in weights.items():
                share = kind.probability * weight / sum(weights.values())
                types.append(BatchType(share, rows[number], train.sources[number].shards.shard_of))
                self._streams.append((kind.name, number))
        self._order = Order(types, seed=seed, steps=steps, batch_size=batch_size)
        self._sources, self._steps = train.sources, steps
        self._prefetched: dict[range, tuple[int, set[int]]] = {}  # the latest step, and those asked for

        for number, source in enumerate(train.sources):
            if all(number != used for _, used in self._streams):
                warn(f"{source.shards.label} has nothing that this training can use, so it is left out.")

    def draw(self, step: int, rows: range) -> tuple[str, int, list[Draw]]:
        """The step's kind, the number of its source, and the given rows of its global batch."""
        if any(source.shards.is_remote for source in self._sources):
            self._prefetch(step, rows)
        return *self._streams[self._order.batch_type(step)], self._order.draws(step, rows)

    def _prefetch(self, step: int, rows: range) -> None:
        """Ask for the videos of these rows, in this step and in the next ones that this process will draw.

        Each of N loader workers gets every Nth step, so the distance from the last step gives the next ones.
        """
        latest, asked = self._prefetched.setdefault(rows, (step, set()))
        steps_ahead = -(-_ROWS_AHEAD // max(1, sum(map(len, self._prefetched))))
        stride = step - latest
        coming = range(step, self._steps, stride)[: 1 + steps_ahead] if stride > 0 else [step]
        for each in coming:
            if each not in asked:
                _, source = self._streams[self._order.batch_type(each)]
                self._sources[source].shards.prefetch(draw.video for draw in self._order.draws(each, rows))
        self._prefetched[rows] = step, {each for each in (*asked, *coming) if each > step}
