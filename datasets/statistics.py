"""What a new network needs to know of its data, from a few evenly spaced videos."""

from collections.abc import Iterator, Sequence

import numpy as np

from eventcap.datasets.frames import Features, to_frames
from eventcap.datasets.shards import Shards
from eventcap.datasets.sources import Mixture
from eventcap.datasets.stitching import FEWEST_CLIPS, MOST_CLIPS

_VIDEOS = 256  # of each folder
_ANY_DURATION = 1e9  # seconds; with no length to go by, no video is taken for a long one


def sample_frames(folders: Sequence[Shards], max_frames: int) -> list[Features]:
    return [to_frames(shards.features(index), max_frames) for shards, index in _sample(folders)]


def mean_and_spread(frames: Features) -> tuple[Features, Features]:
    """Of each feature, over (frames, width)."""
    spread = frames.std(axis=0)
    # A feature that hardly varies here must not be blown up when it does vary elsewhere.
    floor = 0.25 * spread.mean() if spread.any() else 1.0
    return frames.mean(axis=0), np.maximum(spread, floor)


def long_duration(train: Mixture) -> float:
    """The seconds that 95% of the videos stay under. Clips count only where there are no others."""
    untrimmed = [source.shards for source in train.sources if source.shards.has_timed_events]
    folders = untrimmed or [source.shards for source in train.sources]
    if any(2 * shards.unknown_durations > len(shards) for shards in folders):
        return _ANY_DURATION
    durations = [shards.references(index)[0].video.duration for shards, index in _sample(folders)]
    stitched = train.has_timed_events and not untrimmed
    return float(np.quantile(durations, 0.95)) * ((FEWEST_CLIPS + MOST_CLIPS) / 2 if stitched else 1)


def _sample(folders: Sequence[Shards]) -> Iterator[tuple[Shards, int]]:
    for shards in folders:
        for index in np.linspace(0, len(shards) - 1, min(_VIDEOS, len(shards))):
            yield shards, int(index)
