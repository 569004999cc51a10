"""The one rule for doubtful work: it is refused, unless the user has accepted that case by name.

A public function wraps its work in `accepting(accept)`, and the code that finds a fault calls `refuse`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError

Case = Literal[
    # Videos
    "damaged-frames",
    "damaged-sound",
    "replaced-videos",
    "unreadable-videos",
    # Annotations, speech and features
    "changed-videos",
    "merged-splits",
    "missing-durations",
    "missing-features",
    "other-folder",
    "repeated-features",
    "several-languages",
    "several-versions",
    "speech-as-captions",
    "unfinished-parts",
    "unused-features",
    # Training
    "constant-score",
    "failed-trials",
    "no-negatives",
    "unused-settings",
    "unwritable-captions",
    "val-overlap",
    # Predicting and scoring
    "corrected-predictions",
    "draft-references",
    "missing-speech",
    "non-ascii-references",
    "unfamiliar-features",
    "unknown-words",
]

_accepted: ContextVar[frozenset[Case]] = ContextVar("accepted", default=frozenset())


@contextmanager
def accepting(cases: Case | Iterable[Case]) -> Iterator[None]:
    """Accept these cases in the block, beside those that an enclosing block accepts."""
    named = [cases] if isinstance(cases, str) else list(cases)
    if unknown := [case for case in named if case not in get_args(Case)]:
        raise EventcapError(
            f"There is no case '{unknown[0]}' to accept. A refusal ends with its case's name."
        )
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
