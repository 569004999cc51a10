"""Feature files as the input of `caption`, which has no annotations to say what they hold."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Extraction
from eventcap.datasets.annotations import read_number
from eventcap.datasets.features import FeatureReader
from eventcap.datasets.frames import Features
from eventcap.inference.feature_file import read_contents

EXTENSIONS = (".h5", ".hdf5", ".npy")


class StoredFeatures:
    """An HDF5 file of videos, or a .npy file of one."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise EventcapError(f"The features {path} do not exist.")
        self.path = path
        self.extraction: Extraction | None = None
        self._durations: dict[str, object] = {path.stem: None}
        if path.suffix != ".npy":
            contents = read_contents(path)
            self.extraction = contents.extraction
            self._durations = {name: each.get("duration") for name, each in contents.videos.items()}
            names = [PurePosixPath(name) for name in contents.videos]
            # C3D's layout is <id>/c3d_features.
            grouped = len({name.name for name in names}) == 1 and all(len(name.parts) > 1 for name in names)
            if grouped and self.extraction is None:
                self._durations = {str(name.parent): self._durations[str(name)] for name in names}
        if not self._durations:
            raise EventcapError(f"{path} holds no features.")
        self.ids = list(self._durations)

    def read(self, known: Mapping[str, float]) -> Iterator[tuple[str, Features, float]]:
        """Each video's id, features and duration. `known` has the durations that the file lacks."""
        durations = {name: known.get(name) if own is None else own for name, own in self._durations.items()}
        if unknown := [name for name, duration in durations.items() if duration is None]:
            raise EventcapError(
                f"{self.path} does not say how long {name_some(unknown)} lasts. "
                "Pass --duration SECONDS, or annotations with --references."
            )
        with FeatureReader([self.path], self.ids) as reader:
            for video_id, stored in durations.items():
                what = f"The duration of video {video_id} in {self.path}"
                if (duration := read_number(str(stored), what)) <= 0:
                    raise EventcapError(f"{what} should be above 0, not {duration:g}.")
                yield video_id, reader.read(video_id), duration
