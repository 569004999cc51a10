"""A child process that cannot outlive its parent, however the parent ends.

The child reads its request from a pipe, which unlike a command line is private, and exits when that closes.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO


def start_with_parent_pipe(
    command: Sequence[str], request: str, log: BinaryIO, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a child and send it the one-line `request`. A new process session shields it from Ctrl-C."""
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
    )
    assert child.stdin
    with suppress(BrokenPipeError):  # the child has died, which its exit status will show
        child.stdin.write(f"{request}\n".encode())
        child.stdin.flush()
    return child


def watch_parent_pipe(on_exit: Callable[[], None] = lambda: None) -> str:
    """In the child: return the parent's request, and from now on exit as soon as the parent does."""

    def watch() -> None:
        try:
            os.read(0, 1)
            on_exit()
        finally:
            os._exit(1)

    request = sys.stdin.buffer.readline().decode()
    threading.Thread(target=watch, daemon=True).start()
    return request
