"""The ActivityNet challenge's caption scores, with SODA. At each tIoU, a video's pairs are one corpus."""

import random
import string
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np

from eventcap.core.types import Predictions
from eventcap.evaluation.metrics.detection import MOST_PREDICTIONS, THRESHOLDS, threshold_tallies
from eventcap.evaluation.metrics.meteor import STATISTICS, Alignments, Pair, meteor_score
from eventcap.evaluation.metrics.ngrams import (
    BLEU_COUNTS,
    BLEU_NAMES,
    bleu_counts,
    bleu_scores,
    cider,
    rouge_l,
)
from eventcap.evaluation.metrics.overlap import ScoredVideo, line_up
from eventcap.evaluation.metrics.soda import Soda
from eventcap.evaluation.metrics.tally import Tallies
from eventcap.evaluation.references import References

Protocol = Literal[2018, 2021]

PLACEHOLDER = "abc123!@#"  # the 2018 protocol's reference for a prediction that overlaps no event enough


class DenseScorer:
    """Scores dense captions. `words` maps every sentence, and the placeholder, to its tokenised form."""

    def __init__(
        self,
        references: References,
        predictions: Predictions,
        words: Mapping[str, str],
        protocol: Protocol,
        seed: int,
    ) -> None:
        self._words, self._protocol, self._seed = words, protocol, seed
        self._videos, self._files = line_up(references, predictions), len(references.files)
        self._corpora = [self._pair_up(video) for video in self._videos]  # by video, then by threshold

    def meteor_pairs(self) -> Iterator[Pair]:
        return chain(chain.from_iterable(chain.from_iterable(self._corpora)), self._soda.meteor_pairs())

    def quick_tallies(self) -> Tallies:
        """The scores that need no METEOR."""
        shape = (len(self._corpora), len(THRESHOLDS))
        counts, rouge, consensus = np.zeros((*shape, BLEU_COUNTS)), np.zeros(shape), np.zeros(shape)
        for place, corpus in self._filled_corpora():
            counts[place] = [sum(column) for column in zip(*map(bleu_counts, corpus), strict=True)]
            rouge[place] = sum(map(rouge_l, corpus)) / len(corpus)
            consensus[place] = sum(cider(corpus)) / len(corpus)

        tallies = threshold_tallies("rouge_l", rouge) | threshold_tallies("cider", consensus)
        for name, values in zip(BLEU_NAMES, np.moveaxis(bleu_scores(counts), -1, 0), strict=True):
            tallies |= threshold_tallies(name, values)
        return tallies

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        pooled = np.zeros((len(self._corpora), len(THRESHOLDS), STATISTICS))
        for place, corpus in self._filled_corpora():
            pooled[place] = alignments.statistics(corpus).sum(axis=0)
        return threshold_tallies("meteor", meteor_score(pooled)) | self._soda.meteor_tallies(alignments)

    @cached_property
    def _soda(self) -> Soda:
        return Soda(self._videos, self._words, self._files)

    def _filled_corpora(self) -> Iterator[tuple[tuple[int, int], list[Pair]]]:
        for video, corpora in enumerate(self._corpora):
            for threshold, corpus in enumerate(corpora):
                if corpus:
                    yield (video, threshold), corpus

    def _pair_up(self, video: ScoredVideo) -> list[list[Pair]]:
        corpora: list[list[Pair]] = [[] for _ in THRESHOLDS]
        events = [event for reference in video.references for event in reference.events]
        if not events:
            return corpora
        overlaps = np.hstack([reference.tiou[:MOST_PREDICTIONS] for reference in video.references])
        for index, row in enumerate(overlaps.tolist()):
            hypothesis = self._words[video.predictions[index].sentence]
            unmatched = (hypothesis, (self._placeholder(video.id, index),))
            candidates = [
                (overlap, (hypothesis, tuple(self._words[caption] for caption in event.captions)))
                for overlap, event in zip(row, events, strict=True)
                if overlap
            ]
            for corpus, threshold in zip(corpora, THRESHOLDS.tolist(), strict=True):
                corpus += [pair for overlap, pair in candidates if overlap >= threshold] or [unmatched]
        return corpora

    def _placeholder(self, video_id: str, index: int) -> str:
        if self._protocol == 2018:
            return self._words[PLACEHOLDER]
        draw = random.Random(f"{self._seed} {video_id!a} {index}")
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(10, 20)))
