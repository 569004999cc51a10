"""A trained UEDVC model: one network for detection and captioning, or one for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat

from eventcap.core.settings import Settings
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.tensors import Standardizing
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.speech.features import with_speech
from eventcap.datasets.text import Vocabulary
from eventcap.models.concept_tagger import ConceptModel, TaggerConfig
from eventcap.models.decoding.phrases import PhraseModel, PhraseSizes
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.files import ModelConfig, TrainingSet, count_parameters, read_weights, write_weights
from eventcap.models.protocol import Ability, TrainedModel, VideoInput
from eventcap.models.uedvc.network import UEDVC, Role, UedvcNetwork, input_widths
from eventcap.models.uedvc.predict import detect_and_describe
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.training.task import StateOf


class _NetworkConfig(Settings):
    feature_spaces: Annotated[list[FeatureSpace], Field(min_length=1)]
    settings: ModelSettings
    concepts: TaggerConfig | None = None
    phrases: dict[int, PhraseSizes] = Field(default_factory=dict)


class UedvcConfig(ModelConfig):
    preset: str
    training_duration: PositiveFloat
    generative: bool = False
    predict_on_windows: bool = False
    networks: Annotated[dict[Role, _NetworkConfig], Field(min_length=1)]


@dataclass(kw_only=True)
class UedvcModel(TrainedModel):
    method = "uedvc"
    title = "a UEDVC model"

    networks: dict[Role, UedvcNetwork]
    preset: str
    training_duration: float
    trained_on: tuple[TrainingSet, ...] = ()
    generative: bool = False  # whether it was last pretrained on the very objectives of fine-tuning
    # Whether prediction uses windows although training did not. Only core/migrations.py sets this.
    predict_on_windows: bool = False

    @property
    def detector(self) -> UedvcNetwork | None:
        return self.networks.get("detector") or self.networks.get("joint")

    @property
    def captioner(self) -> UedvcNetwork | None:
        return self.networks.get("captioner") or self.networks.get("joint")

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        first, *others = (network.feature_spaces for network in self.networks.values())
        return tuple(space for space in first if all(space in spaces for spaces in others))

    @property
    def abilities(self) -> frozenset[Ability]:
        roles: dict[Ability, UedvcNetwork | None] = {"detect": self.detector, "caption": self.captioner}
        return frozenset(ability for ability, network in roles.items() if network)

    @property
    def usage(self) -> str:
        if self.abilities:
            return "Predict with it, or train on from it with --init."
        return "It is only pretrained. Fine-tune it first: eventcap finetune --init MODEL"

    @property
    def trained_on_windows(self) -> bool:
        network = self.detector or self.captioner
        return self.predict_on_windows or bool(network and network.module.settings.train_on_windows)

    def standardizer(self, space: FeatureSpace) -> Standardizing:
        network = self.detector or self.captioner or self.networks["pretrained"]
        read = with_speech(space) if network.feature_spaces[0].uses_speech else space
        return network.module.video.input(network.input_for(read))

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        return detect_and_describe(self.detector, self.captioner, videos, settings, space)

    def describe(self) -> dict[str, Any]:
        networks = {role: _describe(network) for role, network in self.networks.items()}
        return {"preset": self.preset, "training_duration": self.training_duration, "networks": networks}

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        networks = {role: _write(network, folder / role, state_of) for role, network in self.networks.items()}
        return UedvcConfig(
            method=self.method,
            preset=self.preset,
            training_duration=self.training_duration,
            generative=self.generative,
            predict_on_windows=self.predict_on_windows,
            networks=networks,
        )

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored = UedvcConfig.parse(config, folder / CONFIG_FILE)
        networks = {role: _read(each, folder / role, device) for role, each in stored.networks.items()}
        return cls(
            networks=networks,
            preset=stored.preset,
            training_duration=stored.training_duration,
            generative=stored.generative,
            predict_on_windows=stored.predict_on_windows,
        )


def _describe(network: UedvcNetwork) -> dict[str, Any]:
    return {
        "parameters": count_parameters(network.module),
        "vocabulary": len(network.vocabulary),
        "phrases": max((each.sizes.phrases for each in network.phrases.values()), default=0),
        "feature_spaces": [{"name": space.name, "width": space.width} for space in network.feature_spaces],
        "settings": network.module.settings.model_dump(),
        "concept_model": network.concepts.describe() if network.concepts else None,
    }


def _write(network: UedvcNetwork, stem: Path, state_of: StateOf) -> _NetworkConfig:
    write_weights(network.module, stem, state_of)
    network.vocabulary.save(stem)
    concepts = network.concepts.write(stem.with_suffix(".concepts"), state_of) if network.concepts else None
    for number, phrases in network.phrases.items():
        write_weights(phrases, stem.with_suffix(f".phrases-{number}"), state_of)
    return _NetworkConfig(
        feature_spaces=list(network.feature_spaces),
        settings=network.module.settings,
        concepts=concepts,
        phrases={number: phrases.sizes for number, phrases in network.phrases.items()},
    )


def _read(stored: _NetworkConfig, stem: Path, device: torch.device | str) -> UedvcNetwork:
    concepts = ConceptModel.read(stem.with_suffix(".concepts"), stored.concepts) if stored.concepts else None
    vocabulary, widths = Vocabulary.load(stem), input_widths(stored.feature_spaces, concepts)
    module = read_weights(lambda: UEDVC(stored.settings, widths, len(vocabulary)), stem)
    phrases = {
        number: read_weights(partial(PhraseModel, sizes), stem.with_suffix(f".phrases-{number}"))
        for number, sizes in stored.phrases.items()
    }
    return UedvcNetwork(module.to(device), vocabulary, tuple(stored.feature_spaces), concepts, phrases)
