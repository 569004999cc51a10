"""Finding each video's features: in HDF5 files, .npz archives, and folders of .npy or .npz files."""

import math
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from eventcap.core.errors import EventcapError, check_format_version, name_some
from eventcap.core.files import parse_json
from eventcap.core.settings import Settings
from eventcap.core.types import Extraction
from eventcap.datasets.ids import match_ids

MOST_VALUES = 250_000_000  # a video: ten hours at two rows a second and width 3,072 are 221 million
FORMAT_VERSION = 1  # of what `extract` says about its file
HEADER = "eventcap"  # the attribute in which it says that

_NUMPY_SUFFIXES = (".npy", ".npz")
_TSN_STREAMS = ("_resnet", "_bn")
_ARRAY_NAMES = ("features", "feature", "feats", "feat")


class Origin(Settings):
    """The attribute `eventcap` of an HDF5 file that `extract` wrote."""

    format_version: int
    feature_space: str
    extraction: Extraction


@dataclass
class FeatureStream:
    """One stream of features: where each id's array is kept, and how to load it."""

    label: str
    places: dict[str, Any]
    load: Callable[[Any], Any]
    duration: Callable[[Any], object] = lambda place: None
    origin: Origin | None = None
    width: int | None = None  # set by the first video read


def open_sources(paths: Sequence[Path], video_ids: list[str], files: ExitStack) -> list[FeatureStream]:
    if absent := [str(path) for path in paths if not path.exists()]:
        raise EventcapError(f"The features {name_some(absent)} do not exist.")
    # Files named one by one, as a shell pattern gives them, are videos of one source.
    loose = [path for path in paths if path.suffix in _NUMPY_SUFFIXES and not path.is_dir()]
    archives = [path for path in loose if path.suffix == ".npz"]
    if archives and match_ids(video_ids, _archive_source(archives[0], files).places):
        loose = [path for path in loose if path.suffix != ".npz"]

    sources, one_video = [], set(loose)
    for path in paths:
        if path.is_dir():
            sources += _file_sources(str(path), _files_in(path, video_ids), video_ids)
        elif path not in one_video:
            sources.append((_archive_source if path.suffix == ".npz" else _hdf5_source)(path, files))
        elif path is loose[0]:
            if len({file.stem for file in loose}) < len(loose):
                raise EventcapError("Some feature files share a name. To join streams, name their folders.")
            label = str(path if len(loose) == 1 else path.parent)
            sources += _file_sources(label, {file.stem: file for file in loose}, video_ids)
    return sources


def _files_in(folder: Path, video_ids: list[str]) -> dict[str, Path]:
    """A file goes by its path in the folder, and from a subfolder also by its own name if that is unique."""
    found: dict[str, Path] = {}
    for file in sorted(file for file in folder.rglob("*.np[yz]")):
        name = file.relative_to(folder).with_suffix("").as_posix()
        if found.setdefault(name, file) is not file:
            raise EventcapError(f"{folder} holds both {name}.npy and {name}.npz. Keep one of them.")
    if not found:
        raise EventcapError(f"{folder} holds no .npy or .npz files. For HDF5, name the file itself.")
    taken = set(match_ids(video_ids, found).values())
    names = Counter(file.stem for file in found.values())
    return {
        file.stem if name not in taken and names[file.stem] == 1 else name: file
        for name, file in found.items()
    }


def _file_sources(label: str, files: dict[str, Path], video_ids: list[str]) -> list[FeatureStream]:
    """TSN keeps two streams in one folder, as <id>_resnet.npy and <id>_bn.npy."""
    streams = {
        suffix: {name.removesuffix(suffix): file for name, file in files.items() if name.endswith(suffix)}
        for suffix in _TSN_STREAMS
    }
    if match_ids(video_ids, files) or not any(streams.values()):
        return [FeatureStream(label, files, _load_file)]
    return [
        FeatureStream(f"{label}/*{suffix}.npy", places, _load_file)
        for suffix, places in streams.items()
        if places
    ]


def _archive_source(path: Path, files: ExitStack) -> FeatureStream:
    """One .npz with an array for each video."""
    try:
        archive = files.enter_context(zipfile.ZipFile(path))
    except (OSError, zipfile.BadZipFile) as error:
        raise EventcapError(f"Cannot read {path} as .npz features: {error}") from None
    return FeatureStream(str(path), _arrays_in(archive), partial(_load_member, archive))


def scan_hdf5(path: Path, files: ExitStack) -> tuple[h5py.File, list[str], Origin | None]:
    """Open an HDF5 file in `files`. Also gives its data sets' names, and its origin if `extract` wrote it."""
    try:
        file = files.enter_context(h5py.File(path, "r"))
        names: list[str] = []
        file.visit_links(lambda name: names.append(name) if _is_dataset(file, name) else None)
    except (OSError, RuntimeError) as error:
        raise EventcapError(f"Cannot read {path} as HDF5 features: {error}") from None
    return file, names, _read_origin(file.attrs[HEADER], path) if HEADER in file.attrs else None


def _hdf5_source(path: Path, files: ExitStack) -> FeatureStream:
    """A video is a data set, or a group that holds just one, like C3D's <id>/c3d_features."""
    file, names, origin = scan_hdf5(path, files)
    groups = [name.rpartition("/")[0] for name in names]
    sizes = Counter(groups)
    places = {group: name for group, name in zip(groups, names, strict=True) if group and sizes[group] == 1}

    def load(name: str) -> Any:
        dataset = file[name]
        _check_size(dataset.shape or (), dataset.dtype)
        return dataset[()]

    return FeatureStream(
        str(path),
        places | {name: name for name in names},
        load,
        duration=lambda name: file[name].attrs.get("duration"),
        origin=origin,
    )


def _is_dataset(file: h5py.File, name: str) -> bool:
    """By h5py's low-level call, which is six times as fast."""
    try:
        return isinstance(h5py.h5o.open(file.id, name.encode(errors="surrogateescape")), h5py.h5d.DatasetID)
    except KeyError:  # a link that leads nowhere
        return False


def _read_origin(attribute: object, path: Path) -> Origin:
    where = f"The attribute 'eventcap' of {path}"
    text = attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)
    content = parse_json(text, where)
    check_format_version(content, FORMAT_VERSION, path)
    return Origin.parse(content, where)


def _load_file(path: Path) -> Any:
    if path.suffix == ".npy":
        with path.open("rb") as stream:
            return _load_array(stream)
    with zipfile.ZipFile(path) as archive:
        arrays = _arrays_in(archive)
        names = list(arrays) if len(arrays) == 1 else [name for name in arrays if name in _ARRAY_NAMES]
        if len(names) != 1:
            raise ValueError(
                f"{path.name} holds {name_some(arrays) or 'nothing'}. Name one array 'features'."
            )
        return _load_member(archive, arrays[names[0]])


def _arrays_in(archive: zipfile.ZipFile) -> dict[str, str]:
    return {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}


def _load_member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as stream:
        return _load_array(stream)


def _load_array(stream: IO[bytes]) -> Any:
    """The header is read first, since a small file can claim any size."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    _check_size(shape, dtype)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "fiub":
        raise ValueError(f"they are not real numbers, but {dtype}.")
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(f"their shape {shape} is past the limit of {MOST_VALUES:,} values a video.")
