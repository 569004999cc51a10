"""Opening a folder of shards by its path or URL."""

from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath
from eventcap.datasets.shards.storage import Folder, LocalFolder


def is_url(location: AnyPath) -> bool:
    return "://" in str(location)


def without_secrets(location: AnyPath) -> str:
    """The location as it may be shown or logged: a URL loses its user, password and query."""
    if not is_url(location):
        return str(location)
    url = _split(str(location))
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def open_folder(location: AnyPath) -> Folder:
    if not is_url(location):
        return _local_folder(Path(location))
    url, label = _split(str(location)), without_secrets(location)
    if url.scheme == "file" and not url.netloc:
        return _local_folder(Path(unquote(url.path)))

    from eventcap.datasets.shards.remote import HttpFolder, S3Folder

    if url.scheme in ("http", "https") and url.hostname:
        return HttpFolder(url, label)
    if url.scheme == "s3" and url.hostname:
        return S3Folder(url, label)
    raise EventcapError(
        f"Cannot read {label}: a URL should start with http://HOST, https://HOST or s3://BUCKET."
    )


def _local_folder(path: Path) -> Folder:
    if not path.exists():
        raise EventcapError(f"The shards {path} do not exist. `eventcap prepare` makes them.")
    return LocalFolder(path)


def _split(location: str) -> SplitResult:
    try:
        url = urlsplit(location)
        _ = url.port  # raises if it is no number
    except ValueError:
        # The message leaves the URL out, since a password in a malformed URL cannot be found and hidden.
        raise EventcapError(
            "A URL has a malformed host or port. In a password, write / ? # as %2F %3F %23."
        ) from None
    return url
