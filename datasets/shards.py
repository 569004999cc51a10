"""The one way to read shards: any video by its number, checked against the manifest."""

import hashlib
import struct
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, AnyPath, FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.datasets.index import Entries, Extent
from eventcap.datasets.locations import open_folder
from eventcap.datasets.manifest import MANIFEST_FILE, Manifest, read_manifest
from eventcap.datasets.samples import Reference, decode_features, decode_references
from eventcap.datasets.storage import DamagedFile, Folder, StoredFile


class _Place(NamedTuple):
    folder: Folder
    index_file: StoredFile
    shard: StoredFile


class Shards:
    """The videos of one or more shard folders, on disk or at a URL, numbered from 0.

    Only the bytes asked for are read.
    """

    def __init__(self, locations: Sequence[AnyPath]) -> None:
        folders = [open_folder(location) for location in locations]
        self.label = ", ".join(folder.label for folder in folders)
        self.manifests = [read_manifest(folder) for folder in folders]
        self.feature_space: FeatureSpace = self.manifests[0].feature_space
        self.entries = Entries()
        self.shard_of: list[int] = []  # for each video
        self._places: list[_Place] = []  # for each shard

        for folder, manifest in zip(folders, self.manifests, strict=True):
            if manifest.feature_space != self.feature_space:
                raise EventcapError(
                    f"{folder.label} holds features from {manifest.feature_space}, and {folders[0].label} "
                    f"from {self.feature_space}. Shards used together need the same features."
                )
            with ThreadPoolExecutor(8) as pool:  # over a network, each is a round trip
                list(pool.map(folder.check_size, manifest.files))
            self._read_index(folder, manifest)
            for shard in manifest.shards:
                self.shard_of += [len(self._places)] * shard.videos
                self._places.append(_Place(folder, manifest.index, shard))
        digests = "".join(place.shard.sha256 for place in self._places)
        self.checksum = hashlib.sha256(digests.encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def has_timed_events(self) -> bool:
        return any(entry.events and not entry.clip for entry in self.entries)

    @property
    def unknown_durations(self) -> int:
        """How many videos count their time from 0 to 1, for lack of a duration."""
        return sum(manifest.repairs.get("durations_unknown", 0) for manifest in self.manifests)

    def features(self, index: int) -> Features:
        (folder, _, shard), extent = self._places[self.shard_of[index]], self.entries[index].features
        sample = folder.read(shard, extent.offset, extent.size)
        self._check(index, sample, extent, folder.where(shard.name))
        return decode_features(memoryview(sample)[tarfile.BLOCKSIZE :])

    def references(self, index: int) -> list[Reference]:
        (folder, file, _), extent = self._places[self.shard_of[index]], self.entries[index].annotations
        with folder.open(file) as lines:
            lines.seek(extent.offset)
            line = lines.read(extent.size)
        self._check(index, line, extent, folder.where(file.name))
        return decode_references(line)

    def captions(self) -> Iterator[str]:
        for index in range(len(self)):
            for reference in self.references(index):
                for event in reference.video.events:
                    yield from event.captions

    def annotations(self) -> list[Annotations]:
        """The annotation files that the shards were prepared from, unrepaired."""
        files: dict[int, Annotations] = {}
        for index in range(len(self)):
            for reference in self.references(index):
                files.setdefault(reference.file, {})[reference.original.id] = reference.original
        return [files[number] for number in sorted(files)]

    def _read_index(self, folder: Folder, manifest: Manifest) -> None:
        earlier, offset = len(self.entries), 0
        with folder.open(manifest.index) as lines:
            folder.check_digest(manifest.index, hashlib.file_digest(lines, "sha256").hexdigest())  # type: ignore[call-overload]
            lines.seek(0)
            for line in lines:
                try:
                    self.entries.add(line, offset)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error):
                    raise DamagedFile(
                        folder.where(manifest.index.name), f"malformed at byte {offset:,}"
                    ) from None
                offset += len(line)
        if (
            not len(self.entries) - earlier
            == manifest.videos
            == sum(shard.videos for shard in manifest.shards)
        ):
            raise EventcapError(
                f"{folder.where(MANIFEST_FILE)} is altered: its counts of videos are not the index's. "
                "Copy or prepare the shards again."
            )

    def _check(self, index: int, content: bytes, extent: Extent, where: str) -> None:
        if zlib.crc32(content) != extent.crc32:
            raise DamagedFile(where, f"damaged: video {self.entries[index].id} fails its checksum")
