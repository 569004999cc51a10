"""The manifest: what a folder of shards holds, and the size and checksum of each of its files."""

import io
import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from eventcap.core.errors import EventcapError
from eventcap.core.files import parse_json
from eventcap.core.migrations import current_version, migrated
from eventcap.core.settings import Settings
from eventcap.core.types import FeatureSpace
from eventcap.datasets.shards.storage import Folder, LocalFolder, StoredFile

MANIFEST_FILE = "manifest.json"
INDEX_FILE = "index.jsonl"
TABLE_FILE = "table.bin"
SUMMARY_FILE = "summary.json"

_MOST_BYTES = 10**8
# The name of each kind of file that `prepare` writes, then a line break and the file's first bytes.
_OWN_FILE = re.compile(
    rb"""shard-\d{6,}\.tar \n \d{6,}-000000\.npy\0
    | index(-\d{6,})?\.jsonl \n \{"id":
    | summary(-\d{6,})?\.json \n \{"captions":
    | table(-\d{6,})?\.bin \n""",
    re.VERBOSE,
)


class Shard(StoredFile):
    videos: PositiveInt
    index: NonNegativeInt = 0  # which of the manifest's indexes has the annotations of its videos


class Manifest(Settings):
    format_version: int = current_version("shards")  # as it is stored, for `inspect`
    feature_space: FeatureSpace
    videos: NonNegativeInt
    events: NonNegativeInt
    captions: NonNegativeInt
    references: PositiveInt  # how many annotation files
    repairs: dict[str, int]
    skipped: list[str]  # videos left out for lack of features
    indexes: list[StoredFile]  # one for each part, and for each --append
    # The table and the summary only save time. Without them, a reader goes through the indexes.
    table: StoredFile | None = None
    summary: StoredFile | None = None
    shards: Annotated[list[Shard], Field(min_length=1)]

    @property
    def files(self) -> list[StoredFile]:
        return [*self.indexes, *filter(None, (self.table, self.summary)), *self.shards]


def read_manifest(folder: Folder) -> Manifest:
    where, received = folder.where(MANIFEST_FILE), io.BytesIO()

    def receive(chunk: bytes) -> None:
        if received.tell() + len(chunk) > _MOST_BYTES:
            raise EventcapError(f"{where} is over {_MOST_BYTES // 10**6} MB, too large for a manifest.")
        received.write(chunk)

    if not folder.has(MANIFEST_FILE):
        raise EventcapError(
            f"{folder.label} is not a folder of shards: it has no {MANIFEST_FILE}. "
            "`eventcap prepare` makes one."
        )
    folder.stream(MANIFEST_FILE, receive)
    content = parse_json(received.getvalue().decode(errors="replace"), where)
    manifest = Manifest.parse(migrated("shards", content, where), where)
    return manifest.model_copy(update={"format_version": content["format_version"]})


def shard_files(folder: Path) -> list[Path]:
    """The files that `prepare` wrote in a folder: none, unless it has a readable manifest."""
    listed = _listed_files(folder)
    return [*listed, *leftovers(folder)] if listed else []


def leftovers(folder: Path) -> list[Path]:
    """The files of `prepare` that the manifest does not list: an append replaced them, or was killed."""
    listed = _listed_files(folder)
    return list(filter(_is_own, set(folder.iterdir()) - listed)) if listed else []


def _listed_files(folder: Path) -> set[Path]:
    try:
        manifest = read_manifest(LocalFolder(folder))
    except EventcapError:
        return set()
    return {folder / name for name in (MANIFEST_FILE, *(file.name for file in manifest.files))}


def _is_own(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(_OWN_FILE.match(os.fsencode(path.name) + b"\n" + file.read(100)))
