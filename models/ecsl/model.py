"""A trained EC-SL model: one network that detects events, captions them and finds sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveFloat

from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.text import UNKNOWN, Vocabulary, read_words, write_words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.ecsl.network import ECSL
from eventcap.models.ecsl.predict import find_sentences, predict_events
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.models.files import ModelConfig, TrainingSet, count_parameters, read_weights, write_weights
from eventcap.models.protocol import Ability, TrainedModel, VideoInput
from eventcap.training.task import StateOf


class _Config(ModelConfig):
    preset: str
    training_duration: PositiveFloat
    feature_space: FeatureSpace
    settings: EcslSettings
    predict_on_windows: bool


@dataclass(kw_only=True)
class EcslModel(TrainedModel):
    method = "ecsl"
    title = "an EC-SL model"
    abilities = frozenset[Ability](("detect", "caption", "localise"))
    usage = (
        "No training can start from it. "
        "To train UEDVC with what it has learned, time your captions with `eventcap align`."
    )

    module: ECSL
    vocabulary: Vocabulary
    concepts: tuple[str, ...]
    feature_space: FeatureSpace
    preset: str
    training_duration: float
    predict_on_windows: bool = True
    trained_on: tuple[TrainingSet, ...] = ()

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        return (self.feature_space,)

    @property
    def trained_on_windows(self) -> bool:
        return self.predict_on_windows

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        return predict_events(self.module, self.vocabulary, videos, settings)

    def localise(
        self, videos: Sequence[VideoInput], texts: Sequence[Sequence[str]]
    ) -> list[list[Prediction]]:
        return find_sentences(self.module, self.vocabulary, videos, texts)

    def standardizer(self, space: FeatureSpace) -> ECSL:
        return self.module

    def knows_a_word(self, sentence: str) -> bool:
        return any(word != UNKNOWN for word in self.vocabulary.encode(sentence))

    def describe(self) -> dict[str, Any]:
        network = {
            "parameters": count_parameters(self.module),
            "vocabulary": len(self.vocabulary),
            "concepts": len(self.concepts),
            "settings": self.module.settings.model_dump(),
        }
        return {
            "preset": self.preset,
            "training_duration": self.training_duration,
            "networks": {"ecsl": network},
        }

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        stem = folder / "ecsl"
        write_weights(self.module, stem, state_of)
        self.vocabulary.save(stem)
        write_words(self.concepts, stem.with_suffix(".concepts"))
        return _Config(
            method=self.method,
            preset=self.preset,
            training_duration=self.training_duration,
            feature_space=self.feature_space,
            settings=self.module.settings,
            predict_on_windows=self.predict_on_windows,
        )

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored, stem = _Config.parse(config, folder / CONFIG_FILE), folder / "ecsl"
        vocabulary, concepts = Vocabulary.load(stem), read_words(stem.with_suffix(".concepts"))
        sizes = stored.feature_space.width, len(vocabulary), len(concepts)
        return cls(
            module=read_weights(lambda: ECSL(stored.settings, *sizes), stem).to(device),
            vocabulary=vocabulary,
            concepts=concepts,
            feature_space=stored.feature_space,
            preset=stored.preset,
            training_duration=stored.training_duration,
            predict_on_windows=stored.predict_on_windows,
        )
