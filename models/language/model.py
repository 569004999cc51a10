"""A trained language-model captioner, together with the UEDVC detector that finds its events, if any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field

from eventcap.core.precision import captioning_in
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.tensors import Standardizing
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.speech.features import without_speech
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.files import ModelConfig, TrainingSet, count_parameters
from eventcap.models.language.captioner import CaptionerConfig, LanguageCaptioner
from eventcap.models.protocol import Ability, TrainedModel, VideoInput
from eventcap.models.uedvc.model import UedvcModel
from eventcap.training.task import StateOf

_STEM = "language"


class LanguageConfig(ModelConfig):
    preset: str
    feature_spaces: Annotated[list[FeatureSpace], Field(min_length=1)]
    captioner: CaptionerConfig
    detector: dict[str, Any] | None  # the config of a UEDVC model, whose files are in the same folder


@dataclass(kw_only=True)
class LanguageModel(TrainedModel):
    method = "language"
    title = "a language-model captioner"
    usage = "Predict with it, or train on from it with --init."
    requirements = ("tokenizers", "transformers")

    captioner: LanguageCaptioner
    detector: UedvcModel | None
    spaces: tuple[FeatureSpace, ...]  # what the captioner and the detector read between them
    preset: str
    trained_on: tuple[TrainingSet, ...] = ()

    def __post_init__(self) -> None:
        # The captioner reads one event at a time, so only a detector needs a long video cut into windows.
        self.training_duration = self.detector.training_duration if self.detector else math.inf

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        return self.spaces

    @property
    def abilities(self) -> frozenset[Ability]:
        detects = self.detector is not None and "detect" in self.detector.abilities
        return frozenset({"detect", "caption"} if detects else {"caption"})

    @property
    def trained_on_windows(self) -> bool:
        return self.detector is not None and self.detector.trained_on_windows

    def standardizer(self, space: FeatureSpace) -> Standardizing | None:
        if (number := self.captioner.projection_for(space)) is not None:
            return self.captioner.network.projections[number]  # type: ignore[return-value]
        return self.detector.standardizer(space) if self.detector else None

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        detected = iter(
            self._detect([video for video in videos if video.given_spans is None], settings, space)
        )
        events = [
            next(detected)
            if video.given_spans is None
            else [Prediction(*span, "") for span in video.given_spans]
            for video in videos
        ]
        projection, width = self.captioner.projection_for(space), without_speech(space).width
        rows = [
            self.captioner.row(
                None if projection is None else video.features[:, :width],
                video.speech,
                (event.start, event.end),
                video.duration,
            )
            for video, found in zip(videos, events, strict=True)
            for event in found
        ]
        words = self.captioner.network.pretrained.get_input_embeddings().weight
        with captioning_in(settings.precision, words.device, words.shape[1]):
            captions = iter(self.captioner.describe(rows, projection or 0, settings))

        scores_spans = bool(self.detector and (network := self.detector.detector) and network.module.scorer)

        def captioned(event: Prediction, video: VideoInput) -> Prediction:
            caption = next(captions)
            sentence = self.captioner.tokenizer.decode(caption.words)
            # The span scorer's confidence is a probability of the span, which the caption must not change.
            weight = 1.0 if scores_spans and video.given_spans is None else caption.confidence
            return replace(event, sentence=sentence, confidence=event.confidence * weight)

        return [
            [captioned(event, video) for event in found] for video, found in zip(videos, events, strict=True)
        ]

    def _detect(
        self, videos: list[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        if not videos:
            return []
        assert self.detector is not None
        if not self.detector.feature_spaces[0].uses_speech:  # only the captioner was trained with speech
            space = without_speech(space)
            videos = [replace(video, features=video.features[:, : space.width]) for video in videos]
        return self.detector.predict(videos, settings, space)

    def describe(self) -> dict[str, Any]:
        captioner = self.captioner
        return {
            "preset": self.preset,
            "language_model": captioner.name,
            "parameters": count_parameters(captioner.network),
            "reads": ["frames"] * bool(captioner.frame_spaces) + ["speech"] * captioner.uses_speech,
            "settings": captioner.settings.model_dump(),
            "detector": self.detector.describe() if self.detector else None,
        }

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        return LanguageConfig(
            method=self.method,
            preset=self.preset,
            feature_spaces=list(self.spaces),
            captioner=self.captioner.write(folder / _STEM, state_of),
            detector=self.detector.save(folder, state_of).model_dump(mode="json") if self.detector else None,
        )

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored = LanguageConfig.parse(config, folder / CONFIG_FILE)
        captioner = LanguageCaptioner.read(folder / _STEM, stored.captioner)
        captioner.network.to(device)
        detector = UedvcModel.load(folder, stored.detector, device) if stored.detector else None
        return cls(
            captioner=captioner, detector=detector, spaces=tuple(stored.feature_spaces), preset=stored.preset
        )
