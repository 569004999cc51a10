"""The index and the table, which say what each video has and where it lies.

The index has a line of JSON for each video. It repeats the shards' annotations, so that a pass over them all
reads no features. The table has a record of fixed size for each video, followed by the videos' ids. It is
mapped into memory and never parsed, so opening shards takes the same time however many captions they hold.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Extent(NamedTuple):
    """A run of bytes in a file."""

    offset: int
    size: int
    crc32: int


class Entry(NamedTuple):
    """One video's record in the table, with its id."""

    id: str
    events: int
    captions: int
    clip: bool
    untimed: bool
    duration: float  # in seconds, by its first reference
    annotations: Extent  # its line of the index
    features: Extent  # its whole sample in its shard, which begins with the features


_EXTENT = [("offset", "<u8"), ("size", "<u8"), ("crc32", "<u4")]
# The fields of `Entry`, in its order. A new fact about each video is added there, here and in `describe`.
RECORD = np.dtype(
    [
        ("id_size", "<u4"),
        ("events", "<u4"),
        ("captions", "<u4"),
        ("clip", "?"),
        ("untimed", "?"),
        ("duration", "<f8"),
        ("annotations", _EXTENT),
        ("features", _EXTENT),
    ]
)


def describe(annotations: dict[str, Any], sample: Extent, line: bytes, offset: int) -> Entry:
    """The entry of a video whose `line` starts at `offset` in the index."""
    references = annotations["references"]
    events = [event for reference in references for event in reference["events"]]
    return Entry(
        annotations["id"],
        len(events),
        sum(len(event["captions"]) for event in events),
        any(reference["clip"] for reference in references),
        any(reference["untimed"] for reference in references),
        references[0]["duration"],
        Extent(offset, len(line), zlib.crc32(line)),
        sample,
    )


class Entries:
    """The table. `entries[i]` is one video's entry, and the properties are arrays over all videos."""

    def __init__(self, records: NDArray[Any], ids: NDArray[np.uint8]) -> None:
        self.records, self._ids = records, ids
        self._id_ends = np.cumsum(records["id_size"], dtype=np.int64)
        if (self._id_ends[-1] if len(records) else 0) != len(ids):
            raise ValueError("the ids do not fit the records")

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Self:
        ids = bytearray()

        def record(entry: Entry) -> tuple[Any, ...]:
            ids.extend(name := entry.id.encode(errors="surrogatepass"))
            return len(name), *entry[1:]

        return cls(np.fromiter(map(record, entries), RECORD), np.frombuffer(ids, np.uint8))

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        return cls(np.concatenate([t.records for t in tables]), np.concatenate([t._ids for t in tables]))

    @classmethod
    def from_bytes(cls, content: Any, videos: int) -> Self:
        """Read a table from any buffer, without copying it. Raises ValueError if `videos` does not fit."""
        records = np.frombuffer(content, RECORD, videos)
        return cls(records, np.frombuffer(content, np.uint8, offset=records.nbytes))

    def to_bytes(self) -> bytes:
        return self.records.tobytes() + self._ids.tobytes()

    @cached_property
    def events(self) -> NDArray[np.int64]:
        return self.records["events"].astype(np.int64)

    @cached_property
    def captions(self) -> NDArray[np.int64]:
        return self.records["captions"].astype(np.int64)

    @property
    def clip(self) -> NDArray[np.bool_]:
        return self.records["clip"]

    @property
    def untimed(self) -> NDArray[np.bool_]:
        return self.records["untimed"]

    @cached_property
    def trimmed(self) -> NDArray[np.bool_]:
        """Whether each video is one captioned event from end to end, and so can be stitched."""
        return self.clip & ~self.untimed & (self.captions > 0)

    def id(self, index: int) -> str:
        start = self._id_ends[index - 1] if index else 0
        return self._ids[start : self._id_ends[index]].tobytes().decode(errors="surrogatepass")

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Entry:
        _, *facts, line, sample = self.records.item(index)
        return Entry._make((self.id(index % len(self)), *facts, Extent(*line), Extent(*sample)))
