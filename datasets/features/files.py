"""Finding each video's features: in HDF5 files, in NumPy's and PyTorch's files, and in folders of those."""

import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import parse_json
from eventcap.core.migrations import current_version, migrated
from eventcap.core.settings import Settings
from eventcap.core.types import Extraction
from eventcap.datasets.features.tars import NpyTars
from eventcap.datasets.ids import match_ids

MOST_VALUES = 250_000_000  # for one video: ten hours at two rows a second and width 3,072 are 221 million
HEADER = "eventcap"  # the HDF5 attribute that holds the `Origin` of a file that `extract` wrote

_TORCH_SUFFIXES = (".pt", ".pth")
_ARCHIVE_SUFFIXES = (".npz", *_TORCH_SUFFIXES)  # such a file holds one video, or many
_ARRAY_SUFFIXES = (".npy", *_ARCHIVE_SUFFIXES)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p")
# TSN and video_features name a file <id>_<stream>.npy. Streams are joined in this order.
_STREAMS = ("_resnet", "_bn", "_rgb", "_flow", "_clip", "_r21d", "_s3d", "_timm", "_vggish")
_CONVERT_PICKLE = (
    "Loading a pickle can run any code. If you trust it, load it in Python yourself, and save the arrays "
    "by their ids: numpy.savez('features.npz', **arrays)."
)
_ARRAY_NAMES = ("features", "feature", "feats", "feat")


class Origin(Settings):
    """The attribute `eventcap` of an HDF5 file that `extract` wrote."""

    format_version: int = current_version("features")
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


def open_sources(paths: Sequence[Path], video_ids: list[str], files: ExitStack) -> list[FeatureStream]:
    for path in paths:
        require_all_parts(path)
    if absent := [str(path) for path in paths if not path.exists()]:
        raise EventcapError(f"The features {name_some(absent)} do not exist.")
    if pickles := [path for path in paths if path.suffix in _PICKLE_SUFFIXES and not path.is_dir()]:
        raise EventcapError(f"{pickles[0]} is a pickle. {_CONVERT_PICKLE}")
    # Files that are named one by one, as a shell pattern gives them, are the videos of one stream.
    loose = [path for path in paths if path.suffix in _ARRAY_SUFFIXES and not path.is_dir()]
    if archives := [path for path in loose if path.suffix in _ARCHIVE_SUFFIXES]:
        with ExitStack() as opened:
            inside = _archive_source(archives[0], opened).places
        if match_ids(video_ids, inside) or (
            len(inside) > 1 and not _is_one_video(archives[0], inside, video_ids)
        ):
            loose = [path for path in loose if path.suffix not in _ARCHIVE_SUFFIXES]

    tars: dict[Path, list[Path]] = {}  # those in one folder are one stream
    for path in paths:
        if path.suffix == ".tar" and path.is_file():
            tars.setdefault(path.parent, []).append(path)

    sources, one_video = [], set(loose)
    for path in paths:
        if path.is_dir():
            sources += _file_sources(str(path), _files_in(path), video_ids)
        elif path.suffix == ".tar":
            sources += [_tar_source(tars.pop(path.parent))] if path.parent in tars else []
        elif path not in one_video:
            sources.append(
                (_archive_source if path.suffix in _ARCHIVE_SUFFIXES else _hdf5_source)(path, files)
            )
        elif path is loose[0]:
            if len({file.stem for file in loose}) < len(loose):
                raise EventcapError("Some feature files share a name. To join streams, name their folders.")
            label = str(path if len(loose) == 1 else path.parent)
            sources += _file_sources(label, {file.stem: file for file in loose}, video_ids)
    return sources


def _is_one_video(archive: Path, inside: Iterable[str], video_ids: list[str]) -> bool:
    return any(name in _ARRAY_NAMES for name in inside) or bool(match_ids(video_ids, [archive.stem]))


def _files_in(folder: Path) -> dict[str, Path]:
    """Each file by its id, which is its path in the folder."""
    everything = sorted(folder.rglob("*.*"))
    # PyTorch's files count only where NumPy's are absent, since a checkpoint may lie beside those.
    arrays = [file for file in everything if file.suffix in (".npy", ".npz")]
    found: dict[str, Path] = {}
    for file in arrays or [file for file in everything if file.suffix in _TORCH_SUFFIXES]:
        name = file.relative_to(folder).with_suffix("").as_posix()
        if found.setdefault(name, file) is not file:
            raise EventcapError(
                f"{folder} holds both {name}{found[name].suffix} and {name}{file.suffix}. Keep one of them."
            )
    if not found:
        if pickles := [file.name for file in everything if file.suffix in _PICKLE_SUFFIXES]:
            raise EventcapError(f"{folder} holds pickles, such as {pickles[0]}. {_CONVERT_PICKLE}")
        raise EventcapError(
            f"{folder} holds no .npy, .npz or .pt files. For HDF5, name the files themselves."
        )
    return found


def _file_sources(label: str, files: dict[str, Path], video_ids: list[str]) -> list[FeatureStream]:
    """One stream, or several where the files are named <id>_rgb.npy, <id>_flow.npy and the like."""
    streams = {
        suffix: {name.removesuffix(suffix): file for name, file in files.items() if name.endswith(suffix)}
        for suffix in _STREAMS
    }
    if match_ids(video_ids, files) or not any(streams.values()):
        return [FeatureStream(label, files, _load_file)]
    return [
        FeatureStream(f"{label}/*{suffix}.npy", places, _load_file)
        for suffix, places in streams.items()
        if places
    ]


def _tar_source(paths: list[Path]) -> FeatureStream:
    tars = NpyTars(paths)
    return FeatureStream(tars.label, tars.places, lambda place: _load_array(tars.open(place)), tars.duration)


def _archive_source(path: Path, files: ExitStack) -> FeatureStream:
    """One .npz or PyTorch file with an array for each video."""
    if path.suffix in _TORCH_SUFFIXES:
        return FeatureStream(str(path), _tensors_in(path), _from_tensor)
    try:
        archive = files.enter_context(zipfile.ZipFile(path))
    except (OSError, zipfile.BadZipFile) as error:
        raise EventcapError(f"Cannot read {path} as .npz features: {error}") from None
    return FeatureStream(str(path), _arrays_in(archive), partial(_load_member, archive))


def scan_hdf5(path: Path, files: ExitStack) -> tuple[h5py.File, list[str], Origin | None]:
    """Open an HDF5 file in `files`. Also gives its data sets' names, and its origin if `extract` wrote it."""
    try:
        file = files.enter_context(h5py.File(path, "r"))
        _fit_names_in_cache(file)
        names: list[str] = []
        file.visit_links(lambda name: names.append(name) if _is_dataset(file, name) else None)
    except (OSError, RuntimeError) as error:
        raise EventcapError(f"Cannot read {path} as HDF5 features: {error}") from None
    return file, names, read_origin(file.attrs[HEADER], path) if HEADER in file.attrs else None


def _hdf5_source(path: Path, files: ExitStack) -> FeatureStream:
    """A video is a data set, or a group that holds just one, like C3D's <id>/c3d_features."""
    file, names, origin = scan_hdf5(path, files)
    groups = [name.rpartition("/")[0] for name in names]
    sizes, root = Counter(groups), file.id
    places = {group: name for group, name in zip(groups, names, strict=True) if group and sizes[group] == 1}
    places.update(zip(names, names, strict=True))

    def load(name: str) -> Any:
        """Read a data set by h5py's low-level calls, which take a third of the time for a short video."""
        dataset = h5py.h5d.open(root, name.encode(errors="surrogateescape"))
        shape, dtype = dataset.shape, dataset.dtype
        _check_size(shape or (), dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, rows := np.empty((0,) if shape is None else shape, dtype))
        return rows

    return FeatureStream(
        str(path),
        places,
        load,
        duration=lambda name: file[name].attrs.get("duration"),
        origin=origin,
    )


def _fit_names_in_cache(file: h5py.File) -> None:
    """Limit HDF5's cache to little more than the file's names need.

    By default a group keeps all its names in one block, which passes the usual limit of 32 MB at about a
    million videos, and would then be read again for each of them. Any spare room fills with the data sets'
    headers, which take many times their size in memory.
    """
    config = file.id.get_mdc_config()
    needed = h5py.h5o.get_info(file.id).meta_size.obj.heap_size + 4 * 2**20
    config.max_size = min(needed, 128 * 2**20)  # HDF5 allows no more
    file.id.set_mdc_config(config)


def _is_dataset(file: h5py.File, name: str) -> bool:
    """Whether `name` is a data set. h5py's low-level call tells that six times as fast."""
    try:
        return isinstance(h5py.h5o.open(file.id, name.encode(errors="surrogateescape")), h5py.h5d.DatasetID)
    except KeyError:  # a link that leads nowhere
        return False


def read_origin(attribute: object, path: Path) -> Origin:
    where = f"The attribute 'eventcap' of {path}"
    text = attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)
    return Origin.parse(migrated("features", parse_json(text, where), path), where)


def _load_file(path: Path) -> Any:
    if path.suffix == ".npy":
        with path.open("rb") as stream:
            return _load_array(stream)
    with ExitStack() as files:
        archive = _archive_source(path, files)
        arrays = archive.places
        names = list(arrays) if len(arrays) == 1 else [name for name in arrays if name in _ARRAY_NAMES]
        if len(names) != 1:
            raise ValueError(
                f"{path.name} holds {name_some(arrays) or 'nothing'}. Name one array 'features'."
            )
        return archive.load(arrays[names[0]])


def _tensors_in(path: Path) -> dict[str, Any]:
    """The tensors of a PyTorch file, by name. `weights_only` keeps the file from running any code."""
    import torch  # slow to import, and seldom needed here

    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # PyTorch raises whatever its unpickler meets
        raise EventcapError(
            f"{path} is damaged, or is a pickle of more than tensors. {_CONVERT_PICKLE}"
        ) from None
    named = content if isinstance(content, dict) else {"features": content}
    return {str(name): tensor for name, tensor in named.items() if isinstance(tensor, torch.Tensor)}


def _from_tensor(tensor: Any) -> Any:
    _check_size(tuple(tensor.shape), np.dtype(complex if tensor.is_complex() else float))
    return tensor.detach().to_dense().float().numpy()


def _arrays_in(archive: zipfile.ZipFile) -> dict[str, str]:
    return {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}


def _load_member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as stream:
        return _load_array(stream)


def _load_array(stream: IO[bytes]) -> Any:
    """Load a .npy array. Its header is checked first, since a small file can claim any size."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    _check_size(shape, dtype)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "fiub":
        raise ValueError(
            f"they are not real numbers, but {dtype}. {_CONVERT_PICKLE * dtype.hasobject}".strip()
        )
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(f"their shape {shape} is past the limit of {MOST_VALUES:,} values a video.")
