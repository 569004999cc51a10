"""What a new network needs to know of its data, from a few evenly spaced videos."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from eventcap.datasets.frames import Features, to_frames
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.stitching import FEWEST_CLIPS, MOST_CLIPS
from eventcap.datasets.shards.read import Shards

_VIDEOS = 256  # of each folder
_ANY_DURATION = 1e9  # seconds; with no length to go by, no video is taken for a long one


def sample_frames(folders: Sequence[Shards], max_frames: int) -> Iterator[Features]:
    """The frames of the sampled videos, read one video at a time."""
    return (to_frames(shards.features(index), max_frames) for shards, index in _sample(folders))


def mean_and_std(videos: Iterable[Features], split_at: Sequence[int] = ()) -> tuple[Features, Features]:
    """Each feature's mean and standard deviation over the frames of all videos, each (frames, width).

    Only one video is in memory at a time. `split_at` lists the columns at which another kind of features
    begins, since each kind has a scale of its own, and so its own floor under the standard deviation.
    """
    # Welford's algorithm, in the form of Chan et al., which adds a whole video at a time.
    count, mean, squared_deviations = 0, np.zeros(1), np.zeros(1)
    for video in videos:
        frames = video.astype(np.float64)
        shift, share = frames.mean(axis=0) - mean, len(frames) / (count + len(frames))
        squared_deviations = squared_deviations + len(frames) * frames.var(axis=0) + count * share * shift**2
        count, mean = count + len(frames), mean + share * shift
    kinds = np.split(np.sqrt(squared_deviations / count), split_at)
    return mean.astype(np.float32), np.concatenate([_floored(std) for std in kinds], dtype=np.float32)


def _floored(std: Features) -> Features:
    """A feature that hardly varies in the sample must not be blown up when it does vary elsewhere."""
    return np.maximum(std, 0.25 * std.mean() if std.any() else 1.0)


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
