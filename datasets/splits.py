"""Taking one split: one that the annotations name, or the videos that a list beside them names."""

from collections.abc import Callable
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.ids import match_ids
from eventcap.datasets.accounts import Account

_USUAL_NAMES = ("train", "val", "test")


def take_split(
    accounts: list[Account], path: Path, split: str | None, flag: str, read: Callable[[Path], list[Account]]
) -> list[Account]:
    """`accounts` come from `path`, and `read` reads a list of videos. Messages call `split` by its `flag`."""
    own = sorted({account.split for account in accounts if account.split is not None})
    if split in own:
        return [account for account in accounts if account.split == split]
    if split is not None and (listing := _find_list(path, split)):
        return _take_listed(accounts, path, listing, [account.id for account in read(listing)])

    known = own or [name for name in _USUAL_NAMES if _list_beside(path, name)]
    if split is None:
        if len(known) > 1 and any(account.captions or account.events for account in accounts):
            warn(f"Taking the splits {name_some(known)} of {path} together. Choose one with {flag}.")
        return accounts
    remedy = f"Give {flag} one of {name_some(known)}" if known else f"Leave out {flag}"
    raise EventcapError(f"{path} has no split '{split}'. {remedy}, or give it a file that lists the videos.")


def _find_list(path: Path, split: str) -> Path | None:
    return Path(split) if Path(split).is_file() else _list_beside(path, split)


def _list_beside(path: Path, name: str) -> Path | None:
    """TGIF comes with splits/train.txt and the like."""
    places = (path.parent / "splits" / f"{name}.txt", path.parent / f"{name}.txt")
    return next((place for place in places if place.is_file()), None)


def _take_listed(accounts: list[Account], path: Path, listing: Path, listed: list[str]) -> list[Account]:
    matches = match_ids(listed, (account.id for account in accounts))
    if not matches:
        raise EventcapError(f"None of the videos that {listing} lists ({name_some(listed, 3)}) is in {path}.")
    if absent := [video_id for video_id in listed if video_id not in matches]:
        warn(f"{path} lacks {len(absent):,} of the {len(listed):,} videos in {listing}: {name_some(absent)}.")
    say(f"Taking the {len(matches):,} videos of {path} that {listing} lists.")
    chosen = set(matches.values())
    return [account for account in accounts if account.id in chosen]
