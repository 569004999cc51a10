"""Which videos a step trains on: a pure function of the seed and the step.

So a run resumes from its step alone, and any number of ranks sees the same batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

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
    rows_a_video: Sequence[int]  # how many rows of an epoch each video gives; 0 leaves it out
    shard_of: Sequence[int]  # for each video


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
        self._epochs: dict[int, tuple[int, np.ndarray]] = {}  # the latest of each type

        draws = np.random.default_rng([seed, _Purpose.BATCH_TYPE]).random(steps)
        bounds = np.cumsum([kind.probability for kind in types])[:-1]
        self._type_of_step = np.searchsorted(bounds, draws, side="right")
        self._earlier_of_type = np.zeros(steps, dtype=np.int64)
        for kind in range(len(types)):
            chosen = self._type_of_step == kind
            self._earlier_of_type[chosen] = np.arange(chosen.sum())

    def batch_type(self, step: int) -> int:
        """The place of the step's type among the types."""
        return int(self._type_of_step[step])

    def draws(self, step: int, rows: range) -> list[Draw]:
        """The given rows of a step's global batch. Steps count from 0."""
        first = int(self._earlier_of_type[step]) * self._batch_size
        return [self._draw(self.batch_type(step), first + row) for row in rows]

    def _draw(self, kind: int, position: int) -> Draw:
        ends = self._row_ends[kind]
        epoch, place = divmod(position, int(ends[-1]))
        if kind not in self._epochs or self._epochs[kind][0] != epoch:
            self._epochs[kind] = epoch, self._shuffled_rows(kind, epoch)
        row = self._epochs[kind][1][place]
        video = int(np.searchsorted(ends, row, side="right"))
        part = int(row - ends[video - 1] if video else row)
        return Draw(video, part, np.random.default_rng([self._seed, _Purpose.ROW, kind, position]))

    def _shuffled_rows(self, kind: int, epoch: int) -> np.ndarray:
        """Permute the shards, and then the rows within each group of shards."""
        rng = np.random.default_rng([self._seed, _Purpose.EPOCH, kind, epoch])
        shard_of = np.asarray(self._types[kind].shard_of)
        shards = shard_of.max() + 1
        groups = -(-shards // _SHARDS_A_GROUP)
        group_of_shard = rng.permutation(shards) % groups
        group_of_row = np.repeat(group_of_shard[shard_of], self._types[kind].rows_a_video)
        rows = rng.permutation(len(group_of_row))
        return rows[np.argsort(group_of_row[rows], kind="stable")]
