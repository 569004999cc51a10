"""Matching video ids between files that spell them a little differently."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from eventcap.core.errors import EventcapError, name_some

_VIDEO_EXTENSION = re.compile(r"\.(mp4|mkv|webm|avi|mov|gif)$", re.IGNORECASE)


def match_ids(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each wanted id to the available id of the same video, leaving out those that have none.

    Equal ids match first. The rest may differ by a video extension and by ActivityNet's `v_`,
    as long as that pairs them one to one.
    """
    wanted, available = list(wanted), set(available)
    matches = {name: name for name in wanted if name in available}
    by_stem = defaultdict(list)
    for name in sorted(available - matches.keys()):
        by_stem[_stem(name)].append(name)

    for name in wanted:
        if name in matches:
            continue
        stem = _stem(name)
        candidates = by_stem[stem] or by_stem[f"v_{stem}"] + by_stem[stem.removeprefix("v_")]
        if len(candidates) > 1:
            raise EventcapError(f"The id {name} is ambiguous: it could mean {name_some(candidates)}.")
        if candidates:
            matches[name] = candidates[0]

    for match, claims in Counter(matches.values()).items():
        if claims > 1:
            rivals = [name for name in matches if matches[name] == match]
            raise EventcapError(f"The id {match} is ambiguous: it could mean {name_some(rivals)}.")
    return matches


def _stem(name: str) -> str:
    """macOS may store the accents of a file's name as characters of their own."""
    return _VIDEO_EXTENSION.sub("", unicodedata.normalize("NFC", name))
