"""The stage `weakly`, which trains EC-SL."""

from collections.abc import Collection
from typing import Any, Protocol

from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.caption_lengths import Encode
from eventcap.datasets.sampling.mixture import Data
from eventcap.datasets.text import tokenize
from eventcap.finetune.validation import Validator
from eventcap.models.start import StartConfig
from eventcap.training.stage import TaskFactory
from eventcap.training.task import Task
from eventcap.weakly.settings import WeaklySettings
from eventcap.weakly.task import WeakSupervision
from eventcap.weakly.validation import make_weak_validator


class _Config(StartConfig, Protocol):
    stitch: bool
    weakly: WeaklySettings


class WeaklyFactory(TaskFactory):
    config: _Config
    validation_cost = 2

    def make_task(self, data: Data) -> Task[Any]:
        config = self.config
        if config.concept_model or config.train_concepts:
            raise EventcapError(
                "Concept features are learned from timestamps, so weak supervision cannot use them. "
                "Leave out concept_model and train_concepts."
            )
        if config.language_model:
            raise EventcapError("EC-SL has a captioner of its own. Leave out language_model.")
        if config.init or config.stitch:
            raise EventcapError(
                "EC-SL is trained from scratch, on videos as they are. Leave out --init and --stitch."
            )
        return WeakSupervision(data, config.weakly, config.preset, config.seed)

    def sweep_score(self, data: Data, asked: str | None) -> str:
        """With timestamps, the default is not the loss, since a swept setting may change the loss itself."""
        assert data.val
        settings = self.config.weakly
        best_by = asked or settings.best_by
        if not asked and "best_by" not in settings.model_fields_set and data.val.has_timed_events:
            best_by = Validator(data.val, "both", settings.meteor, None).best_by
        make_weak_validator(data.val, settings.model_copy(update={"best_by": best_by}))
        return best_by

    def one_caption_a_row(self) -> bool:
        return not self.config.weakly.shared_frames

    def caption_encoders(self, names: Collection[str]) -> dict[str, Encode]:
        return {"weakly.network.max_words": tokenize} if "weakly.network.max_words" in names else {}
