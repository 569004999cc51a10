"""Reading annotations and predictions as they are, in any layout. `repair` makes them fit to train on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, get_args

from eventcap.core.console import say, warn
from eventcap.core.distributed.parts import require_all_parts
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.refusals import refuse
from eventcap.core.types import Annotations, AnyPath
from eventcap.datasets.annotations.ambiguities import Ambiguous
from eventcap.datasets.annotations.fields import Located, find_records
from eventcap.datasets.annotations.layout import Layout, built_in_layouts, names_in, plain, read_layout
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES, split_language
from eventcap.datasets.annotations.record import RawVideo, merge_pieces
from eventcap.datasets.annotations.sources import (
    Batch,
    content_batches,
    file_batches,
    label_files,
    naming,
    record_batches,
)
from eventcap.datasets.annotations.splits import take_split
from eventcap.datasets.annotations.videos import read_batch
from eventcap.datasets.ids import Spellings

Format = Literal["activitynet", "youcook2", "msrvtt", "vatex", "tgif", "table"]
Language = Literal["en", "zh"]
Records = Iterable[Mapping[str, Any]]  # such as {"video": ..., "start": ..., "end": ..., "caption": ...}

_RECORDS = Path("The records")  # what messages call an iterable, in place of a file


@dataclass(frozen=True)
class Request:
    """How the user asked for a file to be read."""

    split: str | None = None
    format: Format | None = None
    language: Language | None = None
    layout: AnyPath | None = None
    # `evaluate` has one --layout for all its files, and some may not need it.
    layout_is_optional: bool = False
    predictions: bool = False
    # Lists the videos that the file may describe. It is called only if a file's name could mean two.
    known_ids: Callable[[], Iterable[str]] = tuple
    name: Path | None = None  # the file's name with its video's folders, such as day1/a.srt

    def __post_init__(self) -> None:
        for flag, value, kind in (("--format", self.format, Format), ("--language", self.language, Language)):
            if value not in (None, *get_args(kind)):
                raise EventcapError(f"{flag} should be one of {', '.join(get_args(kind))}, not {value!r}.")
        if self.format and self.layout:
            raise EventcapError("Give either --format or --layout, not both.")


def read_annotations(
    path: Path, split: str | None = None, split_flag: str = "--split", layout: Path | None = None
) -> Annotations:
    return {video.id: video.video() for video in read_references(path, split, split_flag, layout)}


def read_references(
    path: Path, split: str | None = None, split_flag: str = "--split", layout: Path | None = None
) -> list[RawVideo]:
    """Read a file to score against. Times, order and text stay exactly as annotated."""
    videos = read_whole(path, Request(split, layout=layout, layout_is_optional=True), split_flag)
    if untimed := [video.id for video in videos if video.untimed]:
        warn_untimed(path, untimed)
    unmeasured = [video for video in videos if video.events and video.duration is None]
    if endless := [video.id for video in unmeasured if any(each.end == math.inf for each in video.events)]:
        refuse(
            "missing-durations",
            f"{path} has neither ends nor a duration for {name_some(endless)}, "
            "so each one's last event is given the mean length of the others.",
            "Add the ends or the durations, or give shards prepared with features from `extract`.",
        )
    elif unmeasured:
        warn(
            f"{path} has no duration for {name_some(video.id for video in unmeasured)}. The simple rivals "
            "take each to end with its last event, which flatters them. The predictions' scores need none."
        )
    return videos


def warn_untimed(source: object, video_ids: list[str]) -> None:
    warn(f"{source} has no times for {name_some(video_ids)}. Each is scored as a clip with several captions.")


def read_videos(source: Path | Records, request: Request = Request()) -> Iterator[RawVideo]:
    """Yield the videos of a file, a folder or records. JSON Lines and records are streamed in flat memory.

    A video whose rows lie far apart in a stream comes in several pieces, which `merge_pieces` joins.
    """
    path = source if isinstance(source, Path) else _RECORDS
    return take_split(_Reader(request).read(source), path, request.split, "--split", _read_list)


def read_whole(path: Path, request: Request = Request(), split_flag: str = "--split") -> list[RawVideo]:
    """As `read_videos`, but each video comes in one piece. Predictions are read whatever their split."""
    videos = _merged(_Reader(request).read(path), path, request)
    if request.predictions:
        return videos
    return list(take_split(videos, path, request.split, split_flag, _read_list))


def _read_list(path: Path) -> list[str]:
    """The ids in a file that lists a split's videos."""
    return list(dict.fromkeys(video.id for video in _Reader(Request()).read(path)))


def read_content(content: bytes, name: str, video_id: str, request: Request = Request()) -> list[RawVideo]:
    """Read a file that is in memory, and may be empty. `video_id` is for records that name no video."""
    reader, path = _Reader(request), Path(name)
    return _merged(
        reader.videos(path, content_batches(content, path, reader.layouts), video_id), name, request
    )


def _merged(pieces: Iterable[RawVideo], source: object, request: Request) -> list[RawVideo]:
    by_id = defaultdict(list)
    for piece in pieces:
        by_id[piece.id].append(piece)
    with naming(source):
        return [merge_pieces(each, limited=not request.predictions) for each in by_id.values()]


class _Reader:
    """Chooses the layout of each file, and reads its videos batch by batch."""

    def __init__(self, request: Request) -> None:
        self._request, self._said = request, set[str]()
        self._users_layout = read_layout(Path(request.layout)) if request.layout else None
        built_in = built_in_layouts()
        if self._users_layout:
            self.layouts = [self._users_layout, *(built_in.values() if request.layout_is_optional else [])]
        elif request.format:
            self.layouts = [built_in[request.format], *([built_in["ids"]] * (request.format == "table"))]
        else:
            self.layouts = list(built_in.values())

    def read(self, source: Path | Records) -> Iterator[RawVideo]:
        if isinstance(source, Path):
            require_all_parts(source)
            name = self._request.name or Path(source.name)
            videos = self._folder(source) if source.is_dir() else self._file(source, name)
        else:
            videos, source = self.videos(_RECORDS, record_batches(source), None), _RECORDS
        if (first := next(videos, None)) is None:
            raise EventcapError(f"{source}: it lists no videos.")
        yield from chain([first], videos)

    def _folder(self, folder: Path) -> Iterator[RawVideo]:
        found_in: dict[str, Path] = {}
        for file in label_files(folder):
            name = file.relative_to(folder)
            for video in list(self._file(file, name, in_folder=True)) or [RawVideo(self._id_from(name))]:
                if (other := found_in.setdefault(video.id, file)) != file:
                    raise EventcapError(f"{other} and {file} both describe {video.id}. Keep one of them.")
                yield video

    def _file(self, file: Path, name: Path, in_folder: bool = False) -> Iterator[RawVideo]:
        return self.videos(file, file_batches(file, self.layouts), self._id_from(name), in_folder)

    def _id_from(self, name: Path) -> str:
        """A label file is named after its video, perhaps with yt-dlp's `.info` or the subtitles' language."""
        stem = name.with_suffix("").as_posix()
        is_subtitles = name.suffix.lower() in SUBTITLE_SUFFIXES
        shorter = split_language(stem).video if is_subtitles else stem.removesuffix(".info")
        return stem if shorter == stem or self._known.closest(stem) else shorter

    @cached_property
    def _known(self) -> Spellings:
        return Spellings(self._request.known_ids())

    def videos(
        self, source: Path, batches: Iterable[Batch], file_id: str | None, in_folder: bool = False
    ) -> Iterator[RawVideo]:
        layout, last = None, list[RawVideo]()  # the last video of a batch may go on in the next
        for batch in batches:
            with naming(source):
                layout = layout or batch.layout or self._choose_layout(batch.content, source)
                videos = last + self._read_batch(batch, layout, file_id, in_folder)
                if last and len(videos) > 1 and videos[0].id == videos[1].id:
                    videos[:2] = [merge_pieces(videos[:2], limited=not self._request.predictions)]
            yield from videos[:-1]
            last = videos[-1:]
        yield from last

    def _choose_layout(self, content: Any, source: Path) -> Layout:
        if not isinstance(content, dict | list):
            raise EventcapError("not a known annotation layout")
        sample = dict(islice(content.items(), 100)) if isinstance(content, dict) else content[:100]
        built_in = (each for each in built_in_layouts().values() if each.fits(sample))
        if own := self._users_layout:
            absent = _absent(own, content)
            if not own.names():  # such as `fps: 30`, which adds to the layout that the file has
                own = next(built_in).model_copy(update=own.model_dump(exclude_unset=True))
            if not self._request.layout_is_optional:
                if absent:
                    raise EventcapError(f"it has nothing at `{absent[0]}`. Correct {self._request.layout}")
                return own
            if not absent and not own.pattern and own.fits(sample):
                self._say_once(f"Reading {source} with the layout {self._request.layout}.")
                return own
            self._say_once(
                f"{self._request.layout} does not fit {source}, so the built-in layouts are tried."
            )
        return self.layouts[0] if self._request.format else next(built_in)

    def _in_language(self, layout: Layout, content: Any) -> Layout:
        """Choose one language, where the layout has captions in several."""
        language, choices = self._request.language, layout.caption
        if not isinstance(choices, dict):
            if language:
                raise EventcapError("only VATEX's files have a choice of language. Leave out --language")
            return layout
        records = find_records(content, layout)
        present = [each for each, name in choices.items() if any(record.get(name) for record in records)]
        if language and present and language not in present:
            raise EventcapError(f"it has no captions in '{language}'. Give --language {present[0]}")
        if language is None and len(present) > 1:
            say(f"Taking the captions in '{present[0]}'. `prepare --language {present[1]}` takes the others.")
        name = choices[language if language in present else next(iter(present or choices))]
        if present and (lacking := [record for record in records if name not in record]):
            raise EventcapError(f"video {lacking[0].get(layout.id or 'id')} has no '{name}'")
        return layout.model_copy(update={"caption": name, "ignore": (*layout.ignore, *choices.values())})

    def _read_batch(
        self, batch: Batch, layout: Layout, file_id: str | None, in_folder: bool
    ) -> list[RawVideo]:
        layout = self._in_language(layout, batch.content)
        found = Located(find_records(batch.content, layout), layout, in_folder)
        try:
            videos = read_batch(batch, found, file_id, self._request.predictions)
        except Ambiguous as ambiguity:
            raise ambiguity.with_advice(found) from None
        if found.only_starts:
            self._say_once("The events have starts and no ends, so each lasts until the next one starts.")
        is_plain_table = not (found.nested or found.keyed or layout.when or self._request.predictions)
        if is_plain_table and (unused := found.unused()):
            self._say_once(f"These columns are not used: {name_some(unused, 10)}.")
        return videos

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)


def _absent(layout: Layout, content: Any) -> list[str]:
    """The lines of a layout whose expressions name no field that the content has, at any depth."""
    present, values = {"_key", "_value", "_file"}, [content]
    for value in values:
        if isinstance(value, dict):
            present.update(map(str, value))
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    present |= set(map(plain, present)) if isinstance(content, list) and "_line" in present else set()
    return [
        f"{field}: {source}"
        for field, source in layout.given().items()
        if (names := names_in(source))
        and not {source if isinstance(source, str) else "", *names, *map(plain, names)} & present
    ]
