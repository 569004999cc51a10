"""Taking one split: one that the annotations name, or the videos that a list beside them names."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.ids import match_ids


def take_split(
    accounts: list[RawVideo], path: Path, split: str | None, flag: str, read: Callable[[Path], list[RawVideo]]
) -> list[RawVideo]:
    """`accounts` come from `path`, and `read` reads a list of videos. Messages call `split` by its `flag`."""
    by_split = defaultdict(list)
    for account in accounts:
        by_split[_plain(account.split or "")].append(account)
    own = sorted(by_split.keys() - {""})
    if split is None:
        has_captions = any(account.captions for account in accounts)
        if len(known := own or (_lists_beside(path) if has_captions else [])) > 1:
            warn(f"Taking the splits {name_some(known)} of {path} together. Choose one with {flag}.")
        return accounts
    if _plain(split) in own:
        if unassigned := [account.id for account in by_split[""]]:
            warn(f"{path} gives no split for {name_some(unassigned)}. They are left out.")
        return by_split[_plain(split)]
    if listing := Path(split) if Path(split).is_file() else _list_beside(path, split):
        return _take_listed(accounts, path, listing, [account.id for account in read(listing)])

    or_list = "or give it a file that lists the videos"
    if known := own or _lists_beside(path):
        raise EventcapError(
            f"{path} has no split '{split}'. Give {flag} one of {name_some(known)}, {or_list}."
        )
    raise EventcapError(f"{path} has no splits. Leave out {flag} {split}, {or_list}.")


def _plain(name: str) -> str:
    """A split typed as 'Train ' in one row is still `train`."""
    return unicodedata.normalize("NFKC", name).casefold().strip(". \t")


def _lists_beside(path: Path) -> list[str]:
    return [name for name in ("train", "val", "test") if _list_beside(path, name)]


def _list_beside(path: Path, name: str) -> Path | None:
    """TGIF comes with splits/train.txt and the like."""
    places = (path.parent / "splits" / f"{name}.txt", path.parent / f"{name}.txt")
    return next((place for place in places if place.is_file()), None)


def _take_listed(accounts: list[RawVideo], path: Path, listing: Path, listed: list[str]) -> list[RawVideo]:
    matches = match_ids(listed, (account.id for account in accounts))
    if not matches:
        raise EventcapError(f"None of the videos that {listing} lists ({name_some(listed, 3)}) is in {path}.")
    if absent := [video_id for video_id in listed if video_id not in matches]:
        warn(f"{path} lacks {len(absent):,} of the {len(listed):,} videos in {listing}: {name_some(absent)}.")
    say(f"Taking the {len(matches):,} videos of {path} that {listing} lists.")
    chosen = set(matches.values())
    return [account for account in accounts if account.id in chosen]
