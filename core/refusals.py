"""The one rule for doubtful work: it is refused, unless the user has accepted that case by name.

A public function wraps its work in `accepting(accept)`, and the code that finds a fault calls `refuse`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError

Case = str

_accepted: ContextVar[frozenset[Case]] = ContextVar("accepted", default=frozenset())


@contextmanager
def accepting(cases: Case | Iterable[Case]) -> Iterator[None]:
    """Accept these cases in the block, beside those that an enclosing block accepts."""
    named = [cases] if isinstance(cases, str) else list(cases)
    token = _accepted.set(_accepted.get().union(named))
    try:
        yield
    finally:
        _accepted.reset(token)


def is_accepted(case: Case) -> bool:
    return case in _accepted.get()


def refuse(case: Case, fault: str, remedy: str) -> None:
    """Raise an error, or only warn of the fault if the user has accepted its case."""
    if not is_accepted(case):
        raise EventcapError(f"{fault} {remedy} If you mean it, pass --accept {case}.")
    warn(fault)
