"""Writing samples to WebDataset tars, and their lines to the index, as they come."""

import hashlib
import zlib
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

from webdataset import TarWriter

from eventcap.core.files import json_bytes
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.index import Extent, index_line
from eventcap.datasets.shards.manifest import INDEX_FILE, Shard
from eventcap.datasets.shards.samples import Reference, encode_features, encode_references
from eventcap.datasets.shards.storage import StoredFile

_SHARD_BYTES = 256 * 2**20

Sample = tuple[list[Reference], Features]


def write_shards(samples: Iterator[Sample], folder: Path, most_videos: int) -> tuple[StoredFile, list[Shard]]:
    """Returns the index and the shards, as the manifest lists them."""
    with (folder / INDEX_FILE).open("w+b") as index:
        shards = [
            _write_shard(chain([first], samples), folder, number, most_videos, index)
            for number, first in enumerate(samples)
        ]
        index.seek(0)
        sha256 = hashlib.file_digest(index, "sha256").hexdigest()
        return StoredFile(name=INDEX_FILE, size=index.tell(), sha256=sha256), shards


def _write_shard(
    samples: Iterator[Sample], folder: Path, number: int, most_videos: int, index: BinaryIO
) -> Shard:
    """Take samples until the shard is full."""
    path = folder / f"shard-{number:06d}.tar"
    starts: list[int] = []
    annotations = []
    filled = 0  # by features alone, so that the order of training cannot depend on timestamps
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for references, features in samples:
            # Keys are numbers because WebDataset splits a key at its first dot. The id is in the JSON.
            key = f"{number:06d}-{len(starts):06d}"
            starts.append(writer.tarstream.offset)
            annotations.append(encode_references(references))
            stored = encode_features(features)
            filled += len(stored)
            writer.write({"__key__": key, "npy": stored})
            writer.write({"__key__": key, "json": json_bytes(annotations[-1])})
            if len(starts) == most_videos or filled >= _SHARD_BYTES:
                break

    # Checksums cover headers, padding and the end of the tar too, so that no byte of it goes unchecked.
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as written:
        for video, (start, end) in zip(annotations, pairwise([*starts, size]), strict=True):
            sample = written.read(end - start)
            digest.update(sample)
            index.write(index_line(video, Extent(start, end - start, zlib.crc32(sample))))
    return Shard(name=path.name, size=size, sha256=digest.hexdigest(), videos=len(starts))
