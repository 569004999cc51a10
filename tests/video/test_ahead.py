import threading
from itertools import count

import pytest

from eventcap.video.ahead import working_ahead


def test_an_error_comes_after_the_results_before_it():
    with working_ahead(lambda number: 6 // number, [3, 2, 0, 1], 8) as results:
        assert [next(results), next(results)] == [2, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_the_thread_works_only_so_far_ahead_and_ends_on_an_interrupt():
    prepared, threads = threading.Semaphore(0), threading.active_count()
    with pytest.raises(KeyboardInterrupt), working_ahead(lambda _: prepared.release(), count(), 3) as results:
        next(results)
        assert all(prepared.acquire(timeout=10) for _ in range(1 + 3))
        assert not prepared.acquire(timeout=0.05)
        raise KeyboardInterrupt
    assert threading.active_count() == threads
