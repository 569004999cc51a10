"""Skipping frames gives the very pictures that decoding every frame gives."""

from fractions import Fraction

import av
import numpy as np
import pytest
from video_cases import noise

from eventcap.core.refusals import accepting
from eventcap.video import io, skipping
from eventcap.video.io import SampledVideo

FRAMES = 120
X264 = "keyint=24:scenecut=0:bframes=3:b-adapt=0"
X265 = "keyint=24:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"


def h264(more=""):
    return "libx264", {"x264-params": X264 + more, "preset": "veryfast", "threads": "1"}


def hevc(more=""):
    return "libx265", {"x265-params": X265 + more, "preset": "ultrafast"}


def panning(path, codec, options, times=None):
    """Four seconds of a moving pattern, so that every frame differs, and is built from its neighbours."""
    pattern = np.tile(noise(1, 16)[0].repeat(4, 0).repeat(4, 1), (1, 3, 1))
    with av.open(path, "w") as container:
        pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(codec, 30, options, width=64, height=64, pix_fmt=pixels)
        stream.codec_context.time_base = tick = Fraction(1, 30 if times is None else 1000)
        packets = []
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(pattern[:, number : number + 64].copy(), "rgb24")
            frame.pts, frame.time_base = number if times is None else int(times[number]), tick
            packets += stream.encode(frame)
        container.mux([*packets, *stream.encode()])
    return path


@pytest.fixture
def decoded_frames(monkeypatch):
    """Gives the number of frames that sampling decodes, once it has compared the pictures."""

    def read(path, frame_rate, rows):
        video, frames, decoded = SampledVideo(path, frame_rate, rows), [], SampledVideo._decoded
        with monkeypatch.context() as patch:
            patch.setattr(SampledVideo, "_decoded", lambda *a: (frames.append(1) or f for f in decoded(*a)))
            return [picture.tobytes() for picture in video], video.duration, len(frames)

    def compare(path, frame_rate=2, rows=None):
        with monkeypatch.context() as patch:
            patch.setattr(io, "plan_skipping", lambda *_: None)
            pictures, duration, _ = read(path, frame_rate, None)
        *found, count = read(path, frame_rate, rows)
        assert found == [pictures if rows is None else [pictures[row] for row in rows], duration]
        return count

    return compare


@pytest.mark.parametrize(
    ("name", "encoder", "most"),
    [
        ("a.mp4", h264(), 62),
        ("a.ts", h264(), 62),
        ("no_b_frames.mkv", h264(":bframes=0"), 100),
        ("no_b_frames.ts", h264(":bframes=0"), 100),
        ("open_gop.mkv", h264(":open-gop=1"), 72),
        ("intra_refresh.mp4", h264(":intra-refresh=1:bframes=0"), FRAMES),
        ("hevc.mp4", hevc(":open-gop=0:bframes=0"), 100),
        ("open_gop.mp4", hevc(), 72),
        ("a.webm", ("libvpx-vp9", {"g": "24", "deadline": "realtime", "cpu-used": "8"}), 100),
        ("a.mov", ("mjpeg", {}), 10),
    ],
)
def test_fewer_frames_are_decoded_for_the_same_pictures(tmp_path, decoded_frames, name, encoder, most):
    path = panning(tmp_path / name, *encoder)
    assert decoded_frames(path) <= most
    for frame_rate in (0.1, 1.22, 7):
        assert decoded_frames(path, frame_rate) <= FRAMES  # so it never had to start again


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("numbered_packets.avi", h264()),
        ("interlaced.ts", h264(":interlaced=1")),
        ("temporal_layers.mp4", hevc(":temporal-layers=3")),
    ],
)
def test_awkward_streams_give_the_same_pictures(tmp_path, decoded_frames, name, encoder):
    path = panning(tmp_path / name, *encoder)
    for frame_rate in (0.7, 2, 7):
        decoded_frames(path, frame_rate)


def test_a_decoder_with_threads_skips_the_same_frames(tmp_path, decoded_frames, monkeypatch):
    path = panning(tmp_path / "a.mp4", *h264())
    alone = decoded_frames(path)
    monkeypatch.setattr(io, "_LARGE", 0)
    assert decoded_frames(path) == alone


def test_a_variable_frame_rate_and_a_trimmed_start(tmp_path, decoded_frames):
    times = np.random.default_rng(0).integers(5, 100, FRAMES).cumsum() - 400  # MP4 hides what is before 0
    assert decoded_frames(panning(tmp_path / "a.mp4", *h264(), times)) < 0.7 * FRAMES


def test_chosen_rows_need_only_their_own_groups_of_frames(tmp_path, decoded_frames):
    path = panning(tmp_path / "a.mp4", *h264())
    assert decoded_frames(path, rows=[3, 3, 5]) < 35
    decoded_frames(path, 0.1, rows=[0, 0])  # the video ends before its first sample


@pytest.mark.parametrize("intact", [0, 10], ids=["whole packet", "inside a slice"])
@pytest.mark.parametrize("damaged", [37, 40, 48], ids=["wanted", "reference", "keyframe"])
def test_a_damaged_file_gives_the_same_pictures(tmp_path, decoded_frames, damaged, intact):
    path = panning(tmp_path / "a.mp4", *h264())
    with av.open(path) as container, path.open("r+b") as file:
        packet = next(each for each in container.demux() if each.pts * each.time_base * 30 == damaged)
        file.seek(packet.pos + intact)
        file.write(b"\x55" * (packet.size - intact))
    with accepting("damaged-frames"):
        assert decoded_frames(path) >= FRAMES - 1 or intact


def test_files_that_were_joined_give_the_same_pictures(tmp_path, decoded_frames):
    path = panning(tmp_path / "a.ts", *h264())
    path.write_bytes(path.read_bytes() * 2)
    assert decoded_frames(path) == 2 * FRAMES


def test_parameters_that_change_once_reach_the_later_keyframes(tmp_path, decoded_frames):
    """As in clips that were joined without encoding. Only the second's first packet has its parameters."""
    clips = [
        panning(tmp_path / f"{crf}.mp4", *h264(f":keyint=5:bframes=0:cabac=0:crf={crf}:repeat-headers=1"))
        for crf in (20, 30)
    ]
    with av.open(clips[0]) as first, av.open(clips[1]) as second, av.open(tmp_path / "a.mp4", "w") as joined:
        stream = joined.add_stream_from_template(first.streams.video[0])
        halves = list(first.demux())[:60] + list(second.demux())[60:FRAMES]
        for number, packet in enumerate(halves):
            content = bytes(packet)
            while number != 60 and content[4] & 31 in (7, 8):
                content = content[4 + int.from_bytes(content[:4]) :]
            copy = av.Packet(content)
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
            joined.mux(copy)
    decoded_frames(tmp_path / "a.mp4")


@pytest.mark.parametrize("dropped", [37, FRAMES - 1])
def test_a_wanted_frame_that_never_comes_is_noticed(tmp_path, decoded_frames, monkeypatch, dropped):
    actions = skipping._actions
    monkeypatch.setattr(
        skipping, "_actions", lambda *a: [None if n == dropped else x for n, x in enumerate(actions(*a))]
    )
    assert decoded_frames(panning(tmp_path / "a.mov", "mjpeg", {})) > FRAMES
