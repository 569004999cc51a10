"""The file to which a part appends its results as it makes them, so that a kill loses only the last one."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes

_FILE = "journal"
_HEADER = struct.Struct("<QQI")  # the sizes of a record's JSON and of its attachment, and a CRC-32 of both


class Journal:
    """Appends records to the journal in a part's folder, after the whole ones that are there already."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self.records = self._end = 0
        for _, _, end in _scan(self._path):
            self.records, self._end = self.records + 1, end

    def __enter__(self) -> Self:
        self._file = self._path.open("ab")
        self._file.truncate(self._end)
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def append(self, record: object, attachment: bytes = b"") -> None:
        """Add a record, which is anything that JSON can hold, with any bytes that belong to it."""
        text = json_bytes(record)
        self._file.write(_HEADER.pack(len(text), len(attachment), zlib.crc32(attachment, zlib.crc32(text))))
        self._file.write(text)
        self._file.write(attachment)
        self._file.flush()
        self.records += 1


def read_journal(folder: Path) -> Iterator[tuple[Any, bytes]]:
    """Each record of the journal in a part's folder, with its attachment.

    Opening a `Journal` truncates a record that a kill cut short, so an unreadable one here is later damage.
    """
    path, size = folder / _FILE, 0
    for text, attachment, end in _scan(path):
        yield json.loads(text), attachment
        size = end
    if not path.exists() or path.stat().st_size != size:
        raise EventcapError(f"The work in {folder} is missing or damaged. Run that part again.")


def _scan(path: Path) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield each record's JSON, attachment and end offset, up to any that a kill or a crash has damaged."""
    if not path.exists():
        return
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            text_size, attachment_size, crc32 = _HEADER.unpack(header)
            if not 0 < text_size <= size - file.tell() - attachment_size:
                return
            text, attachment = file.read(text_size), file.read(attachment_size)
            if zlib.crc32(attachment, zlib.crc32(text)) != crc32:
                return
            yield text, attachment, file.tell()
