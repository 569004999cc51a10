import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventcap.core.errors import EventcapError
from eventcap.models import change_points as module
from eventcap.models.change_points import change_points, segmentations


def scenes(lengths, noise, width=8, seed=0):
    random = np.random.default_rng(seed)
    means = np.repeat(random.normal(size=(len(lengths), width)), lengths, axis=0)
    return means + noise * random.normal(size=means.shape)


def objective(features, spans, penalty):
    rows = features / np.linalg.norm(features, axis=1, keepdims=True)
    scatter = sum(rows[start:end].var(axis=0).sum() * (end - start) for start, end in spans)
    return scatter + len(spans) * penalty * rows.var(axis=0).sum() * np.log(len(rows))


def every_cut(start, rows):
    yield [(start, rows)]
    for end in range(start + 3, rows - 2):
        yield from ([(start, end), *rest] for rest in every_cut(end, rows))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4), st.floats(0.1, 2), st.floats(0, 2), st.integers(5, 9)
)
def test_no_cut_is_better(lengths, noise, penalty, block_rows):
    features = scenes(lengths, noise)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "BLOCK_ROWS", block_rows)  # so that these few rows are pruned
        found = change_points(features, penalty)
    cuts = list(every_cut(0, len(features)))
    assert found in cuts
    best = min(objective(features, cut, penalty) for cut in cuts)
    assert objective(features, found, penalty) == pytest.approx(best)


@pytest.mark.parametrize("noise", [0.5, 3.0])
def test_pruning_and_sharing_between_penalties_change_nothing(noise, monkeypatch):
    features, penalties = scenes([40, 200, 7, 130, 3, 120], noise), [0.1, 0.5, 2.0]
    pruned = [change_points(features, penalty) for penalty in penalties]
    assert segmentations(features, penalties) == pruned
    monkeypatch.setattr(module, "BLOCK_ROWS", 1000)
    assert segmentations(features, penalties) == pruned


def test_long_scenes_are_found_in_little_memory():
    lengths = [9000, 20, 6000, 300, 4680]
    features = scenes(lengths, 0.5, width=32).astype(np.float16)
    tracemalloc.start()
    found = change_points(features)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
    assert peak < 10e6  # a cost for every pair of rows would take 3 GB


@pytest.mark.parametrize(
    "features", [np.ones((1, 4)), np.eye(5), np.zeros((50, 4)), np.full((700, 3), 0.1, np.float16)]
)
def test_a_short_or_constant_video_is_one_segment(features):
    assert change_points(features, 0.0) == [(0, len(features))]


def test_wide_half_precision_features_do_not_overflow():
    features = (scenes([10, 20], 0.3, width=20_000) * 5000).astype(np.float16)
    assert change_points(features) == [(0, 10), (10, 30)]


def test_bad_input_is_refused():
    with pytest.raises(EventcapError, match="NaN"):
        change_points(np.full((9, 2), np.nan))
    with pytest.raises(EventcapError, match="penalty"):
        change_points(np.eye(9), -1.0)


def test_torch_is_not_imported():
    code = "import sys, eventcap.models.change_points; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
