"""Temporal Actionness Grouping, and the table of proposals."""

from itertools import combinations, groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eventcap.evaluation.metrics.overlap import tiou
from eventcap.models.ecsl.grouping import THRESHOLDS, TOLERANCES, candidates, group, suppress, windows
from eventcap.weakly.proposals import ProposalTable

WEIGHTS = st.lists(st.floats(1e-6, 1), min_size=4, max_size=40).map(np.array)


def marked(text):
    return np.array([float(mark == "#") for mark in text])


def plain_candidates(actionness):
    found = set()
    for threshold in THRESHOLDS:
        above = actionness > threshold
        runs = [list(run) for inside, run in groupby(range(len(above)), key=above.__getitem__) if inside]
        for tolerance in TOLERANCES:
            for start in range(len(runs)):
                for onwards in (runs[start:], runs[start::-1]):
                    frames = []
                    for run in onwards:
                        if (~above[min(frames + run) : max(frames + run) + 1]).mean() > tolerance:
                            break
                        frames += run
                    found.add((min(frames), max(frames) + 1))
    return found


def test_a_run_absorbs_a_near_neighbour_at_a_lower_tolerance_than_a_far_one():
    assert candidates(marked("####.####.........##")) == {(0, 4), (5, 9), (18, 20), (0, 9), (5, 20), (0, 20)}
    assert candidates(marked("####.####.####")) == {(0, 4), (5, 9), (10, 14), (0, 9), (5, 14), (0, 14)}


def test_sums_rank_the_widest_span_first_and_overlap_the_event():
    weights = 0.05 + marked("." * 8 + "#" * 8 + "." * 16)
    assert group(weights, 1, "sum")[0].span == (0, 32)
    [best] = group(weights, 1, "overlap")
    assert best.span == (8, 16) and 0.7 < best.overlap < 0.9


def test_flat_weights_are_the_whole_video():
    assert group(np.full(16, 1 / 16), 5, "overlap") == [((0, 16), pytest.approx(1))]


def test_smoothing_is_three_frames_of_128():
    spans = [proposal.span for proposal in group(np.eye(128)[64], 20, "sum")]
    assert spans[0] == (55, 74)  # exp(−9² / 18) is just above the lowest threshold


def test_suppression_keeps_the_better_of_two_near_duplicates():
    assert suppress([(0, 20), (0, 19), (0, 18), (30, 40), (50, 60)], 0.9, 3) == [(0, 20), (0, 18), (30, 40)]


@given(WEIGHTS)
def test_candidates_are_those_of_a_plain_search(weights):
    assert candidates(weights) == plain_candidates(weights)


@given(WEIGHTS)
def test_a_reversed_video_has_the_mirrored_candidates(weights):
    frames = len(weights)
    assert candidates(weights[::-1]) == {
        (frames - last, frames - first) for first, last in candidates(weights)
    }


@given(WEIGHTS, st.integers(1, 9), st.sampled_from(["sum", "overlap"]))
def test_proposals_are_few_distinct_inside_the_video_and_blind_to_scale(weights, most, ranking):
    proposals = group(weights, most, ranking)
    assert 1 <= len(proposals) <= most
    assert all(0 <= first < last <= len(weights) and 0 < overlap <= 1 for (first, last), overlap in proposals)
    for one, other in combinations(proposals, 2):
        assert tiou(np.array([one.span], float), np.array([other.span], float)) <= 0.9
        assert ranking == "sum" or one.overlap >= other.overlap
    assert group(4 * weights, most, ranking) == proposals


@given(st.integers(4, 200), st.integers(1, 4))
def test_windows_tile_the_video(frames, parts):
    spans = windows(frames, [parts])
    assert [frame for span in spans for frame in range(*span)] == list(range(frames))
    assert {last - first for first, last in spans} <= {frames // parts, frames // parts + 1}


def test_the_table_gives_windows_until_a_sentence_is_renewed():
    table = ProposalTable(3, [(0, 4), (4, 8), (0, 8)], most=2)
    table.renew({2: [(1, 3)], 0: [(2, 5), (6, 7)]})
    assert table.look_up(torch.tensor([2, 0])).tolist() == [[[1, 3], [1, 3]], [[2, 5], [6, 7]]]
    assert table.look_up(torch.tensor([1])).tolist() == [[[0, 4], [4, 8], [0, 8]]]
