from collections import Counter

import numpy as np
import pytest
from helpers import example

from eventcap.datasets.text import END, MASK, SPECIAL_TOKENS, START
from eventcap.models.uedvc.rows import NO_TARGET, EventToken
from eventcap.pretrain.causal_rows import CausalRows
from eventcap.pretrain.masking import three_modality_row, two_modality_row

DRAWS = 4000


def targets(slots):
    return [slot for slot in slots if slot.target != NO_TARGET]


def three_modality_rows(video, draws=DRAWS):
    rng = np.random.default_rng(0)
    return [three_modality_row(video, rng, rate=0.15, vocabulary_size=5000) for _ in range(draws)]


def test_15_percent_of_words_are_masked_80_10_10():
    words = range(100, 114)
    chosen = [
        slot for row in three_modality_rows(example(words=[words])) for slot in targets(row.captions[0].words)
    ]
    assert len(chosen) / (DRAWS * len(words)) == pytest.approx(0.15, abs=0.003)
    assert all(slot.target == words[slot.position - 1] for slot in chosen)
    assert min(Counter(slot.position for slot in chosen).values()) > 0.12 * DRAWS

    shown = Counter("mask" if s.token == MASK else "same" if s.token == s.target else "other" for s in chosen)
    shares = {kind: count / len(chosen) for kind, count in shown.items()}
    assert shares == pytest.approx({"mask": 0.8, "other": 0.1, "same": 0.1}, abs=0.015)
    assert all(slot.token == MASK or slot.token >= len(SPECIAL_TOKENS) for slot in chosen)


def test_15_percent_of_each_events_frames_are_hidden_even_where_events_overlap():
    spans = [(10, 50), (20, 60), (20, 60)]
    rows = three_modality_rows(example(frames=100, spans=spans), draws=1000)
    assert {frame for row in rows for frame in row.hidden_frames} == set(range(10, 60))
    for number, (first, last) in enumerate(spans):
        queries = [[slot.position for slot in row.captions[number].queries] for row in rows]
        assert queries == [[frame for frame in row.hidden_frames if first <= frame < last] for row in rows]
        assert np.mean([len(each) for each in queries]) / 40 == pytest.approx(0.15, abs=0.005)


@pytest.mark.parametrize(("events", "expected"), [(0, 0), (1, 1), (3, 1), (27, 0.15 * 27)])
def test_15_percent_of_events_are_masked_and_always_one(events, expected):
    video, rng = (
        example(frames=30, spans=[(n, n + 2) for n in range(events)], words=[]),
        np.random.default_rng(0),
    )
    chosen = [targets(two_modality_row(video, rng, rate=0.15).events.events) for _ in range(DRAWS)]
    assert np.mean([len(each) for each in chosen]) == pytest.approx(expected, abs=0.02)
    for slot in (slot for each in chosen for slot in each):
        assert (slot.token, slot.first, slot.last) == (EventToken.MASK, 0, 0)
        assert (slot.target_first, slot.target_last) == video.spans[slot.position - 1]


def test_a_captions_block_holds_only_its_own_event():
    video = example()
    [row] = three_modality_rows(video, draws=1)
    assert [[(slot.first, slot.last) for slot in block.events] for block in row.captions] == [
        [s] for s in video.spans
    ]


def test_fine_tuning_targets_every_position_and_the_end():
    row = CausalRows(all_targets=True, mask_rate=0.15).joint(example(), np.random.default_rng(0))
    assert [slot.target for slot in targets(row.captions[0].words)] == [5, 6, 7, 8, END]
    assert [slot.target for slot in targets(row.events.events)] == [EventToken.SPAN] * 3 + [EventToken.END]


def test_the_papers_fine_tuning_targets_15_percent_and_may_pick_the_end():
    rows, video, rng = CausalRows(False, 0.15), example(words=[range(100, 119)]), np.random.default_rng(0)
    chosen = [slot for _ in range(DRAWS) for slot in targets(rows.captioning(video, rng).captions[0].words)]
    assert len(chosen) / (DRAWS * 20) == pytest.approx(0.15, abs=0.003)
    assert {slot.token for slot in chosen} == {MASK}
    assert END in {slot.target for slot in chosen} and START not in {slot.target for slot in chosen}
