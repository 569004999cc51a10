"""The exceptions for a user's mistake and for a requested stop, and helpers to word their messages."""

from collections.abc import Iterable
from pathlib import Path


class EventcapError(Exception):
    """A fault in the input or the settings. The message names the cause and, where there is one, a remedy."""


class RunStopped(Exception):
    """Training stopped on a signal or at its time budget. The run is saved, and the same call resumes it."""


def name_some(names: Iterable[str], most: int = 5) -> str:
    """List the first few names, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def check_format_version(stored: object, supported: int, path: str | Path) -> None:
    """Refuse a file that a later release wrote, or one that is not ours."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int) or version < 1:
        raise EventcapError(f"{path} has no valid format_version: it is damaged, or not eventcap's.")
    if version > supported:
        raise EventcapError(
            f"{path} has format version {version}, and this release reads up to {supported}. "
            "Upgrade to a newer eventcap."
        )
