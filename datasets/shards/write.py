"""Writing one part's samples to WebDataset tars as they come. `join` makes a folder of shards from the parts.

Each finished shard is noted in the part's journal, so a part that is killed loses only its unfinished shard.
"""

import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from webdataset import TarWriter

from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.files import json_bytes
from eventcap.core.migrations import current_version, migrated
from eventcap.core.settings import Settings
from eventcap.core.types import FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.index import Entries, Extent, describe
from eventcap.datasets.shards.manifest import INDEX_FILE, Shard
from eventcap.datasets.shards.samples import (
    Footage,
    Reference,
    encode_features,
    encode_references,
)
from eventcap.datasets.shards.summary import Summary
from eventcap.datasets.text import CaptionCounts

_SHARD_BYTES = 256 * 2**20


class Sample(NamedTuple):
    references: list[Reference]
    features: Features
    feature_space: FeatureSpace
    repairs: Counter[str]
    footage: Footage | None


class WrittenShard(Settings):
    """A shard's record in the journal. The attachment is its videos' part of the table."""

    format_version: int = current_version("shard record")
    shard: Shard
    index_size: int  # the bytes of the part's index, up to and including this shard's lines
    feature_space: FeatureSpace
    repairs: dict[str, int]
    summary: Summary


def written_shards(folder: Path) -> Iterator[tuple[WrittenShard, Entries]]:
    for record, table in read_journal(folder):
        written = WrittenShard.parse(migrated("shard record", record, folder), folder)
        yield written, Entries.from_bytes(table, written.shard.videos)


class ShardWriter:
    """Adds shards to those that are in a part's folder already, which hold `videos_done` videos."""

    def __init__(self, folder: Path, most_videos: int) -> None:
        self._folder, self._most_videos = folder, most_videos
        self.videos_done = self._index_size = 0
        for written, _ in islice(written_shards(folder), Journal(folder).records):  # its whole records
            self.videos_done, self._index_size = self.videos_done + written.shard.videos, written.index_size

    def write(self, samples: Iterator[Sample], first_key: int, key_step: int) -> None:
        """Shard n's keys begin with `first_key + n * key_step`, which keeps them apart from other parts'."""
        with Journal(self._folder) as journal, (self._folder / INDEX_FILE).open("ab") as index:
            index.truncate(self._index_size)
            for number, first in zip(count(journal.records), samples):
                path = self._folder / f"shard-{number:06d}.tar"
                try:
                    key = first_key + number * key_step
                    written, entries = self._write_shard(chain([first], samples), path, key, index)
                except BaseException:
                    path.unlink(missing_ok=True)
                    raise
                journal.append(written.model_dump(mode="json"), entries.to_bytes())

    def _write_shard(
        self, samples: Iterator[Sample], path: Path, key: int, index: BinaryIO
    ) -> tuple[WrittenShard, Entries]:
        """Take samples until the shard is full."""
        starts: list[int] = []
        annotations: list[dict[str, Any]] = []
        repairs: Counter[str] = Counter()
        filled = 0  # labels do not count, so that other labels give the same shards and order of training
        with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
            for sample in samples:
                # Keys are numbers because WebDataset splits a key at its first dot. The id is in the JSON.
                name = f"{key:06d}-{len(starts):06d}"
                starts.append(writer.tarstream.offset)
                annotations.append(encode_references(sample.references))
                stored = encode_features(sample.features)
                filled += len(stored)
                repairs.update(sample.repairs)
                writer.write({"__key__": name, "npy": stored})
                writer.write({"__key__": name, "json": json_bytes(annotations[-1])})
                if files := sample.footage and sample.footage.files():
                    writer.write({"__key__": name, **files})
                    filled += sum(map(len, files.values()))
                if len(starts) == self._most_videos or filled >= _SHARD_BYTES:
                    break

        # Checksums cover headers, padding and the end of the tar too, so that no byte of it goes unchecked.
        size, digest, entries = path.stat().st_size, hashlib.sha256(), []
        with path.open("rb+") as tar:
            for video, (start, end) in zip(annotations, pairwise([*starts, size]), strict=True):
                digest.update(content := tar.read(end - start))
                extent = Extent(start, end - start, zlib.crc32(content))
                line = json_bytes(video | extent._asdict())
                entries.append(describe(video, extent, line, self._index_size))
                self._index_size += index.write(line)
            index.flush()
            for each in (tar, index):  # the journal must never get ahead of the files that it describes
                os.fsync(each.fileno())

        events = (event for video in annotations for each in video["references"] for event in each["events"])
        written = WrittenShard(
            shard=Shard(name=path.name, size=size, sha256=digest.hexdigest(), videos=len(starts)),
            index_size=self._index_size,
            feature_space=sample.feature_space,
            repairs=+repairs,
            summary=Summary.of(CaptionCounts.of(text for event in events for text in event["captions"])),
        )
        return written, Entries.of(entries)
