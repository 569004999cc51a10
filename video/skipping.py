"""Which of a video's packets need not be decoded, when only some of its frames are wanted.

A first pass reads the packets' timestamps, and decodes nothing. The second pass then leaves out the frames
that are not wanted and that no wanted frame is built from. It checks what the decoder gives against the plan.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

# Times beyond these two bounds, in seconds, may be a clock that jumps, which only decoding every frame mends.
_MOST_REORDERING = 1.0
_LONGEST_GAP = 500.0
_HOLE = bytes(16)  # H.264 and HEVC escape every run of zeros, so this many are a piece that was lost


class _Syntax(NamedTuple):
    """How H.264 or HEVC marks the NAL units that its packets consist of."""

    length_size_at: int  # the byte of an MP4 or Matroska header that gives the size of a unit's length
    unit_type: Callable[[int], int]  # from a unit's first byte
    slices: range
    idr_slices: set[int]  # after any other keyframe, as in an open GOP, frames may still use earlier ones
    parameter_sets: set[int]  # the SPS and the PPS, which hold for all later packets


_SYNTAXES = {
    "h264": _Syntax(4, lambda byte: byte & 31, range(1, 6), {5}, {7, 8}),
    "hevc": _Syntax(21, lambda byte: byte >> 1, range(22), {19, 20}, {33, 34}),
}


class CannotSkip(Exception):
    """The frames are not those that the packets promised, so every frame must be decoded."""


@dataclass
class SkippingDecoder:
    """Decodes one pass over a stream's packets. It may give more frames than are wanted, but never fewer."""

    _wanted: NDArray[np.int64]  # the timestamps of the wanted frames, in rising order
    _actions: Iterator[str | None]  # for each packet, FFmpeg's `skip_frame`, or None to drop the packet
    _found: int = 0  # of the wanted frames
    _newest: float = -np.inf  # the last frame's timestamp

    def decode(self, stream: av.VideoStream, packet: "av.Packet[Any]") -> Iterator[av.VideoFrame]:
        # An empty packet ends the stream, and flushes the decoder.
        if (action := next(self._actions, None) if packet.size else "DEFAULT") is None:
            return
        stream.codec_context.skip_frame = action  # type: ignore[assignment]
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            raise CannotSkip from None
        for frame in frames:
            self._check(frame)
            yield frame
        if not packet.size and self._found < len(self._wanted):
            raise CannotSkip

    def _check(self, frame: av.VideoFrame) -> None:
        # The two fields of an interlaced frame may be two packets, of which the plan wants only one.
        if frame.is_corrupt or frame.interlaced_frame or frame.pts is None:
            raise CannotSkip
        if self._found == len(self._wanted) or not self._newest < frame.pts <= self._wanted[self._found]:
            raise CannotSkip
        self._newest, self._found = frame.pts, self._found + int(frame.pts == self._wanted[self._found])


def plan_skipping(
    container: InputContainer, stream: av.VideoStream, pictures_before: Callable[[float], int]
) -> SkippingDecoder | None:
    """Read the container to its end. Returns None if nothing can be skipped, or the packets look wrong.

    `pictures_before` counts the pictures that are to be taken before a time, in seconds from the start.
    """
    codec = stream.codec_context.codec
    syntax, header = _SYNTAXES.get(codec.canonical_name), stream.codec_context.extradata or b""
    if not (syntax or codec.canonical_name == "vp9" or codec.intra_only) or not stream.time_base:
        return None
    # A fresh start is a keyframe after which no frame depends on any earlier packet.
    stamps, is_shown, is_fresh_start = array("q"), bytearray(), bytearray()
    parameter_sets, header_holds = syntax.parameter_sets if syntax else set(), True
    for packet in container.demux(stream):
        if packet.size:
            # While it skips frames, FFmpeg reports no error for a packet without slices.
            units = (
                {syntax.unit_type(unit[0]) for unit in _units(packet, syntax, header)} if syntax else set()
            )
            slices = units.intersection(syntax.slices if syntax else ())
            if packet.pts is None or packet.is_corrupt or (syntax and not slices) or has_hole(stream, packet):
                return None
            stamps.append(packet.pts)
            is_shown.append(not packet.is_discard)  # a trimmed MP4 hides the frames before its cut
            # Once a packet has replaced the header's parameters, a keyframe without its own depends on it.
            header_holds &= units.isdisjoint(parameter_sets) and not packet.has_sidedata("new_extradata")
            has_parameters = header_holds or bool(syntax and parameter_sets <= units)
            is_idr = packet.is_keyframe and (not syntax or slices <= syntax.idr_slices)
            is_fresh_start.append(is_idr and has_parameters)
    if not any(is_shown):
        return None

    all_stamps, tick = np.asarray(stamps), float(stream.time_base)
    # A codec that reorders frames must have reordered timestamps. If not, they only number the packets.
    reordering = (np.maximum.accumulate(all_stamps) - all_stamps).max() * tick
    if reordering > _MOST_REORDERING or bool(reordering) != bool(stream.codec_context.has_b_frames):
        return None
    shown = np.sort(all_stamps[np.frombuffer(is_shown, bool)])
    times = shown * tick - (container.start_time or 0) / av.time_base
    # A frame is wanted if a picture is taken before the next one shows. The first frame gives the pictures'
    # size and rotation, and the last one the duration.
    is_wanted = np.append(np.diff(np.fromiter(map(pictures_before, times), int)) > 0, True)
    is_wanted[0] = True
    gaps = np.diff(times[is_wanted], prepend=0)
    if not np.diff(shown).all() or gaps[0] < -_MOST_REORDERING or gaps.max() > _LONGEST_GAP:
        return None

    wanted = shown[is_wanted]
    actions = _actions(np.isin(all_stamps, wanted), is_fresh_start, "NONREF" if syntax else "DEFAULT")
    return SkippingDecoder(wanted, iter(actions))


def _actions(is_wanted: NDArray[np.bool_], is_fresh_start: bytearray, if_unwanted: str) -> list[str | None]:
    """Drop the packets between a wanted frame and the next fresh start, since no wanted frame uses them."""
    actions: list[str | None] = []
    may_be_needed = False
    for wanted, fresh_start in zip(is_wanted[::-1], reversed(is_fresh_start), strict=True):
        actions.append("DEFAULT" if wanted else if_unwanted if may_be_needed else None)
        may_be_needed = bool(may_be_needed or wanted) and not fresh_start
    return actions[::-1]


def has_hole(stream: av.VideoStream, packet: "av.Packet[Any]") -> bool:
    """Whether a piece of an H.264 or HEVC picture is zeroed. The decoder often paints on without noticing."""
    codec = stream.codec_context
    syntax = _SYNTAXES.get(codec.codec.canonical_name)
    return syntax is not None and any(
        syntax.unit_type(unit[0]) in syntax.slices and _HOLE in unit.rstrip(b"\0")
        for unit in _units(packet, syntax, codec.extradata or b"")
    )


def _units(packet: "av.Packet[Any]", syntax: _Syntax, header: bytes) -> list[bytes]:
    """The packet's NAL units. There are none if their lengths are damaged."""
    content = bytes(packet)
    if len(header) <= syntax.length_size_at or header[0] != 1:  # as in MPEG-TS, a unit follows a start code
        return [unit for unit in content.split(b"\0\0\1")[1:] if unit]
    size, at, units = (header[syntax.length_size_at] & 3) + 1, 0, []  # a unit follows its length
    while at + size < len(content) and (length := int.from_bytes(content[at : at + size])):
        units.append(content[at + size : at + size + length])
        at += size + length
    return units if at == len(content) else []
