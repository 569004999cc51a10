"""Requests to stop. Signals are noted here, and the loop acts on them when a step is finished."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from eventcap.core.distributed.environment import launcher_processes

RESUME_ME = 75  # the exit status of a job that has stopped and saved: EX_TEMPFAIL in sysexits.h

# Windows has no SIGUSR1, which is the warning that Slurm sends.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class StopRequests:
    """One per process, so that a stop request and the time budget carry across the stages of `train`."""

    def __init__(self) -> None:
        self._signal: signal.Signals | None = None
        self._since: float | None = None
        self._launcher: list[int] = []

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Treat signals as requests to stop, and start the budget's clock. A nested block does nothing."""
        with ExitStack() as undo:
            if self._since is None:
                self._since, self._launcher = time.monotonic(), launcher_processes()
                undo.callback(setattr, self, "_since", None)
                if threading.current_thread() is threading.main_thread():  # others cannot set handlers
                    for number in _SIGNALS:
                        before = signal.signal(number, self._on_signal)  # None if Python set no handler
                        undo.callback(signal.signal, number, before or signal.SIG_DFL)
            yield

    def cause(self, minutes: float | None) -> str | None:
        """Why this process should stop now, if it should. `minutes` is its time budget."""
        assert self._since is not None
        if self._signal is not None:
            return "Ctrl-C" if self._signal == signal.SIGINT else self._signal.name
        if minutes is not None and time.monotonic() - self._since > 60 * minutes:
            return f"--stop-after-minutes {minutes:g}"
        return "the end of its launcher" if launcher_processes() != self._launcher else None

    def forget(self) -> None:
        """Clear a signal that has been obeyed. One that came too late for a stage stops the next stage."""
        self._signal = None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            self.forget()
            raise KeyboardInterrupt
        self._signal = self._signal or signal.Signals(number)
        if number == signal.SIGINT:  # bypass the console, whose own write the signal may have interrupted
            os.write(2, b"\nStopping when this step is saved. Press Ctrl-C again to stop without saving.\n")


stop_requests = StopRequests()


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started in this block never get the signals that ask to stop.

    A terminal, a launcher and Slurm signal every process of a job, but a rank needs its children to finish.
    """
    with ExitStack() as undo:
        if hasattr(signal, "pthread_sigmask"):  # Windows cannot block signals
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield
