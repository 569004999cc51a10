"""Matching video ids between files that spell them a little differently."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from eventcap.core.errors import EventcapError, name_some

VIDEO_EXTENSIONS = (
    *(".mp4", ".mkv", ".webm", ".avi", ".mov", ".gif", ".m4v", ".qt", ".3gp", ".3g2", ".ogv", ".mxf", ".dv"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".flv", ".f4v", ".divx"),
)
# ELAN names a video by its own .eaf file.
_EXTENSION = re.compile(rf"({'|'.join(map(re.escape, VIDEO_EXTENSIONS))}|\.eaf)$", re.IGNORECASE)


def match_ids(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each wanted id to the available id of the same video, leaving out those that have none.

    Equal ids match first. The rest may differ by a video extension, by ActivityNet's `v_`, and by a
    folder that only one side names, as long as that pairs them one to one.
    """
    wanted, available = list(wanted), available.keys() if isinstance(available, dict) else set(available)
    matches = {name: name for name in wanted if name in available}
    if len(matches) in (len(wanted), len(available)):  # nothing is left to pair
        return matches
    by_stem, in_folders = defaultdict(list), defaultdict(list)
    for name in sorted(available - matches.keys()):
        by_stem[_stem(name)].append(name)
        if "/" in name:
            in_folders[loose_id(name)].append(name)

    def spelled(*stems: str) -> list[str]:
        return [name for stem in stems for name in by_stem.get(stem, ())]

    for name in wanted:
        if name in matches:
            continue
        stem = _stem(name)
        candidates = spelled(stem) or spelled(f"v_{stem}", stem.removeprefix("v_"))
        if not candidates:
            bare = loose_id(name)
            candidates = spelled(bare, f"v_{bare}") if "/" in name else in_folders.get(bare, [])
        if len(candidates) > 1:
            raise EventcapError(f"The id {name} is ambiguous: it could mean {name_some(candidates)}.")
        if candidates:
            matches[name] = candidates[0]

    for match, claims in Counter(matches.values()).items():
        if claims > 1:
            rivals = [name for name in matches if matches[name] == match]
            raise EventcapError(f"The id {match} is ambiguous: it could mean {name_some(rivals)}.")
    return matches


def loose_id(name: str) -> str:
    """What all the spellings of an id that `match_ids` accepts have in common."""
    return _stem(name).rpartition("/")[2].removeprefix("v_")


def _stem(name: str) -> str:
    """Drop the extension, and compose the accents, which macOS may store as characters of their own."""
    return _EXTENSION.sub("", unicodedata.normalize("NFC", name))
