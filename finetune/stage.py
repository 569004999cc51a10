"""The stage `finetune`, which trains UEDVC, or a language model with UEDVC as its detector."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.finetune.settings import FinetuneSettings, Goal
from eventcap.finetune.task import ROLES, Finetuning, choose_goal
from eventcap.finetune.validation import make_validator
from eventcap.models.folder import load_as, load_model, save_model
from eventcap.models.start import StartConfig, generative_data, starting_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.pretrain.language_start import LanguageStart
from eventcap.pretrain.language_task import LanguageCaptioning
from eventcap.pretrain.model_task import ModelTask
from eventcap.pretrain.phrase_fit import with_phrase_models
from eventcap.pretrain.side_by_side import SideBySide
from eventcap.pretrain.stage import UedvcFactory
from eventcap.training.task import Task


class _Config(StartConfig, Protocol):
    finetune: FinetuneSettings


class FinetuneFactory(UedvcFactory):
    config: _Config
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
        if goal != "detection":
            # A phrase model that knows less than its network misleads it, so one of more data is kept.
            keep = generative_data(self.start) > {source.shards.checksum for source in data.train.sources}
            model = with_phrase_models(model, ROLES[goal], data.train, keep)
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
        start, tasks = LanguageStart(self.config, data.train, self.start), dict[str, ModelTask[Any]]()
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
