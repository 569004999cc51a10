"""The stages `pretrain` and `finetune`. Each trains UEDVC, or a language model with UEDVC as its detector."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from eventcap.datasets.sampling.caption_lengths import Encode
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.text import tokenize
from eventcap.finetune.language import LanguageCaptioning
from eventcap.finetune.language_start import LanguageStart
from eventcap.finetune.settings import FinetuneSettings, Goal
from eventcap.finetune.side_by_side import SideBySide
from eventcap.finetune.task import ROLES, Finetuning, choose_goal
from eventcap.finetune.validation import make_validator
from eventcap.models.folder import load_as, load_model, save_model
from eventcap.models.language.captioner import pretrained_tokenizer
from eventcap.models.start import StartConfig, starting_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.pretrain.settings import PretrainSettings
from eventcap.pretrain.stage import TaskFactory
from eventcap.pretrain.task import Pretraining
from eventcap.training.task import Task

# UEDVC trains on a few rounded sizes, so on a CPU it gains from bf16 at a lower width than other networks do.
_LEAST_BF16_WIDTH = 128


class _Config(StartConfig, Protocol):
    pretrain: PretrainSettings
    finetune: FinetuneSettings


class _UedvcFactory(TaskFactory[_Config]):
    def one_caption_a_row(self) -> bool:
        return bool(self.config.language_model) or not self.config.model.shared_frames

    def gains_from_cpu_bf16(self) -> bool:
        return bool(self.config.language_model) or self.config.model.width >= _LEAST_BF16_WIDTH

    def caption_encoders(self, names: Collection[str]) -> dict[str, Encode]:
        encoders: dict[str, Encode] = {"model.max_words": tokenize} if "model.max_words" in names else {}
        if (name := self.config.language_model) and "language.max_tokens" in names:
            captioner = self.start.captioner if self.start else None
            tokenizer = captioner.tokenizer if captioner else pretrained_tokenizer(name)
            encoders["language.max_tokens"] = tokenizer.encode
        return encoders


class PretrainFactory(_UedvcFactory):
    def make_task(self, data: Data) -> Task[Any]:
        config = self.config
        if config.language_model:
            return self._with_language_model(data)
        model = starting_model(config, data.train, "pretrained", self.start)
        return Pretraining(model, data, config.pretrain, config.seed)

    def _with_language_model(self, data: Data) -> SideBySide:
        """The captioner learns from every source. A detector is pretrained too, if there are events."""
        config, start = self.config, LanguageStart(self.config, data.train, self.start)
        visible = data.train.only(lambda source: not source.shards.has_only_narration)
        detector, tasks = None, dict[str, Task[Any]]()
        if config.finetune.task != "captioning" and visible.has_timed_events:
            detector = start.new_detector(visible, "pretrained")
            tasks["detector"] = Pretraining(detector, Data(visible, data.val), config.pretrain, config.seed)
        model = start.model(start.new_captioner(), detector or start.kept_detector())
        captioning = LanguageCaptioning(model, data, config.pretrain, config.seed)
        return SideBySide(model, {"captioner": captioning} | tasks, None)


class FinetuneFactory(_UedvcFactory):
    validation_cost = 2

    def make_task(self, data: Data) -> Task[Any]:
        config, settings = self.config, self.config.finetune
        goal = choose_goal(settings.task, data.train)
        # The default score depends on the machine's Java, so a resumed run keeps the one that it began with.
        if data.val and not settings.best_by and self.earlier.get("task") == goal:
            settings = settings.model_copy(update={"best_by": self.earlier.get("best_by")})
        if config.language_model:
            return self._with_language_model(data, goal, settings)
        model = starting_model(config, data.train, ROLES[goal], self.start)
        return Finetuning(model, goal, data, settings, config.seed)

    def sweep_score(self, data: Data, asked: str | None) -> str:
        settings = self.config.finetune.model_copy(update={"best_by": asked or self.config.finetune.best_by})
        validator = make_validator(data.val, choose_goal(settings.task, data.train), settings)
        assert validator
        return validator.best_by

    def one_caption_a_row(self) -> bool:
        return self.config.finetune.task != "detection" and super().one_caption_a_row()

    def captioner_rows(self, train: Mixture) -> float | None:
        if self.config.finetune.task == "detection" or self.config.language_model:
            return None
        if self.one_caption_a_row():
            return self.epoch_rows(source.shards for source in train.sources)
        rows = 0.0
        for entries in (source.shards.entries for source in train.sources):
            # A row holds only a few of each event's captions.
            in_a_row = np.maximum(entries.events, 1) * self.config.model.captions_an_event
            rows += np.maximum(entries.captions / in_a_row, entries.events > 0).sum()
        return rows

    def _with_language_model(self, data: Data, goal: Goal, settings: FinetuneSettings) -> SideBySide:
        """Fine-tune the networks that `goal` names. The model keeps the other one, if --init has it."""
        start, tasks = LanguageStart(self.config, data.train, self.start), dict[str, Task[Any]]()
        captioner = start.kept_captioner() if goal == "detection" else start.new_captioner()
        if goal == "captioning":
            detector = start.kept_detector()
        else:
            data.train.require_input()
            detector = start.new_detector(data.train, "detector")
            own = settings if goal == "detection" else settings.model_copy(update={"best_by": None})
            tasks["detector"] = Finetuning(detector, "detection", data, own, self.config.seed)
        model = start.model(captioner, detector)
        if goal == "detection":
            return SideBySide(model, tasks, None)
        tasks["captioner"] = LanguageCaptioning(model, data, settings, self.config.seed)
        return SideBySide(model, tasks, make_validator(data.val, goal, settings))


def merge_models(folders: list[Path], out: Path) -> None:
    """Write one model with the networks of all the folders, such as a detector's and a captioner's."""
    if len(folders) == 1:
        save_model(load_model(folders[0]), out)
        return
    models = [load_as(UedvcModel, folder) for folder in folders]
    networks = {role: network for model in models for role, network in model.networks.items()}
    save_model(replace(models[0], networks=networks), out)
