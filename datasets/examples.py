"""A video from the shards, in a network's terms: frames, spans of frames, and word ids."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eventcap.core.types import Video
from eventcap.datasets.frames import Features, Span, to_frames, to_span
from eventcap.datasets.order import Draw
from eventcap.datasets.shards import Shards
from eventcap.datasets.vocabulary import Vocabulary


class Caption(NamedTuple):
    event: int  # an index into the example's spans
    words: list[int]


@dataclass(frozen=True)
class Example:
    id: str
    features: Features  # (frames, width)
    spans: list[Span]
    captions: list[Caption]
    clip: bool = False


@dataclass(frozen=True)
class Examples:
    shards: Shards
    vocabulary: Vocabulary
    max_frames: int
    max_words: int

    def whole(self, index: int) -> Example:
        """A video with every caption of its first reference."""
        video = self._accounts(index)[0]
        return self._example(index, video, _captions(video))

    def sampled(self, draw: Draw, captions_an_event: int) -> Example:
        """A video with the events of one of its references, and up to so many captions of each."""
        videos = self._accounts(draw.video)
        video = videos[draw.rng.integers(len(videos))]
        captions = [
            (number, event.captions[choice])
            for number, event in enumerate(video.events)
            for choice in draw.rng.permutation(len(event.captions))[:captions_an_event]
        ]
        return self._example(draw.video, video, captions)

    def one_caption(self, draw: Draw) -> Example:
        """A video with its caption number `draw.part`, counted through all its references."""
        videos = self._accounts(draw.video)
        video, caption = [(video, caption) for video in videos for caption in _captions(video)][draw.part]
        return self._example(draw.video, video, [caption])

    def _accounts(self, index: int) -> list[Video]:
        """A reference that says nothing about a video gives way to those that do."""
        videos = [reference.video for reference in self.shards.references(index)]
        return [video for video in videos if _captions(video)] or videos

    def _example(self, index: int, video: Video, captions: list[tuple[int, str]]) -> Example:
        features = to_frames(self.shards.features(index), self.max_frames)
        return Example(
            video.id,
            features,
            [to_span(event.start, event.end, video.duration, len(features)) for event in video.events],
            [Caption(event, self.vocabulary.encode(text)[: self.max_words]) for event, text in captions],
            video.clip,
        )


def feature_statistics(shards: Shards, max_frames: int, videos: int = 256) -> tuple[Features, Features]:
    """The mean and spread of each feature, over the frames of evenly spaced videos."""
    chosen = np.linspace(0, len(shards) - 1, min(videos, len(shards))).astype(int)
    frames = np.concatenate([to_frames(shards.features(index), max_frames) for index in chosen])
    spread = frames.std(axis=0)
    # A feature that hardly varies here must not be blown up when it does vary elsewhere.
    floor = 0.25 * spread.mean() if spread.any() else 1.0
    return frames.mean(axis=0), np.maximum(spread, floor)


def _captions(video: Video) -> list[tuple[int, str]]:
    return [(number, text) for number, event in enumerate(video.events) for text in event.captions]
