from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from video_cases import grey, noise, ramp, write_video

from eventcap.core.errors import EventcapError
from eventcap.core.refusals import accepting
from eventcap.video.files import UnreadableVideo
from eventcap.video.io import SampledVideo, samples_before


def sampled(path, frame_rate=2):
    """The numbers of the frames of a ramp that were taken, and the duration."""
    video = SampledVideo(path, frame_rate)
    return [round((np.mean(picture) - 20) / 10) for picture in video], video.duration


@given(st.integers(0, 10**5), st.sampled_from([10, 24, 25, 30]), st.sampled_from([0.25, 1, 2, 3, 12.5]))
def test_samples_are_counted_as_exact_arithmetic_would(frame, video_rate, frame_rate):
    count, time = samples_before(frame / video_rate, frame_rate), Fraction(frame, video_rate)
    last, next_one = ((number + Fraction(1, 2)) / Fraction(frame_rate) for number in (count - 1, count))
    assert last < time <= next_one


@pytest.mark.parametrize("extension", ["mp4", "mkv", "webm", "avi", "mov", "gif"])
def test_every_format_gives_the_frames_on_show(tmp_path, extension):
    frames, duration = sampled(write_video(tmp_path / f"take:1.{extension}", ramp()))
    assert frames == [2, 7, 12, 17] and duration == pytest.approx(2)


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_a_variable_frame_rate_goes_by_timestamps(tmp_path, extension):
    times = [0, 0.04, 0.08, 0.12, 0.2, 1.5, 1.6, 2.7, 2.8, 2.9]
    frames, duration = sampled(write_video(tmp_path / f"a.{extension}", ramp(10), times=times))
    assert frames == [4, 4, 4, 6, 6, 7] and duration == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_time_starts_at_the_first_frame(tmp_path, extension):
    path = write_video(tmp_path / f"a.{extension}", ramp(), times=[60 + n / 10 for n in range(20)])
    assert sampled(path) == ([2, 7, 12, 17], pytest.approx(2, abs=0.1))


def test_the_last_frame_stays_while_the_sound_goes_on(tmp_path):
    frames, duration = sampled(write_video(tmp_path / "a.webm", ramp(), sound=4))
    assert frames == [2, 7, 12, 17, 19, 19, 19, 19] and duration == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (2, [1]), (3, [2])])
def test_the_shortest_video_has_a_sample(tmp_path, count, expected):
    assert sampled(write_video(tmp_path / "a.mp4", ramp(count))) == (expected, pytest.approx(count / 10))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_tag_is_obeyed(tmp_path, degrees, mirrored):
    stored = grey(0)
    stored[:16, :16] = 255
    [picture] = SampledVideo(write_video(tmp_path / "a.mp4", [stored] * 5, tag=(degrees, mirrored)), 2)
    upright = np.rot90(stored, degrees // 90)  # the tag turns anticlockwise, and then mirrors
    assert np.array_equal(np.asarray(picture) > 128, (upright[:, ::-1] if mirrored else upright) > 128)


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi"])
def test_tags_that_are_not_utf_8_do_no_harm(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    with av.open(write_video(tmp_path / f"plain.{extension}", ramp())) as plain, av.open(path, "w") as tagged:
        stream = tagged.add_stream_from_template(plain.streams.video[0])
        tagged.metadata["title"] = stream.metadata["title"] = "caf?"
        for packet in plain.demux():
            if packet.size:
                packet.stream = stream
                tagged.mux(packet)
    assert b"caf?" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1")))
    assert sampled(path) == ([2, 7, 12, 17], pytest.approx(2))


def test_wide_pixels_become_square(tmp_path):
    [picture] = SampledVideo(write_video(tmp_path / "a.mp4", ramp(5), aspect=Fraction(3, 2)), 2)
    assert picture.size == (72, 32)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mkv", {}), ("a.mp4", {}), ("a.mp4", {"movflags": "faststart"})]
)
def test_half_a_file_is_refused(tmp_path, name, options):
    path = write_video(tmp_path / name, noise(60), options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(EventcapError, match=f"{name}: it (stops at|is damaged)"):
        sampled(path)


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", b"ffconcat version 1.0\nfile real.mp4\n"])
def test_what_is_no_video_is_refused(tmp_path, content):
    write_video(tmp_path / "real.mp4", ramp())
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(EventcapError, match=r"Cannot read the video .*a\.mp4"):
        sampled(tmp_path / "a.mp4")


@pytest.mark.parametrize("extension", ["ts", "flv", "m4v", "3gp"])
def test_older_containers(tmp_path, extension):
    frames, duration = sampled(write_video(tmp_path / f"a.{extension}", ramp()))
    assert frames == [2, 7, 12, 17] and duration == pytest.approx(2, abs=0.11)


def remuxed(folder, change, name="a.mkv"):
    """A ramp of 20 JPEG frames, each of whose packets has gone through `change`."""
    with av.open(folder / name, "w") as container:
        stream = container.add_stream("mjpeg", 10, width=48, height=32, pix_fmt="yuvj420p")
        for number, pixels in enumerate(ramp()):
            for packet in stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")):
                change(number, packet)
                container.mux(packet)
    return folder / name


@pytest.mark.parametrize(("name", "late"), [("a.mkv", 9), ("a.mkv", 19), ("a.mov", 19)])
def test_a_frame_stamped_hours_late_does_not_stretch_the_video(tmp_path, capsys, name, late):
    def delay(number, packet):
        if number == late:
            packet.pts += round(36_000 / packet.time_base)

    assert sampled(remuxed(tmp_path, delay, name)) == ([2, 7, 12, 17], pytest.approx(2, abs=0.11))
    assert "jump" in capsys.readouterr().err


def test_a_bad_packet_is_refused_and_if_accepted_costs_only_its_frame(tmp_path, capsys):
    def spoil(numbers):
        return lambda number, packet: number in numbers and packet.update(bytes(packet.size))

    with pytest.raises(UnreadableVideo, match=r"damaged in 1 of 20 frames.*--accept damaged-frames"):
        sampled(remuxed(tmp_path, spoil([7])))
    with accepting("damaged-frames"):
        assert sampled(remuxed(tmp_path, spoil([7]))) == ([2, 6, 12, 17], pytest.approx(2))
        assert "damaged in 1 of" in capsys.readouterr().err
        with pytest.raises(EventcapError, match="damaged in 10 of"):
            sampled(remuxed(tmp_path, spoil(range(0, 20, 2))))


def spoiled(path, number, content):
    with av.open(path) as container:
        end = bytes(list(container.demux())[number])[-400:-350]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(end))
        file.write(content)
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("number", [0, 4, 9])
def test_zeros_inside_a_frame_are_refused_even_if_the_decoder_misses_or_skips_them(tmp_path, name, number):
    with pytest.raises(UnreadableVideo, match="it is damaged in 1 of 12 frames"):
        sampled(spoiled(write_video(tmp_path / name, noise(12)), number, bytes(200)))


def test_a_frame_that_the_decoder_marks_as_corrupt_is_refused(tmp_path):
    with pytest.raises(UnreadableVideo, match="it is damaged in 1 of 12 frames"):
        sampled(spoiled(write_video(tmp_path / "a.avi", noise(12)), 0, bytes(200)))


def test_a_recording_that_starts_and_ends_within_a_frame_is_not_damaged(tmp_path):
    path = write_video(tmp_path / "a.ts", noise(10))
    content = path.read_bytes()
    path.write_bytes(content[len(content) // 376 * 188 :] + content[:-1000])
    assert sampled(path)[0]


@pytest.mark.slow
def test_hdr_is_shown_in_ordinary_colours(tmp_path):
    """PQ puts the white of an ordinary screen, 203 nits, at 58% of its range."""
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=48, height=32, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9
        frame = av.VideoFrame.from_ndarray(grey(148), "rgb24").reformat(format="yuv420p10le")
        frame.color_trc, frame.color_primaries = 16, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    [picture] = SampledVideo(tmp_path / "a.mkv", 2)
    assert np.min(picture) > 240
