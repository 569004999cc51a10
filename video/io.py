"""Between video files and pictures, through PyAV."""

import io
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import chain, pairwise, repeat
from pathlib import Path
from threading import Lock

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from eventcap.core.console import warn
from eventcap.core.errors import counted
from eventcap.core.refusals import Case, is_accepted
from eventcap.datasets.files import open_container
from eventcap.video.files import UnreadableVideo
from eventcap.video.skipping import CannotSkip, SkippingDecoder, has_hole, plan_skipping

MP4_SAMPLE_RATE = 48_000

_HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their numbers in ITU-T H.273
_BT601 = 6  # the matrix by which FFmpeg converts RGB, by its number there
_MOST_BAD_PACKETS = 0.25  # the share of a video's packets that may be damaged, if damage is accepted
JITTER = 1.0  # seconds by which timestamps may run backwards in an undamaged file
_MAY_BE_MISSING = 1.0  # seconds by which a file may be shorter than its header states
_LARGE = 360  # the height from which a video is decoded on every core
_BROWSER_CODECS = ("h264", "vp8", "vp9", "av1")
_TONE_MAPPING = Lock()  # threads share the filter graphs


def samples_before(seconds: float, frame_rate: float) -> int:
    """Sample k is the picture on show at (k + 0.5) / frame_rate, the middle of its stretch of time."""
    return max(math.ceil(seconds * frame_rate - 0.5 - 1e-6), 0)


class SampledVideo:
    """A video's pictures at even times, as a player shows them, decoded one at a time.

    Headers' frame counts and rates are often wrong, so everything goes by the frames' own timestamps,
    and `duration` is known once the last picture has been taken. `rows` chooses some of the pictures by
    their numbers, which are in rising order and may repeat.
    """

    def __init__(self, path: Path, frame_rate: float, rows: Sequence[int] | None = None) -> None:
        self.path, self.frame_rate, self._rows = path, frame_rate, rows
        self.duration = 0.0

    def __iter__(self) -> Iterator[Image.Image]:
        with opened(self.path) as (container, stream):
            skipper = plan_skipping(container, stream, self._pictures_before)
        taken = 0
        try:
            for picture in self._pictures(skipper):
                yield picture
                taken += 1
        except CannotSkip:  # a skipped frame may be needed after all, as in place of a damaged one
            yield from self._pictures(None, taken)

    def _pictures_before(self, seconds: float) -> int:
        samples = samples_before(seconds, self.frame_rate)
        return samples if self._rows is None else bisect_left(self._rows, samples)

    def _pictures(self, skipper: SkippingDecoder | None, taken: int = 0) -> Iterator[Image.Image]:
        """The pictures after the first `taken`."""
        with opened(self.path) as (container, stream):
            screen = None
            for frame, until in self._frames_on_show(container, stream, skipper):
                screen = screen or _Screen(stream, frame)
                if (due := self._pictures_before(until)) > taken:
                    yield from repeat(screen.show(frame), due - taken)
                    taken = due
            if screen and not taken:  # the video ends before the first sample's time
                yield from repeat(screen.show(frame), 1 if self._rows is None else len(self._rows))

    def _frames_on_show(
        self, container: InputContainer, stream: av.VideoStream, skipper: SkippingDecoder | None
    ) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each frame, with the time that it leaves the screen. The last stays until the sound ends too."""
        origin = (container.start_time or 0) / av.time_base
        usual_length = 1 / float(stream.guessed_rate or 25)
        progress = _Progress()
        shown, shown_at, shift, jumps = None, -usual_length, -origin, 0
        for frame, following in pairwise(chain(self._decoded(container, stream, skipper, progress), [None])):
            assert frame
            time = shown_at + usual_length if frame.pts is None else frame.time + shift
            next_time = math.inf if following is None or following.pts is None else following.time + shift
            if shown is not None and shown_at - JITTER <= next_time < time - JITTER:
                time, jumps = (shown_at + next_time) / 2, jumps + 1  # this frame alone is stamped late
            elif time < shown_at - JITTER or is_jump(shown_at, time, progress.sound_length):
                shift += shown_at + usual_length - time  # the clock was reset, as where files were joined
                time, jumps = shown_at + usual_length, jumps + 1
            if shown is not None:
                yield shown, time
            shown, shown_at = frame, max(time, shown_at)

        if shown is None:
            raise UnreadableVideo(self.path, "it has no frames")
        if jumps:
            warn(f"The timestamps of {self.path} jump in {counted(jumps, 'place')}. The gaps are closed.")
        length = float(shown.duration * shown.time_base) if shown.duration and shown.time_base else None
        ends = (progress.sound_end + shift, shown_at + (length or usual_length))
        self.duration = max(
            shown_at + usual_length if is_jump(shown_at, end, progress.sound_length) else end for end in ends
        )
        # Some formats state their length from time zero, and others from their first frame.
        stated = (container.duration or 0) / av.time_base - max(origin, 0)
        if not jumps and max(self.duration, progress.file_end - origin) < stated - _MAY_BE_MISSING:
            raise UnreadableVideo(
                self.path, f"it stops at {self.duration:.1f} of its {stated:.1f} seconds. Copy it again"
            )
        yield shown, self.duration

    def _decoded(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        skipper: SkippingDecoder | None,
        progress: "_Progress",
    ) -> Iterator[av.VideoFrame]:
        """The frames that can be decoded. Damage is refused once all of it has been counted."""
        packets, last, has_begun = 0, None, False
        damaged: list[int | None] = []  # timestamps, which some formats lack
        for packet in container.demux():
            if packet.pts is not None and packet.time_base and not packet.is_discard:
                length = float((packet.duration or 0) * packet.time_base)
                ends_at = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                progress.file_end = max(progress.file_end, ends_at)
                if packet.stream.type == "audio":
                    progress.sound_end = max(progress.sound_end, ends_at)
                    progress.sound_length += length
            if packet.stream.index == stream.index:
                packets += bool(packet.size)  # an empty one ends the stream
                last, has_begun = packet.pts if packet.size else last, has_begun or packet.is_keyframe
                if not skipper and has_hole(stream, packet):
                    damaged.append(packet.pts)
                try:
                    for frame in skipper.decode(stream, packet) if skipper else stream.decode(packet):
                        if frame.is_corrupt:  # the decoder has painted over what it could not read
                            damaged.append(frame.pts)
                        yield frame
                except av.FFmpegError:
                    if has_begun:  # a recording may start before a keyframe
                        damaged.append(packet.pts)
        # The last packet is excused, since a recording of a broadcast often ends in the middle of one.
        bad = len(set(damaged) - {last, None}) + damaged.count(None)
        reason = f"it is damaged in {bad:,} of {counted(packets, 'frame')}"
        if bad > _MOST_BAD_PACKETS * packets:
            raise UnreadableVideo(self.path, f"{reason}. Copy it again")
        if bad:
            refuse_damage(self.path, "damaged-frames", reason)


def refuse_damage(path: Path, case: Case, reason: str) -> None:
    """As `refuse`, but the error makes this one video unreadable, and the command goes on with the others."""
    if not is_accepted(case):
        raise UnreadableVideo(
            path, f"{reason}. Copy or encode it again. If you mean it, pass --accept {case}"
        )
    warn(f"{path} is used although {reason}.")


@dataclass
class _Progress:
    """What the packets read so far say about a file's length, in seconds on the file's own clock."""

    file_end: float = -math.inf
    sound_end: float = -math.inf
    sound_length: float = 0.0  # the sum of the sound's packets, which no wrong timestamp can stretch


def is_jump(before: float, after: float, other_length: float) -> bool:
    """Whether a gap is too long for a still picture: it is silent, and far longer than all before it.

    Ten minutes always pass for a still, as in a screen recording, and a silent hour never does.
    `other_length` is the sound's length so far, or for a gap in the sound, the pictures'.
    """
    return after - max(before, other_length) > min(max(600, 10 * before), 3600)


class _Screen:
    """Turns frames into RGB pictures of one size, upright and with square pixels."""

    def __init__(self, stream: av.VideoStream, first: av.VideoFrame) -> None:
        self._reformatter = VideoReformatter()
        self._size = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1), first.height
        self._turns: list[Image.Transpose] = []
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32)  # (x, y) shows at (ax + cy, bx + dy)
            sideways = abs(b) > abs(a)
            wanted = {
                Image.Transpose.TRANSPOSE: sideways,
                Image.Transpose.FLIP_LEFT_RIGHT: (c if sideways else a) < 0,
                Image.Transpose.FLIP_TOP_BOTTOM: (b if sideways else d) < 0,
            }
            self._turns = [turn for turn in wanted if wanted[turn]]

    def show(self, frame: av.VideoFrame) -> Image.Image:
        if frame.color_trc in _HDR_TRANSFERS:
            frame = _tone_mapped(frame)
        rgb = self._reformatter.reformat(frame, *self._size, "rgb24", threads=1)
        picture = Image.fromarray(rgb.to_ndarray())
        for turn in self._turns:
            picture = picture.transpose(turn)
        return picture


def _tone_mapped(frame: av.VideoFrame) -> av.VideoFrame:
    """An HDR frame in the colours of an ordinary screen."""
    colours = (frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range)
    with _TONE_MAPPING:
        graph = _tone_mapper(frame.width, frame.height, frame.format.name, colours)
        graph.vpush(frame)
        return graph.vpull()


@lru_cache(maxsize=8)
def _tone_mapper(width: int, height: int, format: str, colours: tuple[int, ...]) -> av.filter.Graph:
    """FFmpeg takes seconds to compute its table of colours, so one is kept for each kind of video."""
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add(
            "buffer",
            f"video_size={width}x{height}:pix_fmt={format}:time_base=1:colorspace={colours[2]}:range={colours[3]}",
        ),
        graph.add("scale", "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def plays_in_browsers(path: Path) -> bool:
    with opened(path) as (_, stream):
        return (
            path.suffix.lower() in (".mp4", ".mov", ".webm")
            and stream.codec_context.codec.canonical_name in _BROWSER_CODECS
            and stream.codec_context.pix_fmt in ("yuv420p", "yuvj420p")
        )


def encode_mp4(
    pictures: Iterable[Image.Image],
    frame_rate: int | Fraction,
    max_height: float = 360,
    sound: NDArray[np.float32] | None = None,
) -> bytes:
    """A video that every browser plays. `sound` is (2, samples) at MP4_SAMPLE_RATE, as long as the video."""
    content, reformatter = io.BytesIO(), VideoReformatter()
    with av.open(content, "w", format="mp4") as container:
        stream = container.add_stream("h264", frame_rate, {"preset": "superfast", "threads": "1"})
        track = None if sound is None else container.add_stream("aac", MP4_SAMPLE_RATE, layout="stereo")
        codec = stream.codec_context
        codec.colorspace = _BT601  # without the tag, players take a large video for BT.709
        for number, picture in enumerate(pictures):
            if number == 0:  # H.264 needs even sides
                scale = min(max_height / picture.height, 1)
                codec.width, codec.height = (2 * math.ceil(side * scale / 2) for side in picture.size)
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
            frame = reformatter.reformat(frame, codec.width, codec.height, "yuv420p", threads=1)
            container.mux(stream.encode(frame))
            if track and sound is not None:
                first, last = (n * MP4_SAMPLE_RATE // frame_rate for n in (number, number + 1))
                piece = av.AudioFrame.from_ndarray(sound[:, first:last].copy(), "fltp", "stereo")
                piece.sample_rate, piece.pts = MP4_SAMPLE_RATE, first
                container.mux(track.encode(piece))
        container.mux([*stream.encode(), *(track.encode() if track else ())])
    return content.getvalue()


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = open_container(path)
    except OSError as error:
        raise UnreadableVideo(path, str(error.strerror)) from None
    except av.FFmpegError:
        raise UnreadableVideo(
            path, "it is damaged, or is no video file. Playlists are not followed"
        ) from None
    with container:
        # A sound file's cover picture counts as a video stream.
        streams = [
            each for each in container.streams.video if Disposition.attached_pic not in each.disposition
        ]
        if not streams or streams[0].codec_context is None:
            raise UnreadableVideo(path, "it has no video stream that FFmpeg can decode")
        # On a busy machine, handing a small frame to a thread takes far longer than decoding it.
        codec = streams[0].codec_context
        codec.thread_type = "AUTO"
        codec.thread_count = 0 if codec.height >= _LARGE else 1
        try:
            yield container, streams[0]
        except av.FFmpegError as error:
            raise UnreadableVideo(
                path, f"it is damaged ({error.strerror}). Copy or encode it again"
            ) from None
