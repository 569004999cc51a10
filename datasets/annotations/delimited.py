"""From delimited text to rows of cells, without ever letting a stray quote swallow a row."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from eventcap.core.errors import EventcapError

Row = tuple[int, list[str]]  # the number of its first line, and its cells

_FIRST_LINES, _LONGEST_FIRST_LINE = 50, 10_000  # in which a header is looked for
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')


def first_lines(text: str) -> dict[int, str]:
    """The first few that are not blank, by where they start."""
    lines = (line for line in re.finditer(r".+", text) if not line[0].isspace())
    return {line.start(): line[0][:_LONGEST_FIRST_LINE] for line in islice(lines, _FIRST_LINES)}


def read_rows(text: str, delimiter: str, first_line: int = 1) -> list[Row]:
    """The rows that are not blank, without the spaces around their cells."""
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


def _quoted_rows(text: str, delimiter: str, first_line: int) -> Iterator[Row]:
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
    """Whether a later line of some cell is cut up like a row. In prose, a space follows a comma."""
    cut = re.compile(rf"{re.escape(delimiter)}(?! |$)")
    later_lines = ((place, line) for place, cell in enumerate(cells) for line in cell.split("\n")[1:])
    return any(len(cut.findall(line)) >= max(place, 1) for place, line in later_lines)


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell
