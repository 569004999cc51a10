"""A video's sound as samples on the video's clock, and where it is loud or quiet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

from eventcap.core.errors import counted
from eventcap.datasets.frames import Seconds
from eventcap.video.io import JITTER, is_jump, opened, refuse_damage

SAMPLE_RATE = 16_000
SILENCE = 1e-3  # the largest amplitude that counts as silence, 60 dB below full scale

Sound = NDArray[np.float32]  # mono samples at SAMPLE_RATE

_GAP = 0.2  # a longer gap in a sound track, in seconds, is filled with silence
_LONGEST_PICTURE = 60.0  # seconds that a single picture may count for
_MAY_BE_LOST = 2  # packets, since a recording or a cut often starts and ends in the middle of one
_LOUD = 0.05  # a level that is never taken for the background's
_STEP = SAMPLE_RATE // 20  # loudness is measured over this many samples
_PAUSE = 7  # the steps over which loudness is averaged to find a pause
_COMMENTARY = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions


def read_sound(path: Path) -> Iterator[Sound]:
    """The sound in mono pieces, for transcription."""
    agreement = 0.0
    for left, right in read_stereo(path, SAMPLE_RATE, _GAP):
        # A miswired cable inverts one channel, and the plain sum is then silent. `agreement` is above 0
        # while the sum of the last second or so has at least a tenth of the difference's power.
        same, opposite = (left + right) / 2, (left - right) / 2
        agreement *= np.exp(-len(same) / SAMPLE_RATE)
        agreement += same @ same - opposite @ opposite / 10
        yield same if agreement >= 0 else opposite


def read_stereo(path: Path, rate: int, longest_gap: float) -> Iterator[NDArray[Any]]:
    """The track that a player would choose, in float32 pieces of (2, samples).

    Silence fills each gap of more than `longest_gap` seconds, to keep the video's clock.
    """
    resampler, form, position, shift = av.AudioResampler(), None, 0, 0.0
    for frame, time, shown in _frames(path):
        now = position / rate
        if time is not None and (time + shift < now - JITTER or is_jump(now, time + shift, shown)):
            shift = now - time  # the clock was reset, and the pictures play on without a gap too
        while time is not None and (gap := time + shift - position / rate) > longest_gap:
            silence = np.zeros((2, round(min(gap, 1) * rate)), np.float32)
            position += silence.shape[1]
            yield silence
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("fltp", "stereo", rate)  # a track may change its format
        for piece in resampler.resample(frame):
            position += piece.samples
            yield piece.to_ndarray()


def quietest(sound: Sound, first: int, last: int) -> int:
    """The sample between two others that lies deepest in a pause. Of equally quiet ones, it is the last."""
    first, last = first // _STEP, min(last, len(sound)) // _STEP
    if first >= last:
        return len(sound)
    levels = np.pad(_levels(sound[: (last + _PAUSE) * _STEP]), _PAUSE // 2, "edge")
    around = np.convolve(levels, np.hanning(_PAUSE + 2)[1:-1], "valid")[first:last]
    return (last - 1 - int(around[::-1].argmin())) * _STEP + _STEP // 2


def loud_part(sound: Sound, start: float, end: float) -> Seconds:
    """Trim from a span the ends that are no louder than the background. A quiet span becomes empty."""
    levels, step = _levels(sound), _STEP / SAMPLE_RATE
    times = np.flatnonzero(levels > np.clip(1.5 * np.percentile(levels, 5), SILENCE, _LOUD)) * step
    times = times[(times >= start) & (times < end - step / 2)]
    return (float(times[0]), min(end, float(times[-1]) + step)) if len(times) else (start, start)


def _levels(sound: Sound) -> Sound:
    return np.pad(sound, (0, -len(sound) % _STEP)).reshape(-1, _STEP).std(axis=1)


def _frames(path: Path) -> Iterator[tuple[av.AudioFrame, float | None, float]]:
    """Each frame of the main track, with its time, and the seconds of pictures that have come before it."""
    with opened(path) as (container, pictures):
        if not container.streams.audio:
            return
        track = max(
            container.streams.audio,
            key=lambda each: (Disposition.default in each.disposition, not each.disposition & _COMMENTARY),
        )
        if track.codec_context is None:
            refuse_damage(path, "damaged-sound", "its sound is in a format that FFmpeg cannot decode")
            return
        origin = (container.start_time or 0) / av.time_base
        good, bad, shown = 0, 0, 0.0
        for packet in container.demux(track, pictures):
            if packet.stream.type == "video":  # MP4 stores a jump as one very long picture
                shown += min(float((packet.duration or 0) * (packet.time_base or 0)), _LONGEST_PICTURE)
                continue
            try:
                frames = cast(list[av.AudioFrame], packet.decode())
            except av.FFmpegError:
                bad += 1
                continue
            good += len(frames)
            for frame in frames:
                yield frame, None if frame.time is None else frame.time - origin, shown
        if bad > (_MAY_BE_LOST if good else 0):
            refuse_damage(path, "damaged-sound", f"its sound has {counted(bad, 'damaged packet')}")
