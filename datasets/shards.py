"""The one way to read shards: any video by its number, checked against the manifest."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.types import Annotations, FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.datasets.manifest import Entry, Member, read_manifest
from eventcap.datasets.samples import Reference, decode_features, decode_references


class Shards:
    """The videos of one or more shard folders, numbered from 0. Only the bytes asked for are read."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.label = ", ".join(map(str, folders))
        manifests = [read_manifest(folder) for folder in folders]
        self.feature_space: FeatureSpace = manifests[0].feature_space
        self.entries: list[Entry] = []
        self.shard_of: list[int] = []  # for each video
        self._paths: list[Path] = []
        self._reference_count = max(len(manifest.references) for manifest in manifests)

        digest = hashlib.sha256()
        for folder, manifest in zip(folders, manifests, strict=True):
            if manifest.feature_space != self.feature_space:
                raise EventcapError(
                    f"{folder} holds features from {manifest.feature_space}, and {folders[0]} from "
                    f"{self.feature_space}. Shards used together need the same features."
                )
            for shard in manifest.shards:
                _check_size(folder / shard.name, shard.size)
                self.entries += shard.entries
                self.shard_of += [len(self._paths)] * len(shard.entries)
                self._paths.append(folder / shard.name)
                digest.update(shard.sha256.encode())
        self.checksum = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def has_timed_events(self) -> bool:
        return any(entry.events and not entry.clip for entry in self.entries)

    def features(self, index: int) -> Features:
        return decode_features(self._read(index, self.entries[index].features))

    def references(self, index: int) -> list[Reference]:
        return decode_references(self._read(index, self.entries[index].annotations))

    def captions(self) -> Iterator[str]:
        for index in range(len(self)):
            for reference in self.references(index):
                for event in reference.video.events:
                    yield from event.captions

    def annotations(self) -> list[Annotations]:
        """The annotation files that the shards were prepared from, unrepaired."""
        files: list[Annotations] = [{} for _ in range(self._reference_count)]
        for index in range(len(self)):
            for reference in self.references(index):
                files[reference.file][reference.original.id] = reference.original
        return [file for file in files if file]

    def require_captions(self) -> None:
        if not any(entry.captions for entry in self.entries):
            raise EventcapError(
                f"{self.label} has no captions to train on. Prepare it from annotated videos."
            )

    def require_features(self, expected: FeatureSpace, user: str, any_name: bool = False) -> None:
        """Refuse features other than those that `user`, a model or other shards, has."""
        mismatch = f"{self.label} holds features from {self.feature_space}, but {user} has {expected}."
        if self.feature_space.width != expected.width:
            raise EventcapError(f"{mismatch} Prepare the shards from the same extractor's features.")
        if self.feature_space.name != expected.name and not any_name:
            raise EventcapError(f"{mismatch} If the extractor is the same, pass --ignore-feature-space.")

    def _read(self, index: int, member: Member) -> bytes:
        path = self._paths[self.shard_of[index]]
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(member.offset)
                content = file.read(member.size)
        except OSError as error:
            raise EventcapError(f"Cannot read the shard {path}: {error.strerror}.") from None
        if zlib.crc32(content) != member.crc32:
            raise EventcapError(
                f"The shard {path} is damaged: video {self.entries[index].id} fails its checksum. "
                "Copy or prepare it again."
            )
        return content


def _check_size(path: Path, expected: int) -> None:
    if not path.is_file():
        raise EventcapError(f"The shard {path} is missing. Copy or prepare it again.")
    if (size := path.stat().st_size) != expected:
        raise EventcapError(
            f"The shard {path} is truncated or altered: it has {size:,} bytes, not {expected:,}. "
            "Copy or prepare it again."
        )
