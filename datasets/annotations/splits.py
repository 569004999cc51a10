"""Taking one split: one that the annotations name, or the videos that a list beside them names."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.refusals import refuse
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.ids import loose_id, match_ids


def take_split(
    videos: Iterable[RawVideo],
    path: Path,
    split: str | None,
    flag: str,
    read: Callable[[Path], list[str]],
) -> Iterator[RawVideo]:
    """Yield the videos of `split`, which messages call by its `flag`. `read` gives the ids in a list."""
    listing = split and (Path(split) if Path(split).is_file() else _list_beside(path, split))
    listed = read(listing) if listing else []
    stems = set(map(loose_id, listed))
    beside = [name for name in ("train", "val", "test") if _list_beside(path, name)]
    named, clips, taken = set[str](), set[str](), set[str]()
    unassigned, candidates = list[str](), list[RawVideo]()
    for video in videos:
        named.add(name := split_name(video.split or ""))
        if beside and video.captions:
            clips.add(loose_id(video.id))
        if split is None:
            yield video
        elif name == split_name(split):
            taken.add(video.id)
            yield video
        elif not name:
            unassigned.append(video.id)
        if listing and loose_id(video.id) in stems:
            candidates.append(video)

    known = sorted(named - {""})
    if split is None:
        # TGIF's one file holds the clips of every split, which only the lists beside it reveal.
        merged = known or [name for name in beside if clips and clips & _ids_beside(path, name, read)]
        refuse_mixing(path, merged, f"Choose one with {flag}.")
    elif split_name(split) in named:
        if torn := sorted(taken.intersection(unassigned)):  # a streamed video may come in several pieces
            raise EventcapError(f"{path} gives no split in some rows of {name_some(torn)}. Give it in each.")
        if unassigned:
            warn(f"{path} gives no split for some videos, which are left out: {name_some(unassigned)}.")
    elif listing:
        yield from _take_listed(candidates, path, listing, listed)
    else:
        known = known or beside
        remedy = f"Give {flag} one of {name_some(known)}" if known else f"Leave out {flag} {split}"
        fault = f"no split '{split}'" if known else "no splits"
        raise EventcapError(f"{path} has {fault}. {remedy}, or give it a file that lists the videos.")


def refuse_mixing(source: object, splits: Collection[str], remedy: str) -> None:
    if len(splits) > 1:
        refuse(
            "merged-splits", f"{source} holds the splits {name_some(splits)}, which would be mixed.", remedy
        )


def split_name(name: str) -> str:
    """A split typed as 'Train ' in one row is still `train`."""
    return unicodedata.normalize("NFKC", name).casefold().strip(". \t")


def _ids_beside(path: Path, name: str, read: Callable[[Path], list[str]]) -> set[str]:
    """A train.txt beside the annotations may also be something else, and then it lists no videos."""
    with suppress(EventcapError):
        if (listing := _list_beside(path, name)) and listing != path:
            return set(map(loose_id, read(listing)))
    return set()


def _list_beside(path: Path, name: str) -> Path | None:
    """TGIF comes with splits/train.txt and the like."""
    places = (path.parent / "splits" / f"{name}.txt", path.parent / f"{name}.txt")
    return next((place for place in places if place.is_file()), None)


def _take_listed(videos: list[RawVideo], path: Path, listing: Path, listed: list[str]) -> list[RawVideo]:
    matches = match_ids(listed, {video.id for video in videos})
    if not matches:
        raise EventcapError(f"None of the videos that {listing} lists ({name_some(listed, 3)}) is in {path}.")
    if absent := [video_id for video_id in listed if video_id not in matches]:
        warn(f"{path} lacks {counted(len(absent), 'video')} that {listing} lists: {name_some(absent)}.")
    say(f"Taking the {counted(len(matches), 'video')} of {path} that {listing} lists.")
    chosen = set(matches.values())
    return [video for video in videos if video.id in chosen]
