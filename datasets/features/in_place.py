"""Changing an HDF5 file in place, so that adding a video copies no other, and a kill harms none.

HDF5 does not survive a kill in mid-write. But nearly all that it writes goes past the old end of the file,
where it does no harm. The few old pages that it changes are held back, saved to a log beside the file, and
only then written. After a kill, `recover` finishes that last step, or cuts the unfinished addition off.
"""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from eventcap.core.outputs import write_file

_PAGE = 4096
_NUMBER = struct.Struct("<Q")


class _HeldBack(io.RawIOBase):
    """A copy-on-write view: writes below `old_size` go to `pages` in memory, and later ones to the file."""

    def __init__(self, file: BinaryIO, old_size: int) -> None:
        self.pages: dict[int, bytearray] = {}
        self._file, self._old_size, self._position = file, old_size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = self._file.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(max(self._position if size is None else size, self._old_size))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._file.seek(self._position)
        content = self._file.read(len(view))
        view[: len(content)] = content
        for number, in_page, in_view in self._old_pages(len(view)):
            if number in self.pages:
                view[in_view] = self.pages[number][in_page]
        self._position += len(content)
        return len(content)

    def write(self, buffer: Any) -> int:
        view, held = memoryview(buffer).cast("B"), 0
        for number, in_page, in_view in self._old_pages(len(view)):
            if number not in self.pages:
                self._file.seek(number * _PAGE)
                self.pages[number] = bytearray(self._file.read(min(_PAGE, self._old_size - number * _PAGE)))
            self.pages[number][in_page], held = view[in_view], in_view.stop
        self._file.seek(self._position + held)
        self._file.write(view[held:])
        self._position += len(view)
        return len(view)

    def _old_pages(self, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Each old page that the next `size` bytes touch, with the overlap as a slice of it and of them."""
        start, end = self._position, min(self._position + size, self._old_size)
        while start < end:
            number, first = divmod(start, _PAGE)
            length = min(_PAGE - first, end - start)
            done = start - self._position
            yield number, slice(first, first + length), slice(done, done + length)
            start += length


@contextmanager
def changed_in_place(path: Path) -> Iterator[io.RawIOBase]:
    """Give a file object for h5py. Its changes take effect when the block finishes, and otherwise never."""
    try:
        with path.open("r+b") as file:
            first_page, old_size = file.read(_PAGE), file.seek(0, os.SEEK_END)
            _write_log(path, old_size, first_page, {})
            yield (held_back := _HeldBack(file, old_size))
            file.flush()
            os.fsync(file.fileno())
            _write_log(path, file.seek(0, os.SEEK_END), first_page, held_back.pages)
    finally:
        recover(path)


def recover(path: Path) -> None:
    """Bring the file to the state that its log describes, if it has a log. Doing so twice is harmless."""
    try:
        log = io.BytesIO(_log_of(path).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return
    [size], old_first_page, pages = _NUMBER.unpack(log.read(_NUMBER.size)), log.read(_PAGE), {}
    while number := log.read(_NUMBER.size):
        pages[_NUMBER.unpack(number)[0]] = log.read(_NUMBER.unpack(log.read(_NUMBER.size))[0])
    if path.exists():
        with path.open("r+b") as file:
            # The first page holds the file's length, so it shows if another file has taken this one's place.
            first_page = file.read(_PAGE)
            if any(
                first_page.startswith(page) for page in (old_first_page.rstrip(b"\0"), pages.get(0)) if page
            ):
                for page, content in sorted(pages.items()):
                    file.seek(page * _PAGE)
                    file.write(content)
                file.truncate(size)
                os.fsync(file.fileno())
    _log_of(path).unlink(missing_ok=True)


def needs_recovery(path: Path) -> bool:
    return os.path.exists(_log_of(path))  # noqa: PTH110 - Path.exists raises on a bad name


def _write_log(path: Path, size: int, first_page: bytes, pages: dict[int, bytearray]) -> None:
    records = (_NUMBER.pack(number) + _NUMBER.pack(len(page)) + page for number, page in pages.items())
    write_file(_log_of(path), [_NUMBER.pack(size), first_page.ljust(_PAGE, b"\0"), *records])


def _log_of(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return path.parent / f".{path.name}.log"
