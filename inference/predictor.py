"""A model applied to videos of any length. `predict`, `align`, `caption`, serving and validation share it."""

from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from typing import Self, TypeVar

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError, counted
from eventcap.core.numbers import round_span
from eventcap.core.precision import check_precision
from eventcap.core.refusals import refuse
from eventcap.core.types import AnyPath, FeatureSpace, Prediction
from eventcap.datasets.features.spaces import find_space, how_unlike, match_space, same_extraction
from eventcap.datasets.frames import Features, Seconds, Span, to_seconds
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.speech.features import (
    NO_FEATURES,
    append_speech,
    blank_rows,
    with_speech,
    without_speech,
)
from eventcap.datasets.speech.phrases import indexed, shifted
from eventcap.inference.windows import merge, plan_windows, window_around
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_model
from eventcap.models.protocol import Ability, TrainedModel, VideoInput

Item = TypeVar("Item")
Window = tuple[Seconds, VideoInput]  # where it lies in its video, and its content as a video of its own


@dataclass(frozen=True)
class Predictor:
    model: TrainedModel
    settings: DecodingSettings = field(default_factory=DecodingSettings)
    name: str = "The model"  # in messages
    _warned_of: set[FeatureSpace] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def load(cls, model: AnyPath, **settings: object) -> Self:
        """Load a model onto the GPU if there is one. The keywords are `DecodingSettings`."""
        decoding = DecodingSettings.parse(settings, "The settings of decoding")
        check_precision(decoding.precision, default_device())
        return cls(load_model(model, default_device()), decoding, str(model))

    @property
    def feature_spaces(self) -> list[FeatureSpace]:
        """The kinds of features to give the model, the main one first. `predict` adds the speech."""
        return [without_speech(space) for space in self.model.feature_spaces]

    @property
    def uses_speech(self) -> bool:
        return self.model.feature_spaces[0].uses_speech

    @property
    def uses_only_speech(self) -> bool:
        return self.feature_spaces == [NO_FEATURES]

    def require(self, ability: Ability, instead: str = "Pass --clip") -> None:
        """Refuse what the model cannot do. `instead` says how to ask for captions without detection."""
        model = self.model
        if ability not in model.abilities:
            reasons = {
                "detect": f"only captions. {instead}, or fine-tune it with --task detection.",
                "caption": "only detects events. Fine-tune it with --task captioning first.",
                "localise": f"is {model.title}, which cannot find a sentence. "
                "`eventcap weakly` trains one that can.",
            }
            reason = reasons[ability] if model.abilities else f"cannot caption. {model.usage}"
            raise EventcapError(f"{self.name} {reason}")

    def space_of(self, shards: Shards, any_name: bool) -> FeatureSpace:
        """The model's feature space that the shards are in. With `any_name`, only their width must agree."""
        if self.uses_speech and 0 < shards.untranscribed < len(shards):
            refuse(
                "missing-speech",
                f"{self.name} reads speech, and {shards.label} has no transcript for "
                f"{counted(shards.untranscribed, 'video')}, which would count as silent.",
                "Prepare it with a transcript for each video, which is empty for a silent one.",
            )
        self.check_speech(shards.untranscribed < len(shards), shards.label, "Prepare it with --speech.")
        if self.uses_only_speech:
            return NO_FEATURES
        return match_space(
            shards.stored_space, self.feature_spaces, shards.label, f"the model {self.name}", any_name
        )

    def check_speech(self, has_speech: bool, holder: str, remedy: str) -> None:
        """Refuse data without any transcript, if the model uses speech. An empty transcript means silence."""
        if self.uses_only_speech and not has_speech:
            raise EventcapError(f"{self.name} reads only speech, and {holder} has none. {remedy}")
        if self.uses_speech and not has_speech:
            fault = f"{self.name} also reads speech, and {holder} has none, so it would count as silent."
            refuse("missing-speech", fault, remedy)

    def check_features(self, features: Features, holder: str, space: FeatureSpace | None = None) -> None:
        """Refuse a video's features if they are far from those of training, unless `extract` made both alike.

        `space` is the one that the features are said to be from, by default the model's main one.
        """
        known = find_space(space, self.feature_spaces, any_name=True) if space else self.feature_spaces[0]
        if known is None or known in self._warned_of or (space and same_extraction(space, known)):
            return
        statistics = self.model.training_statistics(known)
        if statistics and (unlike := how_unlike(features, *statistics)):
            refuse(
                "unfamiliar-features",
                f"The features of {holder} {unlike} those that the model was trained on, from {known}.",
                "Use the same extractor, with the same scaling.",
            )
            self._warned_of.add(known)

    def read_features(self, shards: Shards, index: int) -> Features:
        features = shards.stored_features(index)
        self.check_features(features, f"{shards.entries.id(index)} in {shards.label}", shards.stored_space)
        return features

    def predict(
        self, videos: Sequence[VideoInput], space: FeatureSpace | None = None
    ) -> list[list[Prediction]]:
        """Each video's events. The features are from `space`, by default the model's main one."""
        videos, space = self._with_speech(videos, space or self.feature_spaces[0])
        windows = [self._windows(video) for video in videos]
        batches = self._batches([part for each in windows for _, part in each])
        found = (events for batch in batches for events in self.model.predict(batch, self.settings, space))
        return [
            [
                event
                for event in _joined(video, each, found)
                if video.given_spans is not None or event.confidence >= self.settings.min_confidence
            ]
            for video, each in zip(videos, windows, strict=True)
        ]

    def localise(
        self, videos: Sequence[VideoInput], texts: Sequence[Sequence[str]]
    ) -> list[list[Prediction]]:
        """Where each video shows each of its sentences. In a long video, the surest window answers."""
        videos, _ = self._with_speech(videos, self.feature_spaces[0])
        windows = [self._windows(video) for video in videos]
        pairs = zip(windows, texts, strict=True)
        batches = self._batches([(part, sentences) for each, sentences in pairs for _, part in each])
        found = (events for batch in batches for events in self.model.localise(*zip(*batch, strict=True)))
        return [
            _rounded(reduce(_surer, _in_video_time(each, found)), video.duration)
            for video, each in zip(videos, windows, strict=True)
        ]

    def _batches(self, items: list[Item]) -> Iterator[list[Item]]:
        size = self.settings.batch_size
        return (items[first : first + size] for first in range(0, len(items), size))

    def _with_speech(
        self, videos: Sequence[VideoInput], space: FeatureSpace
    ) -> tuple[Sequence[VideoInput], FeatureSpace]:
        """For a model that uses speech, lay each video's speech on its features, as training did."""
        if not self.uses_speech:
            return videos, space
        if self.uses_only_speech:
            videos, space = [replace(v, features=blank_rows(v.duration)) for v in videos], NO_FEATURES
        videos = [replace(v, features=append_speech(v.features, v.speech, v.duration)) for v in videos]
        return videos, with_speech(space)

    def _windows(self, video: VideoInput) -> list[Window]:
        """One window for each given span, or overlapping ones to detect in. A short video is one window."""
        rows, length = len(video.features), self.model.training_duration
        wanted = self.model.trained_on_windows if self.settings.windows is None else self.settings.windows
        video = replace(video, speech=indexed(video.speech))
        planned = plan_windows(rows, video.duration, length)
        if not wanted or video.clip or len(planned) == 1:
            return [((0.0, video.duration), video)]
        if video.spans is None:
            return [_cut(video, window) for window in planned]
        windows = [_cut(video, window_around(span, rows, video.duration, length)) for span in video.spans]
        places = _places_in_windows(video.spans, video.span_numbers, [start for (start, _), _ in windows])
        return [
            ((start, end), replace(part, spans=[(span[0] - start, span[1] - start)], numbers=[place]))
            for ((start, end), part), span, place in zip(windows, video.spans, places, strict=True)
        ]


def _places_in_windows(spans: Sequence[Seconds], numbers: Sequence[int], starts: list[float]) -> list[int]:
    """The captioner is told an event's place in its window: how many earlier events end after its start."""
    with_number: dict[int, list[int]] = {}  # the spans of several annotators may share a number
    for index, number in enumerate(numbers):
        with_number.setdefault(number, []).append(index)
    places, ends = [0] * len(spans), list[float]()
    for _, indices in sorted(with_number.items()):
        for index in indices:
            places[index] = len(ends) - bisect_right(ends, starts[index])
        insort(ends, max(spans[index][1] for index in indices))
    return places


def _cut(video: VideoInput, window: Span) -> Window:
    start, end = to_seconds(window, video.duration, len(video.features))
    return (start, end), VideoInput(
        video.features[window[0] : window[1]], end - start, speech=shifted(video.speech, -start)
    )


def _joined(video: VideoInput, windows: list[Window], found: Iterator[list[Prediction]]) -> list[Prediction]:
    """The video's events, from those of its windows, which are the next in `found`."""
    placed = list(_in_video_time(windows, found))
    if (spans := video.given_spans) is not None:  # they come back exactly as they were given
        described = (event for events in placed for event in events)
        return [
            replace(event, start=start, end=end) for event, (start, end) in zip(described, spans, strict=True)
        ]
    events = placed[0] if len(windows) == 1 else merge([times for times, _ in windows], placed)
    return _rounded(events, video.duration)


def _rounded(events: list[Prediction], duration: float) -> list[Prediction]:
    return [Prediction(*round_span(e.start, e.end, duration), e.sentence, e.confidence) for e in events]


def _surer(answers: list[Prediction], others: list[Prediction]) -> list[Prediction]:
    return [max(pair, key=lambda answer: answer.confidence) for pair in zip(answers, others, strict=True)]


def _in_video_time(windows: list[Window], found: Iterator[list[Prediction]]) -> Iterator[list[Prediction]]:
    return (
        [replace(event, start=start + event.start, end=min(start + event.end, end)) for event in events]
        for ((start, end), _), events in zip(windows, islice(found, len(windows)), strict=True)
    )
