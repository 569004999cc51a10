"""Samples that are on their way from a server, because a process has said that it will need them."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_MOST_WAITING = 8192  # videos; it only bounds the memory of a caller that asks for videos and never uses them


class Prefetched:
    """Keeps a video's sample until it has been used as often as it was asked for."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._requests: dict[int, Future[bytes]] = {}
        self._uses_left: Counter[int] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetched, ()

    def ask(self, video: int, start: Callable[[], Future[bytes] | None]) -> None:
        self._forget_after_fork()
        if request := self._requests.get(video) or start():
            self._requests[video] = request
            self._uses_left[video] += 1
        if len(self._requests) > _MOST_WAITING:
            self._drop(next(iter(self._requests)))

    def get(self, video: int, last_use: bool) -> bytes | None:
        """Wait for the video's sample. None if it was not asked for, or if its one attempt has failed."""
        self._forget_after_fork()
        if (request := self._requests.get(video)) is None:
            return None
        self._uses_left[video] -= last_use
        if (failed := request.exception()) or not self._uses_left[video]:
            self._drop(video)
        return None if failed else request.result()

    def _drop(self, video: int) -> None:
        del self._requests[video], self._uses_left[video]

    def _forget_after_fork(self) -> None:
        """A parent's requests never finish in a forked worker, which lacks the thread that serves them."""
        if self._process != os.getpid():
            self._process, self._requests, self._uses_left = os.getpid(), {}, Counter()
