"""Caption scores of one corpus, as results on trimmed clips and on YouCook2's segments are published."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from eventcap.core.types import Predictions
from eventcap.evaluation.metrics.meteor import Alignments, Pair, meteor_score
from eventcap.evaluation.metrics.ngrams import BLEU_NAMES, bleu_counts, bleu_scores, cider, rouge_l
from eventcap.evaluation.metrics.tally import Array, Tallies, Tally, mean_tally
from eventcap.evaluation.references import References


class CorpusScorer:
    """Scores (hypothesis, references) pairs as one corpus. The tallies have a row for each pair."""

    def __init__(self, corpus: Sequence[Pair]) -> None:
        self._corpus = corpus

    def meteor_pairs(self) -> Iterator[Pair]:
        return iter(self._corpus)

    def quick_tallies(self) -> Tallies:
        counts = np.array([bleu_counts(pair) for pair in self._corpus], dtype=float)
        return {
            **{name: _bleu_tally(counts, order) for order, name in enumerate(BLEU_NAMES)},
            # pycocoevalcap's ROUGE-L would give an empty caption full marks against an empty reference.
            "rouge_l": mean_tally([rouge_l(pair) if pair[0] else 0.0 for pair in self._corpus]),
            "cider": mean_tally(cider(self._corpus)),
        }

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        return {"meteor": Tally(alignments.statistics(self._corpus), meteor_score)}


def clip_corpus(references: References, predictions: Predictions, words: Mapping[str, str]) -> list[Pair]:
    """A clip's sentence is that of its most confident prediction, and empty if it has none."""
    corpus = []
    for clip in references.ids:
        best = max(predictions.get(clip, []), key=lambda prediction: prediction.confidence, default=None)
        events = [event for video in references.versions(clip) for event in video.events]
        captions = tuple(words[caption] for event in events for caption in event.captions)
        corpus.append((words[best.sentence] if best else "", captions or ("",)))
    return corpus


def _bleu_tally(counts: Array, order: int) -> Tally:
    return Tally(counts, lambda sums: bleu_scores(sums)[..., order])
