"""Caption scores for given events: each reference file on its own spans, then the mean over the files."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from eventcap.core.types import Annotations, Event, Prediction, Predictions, Video
from eventcap.datasets.frames import Seconds
from eventcap.evaluation.metrics.meteor import Alignments, Pair
from eventcap.evaluation.metrics.tally import Tallies, Tally, mean_of_tallies
from eventcap.evaluation.protocols.challenge import DenseScorer, Protocol
from eventcap.evaluation.protocols.corpus import CorpusScorer
from eventcap.evaluation.references import References

CORPUS_NAMES = ("corpus_bleu_4", "corpus_meteor", "corpus_rouge_l", "corpus_cider")
REPORTED_THRESHOLD = 0.9  # the tIoU at which UEDVC's Table 3 gives the challenge's scores of given events


class GivenEventScorer:
    """Scores captions of given events. `words` is as for `DenseScorer`, and also has the empty sentence."""

    def __init__(
        self,
        references: References,
        predictions: Predictions,
        words: Mapping[str, str],
        protocol: Protocol,
        seed: int,
    ) -> None:
        self._references = references
        self._files = [_OneFile(file, predictions, words, protocol, seed) for file in references.files]

    def meteor_pairs(self) -> Iterator[Pair]:
        return chain.from_iterable(file.meteor_pairs() for file in self._files)

    def quick_tallies(self) -> Tallies:
        return self._over_files([file.quick_tallies() for file in self._files])

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        return self._over_files([file.meteor_tallies(alignments) for file in self._files])

    def _over_files(self, each_file: list[Tallies]) -> Tallies:
        places = [self._references.places(file.ids) for file in self._files]
        videos = len(self._references.ids)
        tallies = {}
        for name in each_file[0]:
            parts = [file[name].regrouped(rows, videos) for file, rows in zip(each_file, places, strict=True)]
            if name == "soda_c_mr":  # this score takes each video's best file, not the mean
                tallies[name] = Tally(np.max([part.counts for part in parts], axis=0), parts[0].formula)
            else:
                tallies[name] = mean_of_tallies(parts)
        suffix = f"@{REPORTED_THRESHOLD}"
        return tallies | {
            name.removesuffix(suffix): tallies[name] for name in tallies if name.endswith(suffix)
        }


class _OneFile:
    """The scores that a file gives when it is the only reference, and the predictions are on its spans."""

    def __init__(
        self,
        file: Annotations,
        predictions: Predictions,
        words: Mapping[str, str],
        protocol: Protocol,
        seed: int,
    ) -> None:
        alone = References([file])
        self.ids = alone.ids
        answers = {name: on_annotated_spans(file[name], predictions.get(name, [])) for name in self.ids}
        listed = {name: answers[name] for name in self.ids if name in predictions}
        self._dense = DenseScorer(alone, listed, words, protocol, seed)
        self._corpus = CorpusScorer(
            [
                (words[answer.sentence], tuple(words[caption] for caption in event.captions))
                for name in self.ids
                for event, answer in zip(file[name].events, answers[name], strict=True)
            ]
        )
        self._video_of_segment = alone.places(name for name in self.ids for _ in file[name].events)

    def meteor_pairs(self) -> Iterator[Pair]:
        return chain(self._dense.meteor_pairs(), self._corpus.meteor_pairs())

    def quick_tallies(self) -> Tallies:
        return self._dense.quick_tallies() | self._by_video(self._corpus.quick_tallies())

    def meteor_tallies(self, alignments: Alignments) -> Tallies:
        corpus = self._by_video(self._corpus.meteor_tallies(alignments))
        return self._dense.meteor_tallies(alignments) | corpus

    def _by_video(self, by_segment: Tallies) -> Tallies:
        """The bootstrap draws whole videos, so the segments of each are summed."""
        return {
            f"corpus_{name}": tally.regrouped(self._video_of_segment, len(self.ids))
            for name, tally in by_segment.items()
        }


def answers_for(video: Video, predictions: Sequence[Prediction]) -> list[Prediction | None]:
    """For each of the video's events, the prediction on its span, or None if there is none.

    A span that the video has n times takes the first n predictions on it, and repeats the last if there are
    fewer. Each reference file asks separately, so one prediction serves all the files that share its span.
    """
    on_span: dict[tuple[float, float], list[Prediction]] = defaultdict(list)
    for prediction in predictions:
        on_span[prediction.start, prediction.end].append(prediction)
    by_start = sorted((*span, place) for place, span in enumerate(on_span))

    answers: list[Prediction | None] = []
    turns: Counter[Seconds] = Counter()
    for event in video.events:
        if (span := _span_meant(event, video.duration, on_span, by_start)) is None:
            answers.append(None)
        else:
            answers.append(on_span[span][min(turns[span], len(on_span[span]) - 1)])
            turns[span] += 1
    return answers


def _span_meant(
    event: Event, duration: float, predicted: Container[Seconds], by_start: list[tuple[float, float, int]]
) -> Seconds | None:
    """The predicted span that stands for the event's. `by_start` also has each one's place, to break ties."""
    written = event.start, event.end
    if written in predicted:
        return written
    # Other tools cut a span to the video's length. The added microsecond prefers one that is as written.
    cut = min(max(event.start, 0), duration), min(max(event.end, 0), duration)
    candidates = []
    for (start, end), handicap in ((written, 0), (cut, 1e-6)):
        near = by_start[bisect_left(by_start, (start - 1,)) : bisect_left(by_start, (start + 1,))]
        for first, last, place in near:
            gap = max(abs(first - start), abs(last - end)) + handicap
            # Other tools also round times, up or down: to whole seconds, or to tenths or something finer.
            if gap < (0.1 if first % 1 or last % 1 else 1.0):
                candidates.append((gap, place, (first, last)))
    return min(candidates)[2] if candidates else None


def on_annotated_spans(video: Video, predictions: Sequence[Prediction]) -> list[Prediction]:
    """One prediction for each event, with exactly its times. An event without an answer gets no words."""
    return [
        Prediction(event.start, event.end, answer.sentence if answer else "")
        for event, answer in zip(video.events, answers_for(video, predictions), strict=True)
    ]
