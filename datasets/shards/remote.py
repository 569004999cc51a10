"""Shards at an http(s):// or s3:// URL, read through fsspec a range at a time, with retries."""

import asyncio
import io
import os
import random
import string
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from http import HTTPStatus
from importlib.util import find_spec
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import fsspec
from yarl import URL

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.files import cache_folder
from eventcap.core.locations import Location
from eventcap.datasets.shards.cache import cache_limit, open_cached
from eventcap.datasets.shards.storage import CHUNK_BYTES, Folder, Receiver, StoredFile

Result = TypeVar("Result")

# How many seconds to go on retrying. A server that has never answered is probably mistyped, and gets fewer.
_RETRY_AT_FIRST, _RETRY = 5.0, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_TIMEOUT = 20.0  # seconds without an answer
_REQUESTS_AT_ONCE = 32  # for each process; at 30 ms a request they bring 1,000 videos a second

_UNCOMPRESSED = {"Accept-Encoding": "identity"}  # compression would change sizes and offsets


class _RangeIgnored(Exception):
    """The server answers a request for a part with the whole file."""


class _ReceiverFailed(Exception):
    """Wraps a local error, such as a full disk, so that it is not retried as a network error."""


class _Transfer(io.RawIOBase):
    """The progress of a download, so that a retry goes on from there. fsspec writes to it as to a file."""

    def __init__(self, receive: Receiver, offset: int, size: int | None) -> None:
        self.position, self.end = offset, None if size is None else offset + size
        self.repeated = 0  # how many of the coming bytes have been passed on already
        self._receive = receive

    def write(self, content: Any) -> int:
        fresh = content[self.repeated :]
        self.repeated -= len(content) - len(fresh)
        wanted = fresh if self.end is None else fresh[: self.end - self.position]
        try:
            self._receive(wanted)
        except OSError as error:
            raise _ReceiverFailed from error
        self.position += len(wanted)
        if len(wanted) < len(fresh):
            raise EOFError  # stop a server that sends more than was asked for
        return len(content)


class _RemoteFolder(Folder):
    def __init__(self, location: Location) -> None:
        self.label, self._location = str(location), location
        self._has_answered = False

    def size(self, name: str) -> int | None:
        return self._with_retries(name, partial(self._ask_size, name))

    def stream(self, name: str, receive: Receiver, size: int | None = None) -> None:
        self._transfer(name, _Transfer(receive, 0, size), whole=True)

    def open(self, file: StoredFile) -> AbstractContextManager[BinaryIO]:
        return open_cached(file, partial(self.check_content, file))

    def read(self, file: StoredFile, offset: int, size: int) -> bytes:
        content = io.BytesIO()
        self._transfer(file.name, _Transfer(content.write, offset, size), whole=False)
        return content.getvalue()

    def start_reading(self, file: StoredFile, offset: int, size: int) -> Future[bytes] | None:
        filesystem = self._client()

        async def in_turn() -> bytes:
            async with _request_limit(filesystem.loop):
                return await self._ask_range(filesystem, file.name, offset, size)

        return asyncio.run_coroutine_threadsafe(in_turn(), filesystem.loop)

    @abstractmethod
    def _client(self) -> Any:
        """This process's fsspec file system for the URL."""

    @abstractmethod
    async def _ask_range(self, filesystem: Any, name: str, offset: int, size: int) -> bytes: ...

    @abstractmethod
    def _ask_size(self, name: str) -> int | None: ...

    @abstractmethod
    def _ask_bytes(self, name: str, transfer: _Transfer, whole: bool) -> None:
        """One attempt at the rest of a transfer."""

    def _address(self, name: str) -> str:
        url = self._location.url
        return url._replace(path=f"{url.path.rstrip('/')}/{name}", fragment="").geturl()

    def _transfer(self, name: str, transfer: _Transfer, whole: bool) -> None:
        def advance() -> bool:
            """Make one attempt, and say whether bytes remain. An attempt fails only if it brings none."""
            before = transfer.position
            try:
                self._ask_bytes(name, transfer, whole)
            except EOFError:
                return False
            except (aiohttp.ClientError, OSError):
                if transfer.position == before:
                    raise
                return transfer.position != transfer.end
            return transfer.end is not None and before < transfer.position < transfer.end

        try:
            while self._with_retries(name, advance):
                pass
        except FileNotFoundError:
            raise self.damaged(name, "missing") from None
        except _ReceiverFailed as failure:
            raise failure.__cause__ or failure from None

    def _with_retries(self, name: str, attempt: Callable[[], Result]) -> Result:
        seconds = _RETRY if self._has_answered else _RETRY_AT_FIRST
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while True:
            try:
                result = attempt()
            except (EventcapError, FileNotFoundError, _RangeIgnored, _ReceiverFailed):
                raise
            except Exception as error:  # aiohttp, botocore and s3fs share no base class
                fault = f"Cannot read {self.where(name)}: {_describe(error)}"
                if not _is_temporary(error):
                    raise EventcapError(f"{fault}. Check the URL and the credentials.") from None
                if pause > _FIRST_PAUSE and time.monotonic() > deadline:
                    raise EventcapError(f"{fault}, also on retrying. Check the URL and the server.") from None
                # The jitter spreads the ranks' retries out. SystemRandom leaves seeded generators alone.
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._has_answered = True
                return result


class HttpFolder(_RemoteFolder):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        url, self._serves_ranges = location.url, True
        # aiohttp can read http_proxy itself, but would go through the environment again for every request.
        proxy = None if proxy_bypass(url.netloc.rpartition("@")[2]) else getproxies().get(url.scheme)
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy

    def start_reading(self, file: StoredFile, offset: int, size: int) -> Future[bytes] | None:
        return super().start_reading(file, offset, size) if self._serves_ranges else None

    def read(self, file: StoredFile, offset: int, size: int) -> bytes:
        if self._serves_ranges:
            with suppress(_RangeIgnored):
                return super().read(file, offset, size)
            self._serves_ranges = False
            warn(
                f"The server of {self.label} ignores Range requests, so whole shards are downloaded, and up "
                f"to {cache_limit() / 1e9:g} GB kept in {cache_folder()}. For more data than that, use a "
                "server that honours them, such as nginx."
            )
        return Folder.read(self, file, offset, size)

    def _address(self, name: str) -> str:
        """Escape only what a request cannot hold, such as a space. A signature covers the exact spelling."""
        address = urlsplit(super()._address(name))
        host = URL(f"//{address.netloc}").raw_authority  # in ASCII, whatever its script
        return quote(address._replace(netloc=host).geturl(), safe=string.punctuation)

    def _client(self) -> Any:
        return _filesystem("http", os.getpid(), self._proxy)

    async def _ask_range(self, filesystem: Any, name: str, offset: int, size: int) -> bytes:
        headers = _UNCOMPRESSED | {"Range": f"bytes={offset}-{offset + size - 1}"}
        session = await filesystem.set_session()
        url = filesystem.encode_url(self._address(name))
        async with session.get(url, **filesystem.kwargs | {"headers": headers}) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                raise _RangeIgnored
            return await response.content.readexactly(size)

    def _ask_size(self, name: str) -> int | None:
        try:
            return self._client().info(self._address(name))["size"]
        except FileNotFoundError as error:  # fsspec raises this whatever the cause
            cause = error.__cause__
            if cause is None or getattr(cause, "status", None) == HTTPStatus.NOT_FOUND:
                raise
            raise cause from None

    def _ask_bytes(self, name: str, transfer: _Transfer, whole: bool) -> None:
        async def before_the_body(response: aiohttp.ClientResponse) -> None:
            from_the_start = response.status == HTTPStatus.OK
            if from_the_start and not whole:
                response.close()
                raise _RangeIgnored
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                response.close()
                raise EOFError
            transfer.repeated = transfer.position if from_the_start else 0

        span = f"bytes={transfer.position}-{'' if transfer.end is None else transfer.end - 1}"
        self._client().get_file(
            self._address(name),
            transfer,
            headers=_UNCOMPRESSED if whole and not transfer.position else _UNCOMPRESSED | {"Range": span},
            raise_for_status=before_the_body,
        )


class S3Folder(_RemoteFolder):
    """Credentials, region and endpoint come from the AWS variables and files, as for AWS's own tools."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        if not find_spec("s3fs"):
            raise EventcapError(f"Reading {location} needs s3fs. Install it: pip install s3fs")
        if "@" in location.url.netloc or location.url.query:
            raise EventcapError(
                f"The URL of {location} holds credentials or a query, which S3 does not take. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )

    def _client(self) -> Any:
        return _filesystem("s3", os.getpid())

    async def _ask_range(self, filesystem: Any, name: str, offset: int, size: int) -> bytes:
        return await filesystem._cat_file(self._address(name), start=offset, end=offset + size)

    def _ask_size(self, name: str) -> int:
        return self._client().size(self._address(name))

    def _ask_bytes(self, name: str, transfer: _Transfer, whole: bool) -> None:
        if transfer.end is None:
            transfer.end = self._ask_size(name)
        if transfer.position < transfer.end:
            end = min(transfer.end, transfer.position + CHUNK_BYTES)
            transfer.write(self._client().cat_file(self._address(name), start=transfer.position, end=end))


@cache
def _request_limit(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Limits the background requests of a process, which all run on fsspec's event loop."""
    return asyncio.Semaphore(_REQUESTS_AT_ONCE)


@cache
def _filesystem(protocol: str, process: int, proxy: str | None = None) -> Any:
    """Each process has its own, since a forked worker must neither use nor close its parent's connections."""
    if protocol == "s3":  # botocore has its own time-outs, and reads http_proxy itself
        pool = {"max_pool_connections": _REQUESTS_AT_ONCE}
        return fsspec.filesystem("s3", skip_instance_cache=True, config_kwargs=pool)
    timeout = aiohttp.ClientTimeout(connect=_TIMEOUT, sock_read=_TIMEOUT)
    configured = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
    client = {"timeout": timeout, "requote_redirect_url": False} | configured
    return fsspec.filesystem(
        "http", skip_instance_cache=True, encoded=True, client_kwargs=client, proxy=proxy
    )


def _is_temporary(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return error.status >= 500 or error.status in busy
    if "Credentials" in type(error).__name__:  # matched by name, since botocore may not be installed
        return False
    return not isinstance(error, PermissionError | ValueError | aiohttp.ClientSSLError)


def _describe(error: Exception) -> str:
    """The cause in a few words."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the server answers {error.status} {error.message}".strip()
    if isinstance(error, TimeoutError):
        return "the server does not answer"
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "the server drops the connection"
    return str(error).rstrip(".") or type(error).__name__
