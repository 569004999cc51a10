from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap.datasets.sampling.order import BatchType, Order

rows_a_video = st.lists(st.integers(0, 3), min_size=1, max_size=40).filter(any)
seeds = st.integers(0, 2**40)


def order_of(rows, seed, steps, batch_size, share=0.5):
    shard_of = [video // 2 for video in range(len(rows))]
    types = [BatchType(share, rows, shard_of), BatchType(1 - share, [1] * len(rows), shard_of)]
    return Order(types, seed=seed, steps=steps, batch_size=batch_size)


def seen(order, step, rows):
    return [(draw.video, draw.part, draw.rng.random()) for draw in order.draws(step, rows)]


@given(rows_a_video, seeds, st.integers(1, 7))
def test_each_epoch_of_a_batch_type_holds_every_row_once(rows, seed, batch_size):
    order = order_of(rows, seed, 700, batch_size)
    steps = [step for step in range(700) if order.batch_type(step) == 0][: -(-2 * sum(rows) // batch_size)]
    stream = [draw[:2] for step in steps for draw in seen(order, step, range(batch_size))]
    everything = [(video, part) for video, count in enumerate(rows) for part in range(count)]
    assert sorted(stream[: sum(rows)]) == sorted(stream[sum(rows) : 2 * sum(rows)]) == everything


@given(rows_a_video, seeds, st.integers(0, 49), st.sampled_from([2, 3, 6]))
def test_a_step_depends_on_neither_the_ranks_nor_the_past_nor_the_run_length(rows, seed, step, ranks):
    alone = order_of(rows, seed, 50, 6)
    for earlier in range(step):
        alone.draws(earlier, range(6))
    share = 6 // ranks
    parts = [seen(order_of(rows, seed, 90, 6), step, range(r * share, (r + 1) * share)) for r in range(ranks)]
    assert [draw for part in parts for draw in part] == seen(alone, step, range(6))


def test_seeds_and_epochs_shuffle_differently():
    videos = [
        tuple(draw.video for draw in order_of([1] * 30, seed, 2, 30, share=1).draws(step, range(30)))
        for seed in (0, 1)
        for step in (0, 1)
    ]
    assert len(set(videos)) == 4


@pytest.mark.parametrize("share", [0, 1 / 3, 0.75, 1])
def test_batch_types_come_at_their_rates(share):
    order = order_of([1], 0, 30_000, 1, share)
    counts = Counter(order.batch_type(step) for step in range(30_000))
    assert counts[0] / 30_000 == pytest.approx(share, abs=0.01 if 0 < share < 1 else 0)
