"""The feature statistics and the typical duration that a new network is given, from a sample of videos."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from eventcap.datasets.frames import Features, to_frames
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.stitching import FEWEST_CLIPS, MOST_CLIPS
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.summary import RunningMoments, sampled_videos

_ANY_DURATION = 1e9  # seconds; without known durations, no video counts as long


def feature_statistics(folders: Sequence[Shards], max_frames: int) -> tuple[Features, Features]:
    """`mean_and_std` of the sampled videos. Shards store it for the presets' numbers of frames."""
    if folders[0].feature_space.uses_speech:  # the shards store the speech as text, and no statistics of it
        visual = folders[0].stored_space.width
        return mean_and_std(sample_frames(folders, max_frames), split_at=[visual] if visual else ())
    moments = RunningMoments()
    for shards in folders:
        if shards.summary and max_frames in shards.summary.moments:
            moments.add_stored(shards.summary.moments[max_frames])
        else:
            for video in sample_frames([shards], max_frames):
                moments.add_video(video)
    return _statistics(moments, ())


def sample_frames(folders: Sequence[Shards], max_frames: int) -> Iterator[Features]:
    """The frames of each folder's sampled videos, one video at a time."""
    for shards in folders:
        shards.prefetch(videos := sampled_videos(len(shards)))
        yield from (to_frames(shards.features(video), max_frames) for video in videos)


def mean_and_std(videos: Iterable[Features], split_at: Sequence[int] = ()) -> tuple[Features, Features]:
    """Each feature's mean and standard deviation over the frames of all videos, each (frames, width).

    Only one video is in memory at a time. `split_at` lists the columns at which another kind of features
    begins, since each kind has a scale of its own, and so its own floor under the standard deviation.
    """
    moments = RunningMoments()
    for video in videos:
        moments.add_video(video)
    return _statistics(moments, split_at)


def _statistics(moments: RunningMoments, split_at: Sequence[int]) -> tuple[Features, Features]:
    kinds = np.split(np.sqrt(moments.squared_deviations / moments.frames), split_at)
    return moments.mean.astype(np.float32), np.concatenate([_floored(std) for std in kinds], dtype=np.float32)


def _floored(std: Features) -> Features:
    """A feature that hardly varies in the sample must not be blown up when it does vary elsewhere."""
    return np.maximum(std, 0.25 * std.mean() if std.any() else 1.0)


def long_duration(train: Mixture) -> float:
    """The seconds that 95% of the videos stay under. Clips count only where there are no other videos."""
    untrimmed = [source.shards for source in train.sources if source.shards.has_timed_events]
    folders = untrimmed or [source.shards for source in train.sources]
    if any(2 * shards.unknown_durations > len(shards) for shards in folders):
        return _ANY_DURATION
    durations = [
        shards.entries[video].duration for shards in folders for video in sampled_videos(len(shards))
    ]
    stitched = train.has_timed_events and not untrimmed
    return float(np.quantile(durations, 0.95)) * ((FEWEST_CLIPS + MOST_CLIPS) / 2 if stitched else 1)
