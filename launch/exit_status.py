"""How a command ends: its last message, and a status that tells "done", "resume me" and "failed" apart."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NoReturn

from eventcap.core.console import record
from eventcap.core.distributed.environment import Place, find_place
from eventcap.core.distributed.stopping import RESUME_ME, stop_requests
from eventcap.core.errors import EventcapError, RunStopped, hide_secrets
from eventcap.launch.stages import TRAINING_COMMANDS

FAILED = 1
INTERRUPTED = 130


@contextmanager
def exit_status(arguments: Sequence[str]) -> Iterator[None]:
    command = next((word for word in arguments if not word.startswith("-")), None)
    place = Place()
    # Training handles stop signals from the start, so that one cannot kill it while it loads.
    with stop_requests.heeded() if command in TRAINING_COMMANDS else nullcontext():
        try:
            place = find_place()
            yield
        except RunStopped as stop:
            if place.rank == 0:
                sys.stderr.write(f"{stop}\n")
            _exit(RESUME_ME, place)
        except EventcapError as error:
            # Every rank prints its error, since a launcher kills the others as soon as one has failed.
            rank = f" on rank {place.rank}" if place.size > 1 else ""
            sys.stderr.write(f"error{rank}: {error}\n")
            record("error", str(error))
            _exit(FAILED, place)
        except KeyboardInterrupt:
            sys.stderr.write("Interrupted.\n")
            _exit(INTERRUPTED, place)
        except Exception as error:
            record("error", f"{type(error).__name__}: {error}")
            if place.size == 1:
                sys.excepthook = lambda _, uncaught, __: _print_traceback(uncaught)
                raise
            _print_traceback(error)
            _exit(FAILED, place)


def _print_traceback(error: BaseException) -> None:
    sys.stderr.write(hide_secrets("".join(traceback.format_exception(error))))


def _exit(status: int, place: Place) -> NoReturn:
    if place.size == 1:
        sys.exit(status)
    # Skip Python's shutdown, which could wait for ever on a dead rank, or die of the launcher's next signal.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
