"""Picks a training caption for an event, by kernel ridge regression from its features to each one's score."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event, Prediction, Video
from eventcap.datasets.frames import Features, to_span
from eventcap.evaluation.candidates import Candidates, score_candidates
from eventcap.evaluation.references import has_caption

Vectors = NDArray[np.float32]

# Fitting takes memory in the square of the events, and time in their cube.
_MOST_EVENTS, _MOST_CAPTIONS = 6000, 4000
_QUERIES_A_BATCH = 512
# What the squared distances weigh in the kernel: the event's and the video's features, then the times.
_LOOK_WEIGHTS = np.array([0.5, 0.5], np.float32)
_TIME_WEIGHTS = np.array([0.1, 0.25, 0.25], np.float32)
_SHRINKAGES = (1.0, 0.3, 3.0, 10.0, 30.0)  # the first wins a tie


@dataclass(frozen=True)
class Query:
    """What the regression knows of an event."""

    looks: Vectors  # (2, width): the mean features of the event, and of its whole video
    times: tuple[float, float, float]  # the logarithm of its length, and its ends as shares of the duration


def queries(video: Video, features: Features, events: Iterable[Event | Prediction]) -> Iterator[Query]:
    whole = features.mean(axis=0, dtype=np.float32)
    for event in events:
        if video.clip or video.duration <= 0:
            yield Query(np.stack([whole, whole]), (0, 0, 1))
            continue
        start, end = sorted((event.start, event.end))
        own = features[slice(*to_span(start, end, video.duration, len(features)))].mean(0, dtype=np.float32)
        times = np.log(max(end - start, 0.5)), start / video.duration, end / video.duration
        yield Query(np.stack([own, whole]), times)


@dataclass(frozen=True)
class Retrieval:
    shrinkage: float
    centre: Vectors  # the mean of the training events' features
    spread: Vectors  # and their standard deviation
    points: Vectors  # a row for each training event
    captions: list[str]
    expected: Vectors  # each caption's mean score
    coefficients: Vectors  # (events, captions)

    @classmethod
    def fit(cls, videos: Iterable[tuple[Video, Features]], dense: bool = False) -> Self:
        """Fit on the first videos, and read no more once they have enough events.

        With `dense`, it aims at dense captioning's scores, and otherwise at a corpus's CIDEr.
        """
        events, known = list[tuple[str, Event]](), list[Query]()
        for video, features in videos:
            captioned = list(filter(has_caption, video.events))[: _MOST_EVENTS - len(events)]
            events += [(video.id, event) for event in captioned]
            known += queries(video, features, captioned)
            if len(events) == _MOST_EVENTS:
                break
        if not events:
            raise EventcapError("The videos to fit on have no captions. Give --train shards that have some.")
        looks = np.stack([each.looks[0] for each in known])
        centre, spread = looks.mean(axis=0), looks.std(axis=0)
        spread += spread.mean() / 10 + 1e-12  # a feature that hardly varies must not be blown up
        points = _points(known, centre, spread)
        del known, looks
        candidates = score_candidates(events, _MOST_CAPTIONS, dense)
        kernel = _kernel(points, points)
        held_out = np.array([zlib.crc32(repr(video_id).encode()) % 4 == 0 for video_id, _ in events])
        shrinkage = _best_shrinkage(kernel, candidates, held_out)
        coefficients = _solve(kernel, shrinkage, candidates.gains)
        return cls(shrinkage, centre, spread, points, candidates.captions, candidates.expected, coefficients)

    def captions_for(self, asked: Sequence[Query]) -> Iterator[str]:
        for first in range(0, len(asked), _QUERIES_A_BATCH):
            points = _points(asked[first : first + _QUERIES_A_BATCH], self.centre, self.spread)
            scores = _kernel(points, self.points) @ self.coefficients + self.expected
            yield from (self.captions[best] for best in scores.argmax(axis=1))


def _best_shrinkage(kernel: Vectors, candidates: Candidates, held_out: NDArray[np.bool_]) -> float:
    """The shrinkage whose captions score best on the held-out events, when it is fitted on the others."""

    def score(shrinkage: float) -> float:
        weights = _solve(kernel[np.ix_(~held_out, ~held_out)], shrinkage, kernel[np.ix_(~held_out, held_out)])
        best = (weights.T @ candidates.gains[~held_out] + candidates.expected).argmax(axis=1)
        scores = candidates.gains[held_out.nonzero()[0], best] + candidates.expected[best]
        return round(float(scores.mean()), 6)

    return max(_SHRINKAGES, key=score) if 0 < held_out.mean() < 1 else _SHRINKAGES[0]


def _solve(kernel: Vectors, shrinkage: float, targets: Vectors) -> Vectors:
    """Ridge regression's coefficients. The kernel is overwritten, to save memory."""
    kernel[np.diag_indices_from(kernel)] += shrinkage
    return cho_solve(cho_factor(kernel.T, overwrite_a=True), targets)


def _points(events: Sequence[Query], centre: Vectors, spread: Vectors) -> Vectors:
    """Vectors whose squared distance is the kernel's weighted sum, with features of unit length."""
    looks = np.stack([each.looks for each in events])
    looks -= centre
    looks /= spread
    looks *= np.sqrt(_LOOK_WEIGHTS)[:, None] / np.linalg.norm(looks, axis=2, keepdims=True).clip(min=1e-12)
    times = np.array([each.times for each in events], np.float32) * np.sqrt(_TIME_WEIGHTS)
    return np.hstack([looks.reshape(len(events), -1), times])


def _kernel(first: Vectors, second: Vectors) -> Vectors:
    """The RBF kernel, computed in place since it is the largest array here."""
    kernel = first @ second.T
    kernel *= 2
    kernel -= np.einsum("ij,ij->i", first, first)[:, None]
    kernel -= np.einsum("ij,ij->i", second, second)
    return np.exp(kernel, out=kernel)
