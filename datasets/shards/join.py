"""Making one folder of shards from those that `prepare`'s parts wrote, and any that are there already.

No shard or index is rewritten. Only the table, the summary and the manifest are made anew.
"""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.files import file_checksum, json_bytes
from eventcap.core.outputs import new_folder, write_file
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.index import Entries
from eventcap.datasets.shards.manifest import (
    INDEX_FILE,
    MANIFEST_FILE,
    SUMMARY_FILE,
    TABLE_FILE,
    Manifest,
    Shard,
    leftovers,
    shard_files,
)
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import decode_features
from eventcap.datasets.shards.storage import LocalFolder, StoredFile
from eventcap.datasets.shards.summary import Summary, sampled_videos
from eventcap.datasets.shards.write import written_shards
from eventcap.datasets.text import CaptionCounts


def join_shards(
    parts: Sequence[Path], out: Path, earlier: Shards | None, references: int, skipped: list[str]
) -> Manifest:
    """Put the parts' shards in `out`: after `earlier`, which are there now, or else in place of any.

    `references` is the number of annotation files, and `skipped` lists the videos that lack features.
    """
    if earlier is None:
        with new_folder(out, shard_files) as folder:
            return _join(parts, folder, None, references, skipped)
    _clear_leftovers(out)
    try:
        return _join(parts, out, earlier, references, skipped)
    finally:
        _clear_leftovers(out)


def _clear_leftovers(folder: Path) -> None:
    for file in leftovers(folder):
        file.unlink()


def _join(
    parts: Sequence[Path], folder: Path, earlier: Shards | None, references: int, skipped: list[str]
) -> Manifest:
    """New files get names that no earlier manifest lists, and the new manifest is written last."""
    before = earlier.manifests[0] if earlier else None
    shards, indexes = (list(before.shards), list(before.indexes)) if before else ([], [])
    tables, counts = ([earlier.entries], earlier.counts) if earlier else ([], CaptionCounts())
    repairs, space = Counter(before.repairs if before else {}), before.feature_space if before else None
    first_new = len(shards)

    for part in parts:
        first = len(shards)
        for written, table in written_shards(part):
            space = space or written.feature_space
            if written.feature_space != space:
                raise EventcapError(
                    f"Video {table.id(0)} has features from {written.feature_space}, and the videos before "
                    f"it from {space}. Give every video features of one width."
                )
            name = f"shard-{len(shards):06d}.tar"
            _link(part / written.shard.name, folder / name)
            shards.append(written.shard.model_copy(update={"name": name, "index": len(indexes)}))
            tables.append(table)
            counts.add(written.summary.counts)
            repairs.update(written.repairs)
        if len(shards) > first:
            _link(part / INDEX_FILE, index := folder / _numbered(INDEX_FILE, first))
            indexes.append(
                StoredFile(name=index.name, size=index.stat().st_size, sha256=file_checksum(index))
            )

    assert space, "`prepare` refuses inputs that leave no video"
    entries = Entries.joined(tables)
    summary = Summary.of(counts, _sampled_features(folder, shards, entries))
    if before and (skipped := list(dict.fromkeys(before.skipped + skipped))):
        present = set(skipped).intersection(map(entries.id, range(len(entries))))
        skipped = [video_id for video_id in skipped if video_id not in present]
    manifest = Manifest(
        feature_space=space,
        videos=len(entries),
        events=int(entries.events.sum()),
        captions=int(entries.captions.sum()),
        references=max(references, before.references if before else 0),
        repairs=dict(sorted(repairs.items())),
        skipped=skipped,
        indexes=indexes,
        table=_store(folder / _numbered(TABLE_FILE, first_new), entries.to_bytes()),
        summary=_store(folder / _numbered(SUMMARY_FILE, first_new), json_bytes(summary.model_dump())),
        shards=shards,
    )
    write_file(folder / MANIFEST_FILE, json_bytes(manifest.model_dump(mode="json"), indent=1))
    return manifest


def _numbered(name: str, first_shard: int) -> str:
    """index.jsonl goes with the shards from 0 on, and index-000012.jsonl with those from 12 on."""
    return name.replace(".", f"-{first_shard:06d}.") if first_shard else name


def _link(file: Path, target: Path) -> None:
    """Give a part's file its final name too. It keeps the old one, so that a killed join can run again."""
    if target.exists():
        raise EventcapError(
            f"A new shard needs the name {target}, which eventcap did not write. Move that file away."
        )
    try:
        os.link(file, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(file, copy := target.with_name(f".{target.name}.partial"))
        copy.replace(target)


def _store(path: Path, content: bytes) -> StoredFile:
    write_file(path, content)
    return StoredFile(name=path.name, size=len(content), sha256=hashlib.sha256(content).hexdigest())


def _sampled_features(folder: Path, shards: list[Shard], entries: Entries) -> Iterator[Features]:
    following, end = iter(shards), 0
    for video in sampled_videos(len(entries)):
        while video >= end:
            shard = next(following)
            end += shard.videos
        offset, size, _ = entries[video].features
        yield decode_features(LocalFolder(folder).read(shard, offset, size))
