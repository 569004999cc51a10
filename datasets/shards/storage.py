"""Access to a folder of shards: the interface, and folders on disk. `remote` has those at a URL."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field, PositiveInt

from eventcap.core.errors import EventcapError, counted
from eventcap.core.settings import Settings

CHUNK_BYTES = 8 * 2**20

Receiver = Callable[[bytes], object]


class StoredFile(Settings):
    # A bare file name, so that a manifest can point at no other folder, URL or command.
    name: Annotated[str, Field(pattern=r"^[\w-]+\.(tar|jsonl|json|bin)$")]
    size: PositiveInt
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class DamagedFile(EventcapError):
    """A file of the shards is not what the manifest says."""


class Folder(ABC):
    """A folder of shards. It keeps no file open, so worker processes can inherit or unpickle it."""

    label: str  # the path or URL for messages, without any password

    @abstractmethod
    def size(self, name: str) -> int | None:
        """The file's size in bytes, or None if a server does not say. Raises FileNotFoundError."""

    @abstractmethod
    def stream(self, name: str, receive: Receiver, size: int | None = None) -> None:
        """Pass the whole file to `receive`, in chunks. `size` is its expected size."""

    @abstractmethod
    def open(self, file: StoredFile) -> AbstractContextManager[BinaryIO]:
        """Open the file. A remote one is downloaded to the cache first."""

    def read(self, file: StoredFile, offset: int, size: int) -> bytes:
        with self.open(file) as opened:
            opened.seek(offset)
            return opened.read(size)

    def start_reading(self, file: StoredFile, offset: int, size: int) -> Future[bytes] | None:
        """Begin one attempt at `read` in the background, or return None if that would gain nothing."""
        return None

    def where(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def damaged(self, name: str, fault: str) -> DamagedFile:
        kind = "shard" if name.endswith(".tar") else "file"
        return DamagedFile(f"The {kind} {self.where(name)} is {fault}. Copy or prepare it again.")

    def has(self, name: str) -> bool:
        try:
            self.size(name)
        except FileNotFoundError:
            return False
        return True

    def check_size(self, file: StoredFile) -> None:
        try:
            size = self.size(file.name)
        except FileNotFoundError:
            raise self.damaged(file.name, "missing") from None
        if size is not None and size != file.size:
            fault = f"truncated or altered: it has {counted(size, 'byte')}, not {file.size:,}"
            raise self.damaged(file.name, fault)

    def check_content(self, file: StoredFile, copy: BinaryIO | None = None) -> None:
        """Check the file's SHA-256, and meanwhile write its bytes to `copy` if there is one."""
        digest = hashlib.sha256()

        def receive(chunk: bytes) -> None:
            digest.update(chunk)
            if copy:
                copy.write(chunk)

        self.stream(file.name, receive, file.size)
        self.check_digest(file, digest.hexdigest())

    def check_digest(self, file: StoredFile, sha256: str) -> None:
        if sha256 != file.sha256:
            raise self.damaged(file.name, "altered: its SHA-256 is not the manifest's")


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.label, self._path = str(path), path.absolute()

    def size(self, name: str) -> int:
        try:
            return (self._path / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(name) from None
        except OSError as error:
            raise self._unreadable(name, error) from None

    def stream(self, name: str, receive: Receiver, size: int | None = None) -> None:
        with self._open(name) as file:
            while chunk := file.read(CHUNK_BYTES):
                receive(chunk)

    def open(self, file: StoredFile) -> AbstractContextManager[BinaryIO]:
        return self._open(file.name)

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            # Joining Paths would take longer than the read.
            with open(f"{self._path}/{name}", "rb") as file:  # noqa: PTH123
                yield file
        except OSError as error:
            raise self._unreadable(name, error) from None

    def _unreadable(self, name: str, error: OSError) -> EventcapError:
        return EventcapError(f"Cannot read {self.where(name)}: {error.strerror}.")
