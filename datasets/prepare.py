"""From annotation files and features to WebDataset shards."""

import hashlib
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from webdataset import TarWriter

from eventcap.core.console import say, track, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import json_bytes, new_folder
from eventcap.core.types import AnyPath, FeatureSpace, as_paths
from eventcap.datasets.annotations import read_annotations
from eventcap.datasets.features import FeatureReader
from eventcap.datasets.frames import Features
from eventcap.datasets.manifest import MANIFEST_FILE, Entry, Manifest, Member, Shard, read_manifest
from eventcap.datasets.repair import REPAIRS, repair
from eventcap.datasets.samples import Reference, encode_features, encode_references

_SHARD_BYTES = 256 * 2**20

_Sample = tuple[list[Reference], Features]


def prepare(
    annotations: AnyPath | Sequence[AnyPath],
    *,
    features: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    split: str | None = None,
    feature_space: str = "unnamed",
    skip_missing: bool = False,
    videos_per_shard: int = 1000,
) -> Path:
    """Write shards to the folder `out`, and return it. Earlier shards there are replaced at the end.

    Annotation files that describe the same videos become several references. Several feature paths
    are joined along the width.
    """
    files, feature_paths, out = as_paths(annotations), as_paths(features), Path(out)
    if not files or not feature_paths:
        raise EventcapError("Give at least one annotation file, and at least one path with --features.")
    if videos_per_shard < 1:
        raise EventcapError(f"--videos-per-shard must be at least 1, not {videos_per_shard}.")
    _check_replaceable(out)
    repairs: Counter[str] = Counter()
    videos = _read_references(files, split, repairs)

    with FeatureReader(feature_paths, videos) as reader:
        missing = reader.missing()
        _report_matching(missing, reader.respelled(), len(videos), skip_missing)
        kept = [video_id for video_id in videos if video_id not in missing]
        width = reader.read(kept[0]).shape[1]
        samples = ((videos[name], reader.read(name)) for name in track(kept, "prepare", len(kept)))
        with new_folder(out) as folder:
            shards = _write_shards(samples, folder, videos_per_shard)
            entries = [entry for shard in shards for entry in shard.entries]
            manifest = Manifest(
                feature_space=FeatureSpace(feature_space, width),
                videos=len(entries),
                events=sum(entry.events for entry in entries),
                captions=sum(entry.captions for entry in entries),
                references=[file.name for file in files],
                repairs={kind: repairs[kind] for kind in REPAIRS if repairs[kind]},
                skipped=list(missing),
                shards=shards,
            )
            (folder / MANIFEST_FILE).write_bytes(json_bytes(manifest.model_dump(mode="json")))

    say(
        f"Wrote {manifest.videos:,} videos, {manifest.events:,} events and {manifest.captions:,} captions "
        f"to {out}, with features from {manifest.feature_space}."
    )
    for kind, count in manifest.repairs.items():
        say(f"  {count:,} {REPAIRS[kind]}")
    return out


def _check_replaceable(out: Path) -> None:
    if not out.exists():
        return
    if out.is_dir():
        others = {file.name for file in out.iterdir()}
        if MANIFEST_FILE in others:
            others -= {MANIFEST_FILE, *(shard.name for shard in read_manifest(out).shards)}
        if not others:
            return
    raise EventcapError(f"{out} exists and holds more than shards. Give --out a new or empty folder.")


def _read_references(
    files: list[Path], split: str | None, repairs: Counter[str]
) -> dict[str, list[Reference]]:
    videos: dict[str, list[Reference]] = {}
    for number, path in enumerate(files):
        for original in read_annotations(path, split).values():
            try:
                repaired = repair(original, repairs)
            except EventcapError as error:
                raise EventcapError(f"{path}: {error}.") from None
            videos.setdefault(original.id, []).append(Reference(number, repaired, original))
    return videos


def _report_matching(missing: dict[str, str], respelled: dict[str, str], total: int, skip: bool) -> None:
    if missing:
        sources = name_some(sorted(set(missing.values())))
        fault = f"{len(missing):,} of {total:,} videos are missing from {sources}: {name_some(missing, 10)}."
        if len(missing) == total:
            raise EventcapError(f"{fault} Are these the features of these annotations?")
        if not skip:
            raise EventcapError(f"{fault} Add their features, or leave them out with --skip-missing.")
        warn(f"{fault} They are left out, and listed in the manifest.")
    if respelled:
        ours, theirs = next(iter(respelled.items()))
        say(
            f"Matched {len(respelled):,} ids that the features spell differently, such as {ours} to {theirs}."
        )


def _write_shards(samples: Iterator[_Sample], folder: Path, most_videos: int) -> list[Shard]:
    return [
        _write_shard(chain([first], samples), folder, number, most_videos)
        for number, first in enumerate(samples)
    ]


def _write_shard(samples: Iterator[_Sample], folder: Path, number: int, most_videos: int) -> Shard:
    """Take samples until the shard is full."""
    path = folder / f"shard-{number:06d}.tar"
    entries: list[Entry] = []
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:

        def write(name: str, content: bytes) -> Member:
            # Keys are numbers because WebDataset splits a key at its first dot. The id is in the JSON.
            writer.write({"__key__": f"{number:06d}-{len(entries):06d}", name: content})
            padding = -len(content) % tarfile.BLOCKSIZE
            return Member(writer.tarstream.offset - padding - len(content), len(content), zlib.crc32(content))

        for references, features in samples:
            events = [event for reference in references for event in reference.video.events]
            entries.append(
                Entry(
                    id=references[0].video.id,
                    events=len(events),
                    captions=sum(len(event.captions) for event in events),
                    clip=all(reference.video.clip for reference in references),
                    annotations=write("json", encode_references(references)),
                    features=write("npy", encode_features(features)),
                )
            )
            if len(entries) == most_videos or writer.tarstream.offset >= _SHARD_BYTES:
                break
    with path.open("rb") as written:
        sha256 = hashlib.file_digest(written, "sha256").hexdigest()
    return Shard(name=path.name, size=path.stat().st_size, sha256=sha256, entries=entries)
