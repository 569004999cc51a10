"""From files, folders and iterables to batches of parsed content, which a layout then reads."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import parse_json, read_text
from eventcap.datasets.annotations import tables
from eventcap.datasets.annotations.cues import has_cues, read_cues
from eventcap.datasets.annotations.layout import Layout
from eventcap.datasets.ids import VIDEO_EXTENSIONS

_BATCH = 2_000  # records of a stream that are held at once
_STREAMED_FROM = 2**20  # bytes of JSON Lines
_LABEL_FILES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".srt", ".vtt", ".xlsx")
# A line may stand above the JSON, so that JSON under a comment is refused as JSON and not as a table.
_JSON = re.compile(r'\s*+(.*\n\s*+)?(\{\s*(["\'}]|$)|\[\s*([\[\]{"]|$))')
_JSON_LINES = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*\{")


@dataclass(frozen=True)
class Batch:
    """A file's content, or some records of a long stream."""

    content: Any
    rows_before: int = 0
    decimal_mark: str = "."  # the usual one in this kind of file
    layout: Layout | None = None  # the one whose pattern cut up the lines of text


def label_files(folder: Path) -> list[Path]:
    """The label files in a folder and its subfolders. The videos themselves may lie beside them."""
    files = [
        file
        for file in sorted(filter(Path.is_file, folder.rglob("*")))
        if not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    ]
    if others := [file.name for file in files if file.suffix.lower() not in _LABEL_FILES + VIDEO_EXTENSIONS]:
        say(f"Skipped {len(others):,} files in {folder} that are no label files: {name_some(others)}.")
    return [file for file in files if file.suffix.lower() in _LABEL_FILES]


def id_from_name(name: Path) -> str:
    """A label file is named after its video, perhaps with yt-dlp's `.info` or the subtitles' language."""
    ending = r"\.[a-z]{2}(-[A-Za-z]+)?$" if name.suffix.lower() in (".srt", ".vtt") else r"\.info$"
    return re.sub(ending, "", name.with_suffix("").as_posix())


def record_batches(records: Iterable[Any]) -> Iterator[Batch]:
    records = iter(records)
    for rows_before in count(0, _BATCH):
        if not (content := list(islice(records, _BATCH))):
            return
        yield Batch([dict(each) if isinstance(each, Mapping) else each for each in content], rows_before)


def file_batches(path: Path, layouts: list[Layout]) -> Iterable[Batch]:
    """Parse a file by what it holds, whatever its name. `layouts` are those that it may have."""
    if encoding := _encoding_of_long_json_lines(path):
        return record_batches(_stream_json_lines(path, encoding))
    columns = {name for layout in layouts if layout.when is None for name in layout.names()} | {"file_list"}
    if path.is_file() and zipfile.is_zipfile(path):
        with naming(path):
            text = tables.workbook_as_text(path, columns)
    else:
        text = read_text(path)
    if not text.strip():
        return []
    if _JSON.match(text) and not all(layout.pattern for layout in layouts):
        is_lines = _JSON_LINES.match(text)
        return [Batch(list(_json_lines(text.split("\n"), path)) if is_lines else parse_json(text, path))]
    with naming(path):
        return [_parse_text(text, layouts, columns)]


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the name of the file before the message of an error."""
    try:
        yield
    except EventcapError as error:
        raise EventcapError(f"{source}: {error}.") from None


def _parse_text(text: str, layouts: list[Layout], columns: set[str]) -> Batch:
    """Text holds subtitles, a table under a header, or lines that match some layout's pattern."""
    if all(layout.pattern for layout in layouts):
        return Batch(tables.read_lines(text, layouts[0]), layout=layouts[0])
    if has_cues(text):
        cues = [{"segment": [cue.start, cue.end], "caption": cue.captions[0]} for cue in read_cues(text)]
        return Batch({"events": cues})
    lines = [line.strip() for line in tables.first_lines(text).values()]
    header = tables.find_header(text, columns)
    counts = [_matching_lines(layout, lines) for layout in layouts]
    if any(counts) and not (header and len(header.known) > 1):
        layout = next(each for each, count in zip(layouts, counts, strict=True) if 2 * count > max(counts))
        # A first line such as "video" fits the pattern of ids, and is a header all the same.
        if not (header and header.line.strip() == lines[0] and _matching_lines(layout, lines[:1])):
            return Batch(tables.read_lines(text, layout), layout=layout)
    if not header:
        raise EventcapError(
            "not a known annotation layout. Put a header such as video,caption,start,end above a table, "
            "or describe the file with --layout (see docs/data.md)"
        )
    return Batch(tables.read_table(text, header), decimal_mark="," if header.delimiter == ";" else ".")


def _matching_lines(layout: Layout, lines: list[str]) -> int:
    """How many lines match the layout's pattern, or 0 if that is under half of those it may not skip."""
    matching = sum(bool(layout.pattern and layout.pattern.fullmatch(line)) for line in lines)
    needed = [
        line for line in lines if line.strip(",;") and not (layout.skip and layout.skip.fullmatch(line))
    ]
    return matching if 2 * matching >= len(needed) else 0


def _encoding_of_long_json_lines(path: Path) -> str | None:
    with suppress(OSError):  # `read_text` reports the fault
        if path.stat().st_size > _STREAMED_FROM:
            with path.open("rb") as file:
                head = file.read(_STREAMED_FROM)
            encoding = json.detect_encoding(head)
            return encoding if _JSON_LINES.match(head.decode(encoding, "replace")) else None
    return None


def _stream_json_lines(path: Path, encoding: str) -> Iterator[Any]:
    try:
        with path.open(encoding=encoding) as lines:
            yield from _json_lines(lines, path)
    except UnicodeError:
        raise EventcapError(
            f"{path} is not text in UTF-8 or UTF-16. Save it with the encoding UTF-8."
        ) from None


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[Any]:
    return (
        parse_json(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()
    )
