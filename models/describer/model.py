"""The describer: the model that `caption` uses when it is given none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from PIL import Image

from eventcap.core.errors import EventcapError
from eventcap.core.precision import choose_dtype
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import Extraction, FeatureSpace, Prediction
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features, Seconds
from eventcap.datasets.speech.phrases import overlapping
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.describer.backend import Answer, DescriberBackend, Prompt
from eventcap.models.describer.merging import merge_repeats
from eventcap.models.describer.packing import pack
from eventcap.models.describer.question import ONE_PICTURE, Question
from eventcap.models.describer.scenes import DEFAULT_ENCODER, FRAME_RATE, Scene, SceneEncoder, Scenes
from eventcap.models.describer.server import ChatServer
from eventcap.models.describer.thumbnails import THUMBNAILS, WIDTH, ThumbnailBackbone
from eventcap.models.describer.topics import MULTILINGUAL_EMBEDDER, embedded, topic_changes
from eventcap.models.files import ModelConfig
from eventcap.models.hub import Pretrained, find_pretrained
from eventcap.models.protocol import Ability, TrainedModel, VideoInput
from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER

if TYPE_CHECKING:
    from eventcap.models.describer.vision_language import VisionLanguageModel

DEFAULT_DESCRIBER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


class DescriberConfig(ModelConfig):
    describer: str
    detail: float


@dataclass
class Describer(TrainedModel):
    """Cuts a video into scenes, and asks a pretrained model about each."""

    method = "describer"
    title = "a describer"
    requirements = ("wordfreq",)

    source: str = DEFAULT_DESCRIBER  # a name on the Hugging Face hub, a folder, or the server's name for it
    detail: float = 1.0  # above 1 for more and shorter events, below 1 for fewer and longer
    device: torch.device | str = "cpu"
    question: Question = field(default_factory=Question)
    server: ChatServer | None = None  # without one, the model runs in this process
    backbone: str = DEFAULT_ENCODER  # which finds the scenes
    embedder: str = MULTILINGUAL_EMBEDDER  # which compares captions, and finds the topics of speech
    _loaded: "dict[DecodingSettings, VisionLanguageModel]" = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not 0 < self.detail < math.inf:
            raise EventcapError(f"--detail should be above 0, such as 0.5 or 2, not {self.detail:g}.")
        self._encoder = SceneEncoder(self.backbone, self.device)

    @property
    def folder(self) -> Path:
        """Where the pretrained model is. The first use downloads it, if need be."""
        return self._pretrained.folder

    @cached_property
    def _pretrained(self) -> Pretrained:
        def check(folder: Path) -> None:
            from eventcap.models.describer.vision_language import load_processor  # takes seconds

            load_processor(folder, self.source)

        return find_pretrained(self.source, "--describer", check)

    def _backend(self, settings: DecodingSettings) -> DescriberBackend:
        if self.server:
            return self.server
        from eventcap.models.describer.vision_language import VisionLanguageModel  # takes seconds

        if settings not in self._loaded:
            dtype = choose_dtype(settings.precision, self.device)
            beams = settings.beam_size or 1
            backend = VisionLanguageModel(self.folder, self.source, self.question, self.device, dtype, beams)
            self._prepare(backend, settings)
            self._loaded[settings] = backend
        return self._loaded[settings]

    def _prepare(self, backend: "VisionLanguageModel", settings: DecodingSettings) -> None:
        if settings.precision == "auto":
            pack(backend.model)

    def ask(self, prompts: Iterable[Prompt], question: Question, settings: DecodingSettings) -> list[Answer]:
        """Put another question to the same model."""
        return self._backend(settings).asking(question).generate(prompts)

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        extraction = Extraction(THUMBNAILS, FRAME_RATE, ThumbnailBackbone().preprocessing)
        return (FeatureSpace(space_name(extraction), WIDTH, extraction),)

    @property
    def abilities(self) -> frozenset[Ability]:
        return frozenset({"detect", "caption"})

    @property
    def usage(self) -> str:
        return "It looks at pictures, so give it videos with `eventcap caption`."

    def scenes(self, video: VideoInput) -> Scenes:
        return Scenes(video, self._encoder)

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        if any(video.pictures is None for video in videos):
            raise EventcapError(f"A describer cannot read features. {self.usage}")
        return [self._events(video, self._backend(settings)) for video in videos]

    def _events(self, video: VideoInput, backend: DescriberBackend) -> list[Prediction]:
        if video.given_spans is None:
            topics = topic_changes(video.speech, video.duration, self.detail, self.embedder)
            scenes = self.scenes(video).cut(self.detail, topics)
        else:
            scenes = [Scene.given(span, video) for span in video.given_spans]
        # Answers to the user's own prompt may differ in one word that matters, so those must be identical.
        # An adapted describer holds our own question as its prompt.
        embed = self._embed_captions if self.question.prompt in (None, ONE_PICTURE) else None
        if embed and any(scene.likeness for scene in scenes):
            embed([""])  # a missing embedder must fail before the answers are paid for
        # One decoding of the video serves all scenes, so they are asked about in the order of their pictures.
        rows = [
            scene.typical_rows(backend.pictures_for(scene.seconds[1] - scene.seconds[0])) for scene in scenes
        ]
        order = sorted(range(len(scenes)), key=lambda number: rows[number][-1])
        prompts = (
            Prompt(
                pictures,
                self.question.text(len(pictures), spoken_during(scenes[number].seconds, video.speech)),
            )
            for number, pictures in zip(order, _pictures(video, rows, backend.longest_side), strict=False)
        )
        answers = dict(zip(order, backend.generate(prompts), strict=True))
        events = [Prediction(*scene.seconds, *answers[number]) for number, scene in enumerate(scenes)]
        return events if video.given_spans is not None else merge_repeats(events, scenes, embed)

    def _embed_captions(self, captions: Sequence[str]) -> Features:
        """English captions need only the English embedder, which is a fifth of the default one's size."""
        small_will_do = self.embedder == MULTILINGUAL_EMBEDDER and self.question.is_default
        return embedded(captions, DEFAULT_EMBEDDER if small_will_do else self.embedder)

    def describe(self) -> dict[str, Any]:
        return {"describer": self.source, "detail": self.detail}

    def save(self, folder: Path, state_of: object = None) -> ModelConfig:
        """A describer's folder only names the pretrained model, whose weights stay where they are."""
        return DescriberConfig(method=self.method, describer=self._pretrained.record(), detail=self.detail)

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored = DescriberConfig.parse(config, folder / CONFIG_FILE)
        return cls(stored.describer, stored.detail, device)


def _pictures(video: VideoInput, rows: Sequence[list[int]], longest_side: int) -> Iterator[list[Image.Image]]:
    """The pictures of each list of rows, as soon as its last one is decoded."""
    assert video.pictures
    wanted = sorted((row, number) for number, own in enumerate(rows) for row in own)
    gathered: dict[int, list[Image.Image]] = {}
    for (row, number), picture in zip(wanted, video.pictures([row for row, _ in wanted]), strict=False):
        picture.thumbnail((longest_side, longest_side))
        gathered.setdefault(number, []).append(picture.copy())  # threads must not share a picture
        if row == rows[number][-1]:
            yield gathered.pop(number)


def spoken_during(span: Seconds, speech: Sequence[Prediction]) -> str:
    """The phrases that overlap the span by half of their own length, or by half of the span's."""
    start, end = span
    return " ".join(
        phrase.sentence
        for phrase in overlapping(speech, start, end)
        if min(end, phrase.end) - max(start, phrase.start) >= min(phrase.end - phrase.start, end - start) / 2
    )
