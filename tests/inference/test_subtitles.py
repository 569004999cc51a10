import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap import Prediction
from eventcap.inference.subtitles import to_srt, to_vtt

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
