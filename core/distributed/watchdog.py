"""A second process that kills a rank which makes no progress, since a stuck rank cannot end itself.

The watchdog runs this file as a script, so the file imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_TICK_SECONDS = 0.5


class Watchdog:
    def __init__(self, rank: int, seconds: float) -> None:
        """Kill this process once `seconds` pass without a call of `feed`."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank), str(seconds)],
            stdin=subprocess.PIPE,
            bufsize=0,
        )

    def feed(self) -> None:
        assert self._process.stdin
        self._process.stdin.write(b".")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _watch(parent: int, rank: int, seconds: float) -> None:
    silence = 0.0  # counted in ticks, not by the clock, so that a suspended job is not taken for a stuck one
    while os.getppid() == parent:
        if silence + _TICK_SECONDS >= seconds:
            with suppress(OSError):  # the job's output may have closed
                os.write(2, _timeout_message(rank, seconds).encode())
            os.kill(parent, signal.SIGKILL)
            return
        fed, _, _ = select.select([0], [], [], _TICK_SECONDS)
        if fed and not os.read(0, 2**16):
            return
        silence = 0 if fed else silence + _TICK_SECONDS


def _timeout_message(rank: int, seconds: float) -> str:
    return (
        f"error on rank {rank}: No progress for {seconds:g} s, so this rank is killed. Run the same command "
        "to resume. If a step, a validation or a save can take that long, raise --timeout-minutes.\n"
    )


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
