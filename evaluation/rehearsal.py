"""Trying Java on one sentence, so that a broken installation shows before hours of training."""

import shutil
from contextlib import closing
from functools import cache

from eventcap.core.errors import EventcapError
from eventcap.evaluation.meteor import Meteor
from eventcap.evaluation.tokenizer import tokenize

_SENTENCE = "a man opens a door"


def rehearse_java(meteor: bool) -> None:
    """Raise the error that scoring captions would. Having no Java at all is none, as scores do without it."""
    if java := shutil.which("java"):
        _rehearse(java, meteor)


@cache
def _rehearse(java: str, meteor: bool) -> None:
    """METEOR is loaded whole, since its paraphrase table is what may be missing or not fit in memory."""
    try:
        tokenize([_SENTENCE], "ptb")
        if meteor:
            with closing(Meteor()) as scorer, scorer.aligning([(_SENTENCE, (_SENTENCE,))]) as wait:
                wait()
    except EventcapError as error:
        tasks = "METEOR and the tokenizer" if meteor else "the tokenizer"
        raise EventcapError(f"Validation needs {java} to run {tasks}. {error}") from None
