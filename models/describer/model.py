"""The describer: the model that `caption` uses when it is given none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from PIL import Image

from eventcap.core.errors import EventcapError
from eventcap.core.precision import choose_dtype
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import Extraction, FeatureSpace, Prediction
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.frames import Features, Seconds, Span, to_seconds, to_span
from eventcap.datasets.speech.phrases import overlapping
from eventcap.models.change_points import change_points
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.describer.backend import DescriberBackend, Prompt
from eventcap.models.describer.colours import COLOURS, WIDTH, ColourBackbone
from eventcap.models.describer.question import Question
from eventcap.models.describer.server import ChatServer
from eventcap.models.files import ModelConfig
from eventcap.models.hub import Pretrained, find_pretrained
from eventcap.models.protocol import Ability, TrainedModel, VideoInput

if TYPE_CHECKING:
    from eventcap.models.describer.vision_language import VisionLanguageModel

DEFAULT_DESCRIBER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
FRAME_RATE = 2.0
PENALTY = 2.25  # for a change point, at a detail of 1; chosen on joined MSR-VTT clips


class DescriberConfig(ModelConfig):
    describer: str
    detail: float


@dataclass
class Describer(TrainedModel):
    """Cuts a video where its colours change, and asks a pretrained model about each piece."""

    method = "describer"
    title = "a describer"

    source: str = DEFAULT_DESCRIBER  # a name on the Hugging Face hub, a folder, or the server's name for it
    detail: float = 1.0  # above 1 for more and shorter events, below 1 for fewer and longer
    device: torch.device | str = "cpu"
    question: Question = field(default_factory=Question)
    server: ChatServer | None = None  # without one, the model runs in this process
    _loaded: "dict[DecodingSettings, VisionLanguageModel]" = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not 0 < self.detail < math.inf:
            raise EventcapError(f"--detail should be above 0, such as 0.5 or 2, not {self.detail:g}.")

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
            self._loaded[settings] = VisionLanguageModel(
                self.folder, self.source, self.question, self.device, dtype, settings.beam_size or 1
            )
        return self._loaded[settings]

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        extraction = Extraction(COLOURS, FRAME_RATE, ColourBackbone().preprocessing)
        return (FeatureSpace(space_name(extraction), WIDTH, extraction),)

    @property
    def abilities(self) -> frozenset[Ability]:
        return frozenset({"detect", "caption"})

    @property
    def usage(self) -> str:
        return "It looks at pictures, so give it videos with `eventcap caption`."

    def predict(
        self, videos: Sequence[VideoInput], settings: DecodingSettings, space: FeatureSpace
    ) -> list[list[Prediction]]:
        if any(video.pictures is None for video in videos):
            raise EventcapError(f"A describer cannot read features. {self.usage}")
        backend, spans = self._backend(settings), [self._spans(video) for video in videos]
        prompts = chain.from_iterable(
            self._prompts(*each, backend) for each in zip(videos, spans, strict=True)
        )
        numbers: list[int] = []  # of each prompt's event in its video

        def noted() -> Iterator[Prompt]:
            for number, prompt in prompts:
                numbers.append(number)
                yield prompt

        answers, found = zip(numbers, backend.generate(noted()), strict=True), []
        for video, times in zip(videos, spans, strict=True):
            by_number = dict(islice(answers, len(times)))
            events = [Prediction(*span, *by_number[number]) for number, span in enumerate(times)]
            found.append(merge_repeats(events) if video.given_spans is None else events)
        return found

    def _spans(self, video: VideoInput) -> Sequence[Seconds]:
        if video.given_spans is not None:
            return video.given_spans
        segments = change_points(video.features, PENALTY / self.detail)
        return [to_seconds(segment, video.duration, len(video.features)) for segment in segments]

    def _prompts(
        self, video: VideoInput, spans: Sequence[Seconds], backend: DescriberBackend
    ) -> Iterator[tuple[int, Prompt]]:
        """Each span's number and prompt, as its last picture is reached, so that one decoding serves all."""
        assert video.pictures
        features, most = video.features, backend.pictures_per_event
        rows = [typical_rows(features, to_span(*span, video.duration, len(features)), most) for span in spans]
        wanted = sorted((row, number) for number, own in enumerate(rows) for row in own)
        gathered: dict[int, list[Image.Image]] = {}
        for (row, number), picture in zip(wanted, video.pictures([row for row, _ in wanted]), strict=False):
            picture.thumbnail((backend.longest_side, backend.longest_side))
            gathered.setdefault(number, []).append(picture.copy())  # threads must not share a picture
            if row == rows[number][-1]:
                text = self.question.text(len(rows[number]), spoken_during(spans[number], video.speech))
                yield number, Prompt(gathered.pop(number), text)

    def describe(self) -> dict[str, Any]:
        return {"describer": self.source, "detail": self.detail}

    def save(self, folder: Path, state_of: object = None) -> ModelConfig:
        """A describer's folder only names the pretrained model, whose weights stay where they are."""
        return DescriberConfig(method=self.method, describer=self._pretrained.record(), detail=self.detail)

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        stored = DescriberConfig.parse(config, folder / CONFIG_FILE)
        return cls(stored.describer, stored.detail, device)


def typical_rows(features: Features, span: Span, most: int) -> list[int]:
    """The typical row of each of `most` equal parts of the span, or every row of a shorter span."""
    first, last = span
    edges = sorted({first + (last - first) * part // most for part in range(most + 1)})
    return [typical_row(features, part) for part in pairwise(edges)]


def typical_row(features: Features, span: Span) -> int:
    """The row in the span's middle half that is most like the whole span, and so no flash or cutaway."""
    first, last = span
    margin = (last - first) // 4
    mean = features[first:last].mean(axis=0, dtype=np.float32)
    return first + margin + int((features[first + margin : last - margin] @ mean).argmax())


def spoken_during(span: Seconds, speech: Sequence[Prediction]) -> str:
    """The phrases that overlap the span by half of their own length, or by half of the span's."""
    start, end = span
    return " ".join(
        phrase.sentence
        for phrase in overlapping(speech, start, end)
        if min(end, phrase.end) - max(start, phrase.start) >= min(phrase.end - phrase.start, end - start) / 2
    )


def merge_repeats(events: Sequence[Prediction]) -> list[Prediction]:
    """Join each run of neighbours that have the same sentence into one event."""
    runs = (list(run) for _, run in groupby(events, key=lambda event: event.sentence.casefold()))
    return [replace(run[0], end=run[-1].end, confidence=max(each.confidence for each in run)) for run in runs]
