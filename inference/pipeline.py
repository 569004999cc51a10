"""From a raw video to its events: decoding, features and speech, and then the model.

`Captioner` and the `caption` command both run this.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eventcap.core.console import warn
from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.files import file_checksum
from eventcap.core.precision import check_precision
from eventcap.core.types import AnyPath, Prediction
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Seconds
from eventcap.datasets.speech.phrases import Speech
from eventcap.inference.predictor import Predictor
from eventcap.inference.titles import Titler
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.describer.backend import Undescribed
from eventcap.models.describer.colours import COLOURS
from eventcap.models.describer.model import DEFAULT_DESCRIBER, Describer
from eventcap.models.describer.question import Question
from eventcap.models.describer.scenes import DEFAULT_ENCODER
from eventcap.models.describer.server import DEFAULT_CONCURRENCY, ChatServer
from eventcap.models.describer.topics import MULTILINGUAL_EMBEDDER
from eventcap.models.folder import find_model, is_own_model, load_model
from eventcap.models.hub import DEFAULT_TRANSCRIBER
from eventcap.models.protocol import VideoInput
from eventcap.video.backbone import Extractor
from eventcap.video.files import OnProgress
from eventcap.video.io import SampledVideo, samples_before

if TYPE_CHECKING:
    from eventcap.video.speech import Transcriber

_ROUNDING = 0.5  # seconds by which a span may pass the end of its video


@dataclass
class Pipeline:
    predictor: Predictor
    source: Path | ChatServer  # the trained model's folder, or the describer's folder or server
    backbone: AnyPath | None = None  # a copy of the model's backbone
    transcriber: str | None = None  # the Whisper model, if speech is read
    spoken_language: str | None = None  # its code, unless Whisper is to detect it
    embedder: str = MULTILINGUAL_EMBEDDER  # for the topics of speech

    @classmethod
    def load(
        cls,
        model: AnyPath | None,
        *,
        backbone: AnyPath | None,
        describer: AnyPath | None,
        detail: float | None,
        speech: bool,
        transcriber: AnyPath | None,
        spoken_language: str | None = None,
        embedder: AnyPath | None = None,
        prompt: str | None = None,
        language: str | None = None,
        server: str | None = None,
        concurrency: int | None = None,
        **decoding: object,
    ) -> Self:
        """Load a trained model, or a describer if `model` is None. `decoding` holds `DecodingSettings`."""
        settings = DecodingSettings.parse(decoding, "The settings of decoding")
        check_precision(settings.precision, default_device())
        if spoken_language is not None:
            from eventcap.video.speech import language_code  # importing transformers takes seconds

            spoken_language = language_code(spoken_language)
        speech_flags = {
            "--speech": speech or None,
            "--transcriber": transcriber,
            "--spoken-language": spoken_language,
        }
        asks_for_speech = _first_given(speech_flags)
        embedder = str(embedder or MULTILINGUAL_EMBEDDER)
        if concurrency is not None and server is None:
            raise EventcapError("--concurrency is for a --server. Give one, or leave it out.")
        if model is None:
            source = DEFAULT_DESCRIBER if describer is None else str(describer)
            if server is None and is_own_model(Path(source)):
                raise EventcapError(
                    f"{source} is eventcap's model, so it comes first: eventcap caption {source} VIDEO..."
                )
            question, served = Question.parse(prompt, language), None
            if server is not None:
                if not describer:
                    raise EventcapError("--server needs --describer NAME, the server's name for its model.")
                if settings.beam_size or settings.min_confidence:
                    raise EventcapError("A --server takes no --beam-size or --min-confidence. Leave it out.")
                concurrency = DEFAULT_CONCURRENCY if concurrency is None else concurrency
                served = ChatServer(server, source, question, concurrency)
            elif source == DEFAULT_DESCRIBER and (question.language or "en").partition("-")[0] != "en":
                warn(
                    f"{source} writes nonsense in languages other than English. Choose a larger --describer."
                )
            detail, encoder = 1.0 if detail is None else detail, str(backbone or DEFAULT_ENCODER)
            untrained = Describer(source, detail, default_device(), question, served, encoder, embedder)
            predictor = Predictor(untrained, settings, Path(source).absolute().name)
            whisper = str(transcriber or DEFAULT_TRANSCRIBER) if asks_for_speech else None
            return cls(predictor, served or untrained.folder, None, whisper, spoken_language, embedder)

        loaded = load_model(folder := find_model(Path(model)), default_device())
        unfit: dict[str, object] = {"--server": server, "--prompt": prompt, "--language": language}
        if isinstance(loaded, Describer):  # such as one that `adapt` has taught
            loaded = replace(
                loaded,
                source=str(describer or loaded.source),
                detail=loaded.detail if detail is None else detail,
                backbone=str(backbone or loaded.backbone),
                embedder=embedder,
            )
            backbone = None
        else:
            unfit |= {"--describer": describer, "--detail": detail}
        if flag := _first_given(unfit):
            raise EventcapError(f"{flag} is for captions without a model. Leave out that, or {model}.")
        predictor = Predictor(loaded, settings, str(model))
        predictor.require("caption")
        if asks_for_speech and not (predictor.uses_speech or isinstance(loaded, Describer)):
            raise EventcapError(
                f"{asks_for_speech} is for a model that uses speech, and {model} was trained without it."
            )
        whisper = str(transcriber or predictor.feature_spaces[0].transcriber or DEFAULT_TRANSCRIBER)
        transcribing = whisper if predictor.uses_speech or asks_for_speech else None
        return cls(predictor, folder, backbone, transcribing, spoken_language, embedder)

    def checksum(self, transcribing: bool) -> str:
        """A value that changes with the models' files, and not with where they are kept."""
        sources = [self.source, self._whisper.folder] if self.transcriber and transcribing else [self.source]
        return hashlib.sha256("".join(map(_identity, sources)).encode()).hexdigest()

    def read_file(
        self, path: Path, on_progress: OnProgress | None = None, speech: Speech | None = None
    ) -> VideoInput:
        """Decode a video for the model. If the model uses speech, `speech` is transcribed unless given."""
        features, duration = self._extractor.from_file(path, on_progress)
        pictures = partial(SampledVideo, path, self._extractor.extraction.frame_rate)
        if speech is None:
            speech = self._whisper(path) if self.transcriber else ()
        return VideoInput(features, duration, pictures=pictures, speech=speech)

    def read_frames(self, frames: NDArray[np.uint8], duration: float) -> VideoInput:
        """Sample an array of RGB frames at the same times as a file would be sampled."""
        rate = self._extractor.extraction.frame_rate
        times = (np.arange(max(samples_before(duration, rate), 1)) + 0.5) / rate
        on_show = np.minimum(times / duration * len(frames) + 1e-6, len(frames) - 1).astype(int)

        def pictures(rows: Sequence[int]) -> Iterator[Image.Image]:
            return (Image.fromarray(frames[on_show[row]]) for row in rows)

        features = self._extractor.from_pictures(pictures(range(len(on_show))))
        return VideoInput(features, duration, pictures=pictures)

    def events(self, video: VideoInput, span: Seconds | None, clip: bool) -> list[Prediction]:
        if span is not None and (span[0] >= video.duration or span[1] > video.duration + _ROUNDING):
            raise EventcapError(
                f"--span {span[0]:g} {span[1]:g} goes past the video's {video.duration:.2f} seconds."
            )
        spans = None if span is None else [(float(span[0]), float(span[1]))]
        return self.predictor.predict([replace(video, spans=spans, clip=clip)])[0]

    def describe(self, video: VideoInput, spans: Sequence[Seconds]) -> list[Prediction]:
        """Describe annotated spans. People's last span often ends a little after the video."""
        if late := [start for start, _ in spans if start > video.duration + _ROUNDING]:
            raise Undescribed(
                f"--references has an event at {late[0]:g} seconds, and the video ends at "
                f"{video.duration:.2f}. Correct the times, or copy the whole video."
            )
        return self.predictor.predict([replace(video, spans=spans)])[0]

    def chapters(self, video: VideoInput, events: Sequence[Prediction]) -> list[Prediction]:
        if not isinstance(model := self.predictor.model, Describer):
            return Titler(video, events, self.embedder).chapters()
        ask, language = partial(model.ask, settings=self.predictor.settings), model.question.language
        return Titler(
            video, events, self.embedder, model.detail, language, ask, bool(model.server)
        ).chapters()

    def require_detection(self) -> None:
        self.predictor.require("detect", instead="Pass --clip for a trimmed video, or --span START END")

    @cached_property
    def _whisper(self) -> "Transcriber":
        from eventcap.video.speech import Transcriber  # importing transformers takes seconds

        assert self.transcriber
        return Transcriber(self.transcriber, self.predictor.settings.precision, self.spoken_language)

    @cached_property
    def _extractor(self) -> Extractor:
        """The backbone and the frame rate that the model's features come from."""
        name, space = self.predictor.name, self.predictor.feature_spaces[0]
        if self.predictor.uses_only_speech:
            return Extractor(COLOURS, 1.0)  # the model ignores the features, but decoding gives the duration
        if (wanted := space.extraction) is None:
            raise EventcapError(
                f"{name} was trained on features from {space}, which eventcap cannot compute from "
                "video. Give it a file of such features, or train on those of eventcap extract."
            )
        source = str(self.backbone or wanted.backbone)
        revision = wanted.preprocessing.get("revision") if source == wanted.backbone else None
        extractor = Extractor(
            source, wanted.frame_rate, revision=revision, precision=self.predictor.settings.precision
        )
        if space_name(extractor.extraction) != space_name(wanted):
            raise EventcapError(
                f"The backbone {source} differs in its weights or preprocessing from the {wanted.backbone} "
                f"that {name} was trained with. Give --backbone a copy of that one."
            )
        return extractor


def _first_given(flags: dict[str, Any]) -> str | None:
    return next((flag for flag, value in flags.items() if value is not None), None)


def _identity(source: Path | ChatServer) -> str:
    if isinstance(source, ChatServer):
        return source.identity
    return "".join(file_checksum(file) for file in sorted(source.glob("[!.]*")) if file.is_file())


def check_span(span: Seconds | None, clip: bool) -> None:
    if span is not None and clip:
        raise EventcapError("A clip is described whole. Give either --span or --clip.")
    if span is not None and not 0 <= span[0] < span[1]:
        raise EventcapError(f"--span {span[0]:g} {span[1]:g} should start at 0 or later, and then end.")
