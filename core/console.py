"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from eventcap.core.errors import hide_secrets
from eventcap.core.files import json_bytes, read_records

Item = TypeVar("Item")

# Captions and file names are text, never markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_messages_file: Path | None = None


def record_messages_in(file: Path) -> None:
    """From now on, also write warnings and errors to `file`, for the process that watches this one."""
    global _messages_file
    _messages_file = file


def record(level: Literal["warning", "error"], message: str) -> None:
    if _messages_file:
        with suppress(OSError), _messages_file.open("ab") as file:  # the message is in the log in any case
            file.write(json_bytes({"level": level, "message": hide_secrets(message)}))


def recorded(file: Path, level: Literal["warning", "error"]) -> list[str]:
    return [each["message"] for each in read_records(file) if each["level"] == level]


def say(message: str) -> None:
    console.print(hide_secrets(message))


def warn(message: str) -> None:
    console.print(f"warning: {hide_secrets(message)}", style="yellow")
    record("warning", message)


def progress_bar(time_left: bool = True) -> Progress:
    """Make a progress bar whose tasks have a `status` field. The bar is drawn only on a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        *([TimeRemainingColumn()] if time_left else []),
        console=console,
        disable=console.quiet or not console.is_terminal,
        refresh_per_second=2,
    )


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    with progress_bar() as bar:
        task = bar.add_task(description, total=total, status="")
        for item in items:
            yield item
            bar.advance(task)
