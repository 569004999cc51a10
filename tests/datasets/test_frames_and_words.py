import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap.datasets.frames import resample, to_frames, to_seconds, to_span
from eventcap.datasets.text import SPECIAL_TOKENS, UNKNOWN, Vocabulary, tokenize

shares = st.floats(0, 1)


@given(shares, shares, st.floats(0.01, 10_000), st.integers(1, 400))
def test_seconds_to_frames_and_back_is_off_by_at_most_a_frame(one, other, duration, rows):
    frames = len(to_frames(np.zeros((rows, 1)), 100))
    times = sorted([one * duration, other * duration])
    first, last = to_span(*times, duration, frames)
    assert frames == min(rows, 100)
    assert 0 <= first < last <= frames
    assert to_seconds((first, last), duration, frames) == pytest.approx(
        times, abs=1.000001 * duration / frames
    )


@given(st.integers(1, 100), st.floats(0.01, 10_000), st.data())
def test_a_span_survives_the_trip_through_seconds(frames, duration, data):
    span = tuple(sorted(data.draw(st.sets(st.integers(0, frames), min_size=2, max_size=2))))
    assert to_span(*to_seconds(span, duration, frames), duration, frames) == span


@given(st.integers(1, 300), st.integers(1, 100))
def test_resampled_frames_keep_their_place_in_time(rows, count):
    times = (np.arange(rows)[:, None] + 0.5) / rows
    expected = (np.arange(count)[:, None] + 0.5) / count
    np.testing.assert_allclose(resample(times, count), expected, atol=0.5001 / rows)


@given(st.integers(1, 60), st.integers(1, 60))
def test_every_row_counts_in_exactly_one_frame(rows, most):
    weights = to_frames(np.eye(rows), most)
    assert ((weights > 0).sum(axis=0) == 1).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        (" A man's T-shirt, torn.", ["a", "man's", "t-shirt", "torn"]),
        ("Add 1.5 cups.Then stir", ["add", "1.5", "cups", "then", "stir"]),
        ("Un cafe\u0301 très chaud", ["un", "café", "très", "chaud"]),
        ("一只猫玩iPad。", ["一", "只", "猫", "玩", "ipad"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("[MASK] ...", ["mask"]),
    ],
)
def test_tokenize(caption, words):
    assert tokenize(caption) == words


@given(st.text("aZ_09 '-.,:\n\x1c!"))
def test_ascii_captions_are_tokenized_as_any_other(caption):
    assert [*tokenize(caption), "é"] == tokenize(f"{caption} é")


@pytest.mark.parametrize("caption", ["un café très chaud", "一只猫在睡觉"])
def test_captions_come_back_as_they_were(caption):
    vocabulary = Vocabulary().extended([caption], 100)
    assert vocabulary.decode(vocabulary.encode(caption)) == caption


def test_a_vocabulary_keeps_its_ids_as_it_grows():
    first = Vocabulary().extended(["b b a a c"], most=2)
    assert first.tokens == (*SPECIAL_TOKENS, "a", "b")
    assert first.encode("c") == [UNKNOWN]
    assert first.extended(["d d d b"], most=2).tokens == (*first.tokens, "d")
