"""The stage `adapt`."""

from collections.abc import Iterable
from typing import Any, Protocol

from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.mixture import Data
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.adapt.examples import held_out
from eventcap.finetune.adapt.settings import AdaptSettings
from eventcap.training.stage import TaskFactory
from eventcap.training.task import Task


class _Config(Protocol):
    adapt: AdaptSettings
    seed: int
    val: str | None
    stitch: bool
    init: Any


class AdaptFactory(TaskFactory):
    config: _Config
    validation_cost = 2
    holds_out = True
    # An adapter with fewer steps has not learned the labels' style, and rambles like an unsteered describer.
    fewest_steps = 30

    def make_task(self, data: Data) -> Task[Any]:
        from eventcap.finetune.adapt.task import Adaptation  # importing peft takes seconds

        self._check(data)
        return Adaptation(data, self.config.adapt, self.config.seed)

    def sweep_score(self, data: Data, asked: str | None) -> str:
        self._check(data)
        return asked or self.config.adapt.best_by or "merit"

    def one_caption_a_row(self) -> bool:
        return True

    def gains_from_cpu_bf16(self) -> bool:
        return True

    def epoch_rows(self, shards: Iterable[Shards]) -> int:
        """A row is an event, with one of its captions."""
        rows = (each.entries.events - (0 if self.config.val else held_out(each)) for each in shards)
        return max(1, sum(int(each.sum()) for each in rows))

    def _check(self, data: Data) -> None:
        if self.config.init or self.config.stitch:
            raise EventcapError("`adapt` starts from --describer, on real videos. Leave out init and stitch.")
        for shards in filter(None, [*(source.shards for source in data.train.sources), data.val]):
            if not shards.has_pictures:
                raise EventcapError(f"{shards.label} has no pictures. Prepare it with --videos.")
            if not data.val and shards.entries.events.sum() < 2:
                raise EventcapError(
                    "One caption is too few, since some are held out to judge the result. Correct about 100."
                )
