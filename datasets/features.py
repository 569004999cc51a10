"""Finding and reading each video's features, in HDF5 files and in folders of .npy files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.core.ids import match_ids
from eventcap.datasets.frames import Features, resample

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_TSN_STREAMS = ("_resnet", "_bn")


@dataclass
class _Source:
    """One stream of features: where each id's array is kept, and how to load it."""

    label: str
    places: dict[str, Any]
    load: Callable[[Any], Any]
    width: int | None = None  # set by the first video read


class FeatureReader(ExitStack):
    """Reads a video's features from every path, and joins them along the width."""

    def __init__(self, paths: Sequence[Path], video_ids: Iterable[str]) -> None:
        super().__init__()
        self._paths = paths
        self._video_ids = list(video_ids)

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._sources = _open_sources(self._paths, files)
            self._matches = [match_ids(self._video_ids, source.places) for source in self._sources]
            self.push(files.pop_all())
        return self

    def missing(self) -> dict[str, str]:
        """Each video that lacks features, with a source that lacks them."""
        return {
            video_id: source.label
            for video_id in self._video_ids
            for source, matches in zip(self._sources, self._matches, strict=True)
            if video_id not in matches
        }

    def respelled(self) -> dict[str, str]:
        """Each video that the features know by a slightly different id, with that id."""
        return {ours: theirs for found in self._matches for ours, theirs in found.items() if ours != theirs}

    def read(self, video_id: str) -> Features:
        streams = [
            _read_checked(source, matches[video_id], video_id)
            for source, matches in zip(self._sources, self._matches, strict=True)
        ]
        if len(streams) > 1:
            rows = max(map(len, streams))
            streams = [resample(stream, rows) for stream in streams]
        return np.concatenate(streams, axis=1).astype(np.float16)


def _open_sources(paths: Sequence[Path], files: ExitStack) -> list[_Source]:
    sources = []
    loose = []  # .npy files named one by one, as a shell pattern gives them, are videos of one source
    for path in paths:
        if not path.exists():
            raise EventcapError(f"The features {path} do not exist.")
        if path.is_dir():
            found = {file.relative_to(path).as_posix()[:-4]: file for file in path.rglob("*.npy")}
            if not found:
                raise EventcapError(f"{path} holds no .npy files. For HDF5, name the file itself.")
            sources += _npy_sources(str(path), found)
        elif path.suffix == ".npy":
            loose.append(path)
        else:
            sources.append(_hdf5_source(path, files))
    if loose:
        if len({file.stem for file in loose}) < len(loose):
            raise EventcapError("Some .npy files share a name. To join streams, name their folders instead.")
        sources += _npy_sources(str(loose[0].parent), {file.stem: file for file in loose})
    return sources


def _npy_sources(label: str, files: dict[str, Path]) -> list[_Source]:
    """TSN keeps two streams in one folder, as <id>_resnet.npy and <id>_bn.npy."""
    if not all(name.endswith(_TSN_STREAMS) for name in files):
        return [_Source(label, files, np.load)]
    streams: dict[str, dict[str, Path]] = defaultdict(dict)
    for suffix in _TSN_STREAMS:
        for name, file in files.items():
            if name.endswith(suffix):
                streams[suffix][name.removesuffix(suffix)] = file
    return [_Source(f"{label}/*{suffix}.npy", places, np.load) for suffix, places in streams.items()]


def _hdf5_source(path: Path, files: ExitStack) -> _Source:
    """A video is a data set, or a group that holds just one, like C3D's <id>/c3d_features."""
    try:
        file = files.enter_context(h5py.File(path, "r"))
        names: list[str] = []
        file.visit_links(
            lambda name: names.append(name) if isinstance(file.get(name), h5py.Dataset) else None
        )
    except (OSError, RuntimeError) as error:
        raise EventcapError(f"Cannot read {path} as HDF5 features: {error}") from None
    groups = [name.rpartition("/")[0] for name in names]
    sizes = Counter(groups)
    places = {group: name for group, name in zip(groups, names, strict=True) if group and sizes[group] == 1}
    return _Source(str(path), places | {name: name for name in names}, lambda name: file[name][()])


def _read_checked(source: _Source, key: str, video_id: str) -> Features:
    where = f"The features of video {video_id} in {source.label}"
    try:
        rows = np.asarray(source.load(source.places[key]))
    except (OSError, ValueError, EOFError) as error:
        raise EventcapError(f"{where} cannot be read: {error}") from None
    if rows.dtype.kind not in "fiub":
        raise EventcapError(f"{where} are not real numbers, but {rows.dtype}.")
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.size == 0:
        raise EventcapError(f"{where} are empty: they have no rows or no width, shape {rows.shape}.")
    if rows.ndim != 2:
        raise EventcapError(f"{where} have shape {rows.shape}, where (rows, width) is expected.")
    source.width = source.width or rows.shape[1]
    if rows.shape[1] != source.width:
        raise EventcapError(f"{where} have width {rows.shape[1]}, and the videos before it {source.width}.")
    if not np.isfinite(rows).all():
        raise EventcapError(f"{where} hold NaN or infinite values. Extract them again.")
    if (largest := max(float(rows.max()), -float(rows.min()))) > _FLOAT16_MAX:
        raise EventcapError(f"{where} reach {largest:g}, past float16's {_FLOAT16_MAX:g}. Scale them down.")
    return rows
