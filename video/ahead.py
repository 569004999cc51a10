"""Preparing items in a thread, so that decoding goes on while a model works."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import TypeVar

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")

_JOIN_TIMEOUT = 1.0  # seconds that Ctrl-C waits for the thread. It then ends by itself.


@contextmanager
def working_ahead(
    prepare: Callable[[Item], Prepared], items: Iterable[Item], most: int
) -> Iterator[Iterator[Prepared]]:
    """Like `map`, but a thread keeps up to `most` results ready. An error is raised in its item's turn."""
    ready: SimpleQueue[tuple[Prepared] | BaseException | None] = SimpleQueue()  # None marks the end
    room, stopped = Semaphore(most), Event()

    def produce() -> None:
        try:
            for item in items:
                room.acquire()
                if stopped.is_set():
                    break
                ready.put((prepare(item),))
        except BaseException as error:
            ready.put(error)
        ready.put(None)

    def consume() -> Iterator[Prepared]:
        while (result := ready.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            room.release()
            yield result[0]

    # The thread runs in this context, so that it knows which faults the user has accepted.
    thread = Thread(target=copy_context().run, args=[produce], name="eventcap-decoding", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        room.release()
        thread.join(_JOIN_TIMEOUT)
