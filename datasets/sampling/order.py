"""Which videos a step trains on: a pure function of the seed and the step.

So a run resumes from its step alone, and any number of ranks sees the same batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

_SHARDS_A_GROUP = 16  # shuffled together; few enough that their pages stay in the file cache


class _Purpose(IntEnum):
    """Keeps the random streams of one seed apart."""

    BATCH_TYPE = 1
    EPOCH = 2
    ROW = 3


@dataclass(frozen=True)
class BatchType:
    """A kind of batch from one source."""

    probability: float
    rows_a_video: ArrayLike  # how many rows of an epoch each video gives; 0 leaves it out
    shard_of: ArrayLike  # the number of each video's shard


@dataclass(frozen=True)
class Draw:
    video: int
    part: int  # which of the video's rows
    rng: np.random.Generator  # for this row's masking


class Order:
    """Each batch type has its own endless run of epochs, and a step takes the next rows of one."""

    def __init__(self, types: Sequence[BatchType], *, seed: int, steps: int, batch_size: int) -> None:
        self._types, self._seed, self._batch_size = types, seed, batch_size
        self._row_ends = [np.cumsum(kind.rows_a_video) for kind in types]
        self._epochs: list[dict[int, np.ndarray]] = [{} for _ in types]  # each type's rows, by epoch

        draws = np.random.default_rng([seed, _Purpose.BATCH_TYPE]).random(steps)
        bounds = np.cumsum([kind.probability for kind in types])[:-1]
        self._type_of_step = np.searchsorted(bounds, draws, side="right")
        self._earlier_of_type = np.zeros(steps, dtype=np.int64)
        for kind in range(len(types)):
            chosen = self._type_of_step == kind
            self._earlier_of_type[chosen] = np.arange(chosen.sum())

    def batch_type(self, step: int) -> int:
        """The number of the step's batch type."""
        return int(self._type_of_step[step])

    def draws(self, step: int, rows: range) -> list[Draw]:
        """The given rows of a step's global batch. Steps count from 0."""
        kind, seed = self.batch_type(step), self._seed
        first = int(self._earlier_of_type[step]) * self._batch_size  # in the type's endless run of epochs
        return [
            Draw(*self._row(kind, position), np.random.default_rng([seed, _Purpose.ROW, kind, position]))
            for position in (first + row for row in rows)
        ]

    def _row(self, kind: int, position: int) -> tuple[int, int]:
        """The video at a position, and which of that video's rows it is."""
        ends, epochs = self._row_ends[kind], self._epochs[kind]
        epoch, place = divmod(position, int(ends[-1]))
        if epoch not in epochs:
            if len(epochs) == 2:  # two are kept, since prefetching looks past the end of an epoch
                del epochs[min(epochs)]
            epochs[epoch] = self._shuffled_rows(kind, epoch)
        row = epochs[epoch][place]
        video = int(ends.searchsorted(row, side="right"))
        return video, int(row - ends[video - 1] if video else row)

    def _shuffled_rows(self, kind: int, epoch: int) -> np.ndarray:
        """Permute the shards, and then the rows within each group of shards."""
        rng = np.random.default_rng([self._seed, _Purpose.EPOCH, kind, epoch])
        shard_of = np.asarray(self._types[kind].shard_of)
        shards = shard_of.max() + 1
        groups = -(-shards // _SHARDS_A_GROUP)
        # NumPy sorts integers of up to 16 bits by radix, many times faster than wider ones.
        group_of_shard = (rng.permutation(shards) % groups).astype(np.min_scalar_type(groups))
        group_of_row = np.repeat(group_of_shard[shard_of], np.asarray(self._types[kind].rows_a_video))
        rows = rng.permutation(len(group_of_row))
        return rows[np.argsort(group_of_row[rows], kind="stable")]
