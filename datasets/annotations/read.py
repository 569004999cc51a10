"""Reading annotation files as they are, whatever their format. `repair` makes them fit to train on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import parse_json, read_text
from eventcap.core.types import Annotations
from eventcap.datasets.annotations.clip_formats import Language as Language
from eventcap.datasets.annotations.clip_formats import (
    is_msrvtt,
    is_tgif,
    is_vatex,
    read_msrvtt,
    read_tgif,
    read_vatex,
)
from eventcap.datasets.annotations.columns import find_header
from eventcap.datasets.annotations.dense_formats import (
    is_activitynet,
    is_youcook2,
    read_activitynet,
    read_youcook2,
)
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.splits import take_split
from eventcap.datasets.annotations.tables import read_delimited, read_records

Format = Literal["activitynet", "youcook2", "msrvtt", "vatex", "tgif", "table"]

MOST_EVENTS = 1_000  # a video
MOST_CAPTIONS = 10_000  # a video
LONGEST_CAPTION = 10_000  # characters

# A line may stand above it, so that JSON under a comment is refused as JSON and not as a table.
_JSON = re.compile(r'\s*+(.*\n\s*+)?(\{\s*(["\'}]|$)|\[\s*([\[\]{"]|$))')
_JSON_LINES = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*\{")


def read_annotations(
    path: Path, split: str | None = None, split_flag: str = "--split", layout: Path | None = None
) -> Annotations:
    """Read a file to score against. Times, order and text stay exactly as annotated."""
    accounts = read_accounts(path, split, split_flag=split_flag)
    if untimed := [account.id for account in accounts if account.untimed]:
        warn_untimed(path, untimed)
    if unmeasured := [account.id for account in accounts if account.events and account.duration is None]:
        warn(f"{path} has no duration for {name_some(unmeasured)}. Each is taken to end with its last event.")
    return {account.id: account.video() for account in accounts}


def warn_untimed(source: object, video_ids: list[str]) -> None:
    warn(f"{source} has no times for {name_some(video_ids)}. Each is scored as a clip with several captions.")


def read_videos(
    source: Path | Iterable[Mapping[str, Any]],
    split: str | None = None,
    format: Format | None = None,
    language: Language | None = None,
    layout: Path | None = None,
    split_flag: str = "--split",
) -> Iterator[RawVideo]:
    """Yield the videos of a file or of records. A video may come in pieces, for `merge_pieces` to join."""
    if isinstance(source, Path):
        yield from read_accounts(source, split, format, language, split_flag)
    else:
        yield from take_split(read_records(list(source)), Path("records"), split, split_flag, _read_file)


def read_accounts(
    path: Path,
    split: str | None = None,
    format: Format | None = None,
    language: Language | None = None,
    split_flag: str = "--split",
) -> list[RawVideo]:
    for flag, value, kind in (("--format", format, Format), ("--language", language, Language)):
        if value not in (None, *get_args(kind)):
            raise EventcapError(f"{flag} should be one of {', '.join(get_args(kind))}, not {value!r}.")
    return take_split(_read_file(path, format, language), path, split, split_flag, read=_read_file)


def _read_file(path: Path, format: Format | None = None, language: Language | None = None) -> list[RawVideo]:
    content = _parse(read_text(path), path, format)
    try:
        format = format or _detect(content)
        if language and format != "vatex":
            raise EventcapError("only VATEX's files have a choice of language. Leave out --language")
        accounts = _read_content(content, format, language)
        if not accounts:
            raise EventcapError("it lists no videos")
        for account in accounts:
            _check_limits(account)
    except EventcapError as error:
        raise EventcapError(f"{path}: {error}.") from None
    return accounts


def _parse(text: str, path: Path, format: Format | None) -> Any:
    """JSON becomes its value and JSON Lines a list of them. Other text stays text."""
    if format == "tgif" or (format in (None, "table") and not _JSON.match(text)):
        return text
    if _JSON_LINES.match(text):
        lines = enumerate(text.split("\n"), 1)
        return [parse_json(line, f"Line {number} of {path}") for number, line in lines if line.strip()]
    content = parse_json(text, path)
    is_one_row = isinstance(content, dict) and not any(isinstance(value, dict) for value in content.values())
    return [content] if is_one_row and content and not is_msrvtt(content) else content


def _detect(content: Any) -> Format:
    if isinstance(content, str):
        header = find_header(content)
        return "tgif" if is_tgif(content) and not (header and header.known > 1) else "table"
    if is_youcook2(content):
        return "youcook2"
    if is_msrvtt(content):
        return "msrvtt"
    if is_vatex(content):
        return "vatex"
    if is_activitynet(content):
        return "activitynet"
    if isinstance(content, list) and isinstance(content[0], dict):
        return "table"
    raise EventcapError(
        "not a known annotation layout. Expected ActivityNet's, {id: {duration, timestamps, sentences}}, "
        "that of YouCook2, MSR-VTT or VATEX, or rows of {video, caption, start, end, duration}"
    )


def _read_content(content: Any, format: Format, language: Language | None) -> list[RawVideo]:
    readers: dict[Format, Callable[[Any], list[RawVideo]]] = {
        "activitynet": read_activitynet,
        "youcook2": read_youcook2,
        "msrvtt": read_msrvtt,
        "vatex": partial(read_vatex, language=language),
        "tgif": read_tgif,
        "table": read_delimited if isinstance(content, str) else read_records,
    }
    return readers[format](content)


def _check_limits(account: RawVideo) -> None:
    captions = account.captions or [caption for event in account.events for caption in event.captions]
    for count, most, what in (
        (len(account.events), MOST_EVENTS, "events"),
        (len(captions), MOST_CAPTIONS, "captions"),
        (max(map(len, captions), default=0), LONGEST_CAPTION, "characters in one caption"),
    ):
        if count > most:
            raise EventcapError(f"video {account.id} has {count:,} {what}, and the limit is {most:,}")
