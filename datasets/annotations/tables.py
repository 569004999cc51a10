"""From text and workbooks to records: a table under its header, or lines that match a layout's pattern."""

import csv
import datetime
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.annotations.layout import Layout, Record, plain, recognise

_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_LIKE_A_ROW = re.compile(r"://|##|\d:\d\d\s|\d.*\t|\t.*\S \S")  # such a line is never skipped as a title
_WRAPPED = re.compile(r'(?<=[\t,;])"(?:[^"\t:]|""|:(?!//))*+"$', re.MULTILINE)


class Header(NamedTuple):
    start: int  # its place in the text
    line: str
    delimiter: str
    known: list[int]  # the columns whose names were recognised


def first_lines(text: str) -> dict[int, str]:
    """The first lines that are not blank, by their place in the text. They decide how it is read."""
    lines = (line for line in re.finditer(r".+", text) if not line[0].isspace())
    return {line.start(): line[0][:10_000] for line in islice(lines, 50)}


def find_header(text: str, expected: set[str]) -> Header | None:
    """The first line with the most usual or `expected` names of columns. A title may stand above it."""
    candidates, plain_expected = [], set(map(plain, expected))
    for start, line in first_lines(text).items():
        for delimiter in ",\t;|":
            cells = tuple(line.split(delimiter))
            usual = {name for field, name in recognise(cells).items() if field != "events"}
            known = {cells.index(cell) for cell in cells if cell in usual or plain(cell) in plain_expected}
            candidates.append(Header(start, line, delimiter, sorted(known)))
    best = max(
        candidates,
        key=lambda each: (len(each.known), -each.start, each.line.count(each.delimiter)),
        default=None,
    )
    return best if best and best.known else None


def read_table(text: str, header: Header) -> list[Record]:
    above, delimiter = text[: header.start], header.delimiter
    (_, names), *rows = _read_rows(text[header.start :], delimiter, first_line=above.count("\n") + 1)
    usual, spellings = recognise(tuple(names)), [plain(name) for name in names]
    if twice := [name for name in usual.values() if spellings.count(plain(name)) > 1]:
        raise EventcapError(f"it has two columns named {twice[0]}. Rename or delete one")

    title = [line for line in above.split("\n") if line.strip(f' "{delimiter}')]
    for line in title:  # sorting a sheet moves its header in among the rows
        filled = {place for place, cell in enumerate(line.split(delimiter)) if cell.strip(' "')}
        if len(header.known) > 2 and filled >= set(header.known):
            raise EventcapError(f"a row stands above the header: {line!r:.60}. Move the header to the top")
    _report_skipped(title)

    needed = [usual[field] for field in ("id", "caption", "start", "end") if field in usual]
    last_needed = max(map(names.index, needed), default=0)
    unnamed = [place for place, name in enumerate(names) if not name and place > header.known[0]]
    for number, cells in rows:
        if any(cells[len(names) :]) or any(cells[place] for place in unnamed if place < len(cells)):
            raise EventcapError(
                f"line {number} has more cells than the header has names. "
                f"Put a cell that holds {delimiter!r} in quotes"
            )
        if len(cells) <= last_needed:
            raise EventcapError(f"line {number} ends before its '{names[last_needed]}': {cells[0]!r:.60}")
    return [
        {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}
        | {"_line": number}
        for number, cells in rows
        if cells != names  # files that were joined repeat their header
    ]


def read_lines(text: str, layout: Layout) -> list[Record]:
    """A record of the pattern's named groups for each line. A title may stand above lines of captions."""
    assert layout.pattern
    records, skipped = [], []
    # A quoted caption may run over several lines. Its line ends are moved behind it, to keep the numbering.
    text = _WRAPPED.sub(lambda cell: cell[0].replace("\n", " ") + "\n" * cell[0].count("\n"), text)
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if match := layout.pattern.fullmatch(line):
            groups = {name: _unquoted(cell).strip() for name, cell in match.groupdict().items() if cell}
            records.append(groups | {"_line": number})
        elif line.strip(",;"):
            is_title = not records and "caption" in layout.pattern.groupindex and not _LIKE_A_ROW.search(line)
            if not (is_title or (layout.skip and layout.skip.fullmatch(line))):
                raise EventcapError(
                    f"line {number} does not have the form of the others "
                    f"({', '.join(layout.pattern.groupindex)}): {line!r:.60}. Correct or delete it"
                )
            skipped.append(line)
    _report_skipped(skipped if records else [])
    return records


def workbook_as_text(file: io.BytesIO, expected: set[str]) -> str:
    """The sheet that has a header, as tab-separated text."""
    import openpyxl  # slow to import, and seldom needed

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state too few rows
                rows = (map(_cell_text, row) for row in sheet.iter_rows())
                csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(rows)
                sheets[sheet.title] = text.getvalue()
    except Exception as error:  # openpyxl raises whatever its XML parser meets
        raise EventcapError(
            f"it is a zip archive or a damaged workbook ({error}). Unpack it, or save it again"
        ) from None
    tables = [
        name for name in sheets if (header := find_header(sheets[name], expected)) and len(header.known) > 1
    ]
    if len(tables) > 1:
        raise EventcapError(f"its sheets {name_some(tables)} each hold a table. Save them as separate files")
    return sheets[tables[0]] if tables else max(sheets.values(), key=len, default="")


def _cell_text(cell: Any) -> str:
    """A spreadsheet stores a typed 1:30 as hours and minutes, but shows it as it was typed, and so do we."""
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value = round(value.total_seconds() / (1 if "s" in cell.number_format.lower() else 60), 6)
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _report_skipped(lines: list[str]) -> None:
    if lines:
        say(f"Skipped lines that are no rows: {name_some((f'{line!r:.60}' for line in lines), 3)}.")


def _read_rows(text: str, delimiter: str, first_line: int) -> list[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not blank. A stray quote never swallows a row."""
    try:
        rows = list(_quoted_rows(text, delimiter, first_line))
    except EventcapError:
        if delimiter != "\t":
            raise
        # Most programs write tab-separated text without quoting, so its quotes are the captions' own.
        lines = enumerate(text.split("\n"), first_line)
        rows = [(number, [_unquoted(cell) for cell in line.split("\t")]) for number, line in lines]
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    return [(number, cells) for number, cells in stripped if any(cells)]


def _quoted_rows(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first_line
    try:
        for cells in reader:
            if first_line + reader.line_num > number + 1 and _swallows_a_row(cells, delimiter):
                raise csv.Error("it runs on into the next row")
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise EventcapError(
            f"line {number} has a quote that is not closed where its cell ends ({error}). "
            'Put the whole cell in quotes, and write "" for a quote inside it'
        ) from None


def _swallows_a_row(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines holds what looks like a row: delimiters with no space after them."""
    cut = re.compile(rf"{re.escape(delimiter)}(?! |$)")
    later_lines = ((place, line) for place, cell in enumerate(cells) for line in cell.split("\n")[1:])
    return any(len(cut.findall(line)) >= max(place, 1) for place, line in later_lines)


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell
