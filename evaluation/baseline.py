"""The blind baseline: it knows a video's duration, never looks at it, and always gives the same caption."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, combinations, pairwise, permutations
from statistics import fmean, median_high
from typing import Any, ClassVar, get_args

import numpy as np

from eventcap.core.types import Prediction, Video
from eventcap.evaluation.candidates import score_candidates
from eventcap.evaluation.folds import AnnotatedVideo
from eventcap.evaluation.metrics.detection import MOST_PREDICTIONS, THRESHOLDS
from eventcap.evaluation.metrics.localisation import LOCALISATION_THRESHOLDS
from eventcap.evaluation.metrics.overlap import spans, tiou
from eventcap.evaluation.metrics.tally import Array, ratio
from eventcap.evaluation.references import ScoredTask, has_caption

Window = tuple[float, float]  # a start and an end, as shares of the duration

_CANDIDATES = np.array(list(combinations(np.arange(21) / 20, 2)))  # every window on a 5% grid
_PIECE_WIDTHS = (1.0, 0.8, 0.6, 1.2, 1.4)
_GROUPS, _FEWEST_TO_GROUP = 8, 200  # of videos by duration, each with windows of its own
_MOST_COMPARED = 2000  # videos on which the kinds of events are compared
_MOST_EVENTS, _MOST_CAPTIONS = 10_000, 256  # that the caption is chosen on, and among


@dataclass(frozen=True)
class Pieces:
    """A video of D seconds gets `scale * D ** power` events, evenly spaced within `extent`."""

    scale: float
    power: float
    extent: Window
    width: float  # as a multiple of the spacing, so they overlap if it is above 1

    def windows(self, duration: float) -> list[Window]:
        count = min(max(1, round(self.scale * max(duration, 0) ** self.power)), MOST_PREDICTIONS)
        first, spacing = self.extent[0], (self.extent[1] - self.extent[0]) / count
        middles, half = (
            (first + (number + 0.5) * spacing for number in range(count)),
            self.width * spacing / 2,
        )
        return [(max(0.0, middle - half), min(1.0, middle + half)) for middle in middles]

    def __str__(self) -> str:
        count, extent = f"{self.scale:.2g} * seconds^{self.power:.2f}", _percent(self.extent)
        return f"{count} pieces over {extent}, {self.width:g} times their spacing long"


@dataclass(frozen=True)
class Group:
    """The windows for videos of up to `longest` seconds."""

    longest: float
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class BlindBaseline:
    """The rival that every task has. `rivals.Rival` describes its methods."""

    name: ClassVar[str] = "blind_baseline"
    tasks: ClassVar[tuple[ScoredTask, ...]] = get_args(ScoredTask)
    reads_features: ClassVar[bool] = False

    windows: tuple[Window, ...]  # none for given events or pieces; for localisation, one for each threshold
    caption: str  # empty if it was fitted on times alone
    pieces: Pieces | None = None
    groups: tuple[Group, ...] = ()  # from short to long; a video that is too long for them gets the pieces

    @classmethod
    def fit(cls, examples: Sequence[AnnotatedVideo], task: ScoredTask, fitted: object) -> "BlindBaseline":
        videos = [example.video for example in examples]
        if task == "localisation":  # each threshold gets its own window, since none suits them all
            return cls(tuple(_best_single_window(videos, at) for at in LOCALISATION_THRESHOLDS.values()), "")
        return cls((), _fit_caption(videos, dense=False)) if task == "given_events" else fit_baseline(videos)

    def answer(self, examples: Sequence[AnnotatedVideo]) -> list[list[Prediction]]:
        return [self.predict(example.video) for example in examples]

    def predict(self, video: Video) -> list[Prediction]:
        windows = self.pieces.windows(video.duration) if self.pieces else self.windows
        windows = next((group.windows for group in self.groups if video.duration <= group.longest), windows)
        if not windows:
            return [Prediction(event.start, event.end, self.caption) for event in video.events]
        length = video.duration
        return [Prediction(start * length, end * length, self.caption) for start, end in windows]

    def summary(self, task: ScoredTask) -> dict[str, Any]:
        windows = ", ".join(map(_percent, self.windows))
        events = str(self.pieces or f"windows {windows}")
        if self.groups:
            longest = self.groups[-1].longest
            events = f"windows for each of {len(self.groups)} durations, and beyond {longest:.0f} s {events}"
        description = {
            "dense_captioning": f'{events}, each captioned "{self.caption}"',
            "given_events": f'the annotated spans, each captioned "{self.caption}"',
            "detection": events,
            "clip_captioning": f'"{self.caption}"',
            "localisation": f"the best single window for each threshold: {windows}",
        }[task]
        return asdict(self) | {"description": description}


def fit_baseline(videos: Sequence[Video]) -> BlindBaseline:
    dense = not all(video.clip for video in videos)
    return replace(fit_spans(videos), caption=_fit_caption(videos, dense))


def fit_spans(videos: Sequence[Video]) -> BlindBaseline:
    """Fixed windows, even pieces or windows by duration, whichever have the best F1, and no caption."""
    if all(video.clip for video in videos):
        return BlindBaseline(((0.0, 1.0),), "")
    sample = _shuffled(videos)[:_MOST_COMPARED]

    def f1(baseline: BlindBaseline) -> float:
        return _f1(baseline, sample)

    pieces = max((BlindBaseline((), "", each) for each in _fit_pieces(videos)), key=f1)
    best = max(BlindBaseline(_best_windows(videos), ""), pieces, key=f1)
    if len(sample) >= _FEWEST_TO_GROUP:
        # So many windows would flatter themselves on the videos that they were fitted on.
        halves = permutations([sample[::2], sample[1::2]])
        if fmean(_f1(replace(pieces, groups=_fit_groups(one)), other) for one, other in halves) > f1(best):
            return replace(pieces, groups=_fit_groups(videos))
    return best


def _shuffled(videos: Sequence[Video]) -> list[Video]:
    """An order to sample in, which is the same whichever files or shards the videos came from."""
    return sorted(videos, key=lambda video: zlib.crc32(repr(video).encode()))


def _fit_caption(videos: Sequence[Video], dense: bool) -> str:
    events = [(video.id, event) for video in _shuffled(videos) for event in filter(has_caption, video.events)]
    if not events:
        return ""
    candidates = score_candidates(events[:_MOST_EVENTS], _MOST_CAPTIONS, dense)
    return candidates.captions[candidates.expected.argmax()]


def _fit_pieces(videos: Sequence[Video]) -> list[Pieces]:
    """Pieces of each width, in a number that follows the videos' own by log-log regression."""
    seconds, events = np.log(sorted((video.duration, len(video.events)) for video in videos)).T
    power = float(np.clip(np.mean((seconds - seconds.mean()) * events) / (seconds.var() + 1e-6), 0, 1))
    ends = [(each.min(), each.max()) for each in (spans(video.events) / video.duration for video in videos)]
    first, last = np.median(ends, axis=0).clip(0, 1).tolist()
    scale = math.exp(events.mean() - power * seconds.mean())
    return [Pieces(scale, power, (first, last), width) for width in _PIECE_WIDTHS]


def _fit_groups(videos: Sequence[Video]) -> tuple[Group, ...]:
    """Equal shares of the videos by duration. Each is fitted with its neighbours, to overfit less."""
    ordered = sorted(_shuffled(videos), key=lambda video: video.duration)
    shares = [
        ordered[first:last] for first, last in pairwise(np.linspace(0, len(videos), _GROUPS + 1, dtype=int))
    ]
    return tuple(
        Group(share[-1].duration, _best_windows(list(chain(*shares[max(0, number - 1) : number + 2]))))
        for number, share in enumerate(shares)
    )


def _f1(baseline: BlindBaseline, videos: Sequence[Video]) -> float:
    recall = precision = 0.0
    for video in videos:
        passed = np.searchsorted(THRESHOLDS, tiou(spans(baseline.predict(video)), spans(video.events)))
        recall, precision = recall + passed.max(axis=0).mean(), precision + passed.max(axis=1).mean()
    return float(ratio(2 * recall * precision, (recall + precision) * len(videos) * len(THRESHOLDS)))


def _best_single_window(videos: Sequence[Video], threshold: float) -> Window:
    """The window that overlaps the most events by at least `threshold`."""
    events = _relative_spans(videos)
    hits = [np.count_nonzero(tiou(window[None], events) >= threshold) for window in _CANDIDATES]
    start, end = _CANDIDATES[np.argmax(hits)].tolist()
    return start, end


def _best_windows(videos: Sequence[Video]) -> tuple[Window, ...]:
    """As many windows as a typical video has events, placed for the challenge's F1."""
    event_counts = np.array([len(video.events) for video in videos])
    events = _relative_spans(videos)
    # passed[w, e] is the share of the thresholds at which window w matches event e.
    passed = np.stack([np.searchsorted(THRESHOLDS, tiou(window[None], events)[0]) for window in _CANDIDATES])
    passed = passed.astype(np.float32) / len(THRESHOLDS)
    event_weights = np.repeat(1 / (event_counts * len(videos)), event_counts)
    precisions = np.maximum.reduceat(passed, event_counts.cumsum() - event_counts, axis=1).mean(axis=1)

    def f1_with_each_candidate(others: list[int]) -> Array:
        recall = np.maximum(passed, passed[others].max(axis=0, initial=0)) @ event_weights
        precision = (precisions + precisions[others].sum()) / (len(others) + 1)
        f1 = ratio(2 * recall * precision, recall + precision)
        f1[others] = -1
        return f1

    chosen: list[int] = []
    for _ in range(min(median_high(event_counts.tolist()), len(_CANDIDATES))):
        chosen.append(int(f1_with_each_candidate(chosen).argmax()))
    # The greedy choice is then improved a window at a time, until no move helps.
    improved = True
    while improved:
        improved = False
        for slot in range(len(chosen)):
            f1 = f1_with_each_candidate(chosen[:slot] + chosen[slot + 1 :])
            if f1.max() > f1[chosen[slot]] + 1e-6:
                chosen[slot], improved = int(f1.argmax()), True
    return tuple((start, end) for start, end in _CANDIDATES[sorted(chosen)].tolist())


def _percent(window: Window) -> str:
    return f"{100 * window[0]:.0f}-{window[1]:.0%}"


def _relative_spans(videos: Sequence[Video]) -> Array:
    return np.concatenate([spans(video.events) / video.duration for video in videos])
