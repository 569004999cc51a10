"""A trial's ranks: processes of their own, on the node that Ray has given the trial."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from eventcap.core.console import recorded
from eventcap.core.distributed.environment import RENDEZVOUS_FILE
from eventcap.core.distributed.parent_pipe import start_with_parent_pipe
from eventcap.tune.trial import Trial

_SECONDS_TO_REPORT_ERRORS = 5


class Ranks:
    def __init__(
        self, trial: Trial, module: str, request: Mapping[str, object], count: int, env: Mapping[str, str]
    ) -> None:
        """Start `count` ranks. Each runs `module`, and reads `request` from its standard input."""
        trial.messages.unlink(missing_ok=True)
        # The ranks' rendezvous is a file, so that concurrent trials do not compete for a port.
        self._rendezvous = tempfile.TemporaryDirectory(prefix="eventcap-")
        file = f"{self._rendezvous.name}/store"
        shared = {"WORLD_SIZE": str(count), "LOCAL_SIZE": str(count), RENDEZVOUS_FILE: file}
        with trial.log.open("ab") as log:
            self._processes = [
                start_with_parent_pipe(
                    [sys.executable, "-P", "-m", module],
                    json.dumps(request),
                    log,
                    {**os.environ, **env, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                )
                for rank in range(count)
            ]

    def status(self) -> int | None:
        """The ranks' exit status, or None while they run. If one rank fails, the others are ended too."""
        statuses = [process.poll() for process in self._processes]
        if failure := next(filter(None, statuses), None):
            self.close(_SECONDS_TO_REPORT_ERRORS)
            return failure
        return None if None in statuses else 0

    def ask_to_stop(self) -> None:
        for process in self._processes:
            process.terminate()

    def close(self, seconds: float) -> None:
        """Wait up to `seconds` for the ranks to exit, and then kill them."""
        deadline = time.monotonic() + seconds
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.communicate()
        self._processes = []
        self._rendezvous.cleanup()


def cause_of_failure(process: str, status: int, messages: Path) -> str:
    """The first error that a failed process recorded. Later ones are from ranks that lost contact with it."""
    if status < 0:
        return f"{process} was killed by {signal.Signals(-status).name}."
    return next(iter(recorded(messages, "error")), f"{process} ended with status {status}.")
