"""A model with its backbone, ready for single videos of any length. `Captioner` and `caption` share it."""

from functools import cached_property
from pathlib import Path

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, Prediction
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features, Seconds
from eventcap.inference.align import require_localiser
from eventcap.inference.predictor import Predictor
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_any_model
from eventcap.models.history import external_data
from eventcap.models.protocol import VideoInput
from eventcap.video.backbone import Extractor

_ROUNDING = 0.5  # seconds by which a span may pass the end of its video


class LoadedModel:
    def __init__(
        self, path: AnyPath, backbone: AnyPath | None, beam_size: int | None, windows: bool | None
    ) -> None:
        settings = DecodingSettings.parse({"beam_size": beam_size, "windows": windows}, "caption")
        self._model = load_any_model(Path(path), default_device())
        self._predictor = Predictor(self._model, settings)
        self.external_data = external_data(self._model.trained_on)
        self._backbone = None if backbone is None else str(backbone)
        self.name, self.feature_space = str(path), self._model.feature_space
        if self._model.captioner is None:
            state = "only detects events" if self._model.detector else "is only pretrained"
            raise EventcapError(f"{path} {state}. Fine-tune it first: eventcap finetune --init {path}")

    @cached_property
    def extractor(self) -> Extractor:
        space = self.feature_space
        if (wanted := space.extraction) is None:
            raise EventcapError(
                f"{self.name} was trained on features from {space}, which eventcap cannot compute from "
                "video. Give it a file of such features, or train on those of eventcap extract."
            )
        source = self._backbone or wanted.backbone
        revision = wanted.preprocessing.get("revision") if source == wanted.backbone else None
        extractor = Extractor(source, wanted.frame_rate, revision=revision)
        if space_name(extractor.extraction) != space_name(wanted):
            raise EventcapError(
                f"The backbone {source} differs in its weights or preprocessing from the {wanted.backbone} "
                f"that {self.name} was trained with. Give --backbone a copy of that one."
            )
        return extractor

    def check_request(self, span: Seconds | None, clip: bool) -> None:
        if span is not None and clip:
            raise EventcapError("A clip is described whole. Give either --span or --clip.")
        if span is not None and not 0 <= span[0] < span[1]:
            raise EventcapError(f"--span {span[0]:g} {span[1]:g} should start at 0 or later, and then end.")
        if span is None and not clip and self._model.detector is None:
            raise EventcapError(
                f"{self.name} describes events, but cannot find them. "
                "Pass --clip for a trimmed video, or --span START END."
            )

    def events(
        self, features: Features, duration: float, span: Seconds | None, clip: bool
    ) -> list[Prediction]:
        if span is not None and (span[0] >= duration or span[1] > duration + _ROUNDING):
            raise EventcapError(
                f"--span {span[0]:g} {span[1]:g} goes past the video's {duration:.2f} seconds."
            )
        spans = None if span is None else [(float(span[0]), float(span[1]))]
        return self._predictor.predict([VideoInput(features, duration, spans, clip)])[0]

    def check_sentence(self, sentence: str) -> None:
        if not require_localiser(self._model, self.name).knows_a_word(sentence):
            raise EventcapError(f"{self.name} knows no word of {sentence!r:.60}. Use its captions' words.")

    def find(self, features: Features, duration: float, sentence: str) -> Prediction:
        return self._predictor.localise([VideoInput(features, duration)], [[sentence]])[0][0]
