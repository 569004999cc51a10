"""The stages `concepts` and `pretrain`. The latter trains UEDVC, or a language model and its detector."""

from collections.abc import Collection
from typing import Any, Protocol

from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.caption_lengths import Encode
from eventcap.datasets.sampling.mixture import Data
from eventcap.datasets.text import tokenize
from eventcap.models.language.captioner import pretrained_tokenizer
from eventcap.models.start import Start, StartConfig, starting_model
from eventcap.pretrain.concept_task import ConceptTagging
from eventcap.pretrain.language_start import LanguageStart
from eventcap.pretrain.language_task import LanguageCaptioning
from eventcap.pretrain.model_task import ModelTask
from eventcap.pretrain.phrase_fit import with_phrase_models
from eventcap.pretrain.settings import ConceptSettings, PretrainSettings
from eventcap.pretrain.side_by_side import SideBySide
from eventcap.pretrain.task import Pretraining
from eventcap.training.stage import TaskFactory
from eventcap.training.task import Task

# UEDVC trains on a few rounded sizes, so on a CPU it gains from bf16 at a lower width than other networks do.
_LEAST_BF16_WIDTH = 128


class _Config(StartConfig, Protocol):
    concepts: ConceptSettings
    pretrain: PretrainSettings
    finetune: Any  # only its `task` is read here


class ConceptFactory(TaskFactory):
    config: _Config

    def make_task(self, data: Data) -> Task[Any]:
        config = self.config
        if config.init or config.concept_model:
            raise EventcapError(
                "A concept model is trained from scratch. Leave out --init and --concept-model."
            )
        return ConceptTagging(data, config.concepts, config.model.max_frames, config.seed)


class UedvcFactory(TaskFactory):
    """What the factories of `pretrain` and `finetune` share."""

    config: StartConfig
    start: Start | None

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


class PretrainFactory(UedvcFactory):
    config: _Config

    def make_task(self, data: Data) -> Task[Any]:
        config = self.config
        if config.language_model:
            return self._with_language_model(data)
        model = starting_model(config, data.train, "pretrained", self.start)
        if config.pretrain.teaches_both_goals(config.model):
            model = with_phrase_models(model, "pretrained", data.train)
        return Pretraining(model, data, config.pretrain, config.seed)

    def _with_language_model(self, data: Data) -> SideBySide:
        """The captioner learns from every source. A detector is pretrained too, if there are events."""
        config, start = self.config, LanguageStart(self.config, data.train, self.start)
        visible = data.train.only(lambda source: not source.shards.has_only_narration)
        detector, tasks = None, dict[str, ModelTask[Any]]()
        if config.finetune.task != "captioning" and visible.has_timed_events:
            detector = start.new_detector(visible, "pretrained")
            tasks["detector"] = Pretraining(detector, Data(visible, data.val), config.pretrain, config.seed)
        model = start.model(start.new_captioner(), detector or start.kept_detector())
        captioning = LanguageCaptioning(model, data, config.pretrain, config.seed)
        return SideBySide(model, {"captioner": captioning} | tasks, None)
