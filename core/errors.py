"""The exceptions for a user's mistake and for a requested stop, and helpers to word their messages."""

import re
from collections.abc import Iterable

# A Path turns "https://" into "https:/", so one slash is enough after the schemes that users give.
URL_PARTS = re.compile(
    r"""(?P<scheme>\b\w[\w+]{0,30}://|\b(?:https?|s3|ftp):/)
    (?:[^\s/?]*@  # the user and the password
      |(?!localhost:\d|[\d.]{7,}:\d)[^\s/?:\[]*:\S*@)?  # the same with a / or ?, unless it is surely a port
    (?P<place>[^\s?]*)
    (?:\?\S*?(?=[.,:;)'"]*(?:\s|$)))?  # the query, which may be a signature, up to the sentence's punctuation
    """,
    re.VERBOSE | re.IGNORECASE,
)


class EventcapError(Exception):
    """A fault in the input or the settings. The message names the cause and, where there is one, a remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class RunStopped(Exception):
    """Training stopped on a signal or at its time budget. The run is saved, and the same call resumes it."""


def hide_secrets(message: str) -> str:
    """Remove the user, the password and the query from each URL. Every error and message passes here."""
    return URL_PARTS.sub(r"\g<scheme>\g<place>", message)


def counted(number: int, noun: str, plural: str = "") -> str:
    """Write a count with its noun, as in "1 video" and "1,200 videos"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def name_some(names: Iterable[str], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
