"""A clip has the pictures and the sound of its span."""

from fractions import Fraction

import av
import numpy as np
import pytest
from video_cases import ramp, write_video

from eventcap.video.cut import cut_clip
from eventcap.video.sound import read_stereo


def frame_numbers(clip):
    with av.open(str(clip)) as container:
        return [
            round((frame.to_ndarray(format="rgb24").mean() - 20) / 10) for frame in container.decode(video=0)
        ]


def cut(video, start, end, duration=2.0):
    (clip := video.with_name("clip.mp4")).write_bytes(cut_clip(video, start, end, duration))
    return clip


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".ts", ".mkv"])
@pytest.mark.parametrize(
    ("start", "end", "frames"),
    [(0.7, 1.3, range(7, 13)), (0, 2, range(20)), (1.8, 9, [18, 19]), (0.51, 0.52, [5]), (5, 6, [19])],
)
def test_a_clip_has_the_frames_of_its_span(tmp_path, suffix, start, end, frames):
    assert frame_numbers(cut(write_video(tmp_path / f"a{suffix}", ramp()), start, end)) == list(frames)


def test_a_clip_of_a_turned_video_with_a_variable_rate_is_upright_and_on_time(tmp_path):
    video = write_video(tmp_path / "a.mp4", ramp(6), times=[0, 0.1, 0.2, 1.0, 1.1, 1.9], tag=(90,))
    numbers = frame_numbers(clip := cut(video, 0.5, 1.5))
    assert (numbers[0], numbers[-1]) == (2, 4)
    with av.open(str(clip)) as container:
        assert (container.streams.video[0].width, container.duration) == (32, pytest.approx(1e6, rel=0.1))


@pytest.mark.parametrize("delay", [0, 0.1])
def test_the_sound_stays_in_step_and_in_stereo(tmp_path, delay):
    """The left channel has a high tone from 1 to 1.2 seconds, in a track that may begin late."""
    times = delay + np.arange(int(1.3 * 44100)) / 44100
    tone = np.sin(2 * np.pi * 10_000 * times) * ((times >= 1) & (times < 1.2))
    with av.open(str(video := tmp_path / "a.mkv"), "w") as container:
        pictures = container.add_stream("h264", Fraction(30000, 1001), width=48, height=32)
        track = container.add_stream("flac", 44100, layout="stereo")
        for pixels in 3 * ramp():
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        sound = av.AudioFrame.from_ndarray(np.float32([tone / 2, 0 * tone]), "fltp", "stereo")
        sound.sample_rate, sound.pts = 44100, round(delay * 44100)
        container.mux([*pictures.encode(), *track.encode(sound), *track.encode()])
    left, right = np.hstack(list(read_stereo(cut(video, 0.7, 1.7), 48000, 0.02)))
    loud = np.flatnonzero(abs(left) > 0.3) / 48000
    assert (loud[0], loud[-1], len(left) / 48000) == pytest.approx((0.3, 0.5, 1), abs=0.025)
    assert abs(right).max() < 0.05
