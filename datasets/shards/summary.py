"""The summary: what a new network needs to know of the whole data, worked out once by `prepare`."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np

from eventcap.core.settings import Settings
from eventcap.datasets.frames import Features, to_frames
from eventcap.datasets.text import CaptionCounts

_SAMPLED_VIDEOS = 256
# Feature statistics depend on the frames that a video is averaged down to. These are the presets' numbers.
_STORED_FRAME_COUNTS = (24, 32, 64, 100)


class Moments(Settings):
    """The mean and the spread of each feature over some frames, in a form that can be added up."""

    frames: int
    mean: list[float]
    squared_deviations: list[float]


class RunningMoments:
    """Welford's algorithm, in the form of Chan et al., which adds many frames at a time."""

    def __init__(self) -> None:
        self.frames, self.mean, self.squared_deviations = 0, np.zeros(1), np.zeros(1)

    def add_video(self, video: Features) -> None:
        frames = video.astype(np.float64)
        self._add(len(frames), frames.mean(axis=0), len(frames) * frames.var(axis=0))

    def add_stored(self, stored: Moments) -> None:
        self._add(stored.frames, np.array(stored.mean), np.array(stored.squared_deviations))

    def stored(self) -> Moments:
        deviations = self.squared_deviations.tolist()
        return Moments(frames=self.frames, mean=self.mean.tolist(), squared_deviations=deviations)

    def _add(self, frames: int, mean: Features, squared_deviations: Features) -> None:
        shift, share = mean - self.mean, frames / (self.frames + frames)
        self.squared_deviations = (
            self.squared_deviations + squared_deviations + self.frames * share * shift**2
        )
        self.frames, self.mean = self.frames + frames, self.mean + share * shift


class Summary(Settings):
    captions: int
    words: dict[str, int]
    concepts: dict[str, int]
    moments: dict[int, Moments] = {}  # noqa: RUF012 - by the most frames a video; pydantic copies a default

    @classmethod
    def of(cls, counts: CaptionCounts, sampled: Iterable[Features] = ()) -> Self:
        """`sampled` gives the features of the videos that `sampled_videos` names."""
        running = {count: RunningMoments() for count in _STORED_FRAME_COUNTS}
        for features in sampled:
            for count, moments in running.items():
                moments.add_video(to_frames(features, count))
        return cls(
            captions=counts.captions,
            words=dict(sorted(counts.words.items())),
            concepts=dict(sorted(counts.concepts.items())),
            moments={count: moments.stored() for count, moments in running.items() if moments.frames},
        )

    @property
    def counts(self) -> CaptionCounts:
        return CaptionCounts(self.captions, Counter(self.words), Counter(self.concepts))


def sampled_videos(videos: int) -> list[int]:
    """The few evenly spaced videos of a folder that feature statistics and typical durations come from."""
    return [int(index) for index in np.linspace(0, videos - 1, min(_SAMPLED_VIDEOS, videos))]
