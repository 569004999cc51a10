"""What the commands ask of a stage of training before it has a task."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from eventcap.datasets.sampling.caption_lengths import Encode
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.shards.read import Shards
from eventcap.training.task import Task


@dataclass(frozen=True)
class TaskFactory(ABC):
    """Makes a stage's task. Each line of `STAGES` in launch/stages.py names a subclass."""

    config: Any  # an `eventcap.Config`, which a subclass narrows to a protocol of the settings that it reads
    start: Any = None  # the model in --init, as a `Start` of models/start.py
    earlier: Mapping[str, Any] = field(default_factory=dict)  # the stage's settings in the run that resumes

    # Validating on one row takes as long as training on this many. Decoding and scoring add the most.
    validation_cost: ClassVar[float] = 0.5
    holds_out: ClassVar[bool] = False  # whether, without --val, it validates on a part of --train
    fewest_steps = 1  # of a run whose length is left to the default number of epochs

    @abstractmethod
    def make_task(self, data: Data) -> Task[Any]: ...

    def sweep_score(self, data: Data, asked: str | None) -> str:
        """The validation score that judges a sweep's trials. `asked` is the user's choice, if any."""
        raise NotImplementedError

    def one_caption_a_row(self) -> bool:
        """Whether a row of a batch holds a single caption, rather than a video with all its captions."""
        return False

    def gains_from_cpu_bf16(self) -> bool:
        return False

    def caption_encoders(self, names: Collection[str]) -> dict[str, Encode]:
        """For each of these settings that limits a caption's length, what splits a caption into its units."""
        return {}

    def epoch_rows(self, shards: Iterable[Shards]) -> int:
        """The rows of one pass over the shards: one for each annotated video, or for each caption."""
        by_caption, columns = self.one_caption_a_row(), (each.entries for each in shards)
        rows = sum(int(np.maximum(each.captions * by_caption, each.events > 0).sum()) for each in columns)
        return max(1, rows)

    def captioner_rows(self, train: Mixture) -> float | None:
        """The rows that show every caption once, if the stage fine-tunes a word-level captioner."""
        return None
