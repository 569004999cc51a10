"""A video from the shards, in a network's terms: frames, spans of frames, and word ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from eventcap.core.types import Video
from eventcap.datasets.frames import Features, Span, to_frames, to_span
from eventcap.datasets.sampling.order import Draw
from eventcap.datasets.sampling.stitching import choose_clips, is_trimmed, stitch
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import Vocabulary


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
    stitch: bool = False  # whether a clip that is drawn comes joined to others

    def whole(self, index: int) -> Example:
        """A video with every caption of its first reference."""
        video = self._accounts(index)[0]
        return self._example(video, self.shards.features(index), _captions(video))

    def sampled(self, draw: Draw, captions_an_event: int) -> Example:
        """A video with the events of one of its references, and up to so many captions of each."""
        videos = self._accounts(draw.video)
        video, features, place = self._drawn(draw, videos[draw.rng.integers(len(videos))])
        if place is not None:  # so that a stitched row costs about what a clip's does
            captions_an_event = min(captions_an_event, 1)
        captions = [
            (number, event.captions[choice])
            for number, event in enumerate(video.events)
            for choice in draw.rng.permutation(len(event.captions))[:captions_an_event]
        ]
        return self._example(video, features, captions)

    def one_caption(self, draw: Draw) -> Example:
        """A video with its caption number `draw.part`, counted through all its references."""
        videos = self._accounts(draw.video)
        video, (event, text) = [(each, caption) for each in videos for caption in _captions(each)][draw.part]
        video, features, place = self._drawn(draw, video)
        return self._example(video, features, [(event if place is None else place, text)])

    def _drawn(self, draw: Draw, video: Video) -> tuple[Video, Features, int | None]:
        """The video and its features. A clip may come stitched, and then with the number of its event."""
        if not (self.stitch and is_trimmed(self.shards.entries[draw.video])):
            return video, self.shards.features(draw.video), None
        chosen = choose_clips(draw.video, self._clips, draw.rng)
        clips = [
            (video if clip == draw.video else self._accounts(clip)[0], self.shards.features(clip))
            for clip in chosen
        ]
        return *stitch(clips, draw.rng), chosen.index(draw.video)

    @cached_property
    def _clips(self) -> list[int]:
        return [index for index, entry in enumerate(self.shards.entries) if is_trimmed(entry)]

    def _accounts(self, index: int) -> list[Video]:
        """A reference that says nothing about a video gives way to those that do."""
        videos = [reference.video for reference in self.shards.references(index)]
        return [video for video in videos if _captions(video)] or videos

    def _example(self, video: Video, features: Features, captions: list[tuple[int, str]]) -> Example:
        features = to_frames(features, self.max_frames)
        return Example(
            video.id,
            features,
            [to_span(event.start, event.end, video.duration, len(features)) for event in video.events],
            [Caption(event, self.vocabulary.encode(text)[: self.max_words]) for event, text in captions],
            video.clip,
        )


def _captions(video: Video) -> list[tuple[int, str]]:
    return [(number, text) for number, event in enumerate(video.events) for text in event.captions]
