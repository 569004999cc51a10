"""What a detector needs to know of its training events, from a few evenly spaced videos."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from eventcap.core.types import Event, FeatureSpace, Video
from eventcap.datasets.sampling.examples import UNKNOWN_DURATION
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.statistics import long_duration
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.summary import sampled_videos

_VIDEOS, _VIDEOS_READ = 256, 16  # of each source: those whose annotations are read, and whose features are
_LONG_EVENTS_A_WINDOW = 5
_LEAST_OVERLAP = 0.1  # neighbouring events may always share a few rows
_NEIGHBOURS = 256  # an event is compared with at most this many that start next, and as many before it


def window_duration(train: Mixture, max_frames: int) -> float:
    """The seconds that a model reads at once: a long video's, or fewer if events would vanish in so many.

    A window has room for several long events, and for at least `max_frames` rows of features.
    """
    lengths = [event.end - event.start for video, *_ in _timed_videos(train) for event in video.events]
    if not lengths:
        return long_duration(train)
    sampled = _timed_videos(train, _VIDEOS_READ)
    seconds_a_row = median(video.duration / len(shards.features(index)) for video, shards, index in sampled)
    window = max(_LONG_EVENTS_A_WINDOW * float(np.quantile(lengths, 0.95)), max_frames * seconds_a_row)
    return min(long_duration(train), window)


def rows_a_second(train: Mixture, space: FeatureSpace) -> float:
    """The rate of the features in a typical video with timed events, or 0 if no duration is known."""
    sampled = _timed_videos(train.only(lambda source: source.space == space), _VIDEOS_READ)
    rates = [
        len(shards.features(index)) / video.duration
        for video, shards, index in sampled
        if video.duration != UNKNOWN_DURATION
    ]
    return median(rates or [0])


def usual_overlap(train: Mixture) -> float:
    """The tIoU with another event of its video that 95% of the events stay under."""
    overlaps = [overlap for video, *_ in _timed_videos(train) for overlap in _largest_overlaps(video.events)]
    return max(float(np.quantile(overlaps or [0], 0.95)), _LEAST_OVERLAP)


def _largest_overlaps(events: tuple[Event, ...]) -> list[float]:
    """Each event's largest tIoU with another, in the order of their starts."""
    starts, ends = np.array(sorted((event.start, event.end) for event in events)).T
    largest = np.zeros(len(events))
    for distance in range(1, _NEIGHBOURS + 1):
        earlier, later = slice(-distance), slice(distance, None)
        if not (starts[later] < ends[earlier]).any():
            break
        shared = np.minimum(ends[earlier], ends[later]) - starts[later]
        hulls = np.maximum(ends[earlier], ends[later]) - starts[earlier]
        for side in (earlier, later):
            largest[side] = np.maximum(largest[side], shared / hulls.clip(min=1e-9))
    return largest.tolist()


def _timed_videos(train: Mixture, most: int = _VIDEOS) -> Iterator[tuple[Video, Shards, int]]:
    """About `most` evenly spaced videos with timed events from each source, and where each is stored."""
    for shards in (source.shards for source in train.sources if source.shards.has_timed_events):
        spaced = sampled_videos(len(shards))
        videos = (
            (each[0].video, shards, index)
            for index, each in zip(spaced, shards.all_references(spaced), strict=True)
        )
        timed = [each for each in videos if each[0].events and not each[0].clip]
        yield from timed[:: max(len(timed) // most, 1)]
