"""The one way to read shards: any video by its number, checked against the manifest."""

import hashlib
import struct
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, AnyPath, FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.index import Entries, Extent
from eventcap.datasets.shards.locations import open_folder
from eventcap.datasets.shards.manifest import MANIFEST_FILE, Manifest, read_manifest
from eventcap.datasets.shards.samples import BYTES_A_VALUE, Reference, decode_features, decode_references
from eventcap.datasets.shards.storage import DamagedFile, Folder, LocalFolder, StoredFile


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
            first = len(self.entries)
            self._read_index(folder, manifest)
            self._check_against_index(folder, manifest, first)
            for shard in manifest.shards:
                self.shard_of += [len(self._places)] * shard.videos
                self._places.append(_Place(folder, manifest.index, shard))
            # Reading a video checks the width. At a URL that may fetch a whole shard, so there it waits.
            if isinstance(folder, LocalFolder):
                with suppress(DamagedFile):  # a damaged video stops only the work that needs it
                    self.features(first)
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
        features = decode_features(memoryview(sample)[tarfile.BLOCKSIZE :])
        if features.shape[1] != self.feature_space.width:
            raise _altered(
                folder,
                f"it gives a width of {self.feature_space.width}, and the features have {features.shape[1]}",
            )
        return features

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

    def verify_manifest(self) -> None:
        """Check the facts of a single folder's manifest that take a pass over the content."""
        [manifest], folder = self.manifests, self._places[0].folder
        files, repairs = set[int](), Counter[str]()
        for index, entry in enumerate(self.entries):
            if entry.features.offset == 0:
                self.features(index)  # a shard's first video shows its width, and that it is the right shard
            repairs["videos_untimed"] += entry.untimed
            for reference in self.references(index):
                files.add(reference.file)
                for event in reference.original.events:
                    repairs["events_past_end"] += event.end > reference.original.duration
                    repairs["events_before_start"] += event.start < 0
        counts = {kind: (manifest.repairs.get(kind, 0), count) for kind, count in repairs.items()}
        # An annotation file leaves no trace in the index if all of its videos were skipped.
        references = max(max(files, default=0) + 1, manifest.references if manifest.skipped else 0)
        _require_counts(folder, counts | {"references": (manifest.references, references)})

    def _read_index(self, folder: Folder, manifest: Manifest) -> None:
        offset = 0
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

    def _check_against_index(self, folder: Folder, manifest: Manifest, first: int) -> None:
        """The manifest has no checksum, so the index has to bear it out. `first` is its first video."""
        videos = range(first, len(self.entries))
        if not len(videos) == manifest.videos == sum(shard.videos for shard in manifest.shards):
            raise _altered(folder, "its counts of videos are not the index's")
        events = captions = 0
        skipped, width = set(manifest.skipped), manifest.feature_space.width
        for entry in map(self.entries.__getitem__, videos):
            events, captions = events + entry.events, captions + entry.captions
            if entry.id in skipped:
                raise _altered(folder, f"it lists video {entry.id} as skipped, and the index has it")
            if not 0 < width * BYTES_A_VALUE <= entry.features.size:
                raise _altered(folder, f"its width of {width} cannot be that of video {entry.id}")
        _require_counts(
            folder, {"events": (manifest.events, events), "captions": (manifest.captions, captions)}
        )
        if not 0 <= manifest.repairs.get("durations_unknown", 0) <= manifest.videos:
            raise _altered(folder, "its count of unknown durations does not fit its count of videos")
        for shard in manifest.shards:
            first += shard.videos
            last = self.entries[first - 1].features
            if last.offset + last.size != shard.size:
                raise _altered(folder, f"the videos that it gives {shard.name} do not end with that file")

    def _check(self, index: int, content: bytes, extent: Extent, where: str) -> None:
        if zlib.crc32(content) != extent.crc32:
            raise DamagedFile(where, f"damaged: video {self.entries[index].id} fails its checksum")


def _require_counts(folder: Folder, counts: dict[str, tuple[int, int]]) -> None:
    """`counts` holds what the manifest states and what was found, by name."""
    for name, (stated, found) in counts.items():
        if stated != found:
            raise _altered(folder, f"it counts {stated:,} {name}, and the index has {found:,}")


def _altered(folder: Folder, fault: str) -> EventcapError:
    return EventcapError(
        f"{folder.where(MANIFEST_FILE)} is altered: {fault}. Copy or prepare the shards again."
    )
