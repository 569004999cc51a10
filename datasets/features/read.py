"""Reading a video's features from every source, checked, aligned in time and joined."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Self

import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.files import FeatureStream, open_sources
from eventcap.datasets.frames import Features, resample
from eventcap.datasets.ids import match_ids

_FLOAT16_MAX = float(np.finfo(np.float16).max)


class FeatureReader(ExitStack):
    """Reads a video's features from every path, and joins them along the width."""

    def __init__(self, paths: Sequence[Path], video_ids: Iterable[str]) -> None:
        super().__init__()
        self._paths = paths
        self._video_ids = list(video_ids)

    def __enter__(self) -> Self:
        with ExitStack() as files:
            sources = open_sources(self._paths, self._video_ids, files)
            self._streams = [(source, match_ids(self._video_ids, source.places)) for source in sources]
            self.push(files.pop_all())
        return self

    def missing(self) -> dict[str, str]:
        """Each video that lacks features, with a source that lacks them."""
        return {
            video_id: source.label
            for video_id in self._video_ids
            for source, matches in self._streams
            if video_id not in matches
        }

    def respelled(self) -> dict[str, str]:
        """Each video that the features know by a slightly different id, with that id."""
        return {
            ours: theirs for _, found in self._streams for ours, theirs in found.items() if ours != theirs
        }

    def duration(self, video_id: str) -> float | None:
        """The video's duration, if it is stored with its features."""
        for source, matches in self._streams:
            if (stored := source.duration(source.places[matches[video_id]])) is not None:
                if not isinstance(stored, Real) or not 0 < float(stored) < np.inf:
                    raise EventcapError(
                        f"The duration of video {video_id} in {source.label} should be a number of seconds "
                        f"above 0, not {stored!s:.60}."
                    )
                return float(stored)
        return None

    def read(self, video_id: str, repairs: Counter[str]) -> Features:
        streams = [_read_checked(source, matches[video_id], video_id) for source, matches in self._streams]
        rows = max(map(len, streams))
        repairs["streams_aligned"] += any(len(stream) < rows for stream in streams)
        aligned = [stream if len(stream) == rows else resample(stream, rows) for stream in streams]
        return np.concatenate(aligned, axis=1, dtype=np.float16)

    def feature_space(self, name: str | None) -> FeatureSpace:
        """Of the videos read so far. Joined streams are no one extraction's."""
        origins = [source.origin for source, _ in self._streams]
        if name is None:
            names = [origin.feature_space if origin else "unnamed" for origin in origins]
            name = "+".join(names) if any(origins) else "unnamed"
        extraction = origins[0].extraction if origins[0] and len(origins) == 1 else None
        return FeatureSpace(name, sum(source.width or 0 for source, _ in self._streams), extraction)


def _read_checked(source: FeatureStream, key: str, video_id: str) -> Features:
    where = f"The features of video {video_id} in {source.label}"
    try:
        rows = np.asarray(source.load(source.places[key]))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise EventcapError(f"{where} cannot be read: {error}") from None
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.size == 0:
        raise EventcapError(f"{where} are empty: they have no rows or no width, shape {rows.shape}.")
    if rows.ndim != 2:
        raise EventcapError(f"{where} have shape {rows.shape}, where (rows, width) is expected.")
    source.width = source.width or rows.shape[1]
    if rows.shape[1] != source.width:
        raise EventcapError(f"{where} have width {rows.shape[1]}, and the videos before it {source.width}.")
    wide = rows.astype(np.float32) if rows.dtype == np.float16 else rows  # NumPy compares float16 slowly
    if not np.isfinite(wide).all():
        raise EventcapError(f"{where} hold NaN or infinite values. Extract them again.")
    if (largest := max(float(wide.max()), -float(wide.min()))) > _FLOAT16_MAX:
        raise EventcapError(f"{where} reach {largest:g}, past float16's {_FLOAT16_MAX:g}. Scale them down.")
    return rows
