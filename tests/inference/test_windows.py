from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from eventcap import Prediction
from eventcap.datasets.frames import LONG
from eventcap.inference.windows import merge, plan_windows, window_around

ROWS = st.integers(1, 2000)
SECONDS = st.floats(0.1, 8000)
TWO_WINDOWS = [(0, 100), (50, 150)]


def test_windows_overlap_by_half():
    assert plan_windows(rows=400, duration=200, length=100) == [(0, 200), (100, 300), (200, 400)]
    assert plan_windows(rows=300, duration=150, length=100) == [(0, 300)]


@given(ROWS, SECONDS, SECONDS)
def test_windows_cover_the_video_at_the_training_length(rows, duration, length):
    windows = plan_windows(rows, duration, length)
    [size] = {last - first for first, last in windows}
    assert (windows[0][0], windows[-1][1]) == (0, rows)
    assert all(0 < after[0] - before[0] <= (size + 1) // 2 for before, after in pairwise(windows))
    assert size == rows if duration <= LONG * length else abs(size - length / duration * rows) <= 1


@given(ROWS, SECONDS, SECONDS, st.sets(st.integers(0, 1000), min_size=2, max_size=2))
def test_a_span_lies_inside_its_window(rows, duration, length, thousandths):
    start, end = (share / 1000 for share in sorted(thousandths))
    first, last = window_around((start * duration, end * duration), rows, duration, length)
    assert 0 <= first <= start * rows + 1e-6 and end * rows - 1e-6 <= last <= rows


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 150)), max_size=12),
    st.integers(4, 120),
    st.randoms(),
)
def test_what_each_window_sees_merges_into_the_truth(gaps_and_lengths, length, random):
    times = list(accumulate(step for pair in gaps_and_lengths for step in pair))
    truth = [(start, end, f"event {start}") for start, end in zip(times[::2], times[1::2], strict=True)]
    duration = max(times, default=0) + random.randint(1, 30)
    windows = plan_windows(duration, duration, length)
    seen = [
        [
            Prediction(max(start, first), min(end, last), sentence, random.random())
            for start, end, sentence in truth
            if start < last and end > first
        ]
        for first, last in windows
    ]
    assert [(event.start, event.end, event.sentence) for event in merge(windows, seen)] == truth


def test_of_two_accounts_the_surer_is_kept():
    unsure, sure = Prediction(60, 80, "a cat", 0.3), Prediction(62, 83, "a dog", 0.8)
    assert merge(TWO_WINDOWS, [[unsure], [sure]]) == [sure]


def test_a_whole_event_beats_a_surer_piece_of_it():
    piece, whole = Prediction(90, 100, "a cat", 0.9), Prediction(90, 130, "a dog", 0.2)
    assert merge(TWO_WINDOWS, [[piece], [whole]]) == [whole]


def test_one_windows_events_may_overlap():
    events = [Prediction(0, 40, "a match", 0.5), Prediction(10, 20, "a goal", 0.4)]
    assert merge(TWO_WINDOWS, [events, []]) == events


def test_a_repeated_event_stays_two_events():
    first, second = Prediction(10, 45, "a dog barks"), Prediction(105, 140, "a dog barks")
    assert merge(TWO_WINDOWS, [[first], [second]]) == [first, second]


def test_pieces_of_different_events_are_not_joined_for_having_no_captions():
    seen = [[(0, 60), (60, 90), (90, 100)], [(50, 60), (60, 90), (90, 150)]]
    merged = merge(TWO_WINDOWS, [[Prediction(*span, "") for span in spans] for spans in seen])
    assert [(event.start, event.end) for event in merged] == [(0, 60), (60, 90), (90, 150)]
