from itertools import pairwise

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap import Prediction
from eventcap.inference.subtitles import chapters, to_chapter_list, to_srt, to_vtt

EVENTS = [Prediction(3599.9996, 3725.25, "一只猫"), Prediction(0, 1.5, "a dog runs")]


def read_back(folder, name, text):
    """The cues' times in milliseconds and their text, as FFmpeg reads them."""
    (folder / name).write_text(text, "utf-8")
    with av.open(folder / name) as container:
        cues = [packet for packet in container.demux() if packet.size]
        return [(cue.pts, cue.pts + cue.duration, bytes(cue).decode()) for cue in cues]


def test_the_formats():
    assert to_vtt(EVENTS) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na dog runs\n\n01:00:00.000 --> 01:02:05.250\n一只猫\n"
    )
    assert to_srt(EVENTS) == (
        "1\n00:00:00,000 --> 00:00:01,500\na dog runs\n\n2\n01:00:00,000 --> 01:02:05,250\n一只猫\n\n"
    )


@pytest.mark.parametrize(("name", "write"), [("a.vtt", to_vtt), ("a.srt", to_srt)])
@given(start=st.floats(0, 400_000), length=st.floats(0, 10_000))
def test_times_survive_to_the_millisecond(tmp_path_factory, name, write, start, length):
    text = write([Prediction(start, start + length, "words")])
    [(first, last, _)] = read_back(tmp_path_factory.getbasetemp(), name, text)
    assert (
        abs(first - 1000 * start) <= 0.501 and abs(last - 1000 * (start + length)) <= 1.501 and last > first
    )


def test_markup_stays_text(tmp_path):
    events = [Prediction(0, 1, "<i>a</i> & {\\an8}\n\n00:00:05.000 --> 00:00:06.000\r\nb")]
    assert read_back(tmp_path, "a.vtt", to_vtt(events)) == [
        (0, 1000, "&lt;i&gt;a&lt;/i&gt; &amp; {\\an8} 00:00:05.000 --&gt; 00:00:06.000 b")
    ]
    assert read_back(tmp_path, "a.srt", to_srt(events)) == [
        (0, 1000, "＜i＞a＜/i＞ & ｛＼an8｝ 00:00:05.000 --＞ 00:00:06.000 b")
    ]


def test_a_chapter_list_folds_short_events_and_shows_hours():
    events = [(2, 5, "a title"), (5, 40, "a man cooks."), (45, 3700, "he eats"), (3700, 3800, "he\nsleeps")]
    events = [Prediction(*event) for event in [*events, (3800, 3803, "credits")]]
    assert to_chapter_list(events) == "0:00 A man cooks\n0:45 He eats\n1:01:40 He sleeps\n"
    assert to_chapter_list([]) == ""


@pytest.mark.parametrize("sentence", ["A man lifts a barbell over his head again", "一只猫" * 9])
def test_a_chapter_list_fits_a_youtube_description(sentence):
    text = to_chapter_list(
        [Prediction(start, start + 12, f"{sentence} {start}") for start in range(0, 1800, 12)]
    )
    *_, last = lines = text.splitlines()
    assert 3000 < len(text.encode()) <= 5000 and lines[0].startswith("0:00 ") and last.startswith("29:")
    assert len(to_chapter_list([Prediction(0, 12, sentence * 200)]).encode()) <= 5000


@given(st.lists(st.tuples(st.floats(0, 99), st.floats(0.1, 50), st.sampled_from("abc")), min_size=1))
def test_chapters_cover_the_video_without_overlaps(drawn):
    events = [Prediction(start, start + length, title) for start, length, title in drawn]
    found = chapters(events, 10)
    assert found[0].start == 0 and found[-1].end == max(event.end for event in events)
    for chapter, following in pairwise(found):
        assert chapter.end == following.start and chapter.sentence != following.sentence
        assert min(chapter.end - chapter.start, following.end - following.start) > 9.999
