import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap.core.types import Event
from eventcap.datasets.sampling.event_statistics import _largest_overlaps


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 20)), min_size=1, max_size=20))
def test_overlaps_are_those_of_all_pairs(events):
    spans = sorted((start, start + length) for start, length in events)
    seconds = [set(range(*span)) for span in spans]
    expected = [
        max([0, *(len(one & other) / len(one | other) for other in seconds if other is not one and other)])
        for one in seconds
    ]
    found = _largest_overlaps(tuple(Event(*span, ()) for span in reversed(spans)))
    assert found == pytest.approx(expected)


def test_overlaps_take_little_memory():
    events = tuple(Event(start, start + 3, ()) for start in range(2000))
    tracemalloc.start()
    assert _largest_overlaps(events) == [0.5] * 2000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20  # a table of all pairs takes 32 MB
