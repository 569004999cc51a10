"""The feature statistics by which a new network standardises its input."""

import tracemalloc

import numpy as np
import pytest

from eventcap.datasets.sampling.statistics import mean_and_std


@pytest.mark.parametrize("offset", [0, 1e6])
def test_streamed_statistics_are_those_of_all_the_frames(offset):
    rng = np.random.default_rng(0)
    videos = [rng.normal(offset + frames, 3, (frames, 5)).astype(np.float32) for frames in (1, 40, 7, 1, 19)]
    mean, std = mean_and_std(iter(videos))
    frames = np.concatenate(videos, dtype=np.float64)
    np.testing.assert_allclose([mean, std], [frames.mean(axis=0), frames.std(axis=0)], rtol=1e-6)


def test_each_kind_of_features_has_its_own_floor_under_the_standard_deviation():
    videos = [np.float32([[sign * 8, 0.1, sign * 800, 0.1, 0.1]] * 3) for sign in (1, -1)]
    assert mean_and_std(videos, split_at=[2, 4, 5])[1].tolist() == [8, 1, 800, 100, 1]


def test_memory_does_not_grow_with_the_number_of_videos():
    video = np.ones((100, 256), np.float32)
    tracemalloc.start()
    mean_and_std(video.copy() for _ in range(100))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * video.nbytes
