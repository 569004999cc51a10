"""What each step trains on: a kind of batch, then a source that has rows for it, then the rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.mixture import Mixture, Source
from eventcap.datasets.sampling.order import BatchType, Draw, Order


class BatchKind(NamedTuple):
    name: str
    probability: float
    rows_a_video: Callable[[Source], Sequence[int]]  # 0 for a video that is of no use to this kind


class Feed:
    """A kind keeps its probability whatever the sources. Their weights only share it out."""

    def __init__(
        self, train: Mixture, kinds: Sequence[BatchKind], *, seed: int, steps: int, batch_size: int
    ) -> None:
        self._streams: list[tuple[str, int]] = []
        types = []
        for kind in kinds:
            rows = [kind.rows_a_video(source) for source in train.sources]
            weights = {
                number: source.weight or sum(rows[number])
                for number, source in enumerate(train.sources)
                if any(rows[number])
            }
            if not weights:
                raise EventcapError(f"{train.label} has no annotations for {kind.name} batches.")
            for number, weight in weights.items():
                share = kind.probability * weight / sum(weights.values())
                types.append(BatchType(share, rows[number], train.sources[number].shards.shard_of))
                self._streams.append((kind.name, number))
        self._order = Order(types, seed=seed, steps=steps, batch_size=batch_size)

        for number, source in enumerate(train.sources):
            if all(number != used for _, used in self._streams):
                warn(f"{source.shards.label} has nothing that this training can use, so it is left out.")

    def draw(self, step: int, rows: range) -> tuple[str, int, list[Draw]]:
        """The step's kind, the number of its source, and the given rows of its global batch."""
        return *self._streams[self._order.batch_type(step)], self._order.draws(step, rows)
