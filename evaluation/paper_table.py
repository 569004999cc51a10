"""A table with a row for each system, as text, Markdown or LaTeX. Any name in it stays plain text."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from rich.cells import cell_len

TableFormat = Literal["text", "markdown", "latex"]

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # either would continue the last row's \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "†": r"$^\dagger$"}
)


def render(table: Sequence[Sequence[str]], notes: Iterable[str], format: TableFormat) -> str:
    """The table's first row is its header. In LaTeX, the notes are comments."""
    cells = [[_escape(cell, format) for cell in row] for row in table]
    widths = [max(3, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    header, *rows = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    if format == "latex":
        first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
        opening = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
        comments = (f"% {_escape(note, 'text')}" for note in notes)
        return "\n".join(
            [*comments, opening, r"\hline", first, r"\hline", *others, r"\hline", r"\end{tabular}"]
        )
    ruled = header, ["-" * width for width in widths], *rows
    lines = (f"| {' | '.join(row)} |" if format == "markdown" else "  ".join(row).rstrip() for row in ruled)
    return "\n".join([*lines, "", *(_escape(note, format) for note in notes)])


def _escape(text: str, format: TableFormat) -> str:
    line = "".join(character if character.isprintable() else " " for character in text)
    if format == "markdown":
        return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", line)
    return line.translate(_LATEX) if format == "latex" else line
