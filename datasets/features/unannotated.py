"""Feature files as the input of `caption`, which has no annotations to say what they hold."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Extraction
from eventcap.datasets.features.files import scan_hdf5
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.frames import Features

EXTENSIONS = (".h5", ".hdf5", ".npy")


class StoredFeatures:
    """An HDF5 file of videos, or a .npy file of one."""

    def __init__(self, path: Path) -> None:
        require_all_parts(path)
        if not path.exists():
            raise EventcapError(f"The features {path} do not exist.")
        self.path, self.ids = path, [path.stem]
        self.extraction: Extraction | None = None
        if path.suffix != ".npy":
            with ExitStack() as files:
                _, self.ids, origin = scan_hdf5(path, files)
            self.extraction = origin.extraction if origin else None
            groups = [name.rpartition("/")[0] for name in self.ids]
            if self.extraction is None and all(groups) and len(set(groups)) == len(groups):
                self.ids = groups  # as in C3D's <id>/c3d_features
        if not self.ids:
            raise EventcapError(f"{path} holds no features.")

    def read(self, ids: list[str], known: Mapping[str, float]) -> Iterator[tuple[str, Features, float]]:
        """These videos' ids, features and durations. `known` has the durations that the file lacks."""
        with FeatureReader([self.path], self.ids) as reader:
            durations = {name: reader.duration(name) or known.get(name, 0) for name in ids}
            if unknown := [name for name in ids if durations[name] <= 0]:
                raise EventcapError(
                    f"{self.path} does not say how long {name_some(unknown)} lasts. "
                    "Pass --duration SECONDS, or annotations with --references."
                )
            for video_id in ids:
                yield video_id, reader.read(video_id, Counter()), durations[video_id]
