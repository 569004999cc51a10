"""The manifest: what a folder of shards holds, and where in the shards each video lies."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt

from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import read_json
from eventcap.core.settings import Settings
from eventcap.core.types import FeatureSpace

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 1


class Member(NamedTuple):
    """The content of one file inside a tar."""

    offset: NonNegativeInt
    size: NonNegativeInt
    crc32: int


class Entry(NamedTuple):
    """One video."""

    id: str
    events: NonNegativeInt
    captions: NonNegativeInt
    clip: bool
    annotations: Member
    features: Member


class Shard(Settings):
    # A bare file name, so that a manifest can point at no other folder, URL or command.
    name: Annotated[str, Field(pattern=r"^[\w-]+\.tar$")]
    size: NonNegativeInt
    sha256: str
    entries: list[Entry]


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    feature_space: FeatureSpace
    videos: int
    events: int
    captions: int
    references: list[str]  # the annotation files' names
    repairs: dict[str, int]
    skipped: list[str]  # videos left out for lack of features
    shards: list[Shard]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.exists():
        raise EventcapError(f"The shards {folder} do not exist. `eventcap prepare` makes them.")
    if not path.is_file():
        raise EventcapError(
            f"{folder} is not a folder of shards: it has no {MANIFEST_FILE}. `eventcap prepare` makes one."
        )
    content = read_json(path)
    check_format_version(content, FORMAT_VERSION, path)
    return Manifest.parse(content, path)
