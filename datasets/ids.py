"""Matching video ids between files that spell them a little differently."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.refusals import refuse
from eventcap.datasets.identity import fingerprint

VIDEO_EXTENSIONS = (
    *(".mp4", ".mkv", ".webm", ".avi", ".mov", ".gif", ".m4v", ".qt", ".3gp", ".3g2", ".ogv", ".mxf", ".dv"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".flv", ".f4v", ".divx"),
)
# ELAN names a video by its own .eaf file.
_EXTENSION = re.compile(rf"({'|'.join(map(re.escape, VIDEO_EXTENSIONS))}|\.eaf)$", re.IGNORECASE)


class Spellings:
    """Finds the ids that may name the same video as another id does.

    Two ids may differ by a video extension, by ActivityNet's `v_`, and by outer folders that only one of
    them names. So `clip` may be `day1/clip`, but `day2/clip` never is.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self._by_stem, self._by_tail = defaultdict(list), defaultdict(list)
        for name in ids:
            self._by_stem[stem := _stem(name)].append(name)
            for tail in _tails(stem):
                self._by_tail[_without_prefix(tail)].append(name)

    def closest(self, name: str) -> list[str]:
        stem = _stem(name)
        for tail in (stem, *_tails(stem)):
            folder, slash, bare = (plain := _without_prefix(tail)).rpartition("/")
            for spelling in (tail, plain, f"{folder}{slash}v_{bare}"):
                if spelling in self._by_stem:
                    return self._by_stem[spelling]
            if tail == stem and plain in self._by_tail:
                return self._by_tail[plain]
        return []


def match_ids(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each wanted id to the available id of the same video, leaving out those that have none.

    Equal ids match first. The rest match by their `Spellings`, as long as that pairs them one to one.
    """
    wanted, available = list(wanted), available.keys() if isinstance(available, dict) else set(available)
    matches = {name: name for name in wanted if name in available}
    if len(matches) in (len(wanted), len(available)):  # nothing is left to pair
        return matches
    spellings = Spellings(sorted(available - matches.keys()))
    for name in wanted:
        if name not in matches and (candidates := spellings.closest(name)):
            if len(candidates) > 1:
                raise EventcapError(f"The id {name} is ambiguous: it could mean {name_some(candidates)}.")
            matches[name] = candidates[0]

    for match, claims in Counter(matches.values()).items():
        if claims > 1:
            rivals = [name for name in matches if matches[name] == match]
            raise EventcapError(f"The id {match} is ambiguous: it could mean {name_some(rivals)}.")
    return matches


def refuse_other_folders(files: Mapping[str, Path], annotated: Iterable[str]) -> None:
    """Refuse to give the labels of day1/clip to day2/clip.mp4. `files` has the file that each id matched.

    Folders are often renamed, or were annotated on another machine, so a difference alone proves nothing.
    It counts if day1 holds another clip.mp4, or if other `annotated` ids lie in day2.
    """
    folders, others = {Path(name).parent.name for name in annotated} if files else set(), []
    for name, file in files.items():
        folder, file = Path(_stem(name)).parent, file.absolute()
        if not folder.parts or file.parent.parts[-len(folder.parts) :] == folder.parts:
            continue
        namesakes = (above / folder / file.name for above in file.parents)
        if namesake := next(filter(os.path.isfile, namesakes), None):
            is_other = fingerprint(file) not in (None, fingerprint(namesake))
        else:
            is_other = file.parent.name != folder.name and file.parent.name in folders
        if is_other:
            others.append(f"{name} (given {file})")
    if others:
        refuse(
            "other-folder",
            f"The labels of {counted(len(others), 'video')} would go to a file of the same name in another "
            f"folder: {name_some(others, 3)}.",
            "Give the annotated videos, or correct the folders in the annotations.",
        )


def loose_id(name: str) -> str:
    """What all the spellings of an id that `match_ids` accepts have in common."""
    return _stem(name).rpartition("/")[2].removeprefix("v_")


def _stem(name: str) -> str:
    """Drop the extension, and compose the accents, which macOS may store as characters of their own."""
    return _EXTENSION.sub("", unicodedata.normalize("NFC", name)).removeprefix("./")


def _tails(stem: str) -> list[str]:
    """a/b/c without one and then more of its outer folders: b/c and c."""
    parts = stem.split("/")
    return ["/".join(parts[first:]) for first in range(1, len(parts))]


def _without_prefix(stem: str) -> str:
    folder, slash, name = stem.rpartition("/")
    return folder + slash + name.removeprefix("v_")
