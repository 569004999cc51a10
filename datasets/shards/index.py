"""The index: a line of JSON for each video, with its annotations and its place in its shard.

It repeats the shards' annotations, so that a pass over them all is one read, also over a network.
"""

import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

from eventcap.core.files import json_bytes


class Extent(NamedTuple):
    """A run of bytes in a file."""

    offset: int
    size: int
    crc32: int


class Entry(NamedTuple):
    """One video."""

    id: str
    events: int
    captions: int
    clip: bool
    untimed: bool
    annotations: Extent  # its line of the index
    features: Extent  # its whole sample in its shard, which begins with them


def index_line(annotations: dict[str, Any], sample: Extent) -> bytes:
    return json_bytes(annotations | sample._asdict())


class Entries(Sequence[Entry]):
    """Packed into about 70 bytes a video: as objects they would take ten times that, in every worker."""

    _RECORD = struct.Struct("<QI II?? QQI QQI")  # where the id is, the counts and flags, and two extents

    def __init__(self) -> None:
        self._records, self._ids = bytearray(), bytearray()

    def add(self, line: bytes, offset: int) -> None:
        """Take in the line of the index that starts at `offset`."""
        video = json.loads(line)
        references, name = video["references"], video["id"].encode(errors="surrogatepass")
        events = [event for reference in references for event in reference["events"]]
        self._records += self._RECORD.pack(
            len(self._ids),
            len(name),
            len(events),
            sum(len(event["captions"]) for event in events),
            any(reference["clip"] for reference in references),
            any(reference["untimed"] for reference in references),
            *Extent(offset, len(line), zlib.crc32(line)),
            *(video[field] for field in Extent._fields),
        )
        self._ids += name

    def __len__(self) -> int:
        return len(self._records) // self._RECORD.size

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        record = self._RECORD.unpack_from(self._records, chosen * self._RECORD.size)
        start, length, events, captions, clip, untimed = record[:6]
        name = self._ids[start : start + length].decode(errors="surrogatepass")
        return Entry(name, events, captions, clip, untimed, Extent(*record[6:9]), Extent(*record[9:]))
