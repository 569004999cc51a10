"""The networks that a run with --language-model starts from: the captioner, and UEDVC as its detector."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, counted
from eventcap.core.refusals import refuse
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import find_space, match_space
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.statistics import feature_statistics
from eventcap.datasets.speech.features import NO_FEATURES, with_speech, without_speech
from eventcap.models.files import TrainingSet, distinct
from eventcap.models.language.captioner import LanguageCaptioner
from eventcap.models.language.model import LanguageModel
from eventcap.models.language.network import FrameProjection, LanguageNetwork
from eventcap.models.start import Start, StartConfig, starting_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import Role

_CAPTIONS_CHECKED = 2_000  # so many captions are checked for characters that the language model cannot write
_STRAY_SHARE = 0.05  # up to this share of them may have one, such as an emoji, with only a warning


class LanguageStart:
    """Makes the networks that a run starts from: new ones, or those of --init fitted to the data."""

    def __init__(self, config: StartConfig, train: Mixture, start: Start | None) -> None:
        assert config.language_model
        self._config, self._train, self._source = config, train, config.language_model
        self._start, self._earlier = start, start.model.trained_on if start else ()
        self._detector, self._captioner = (start.uedvc, start.captioner) if start else (None, None)
        if self._captioner and self._captioner.name != Path(self._source).name:
            raise EventcapError(
                f"--init {config.init} has the language model {self._captioner.name}, not {self._source}. "
                "Leave out --language-model to train on from it, or leave out --init."
            )
        spaces = dict.fromkeys(map(without_speech, train.feature_spaces))
        self._frame_spaces = [space for space in spaces if space.width]

    def model(self, captioner: LanguageCaptioner, detector: UedvcModel | None) -> LanguageModel:
        uses_speech = captioner.uses_speech or bool(detector and detector.feature_spaces[0].uses_speech)
        spaces = detector.feature_spaces if detector else captioner.frame_spaces or (NO_FEATURES,)
        if not detector and uses_speech and with_speech(NO_FEATURES) in self._train.feature_spaces:
            spaces = (*spaces, NO_FEATURES)
        transcriber = next(
            filter(None, (s.transcriber for s in (*self._train.feature_spaces, *spaces))), None
        )
        fitted = with_speech if uses_speech else without_speech
        return LanguageModel(
            captioner=captioner,
            detector=detector,
            spaces=tuple(dict.fromkeys(replace(fitted(space), transcriber=transcriber) for space in spaces)),
            preset=self._config.preset,
            trained_on=distinct(self._earlier, TrainingSet.all_of(self._train)),
        )

    def new_detector(self, train: Mixture, role: Role) -> UedvcModel:
        model = starting_model(self._config, train, role, self._start if self._detector else None)
        return replace(model, networks={role: model.networks[role]})

    def kept_detector(self) -> UedvcModel | None:
        if not (self._detector and (network := self._detector.detector)):
            return None
        known = set(map(without_speech, network.feature_spaces))
        if not known.issuperset(map(without_speech, self._train.feature_spaces)):
            say("The detector in --init cannot read these features, so the new model has none.")
            return None
        return replace(self._detector, networks={"detector": network})

    def new_captioner(self) -> LanguageCaptioner:
        """The captioner to train, with a projection for each of the data's kinds of features."""
        config, settings = self._config, self._config.language
        self._train.require_captions()
        spaces = [] if settings.reads == "speech" else self._frame_spaces
        uses_speech = settings.reads != "frames" and self._train.uses_speech
        if not (spaces or uses_speech):
            missing, flag = (
                ("speech", "--speech") if settings.reads == "speech" else ("features", "--features")
            )
            raise EventcapError(
                f"language.reads is {settings.reads}, and {self._train.label} has no {missing}. "
                f"Prepare it with {flag}."
            )
        if self._captioner:
            start, pretrained = self._captioner, self._captioner.rebuilt(settings)
        else:
            start = LanguageCaptioner.pretrained(self._source, settings)
            pretrained = start.network.pretrained
        self._check_alphabet(start)
        torch.manual_seed(config.seed)
        network = LanguageNetwork(pretrained, [self._projection(start, space) for space in spaces])
        if self._captioner:
            network.context, network.scale = start.network.context, start.network.scale
        return replace(
            start, network=network, settings=settings, frame_spaces=tuple(spaces), uses_speech=uses_speech
        )

    def kept_captioner(self) -> LanguageCaptioner:
        if self._captioner is None:
            raise EventcapError(
                "--task detection trains no captioner. Leave out --language-model, or --task."
            )
        for space in self._frame_spaces if self._captioner.frame_spaces else ():
            self._match(space, self._captioner, "Fine-tune it with --task both --new-feature-space.")
        return self._captioner

    def _projection(self, start: LanguageCaptioner, space: FeatureSpace) -> FrameProjection:
        if known := find_space(space, start.frame_spaces, self._config.ignore_feature_space):
            return start.network.projections[start.frame_spaces.index(known)]  # type: ignore[return-value]
        if start.frame_spaces and not self._config.new_feature_space:
            self._match(space, start, "To teach the model new features, pass --new-feature-space.")
        folders = [source.shards for source in self._train.sources if without_speech(source.space) == space]
        mean, std = feature_statistics(
            [each.with_speech_features(False) for each in folders], self._config.model.max_frames
        )
        return FrameProjection(space.width, start.network.context.shape[1]).set_statistics(mean, std)

    def _match(self, space: FeatureSpace, captioner: LanguageCaptioner, remedy: str) -> None:
        user, any_name = f"the model {self._config.init}", self._config.ignore_feature_space
        try:
            match_space(space, captioner.frame_spaces, self._train.label, user, any_name)
        except EventcapError as error:
            raise EventcapError(f"{error} {remedy}") from None

    def _check_alphabet(self, captioner: LanguageCaptioner) -> None:
        captions = list(islice(self._train.captions(), _CAPTIONS_CHECKED))
        if not (lacking := [text for text in captions if not captioner.tokenizer.can_write(text)]):
            return
        fault = (
            f"{captioner.name} lacks characters of {len(lacking):,} of {counted(len(captions), 'caption')} "
            f"checked in {self._train.label}, such as {lacking[0]!r:.60}"
        )
        if len(lacking) > _STRAY_SHARE * len(captions):
            refuse("unwritable-captions", f"{fault}.", "Give --language-model a model of their language.")
        else:
            warn(f"{fault}. It learns them without those characters.")
