"""SODA_c: an F-measure over the best matching of predictions to events that tells the story in order."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from eventcap.evaluation.metrics.meteor import Alignments, Pair, meteor_score
from eventcap.evaluation.metrics.overlap import Overlaps, ScoredVideo, spans
from eventcap.evaluation.metrics.tally import Array, Tallies, Tally, mean_tally, ratio


def soda_names(files: int) -> tuple[str, ...]:
    return ("soda_c", "soda_c_old", *(["soda_c_mr"] if files > 1 else []), "soda_c_all")


def best_ordered_matching(weights: Array) -> float:
    """The largest sum of weights, none negative, over one-to-one matchings that keep both orders."""
    if len(weights) > weights.shape[1]:
        weights = weights.T  # Python loops over the shorter side
    best = np.zeros(weights.shape[1] + 1)  # best[j]: the rows so far against the first j columns
    for row in weights:
        best[1:] = np.maximum.accumulate(np.maximum(best[1:], best[:-1] + row))
    return float(best[-1])


class Soda:
    """SODA's scores. `words` maps every sentence to its tokenised form."""

    def __init__(self, videos: Sequence[ScoredVideo], words: Mapping[str, str], files: int) -> None:
        self._videos, self._words, self._files = videos, words, files
        self._pairs = [
            [self._overlapping_pairs(video, reference) for reference in video.references] for video in videos
        ]

    def meteor_pairs(self) -> Iterator[Pair]:
        return chain.from_iterable(chain.from_iterable(self._pairs))

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        sentence_scores = meteor_score(alignments.table)
        annotated, sizes, totals, totals_in_file_order = np.zeros((4, len(self._videos), self._files))
        for number, video in enumerate(self._videos):
            for reference, pairs in zip(video.references, self._pairs[number], strict=True):
                weights = reference.tiou.copy()
                weights[weights > 0] *= sentence_scores[[alignments.rows[pair] for pair in pairs]]
                weights = weights[_by_start(spans(video.predictions))]
                place = number, reference.file
                annotated[place], sizes[place] = 1, sum(weights.shape)
                totals[place] = best_ordered_matching(weights[:, _by_start(spans(reference.events))])
                totals_in_file_order[place] = best_ordered_matching(weights)

        listed = np.array([video.listed for video in self._videos])
        f_measure = ratio(2 * totals, sizes)
        return {
            "soda_c": _mean_over_files(f_measure, annotated * listed[:, None]),
            "soda_c_old": _mean_over_files(2 * totals, sizes * listed[:, None]),
            "soda_c_mr": mean_tally(ratio(2 * totals_in_file_order, sizes).max(axis=1), listed),
            "soda_c_all": _mean_over_files(f_measure, annotated),
        }

    def _overlapping_pairs(self, video: ScoredVideo, reference: Overlaps) -> list[Pair]:
        # The official tool swaps the roles: the annotated sentence is the hypothesis.
        return [
            (
                self._words[reference.events[event].captions[0]],
                (self._words[video.predictions[row].sentence],),
            )
            for row, event in np.argwhere(reference.tiou > 0).tolist()
        ]


def _by_start(times: Array) -> list[int]:
    return np.argsort(times[:, 0], kind="stable").tolist()


def _mean_over_files(values: Array, sizes: Array) -> Tally:
    """Each file's summed values over its summed sizes, averaged over files. Both are (videos, files)."""

    def formula(sums: Array) -> Array:
        value, size = sums[..., 0], sums[..., 1]
        return ratio(ratio(value, size).sum(axis=-1), (size > 0).sum(axis=-1))

    return Tally(np.stack([values, sizes], axis=-1), formula)
