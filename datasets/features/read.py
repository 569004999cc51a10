"""Reading a video's features from every source, checked, aligned in time and joined."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Self

import numpy as np

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import refuse
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.files import FeatureStream, open_sources
from eventcap.datasets.features.write import stored_identities
from eventcap.datasets.frames import Features, resample
from eventcap.datasets.identity import file_at
from eventcap.datasets.ids import loose_id, match_ids, refuse_other_folders

# Up to this many paths count as typed by hand, so each must hold a video. More probably come from a shell
# pattern, which may match other splits too.
_MOST_TYPED = 5
_FLOAT16_MAX = float(np.finfo(np.float16).max)


@dataclass
class _Set:
    """The features of one extractor, which may be spread over files that hold different videos."""

    first: FeatureStream
    keys: dict[str, str]  # each video's id in the file that holds it
    elsewhere: dict[str, FeatureStream] = field(default_factory=dict)  # the videos that `first` lacks
    width: int = 0  # set by the first video read

    def source(self, video_id: str) -> FeatureStream:
        return self.elsewhere.get(video_id, self.first)


class FeatureReader(ExitStack):
    """Reads a video's features from every path that has it, and joins them along the width."""

    def __init__(self, paths: Sequence[Path], video_ids: Iterable[str]) -> None:
        super().__init__()
        self._paths = paths
        self._video_ids = list(video_ids)

    def __enter__(self) -> Self:
        typed = self._paths if len(self._paths) <= _MOST_TYPED else ()
        with ExitStack() as files:
            self._sets = _as_sets(open_sources(self._paths, self._video_ids, files), self._video_ids, typed)
            self.push(files.pop_all())
        self.callback(self._sets.clear)  # the ids of a million videos take hundreds of megabytes
        return self

    def missing(self) -> dict[str, str]:
        """Each video that lacks features, with a source that lacks them."""
        return {
            video_id: each.first.label + " and the rest of its set" * bool(each.elsewhere)
            for video_id in self._video_ids
            for each in self._sets
            if video_id not in each.keys
        }

    def namesake_of(self, video_id: str) -> str | None:
        """An id of the features that differs from this one in its folders."""
        names = (name for each in self._sets if video_id not in each.keys for name in each.first.places)
        return next((name for name in names if loose_id(name) == loose_id(video_id)), None)

    def respelled(self) -> dict[str, str]:
        """Each video that the features know by a slightly different id, with that id."""
        return {ours: theirs for each in self._sets for ours, theirs in each.keys.items() if ours != theirs}

    def duration(self, video_id: str) -> float | None:
        """The video's duration, if it is stored with its features."""
        for each in self._sets:
            source = each.source(video_id)
            if (stored := source.duration(source.places[each.keys[video_id]])) is not None:
                if not isinstance(stored, Real) or not 0 < float(stored) < np.inf:
                    raise EventcapError(
                        f"The duration of video {video_id} in {source.label} should be a number of seconds "
                        f"above 0, not {stored!s:.60}."
                    )
                return float(stored)
        return None

    def read(self, video_id: str, repairs: Counter[str]) -> Features:
        streams = [_read_checked(each, video_id) for each in self._sets]
        rows = max(map(len, streams))
        repairs["streams_aligned"] += any(len(stream) < rows for stream in streams)
        aligned = [stream if len(stream) == rows else resample(stream, rows) for stream in streams]
        return np.concatenate(aligned, axis=1, dtype=np.float16)

    def feature_space(self, name: str | None) -> FeatureSpace:
        """The space of the videos read so far. Joined streams keep no settings of their extraction."""
        origins = [each.first.origin for each in self._sets]
        if name is None:
            names = [origin.feature_space if origin else "unnamed" for origin in origins]
            name = "+".join(names) if any(origins) else "unnamed"
        extraction = origins[0].extraction if origins[0] and len(origins) == 1 else None
        return FeatureSpace(name, sum(each.width for each in self._sets), extraction)


def ids_in(paths: Sequence[Path]) -> list[str]:
    """Every id that the features have."""
    with ExitStack() as files:
        return [name for source in open_sources(paths, [], files) for name in source.places]


def _as_sets(sources: list[FeatureStream], video_ids: list[str], typed: Sequence[Path]) -> list[_Set]:
    """Group the sources by extractor. The groups' features are then joined along the width.

    A source joins the first group that was extracted in the same way and has none of its videos.
    Each source must hold some video, and so must each file among the paths that the user has `typed`.
    """
    sets: list[_Set] = []
    unused: list[str] = []
    for source in sources:
        keys = match_ids(video_ids, source.places)
        apart = (
            each
            for each in sets
            if _space(each.first) == _space(source) and each.keys.keys().isdisjoint(keys)
        )
        refuse_other_folders(_files_behind(source, keys), video_ids)
        for name in sorted(source.places.keys() - keys.values()) if len(source.places) <= len(typed) else ():
            unused += [str(path) for path in typed if keys and path is source.places[name]]
        if not keys:
            unused.append(source.label)
        elif same := next(apart, None):
            same.keys |= keys
            same.elsewhere |= dict.fromkeys(keys, source)
        else:
            _refuse_namesakes(source, keys, sets)
            sets.append(_Set(source, keys))
    if sets and unused:
        refuse(
            "unused-features",
            f"None of the videos is in {name_some(unused)}.",
            "Check that the ids there are those of the annotations, or leave it out of --features.",
        )
    return sets or [_Set(source, {}) for source in sources]


def _files_behind(source: FeatureStream, keys: dict[str, str]) -> dict[str, Path]:
    """The video file or the array file of each annotated id that names more folders than its key does."""
    longer = {ours: theirs for ours, theirs in keys.items() if ours.count("/") > theirs.count("/")}
    files = source.places
    if longer and source.origin:
        known = stored_identities(path := Path(source.label))
        files = {
            name: file_at(each.place, path.resolve().parent) for name, each in known.items() if each.place
        }
    return {
        ours: file
        for ours, theirs in longer.items()
        if isinstance(file := files.get(theirs), Path) and file.suffix != ".tar"
    }


def _refuse_namesakes(source: FeatureStream, ids: Collection[str], sets: list[_Set]) -> None:
    """Streams of one extractor are seldom meant to be joined. More likely, two videos share a name."""
    for each in sets:
        if source.origin and _space(each.first) == _space(source) and each.first.label != source.label:
            shared = [name for name in ids if name in each.keys]
            refuse(
                "repeated-features",
                f"{each.source(shared[0]).label} and {source.label} both hold {name_some(shared)} from the "
                "same extractor, so the two would be joined along the width.",
                "Give --features one of them, or extract all the videos to one file.",
            )


def _space(source: FeatureStream) -> str | None:
    return source.origin.feature_space if source.origin else None


def _read_checked(features: _Set, video_id: str) -> Features:
    source, key = features.source(video_id), features.keys[video_id]
    where = f"The features of video {video_id} in {source.label}"
    try:
        rows = np.asarray(source.load(source.places[key]))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise EventcapError(f"{where} cannot be read: {error}") from None
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    while rows.ndim > 2 and 1 in rows.shape:  # such as the (rows, width, 1, 1) that pooling leaves
        rows = rows.squeeze(max(axis for axis, size in enumerate(rows.shape) if size == 1))
    if rows.size == 0:
        raise EventcapError(f"{where} are empty: they have no rows or no width, shape {rows.shape}.")
    if rows.ndim != 2:
        raise EventcapError(f"{where} have shape {rows.shape}, where (rows, width) is expected.")
    features.width = features.width or rows.shape[1]
    if rows.shape[1] != features.width:
        raise EventcapError(f"{where} have width {rows.shape[1]}, and the videos before it {features.width}.")
    wide = rows.astype(np.float32) if rows.dtype == np.float16 else rows  # NumPy compares float16 slowly
    if not np.isfinite(wide).all():
        raise EventcapError(f"{where} hold NaN or infinite values. Extract them again.")
    if (largest := max(float(wide.max()), -float(wide.min()))) > _FLOAT16_MAX:
        raise EventcapError(f"{where} reach {largest:g}, past float16's {_FLOAT16_MAX:g}. Scale them down.")
    return rows
