"""A model with its backbone, ready for single videos of any length. `Captioner` and `caption` share it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, Prediction
from eventcap.core.world import default_device
from eventcap.datasets.frames import Features, Span, to_seconds
from eventcap.inference.align import require_localiser
from eventcap.inference.backbone import Extractor, space_name
from eventcap.inference.pipeline import predict_batch
from eventcap.inference.settings import DecodingSettings
from eventcap.inference.video_input import VideoInput
from eventcap.inference.weak_pipeline import find_sentences
from eventcap.inference.windows import Seconds, merge, plan_windows, window_around
from eventcap.models.folder import load_any_model

_ROUNDING = 0.5  # seconds by which a span may pass the end of its video


class LoadedModel:
    def __init__(self, path: AnyPath, backbone: AnyPath | None, beam_size: int | None) -> None:
        self._settings = DecodingSettings.parse({"beam_size": beam_size}, "caption")
        self._model = load_any_model(Path(path), default_device())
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
        if clip:
            return self._predict([VideoInput(features, duration, clip=True)])[0]
        return self._detect(features, duration) if span is None else self._describe(features, duration, span)

    def check_sentence(self, sentence: str) -> None:
        if not require_localiser(self._model, self.name).knows_a_word(sentence):
            raise EventcapError(f"{self.name} knows no word of {sentence!r:.60}. Use its captions' words.")

    def find(self, features: Features, duration: float, sentence: str) -> Prediction:
        """In a long video, the surest of the windows' answers."""
        model, answers = require_localiser(self._model, self.name), []
        for times, part in self._windows(features, duration):
            [[answer]] = find_sentences(model, [part], [[sentence]])
            answers.append(_placed(answer, times))
        return max(answers, key=lambda answer: answer.confidence)

    def _windows(self, features: Features, duration: float) -> list[tuple[Seconds, VideoInput]]:
        windows = plan_windows(len(features), duration, self._model.training_duration)
        return [_cut(features, duration, window) for window in windows]

    def _detect(self, features: Features, duration: float) -> list[Prediction]:
        times, inputs = zip(*self._windows(features, duration), strict=True)
        found = [
            [_placed(each, window) for each in events]
            for window, events in zip(times, self._predict(inputs), strict=True)
        ]
        return merge(times, found)

    def _describe(self, features: Features, duration: float, span: Seconds) -> list[Prediction]:
        start, end = span
        if start >= duration or end > duration + _ROUNDING:
            raise EventcapError(f"--span {start:g} {end:g} goes past the video's {duration:.2f} seconds.")
        window = window_around(span, len(features), duration, self._model.training_duration)
        (offset, _), part = _cut(features, duration, window)
        [[event]] = self._predict([replace(part, spans=[(start - offset, end - offset)])])
        return [replace(event, start=float(start), end=float(end))]

    def _predict(self, inputs: Sequence[VideoInput]) -> list[list[Prediction]]:
        size = self._settings.batch_size
        batches = (inputs[first : first + size] for first in range(0, len(inputs), size))
        return [events for batch in batches for events in predict_batch(self._model, batch, self._settings)]


def _placed(event: Prediction, window: Seconds) -> Prediction:
    """From a window's times to its video's."""
    start, end = window
    return replace(event, start=start + event.start, end=min(start + event.end, end))


def _cut(features: Features, duration: float, window: Span) -> tuple[Seconds, VideoInput]:
    start, end = to_seconds(window, duration, len(features))
    return (start, end), VideoInput(features[window[0] : window[1]], end - start)
