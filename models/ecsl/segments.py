"""Proposals from change points: a video is cut into segments, and its sentences are assigned to them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eventcap.datasets.frames import Features, Span, to_span
from eventcap.models.change_points import change_points, segmentations
from eventcap.models.ecsl.settings import EcslSettings

_STEP = 2**0.5  # the ratio between neighbouring penalties
_PENALTIES = [_STEP**power for power in range(-6, 9)]  # from 1/8 to 16
_COST_OF_SHARING = 0.2  # a sentence gives up at most this much cosine to get a segment of its own
_NEARLY_AS_GOOD = 0.8  # a span grows over neighbours that reach this share of its own segment's cosine


class Segments(NamedTuple):
    """A video, cut at its change points."""

    spans: list[Span]  # in rows of features; they cover the video, in order
    means: Features  # each segment's mean row, (segments, feature width)

    @classmethod
    def of(cls, features: Features, spans: list[Span]) -> "Segments":
        means = [features[first:last].mean(axis=0, dtype=np.float32) for first, last in spans]
        return cls(spans, np.stack(means))

    @property
    def rows(self) -> int:
        return self.spans[-1][1]

    def in_frames(self, span: Span, frames: int) -> Span:
        return to_span(*span, self.rows, frames)


class Placement(NamedTuple):
    span: Span  # in rows of features
    cosine: float  # of the sentence with the segment that the span grew from


def fit_penalty(videos: Iterable[tuple[Features, float]]) -> float:
    """The penalty that gives these videos about as many segments as they have sentences. No times are used.

    Each video comes as its features and its number of sentences.
    """
    surplus = np.zeros(len(_PENALTIES))
    for features, sentences in videos:
        surplus += [len(spans) - sentences for spans in segmentations(features, _PENALTIES)]
    # Clear cuts leave many penalties equally good. The middle one of them leaves room on both sides.
    best = np.flatnonzero(np.abs(surplus) == np.abs(surplus).min())
    return float(_PENALTIES[best[len(best) // 2]])


def cut(features: Features, settings: EcslSettings, sentences: int = 0) -> list[Span]:
    """Cut a video. The penalty may move one step, to give about as many segments as there are `sentences`.

    A single sentence may be a mere query, which says nothing about the number of events.
    """
    penalty = settings.change_penalty
    assert penalty, "a new model fits its penalty before it cuts any video"
    if sentences <= 1:
        return change_points(features, penalty)
    cuts = segmentations(features, [penalty, penalty * _STEP, penalty / _STEP])
    return min(cuts, key=lambda spans: (abs(len(spans) - sentences), -len(spans)))


def place(cosines: NDArray[np.floating], spans: list[Span], most: int = 1) -> list[list[Placement]]:
    """Up to `most` placements for each sentence of a video, from their cosines, (sentences, segments).

    The first is the sentence's assigned segment. The rest are the other segments, the best match first.
    """
    placements = []
    for own, row in zip(assign(cosines), cosines, strict=True):
        ranked = [own, *(other for other in np.argsort(-row, kind="stable") if other != own)]
        placements.append([Placement(_grown(row, spans, each), float(row[each])) for each in ranked[:most]])
    return placements


def assign(cosines: NDArray[np.floating]) -> list[int]:
    """Each sentence's segment, by the Hungarian method. Most sentences describe different segments.

    A sentence may also take its best segment when another sentence has it, at a cost. So events can overlap,
    and there can be more sentences than segments.
    """
    from scipy.optimize import linear_sum_assignment  # late, since it is slow to import

    # What a sentence gains by having each segment to itself, compared with sharing its best one.
    gains = (cosines - cosines.max(axis=1, keepdims=True) + _COST_OF_SHARING).clip(min=0)
    chosen = cosines.argmax(axis=1)
    for sentence, own in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
        if gains[sentence, own] > 0:
            chosen[sentence] = own
    return [int(own) for own in chosen]


def _grown(cosines: NDArray[np.floating], spans: list[Span], own: int) -> Span:
    """An event may last for several segments, so its span takes in neighbours that match about as well."""
    joins = (cosines >= _NEARLY_AS_GOOD * cosines[own]) & (_NEARLY_AS_GOOD * cosines <= cosines[own])
    first = last = own
    while first > 0 and joins[first - 1]:
        first -= 1
    while last + 1 < len(spans) and joins[last + 1]:
        last += 1
    return spans[first][0], spans[last][1]
