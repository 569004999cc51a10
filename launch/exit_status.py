"""How a command ends: its last message, and a status that tells "done", "resume me" and "failed" apart."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NoReturn

from eventcap.core.distributed.environment import Place, find_place
from eventcap.core.distributed.stopping import RESUME_ME, stop_requests
from eventcap.core.errors import EventcapError, RunStopped

FAILED = 1
INTERRUPTED = 130

# These heed a request to stop from their start, and so don't die of a signal that comes while they load.
_TRAINING_COMMANDS = ("concepts", "pretrain", "finetune", "train", "weakly", "tune")


@contextmanager
def exit_status(arguments: Sequence[str]) -> Iterator[None]:
    command = next((word for word in arguments if not word.startswith("-")), None)
    place = Place()
    with stop_requests.heeded() if command in _TRAINING_COMMANDS else nullcontext():
        try:
            place = find_place()
            yield
        except RunStopped as stop:
            if place.rank == 0:
                sys.stderr.write(f"{stop}\n")
            _exit(RESUME_ME, place)
        except EventcapError as error:
            # Every rank speaks, since a launcher ends the others as soon as one has failed.
            rank = f" on rank {place.rank}" if place.size > 1 else ""
            sys.stderr.write(f"error{rank}: {error}\n")
            _exit(FAILED, place)
        except KeyboardInterrupt:
            sys.stderr.write("Interrupted.\n")
            _exit(INTERRUPTED, place)
        except Exception:
            if place.size == 1:
                raise
            traceback.print_exc()
            _exit(FAILED, place)


def _exit(status: int, place: Place) -> NoReturn:
    if place.size == 1:
        sys.exit(status)
    # An orderly exit could wait for ever on a rank that is gone, or die of the launcher's next signal.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
