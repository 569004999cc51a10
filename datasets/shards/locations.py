"""Opening a folder of shards by its path or URL."""

from pathlib import Path
from urllib.parse import unquote

from eventcap.core.errors import EventcapError
from eventcap.core.locations import Location
from eventcap.core.types import AnyPath
from eventcap.datasets.shards.storage import Folder, LocalFolder


def open_folder(place: AnyPath) -> Folder:
    if not (location := Location(place)).is_url:
        return _local_folder(Path(location))
    url = location.url
    if url.scheme == "file" and not url.netloc:
        return _local_folder(Path(unquote(url.path)))

    from eventcap.datasets.shards.remote import HttpFolder, S3Folder

    if url.scheme in ("http", "https") and url.hostname:
        return HttpFolder(location)
    if url.scheme == "s3" and url.hostname:
        return S3Folder(location)
    raise EventcapError(
        f"Cannot read {location}: a URL should start with http://HOST, https://HOST or s3://BUCKET."
    )


def _local_folder(path: Path) -> Folder:
    if not path.exists():
        raise EventcapError(f"The shards {path} do not exist. `eventcap prepare` makes them.")
    return LocalFolder(path)
