"""The caption scores for untrimmed videos: the challenge's, and SODA."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain

from eventcap.core.types import Predictions
from eventcap.evaluation.metrics.meteor import Alignments, Pair
from eventcap.evaluation.metrics.overlap import line_up
from eventcap.evaluation.metrics.soda import Soda
from eventcap.evaluation.metrics.tally import Tallies
from eventcap.evaluation.protocols.challenge import ChallengeCaptions, Protocol
from eventcap.evaluation.references import References


class DenseScorer:
    """`words` maps every sentence, and the challenge's placeholder, to its tokenised form."""

    def __init__(
        self,
        references: References,
        predictions: Predictions,
        words: Mapping[str, str],
        protocol: Protocol,
        seed: int,
    ) -> None:
        self._words, self._files = words, len(references.files)
        self._videos = line_up(references, predictions)
        self._challenge = ChallengeCaptions(self._videos, words, protocol, seed)

    def quick_tallies(self) -> Tallies:
        """The scores that need no METEOR."""
        return self._challenge.ngram_tallies()

    def meteor_pairs(self) -> Iterator[Pair]:
        return chain(self._challenge.meteor_pairs(), self._soda.meteor_pairs())

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        return self._challenge.meteor_tallies(alignments) | self._soda.meteor_tallies(alignments)

    @cached_property
    def _soda(self) -> Soda:
        return Soda(self._videos, self._words, self._files)
