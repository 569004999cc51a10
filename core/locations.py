"""A path or a URL that the user gave. It is sent exactly as given, and shown or stored without secrets."""

import os
import re
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from eventcap.core.errors import URL_PARTS, EventcapError
from eventcap.core.types import AnyPath


class Location:
    """`str` and `repr` leave out a URL's user, password and query. `given` and `os.fspath` keep them."""

    def __init__(self, place: AnyPath) -> None:
        self.given = os.fspath(place)

    def __fspath__(self) -> str:
        return self.given

    def __str__(self) -> str:
        url = URL_PARTS.fullmatch(self.given.replace(" ", "%20"))
        return url["scheme"] + url["place"] if url else self.given

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_url(self) -> bool:
        return "://" in self.given

    @property
    def url(self) -> SplitResult:
        try:
            url = urlsplit(self.given)
            _ = url.port  # raises if it is no number
            if urlsplit(str(self)).hostname != url.hostname:  # what looks like a port may begin a password
                raise ValueError
        except ValueError:
            raise EventcapError(
                f"{self} has a malformed host or port. In a password, write / ? # as %2F %3F %23. "
                "After the host, write @ as %40."
            ) from None
        return url

    def absolute(self) -> "Location":
        """Make a local path absolute, and leave a URL, which Path would mangle, as it is."""
        return self if self.is_url else Location(Path(self.given).absolute())

    def local(self, flag: str) -> Path:
        """The path, for a flag that takes no URL. A URL that Path has already mangled is refused too."""
        if self.is_url or re.match(r"(https?|s3|ftp):/", self.given):
            raise EventcapError(f"{flag} takes paths on this machine, not URLs such as {self}.")
        return Path(self.given)
