"""METEOR 1.5. Java aligns each pair of sentences, and the scores follow here from its statistics."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from eventcap.evaluation.metrics.java import JavaProcess, jar
from eventcap.evaluation.metrics.tally import Array, ratio

Pair = tuple[str, tuple[str, ...]]  # a hypothesis and its references, tokenised

# The columns of METEOR's statistics. In each pair of columns, the hypothesis's precedes the reference's.
_WORDS = slice(0, 2)
_FUNCTION_WORDS = slice(2, 4)
_MATCHES = slice(4, 20)
_CHUNKS = 20
_MATCHED = slice(21, 23)
STATISTICS = 23

# METEOR's parameters for English.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_MATCH_WEIGHTS = np.outer([1.0, 0.6, 0.8, 0.6], [_DELTA, 1 - _DELTA])  # exact, stem, synonym, paraphrase


def meteor_score(statistics: Array) -> Array:
    """METEOR from 0 to 100, of one pair's statistics or of the sum of a corpus's: (..., 23) gives (...)."""
    words, function_words = statistics[..., _WORDS], statistics[..., _FUNCTION_WORDS]
    matches = statistics[..., _MATCHES].reshape(*statistics.shape[:-1], 4, 2, 2)  # matcher, word class, side
    shares = ratio(
        np.einsum("...mcs,mc->...s", matches, _MATCH_WEIGHTS),
        _DELTA * (words - function_words) + (1 - _DELTA) * function_words,
    )
    precision, recall = shares[..., 0], shares[..., 1]
    f_mean = ratio(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = ratio(statistics[..., _CHUNKS], statistics[..., _MATCHED].mean(axis=-1))
    return 100 * f_mean * (1 - _GAMMA * fragmentation**_BETA)


@dataclass(frozen=True)
class Alignments:
    """METEOR's alignment statistics for each distinct pair of sentences."""

    rows: dict[Pair, int]
    table: Array  # (pairs, 23)

    def statistics(self, pairs: Iterable[Pair]) -> Array:
        return self.table[[self.rows[pair] for pair in pairs]]


class Meteor:
    """One METEOR process, started on first use and kept until `close`, as it takes seconds to load."""

    def __init__(self) -> None:
        self._java: JavaProcess | None = None

    def start(self) -> JavaProcess:
        if self._java is None:
            memory = ["-Xms1g", "-Xmx2g", "-XX:+UseParallelGC", "-XX:ParallelGCThreads=2"]
            from pycocoevalcap.meteor.meteor import METEOR_JAR

            program = ["-jar", jar("meteor", METEOR_JAR), "-", "-", "-stdio", "-l", "en", "-norm"]
            self._java = JavaProcess("METEOR", [*memory, *program])
        return self._java

    @contextmanager
    def aligning(self, pairs: Iterable[Pair]) -> Iterator[Callable[[], Alignments]]:
        """Align the pairs while the block does other work. It yields a function that waits for them."""
        java = self.start()
        rows = {pair: row for row, pair in enumerate(dict.fromkeys(pairs))}
        try:
            with ThreadPoolExecutor(max_workers=1) as background:
                try:
                    yield background.submit(lambda: Alignments(rows, _align(java, rows))).result
                except BaseException:
                    java.kill()
                    raise
        except BaseException:
            self.close()  # a process that was interrupted would next answer the old questions
            raise

    def close(self) -> None:
        if self._java is not None:
            self._java.close()
            self._java = None


def _align(java: JavaProcess, pairs: Iterable[Pair]) -> Array:
    answers = java.ask([_question(*pair) for pair in pairs])
    if not answers:
        return np.zeros((0, STATISTICS))
    try:
        table = np.loadtxt(answers, comments=None).reshape(len(answers), STATISTICS)
    except ValueError:
        raise java.failure("answered with something other than statistics") from None
    # METEOR charges no chunk for a pair that matches whole and in order, alone or within a corpus.
    whole = (table[:, _MATCHED] == table[:, _WORDS]).all(axis=1) & (table[:, _CHUNKS] == 1)
    table[whole, _CHUNKS] = 0
    return table


def _question(hypothesis: str, references: tuple[str, ...]) -> str:
    fields = (sentence.replace("|||", "") for sentence in (*references, hypothesis))
    return " ||| ".join(("SCORE", *fields))
