"""A child process that cannot outlive its parent, however the parent ends.

The child reads its order from a pipe, which unlike a command line is private, and ends when the pipe closes.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO


def start_on_lifeline(
    command: Sequence[str], order: str, log: BinaryIO, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """`order` is one line. The child has a session of its own, so a terminal's Ctrl-C doesn't reach it."""
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
    )
    assert child.stdin
    with suppress(BrokenPipeError):  # its status will tell
        child.stdin.write(f"{order}\n".encode())
        child.stdin.flush()
    return child


def hold_lifeline(last_act: Callable[[], None] = lambda: None) -> str:
    """In the child: give the order, and from now on end as soon as the parent does."""

    def watch() -> None:
        try:
            os.read(0, 1)
            last_act()
        finally:
            os._exit(1)

    order = sys.stdin.buffer.readline().decode()
    threading.Thread(target=watch, daemon=True).start()
    return order
