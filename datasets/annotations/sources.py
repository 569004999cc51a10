"""From files, folders and iterables to batches of parsed content, which a layout then reads."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import decode, parse_json, read_bytes
from eventcap.datasets.annotations import tables
from eventcap.datasets.annotations.cues import has_cues, read_cues
from eventcap.datasets.annotations.layout import Layout
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES, refused_by_kind
from eventcap.datasets.files import visible_files
from eventcap.datasets.ids import VIDEO_EXTENSIONS

_BATCH = 2_000  # records of a stream that are held at once
_STREAMED_FROM = 2**20  # bytes of JSON Lines
_LABEL_FILES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", *SUBTITLE_SUFFIXES)
# A line may stand above the JSON, so that JSON under a comment is refused as JSON and not as a table.
_JSON = re.compile(r'\s*+(.*\n\s*+)?(\{\s*(["\'}]|$)|\[\s*([\[\]{"]|$))')
JSON_LINES = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*\{")


@dataclass(frozen=True)
class Batch:
    """A file's content, or some records of a long stream."""

    content: Any
    rows_before: int = 0
    decimal_mark: str = "."  # assumed where the file's own numbers don't show which mark it uses
    layout: Layout | None = None  # for text without a header, the layout whose pattern read its lines


def label_files(folder: Path) -> list[Path]:
    """The label files in a folder and its subfolders. The videos themselves may lie beside them."""
    # yt-dlp saves a live stream's chat as if it were subtitles.
    files = [file for file in visible_files(folder).values() if not file.name.endswith(".live_chat.json")]
    if others := [file.name for file in files if file.suffix.lower() not in _LABEL_FILES + VIDEO_EXTENSIONS]:
        say(f"Skipped {counted(len(others), 'file')} of other kinds in {folder}: {name_some(others)}.")
    return [file for file in files if file.suffix.lower() in _LABEL_FILES]


def record_batches(records: Iterable[Any]) -> Iterator[Batch]:
    records = iter(records)
    for rows_before in count(0, _BATCH):
        if not (content := list(islice(records, _BATCH))):
            return
        yield Batch([dict(each) if isinstance(each, Mapping) else each for each in content], rows_before)


def file_batches(path: Path, layouts: list[Layout]) -> Iterable[Batch]:
    """Parse a file by what it holds, whatever its name. `layouts` are those that it may have."""
    if path.suffix.lower() == ".parquet" and path.is_file():
        return record_batches(_parquet_rows(path, path))
    if _is_long_json_lines(path):
        return record_batches(_stream_json_lines(path))
    with refused_by_kind(path):
        return content_batches(read_bytes(path), path, layouts)


def content_batches(content: bytes, path: Path, layouts: list[Layout]) -> Iterable[Batch]:
    """As `file_batches`, for a file that is already in memory."""
    # A header may name the fields of the user's layout, or VIA's `file_list`, in place of the usual ones.
    columns = {name for layout in layouts if layout.when is None for name in layout.names()} | {"file_list"}
    if path.suffix.lower() == ".parquet":
        return record_batches(_parquet_rows(io.BytesIO(content), path))
    if zipfile.is_zipfile(file := io.BytesIO(content)):
        with naming(path):
            text = tables.workbook_as_text(file, columns)
    else:
        text = decode(content, path)
    if not text.strip():
        return []
    if _JSON.match(text) and not all(layout.pattern for layout in layouts):
        is_lines = JSON_LINES.match(text)
        return [Batch(list(_json_lines(text.split("\n"), path)) if is_lines else parse_json(text, path))]
    with naming(path):
        return [_parse_text(text, layouts, columns)]


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the name of the file before the message of an error."""
    try:
        yield
    except EventcapError as error:
        raise EventcapError(f"{source}: {str(error).removesuffix('.')}.") from None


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


def _parquet_rows(file: Path | io.BytesIO, path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            # pandas stores the numbers of its rows as a column.
            names = [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]
            for rows in table.iter_batches(_BATCH, columns=names):
                yield from rows.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise EventcapError(f"Cannot read {path} as Parquet. Copy or save it again: {error}") from None


def _is_long_json_lines(path: Path) -> bool:
    with suppress(OSError):  # `read_bytes` reports the fault
        if path.stat().st_size > _STREAMED_FROM:
            with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                return bool(JSON_LINES.match(file.read(_STREAMED_FROM)))
    return False


def _stream_json_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from _json_lines((decode(line, path, number) for number, line in enumerate(file, 1)), path)


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[Any]:
    return (
        parse_json(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()
    )
