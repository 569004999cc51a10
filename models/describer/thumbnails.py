"""Thumbnails, which cost almost nothing, and what they tell: blank pictures, cuts, writing and new slides."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise, product, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eventcap.datasets.frames import Features
from eventcap.models.describer.colours import WIDTH as COLOUR_WIDTH
from eventcap.models.describer.colours import colour_histogram

THUMBNAILS = "thumbnails"  # the backbone's name
_SIZE = (48, 27)
WIDTH = COLOUR_WIDTH + _SIZE[0] * _SIZE[1] * 3

_NOISE = 8  # in levels of 255. A thumbnail's cell averages many pixels, so a camera's grain stays below this.
_BLACK = 24  # the brightest level that still counts as black
_LONGEST_FADE = 60  # rows. A blank picture that stays longer is a scene, over which someone may speak.
_MOST_MOTION = 0.1  # the share of a still picture that may move, such as a speaker in a slide's corner
_LEAST_REPLACED = 0.005  # the share of a slide that must go for the next to be another; a clock is smaller
_TRANSITION = 3  # the rows on each side of a change that a dissolve or a fade may take


class ThumbnailBackbone:
    """Each row is a picture's colour histogram, followed by its thumbnail's levels."""

    def __init__(self) -> None:
        self.source = THUMBNAILS
        self.preprocessing: dict[str, Any] = {"model_type": THUMBNAILS, "version": 1}

    def embed(self, pictures: Iterable[Image.Image]) -> Iterator[Features]:
        for picture in pictures:
            thumbnail = picture.resize(_SIZE, Image.Resampling.BOX)
            yield np.concatenate([colour_histogram(thumbnail), np.asarray(thumbnail).ravel()])[None]


class Thumbnails:
    """A video without its black bars and fades, so that a fade is one cut and no scene.

    Positions count only the rows that are kept, and `rows` gives each one's row in the video.
    """

    def __init__(self, features: Features) -> None:
        self._pictures = features[:, COLOUR_WIDTH:].reshape(-1, _SIZE[1], _SIZE[0], 3)
        runs = groupby(range(len(features)), key=lambda row: is_blank(self._pictures[row]))
        listed = ((blank, list(run)) for blank, run in runs)
        kept = [row for blank, run in listed if not blank or len(run) > _LONGEST_FADE for row in run]
        self.rows = kept or list(range(len(features)))
        samples = self._pictures[self.rows[:: len(self.rows) // 100 + 1]]
        is_lit = (samples.max(axis=3) > _BLACK).mean(axis=0) > 0.2  # a title may cover the bars for a while
        self._bars = _bar(is_lit.any(axis=0)), _bar(is_lit.any(axis=1))
        self._steps = np.array([0.0, *(self.difference(*pair) for pair in pairwise(range(len(self.rows))))])

    def __len__(self) -> int:
        return len(self.rows)

    def without_bars(self, picture: Image.Image) -> Image.Image:
        left, top = (
            bar * side // cells for bar, side, cells in zip(self._bars, picture.size, _SIZE, strict=True)
        )
        return picture.crop((left, top, picture.width - left, picture.height - top))

    def difference(self, first: int, second: int) -> float:
        """The share of the picture that differs by more than noise."""
        return float(np.mean(np.abs(self._at(first) - self._at(second)) > _NOISE))

    def sharpest_change(self, first: int, last: int) -> int:
        """The position from `first` to `last` that differs most from the one before it."""
        return first + int(self._steps[first : last + 1].argmax())

    def still_changes(self, least_length: int) -> dict[int, bool]:
        """Where one still picture gives way to another, and for each, whether their background is the same.

        The same background means a change of slide, to which a picture encoder is nearly blind.
        """
        changes, previous = {}, 0
        for at in range(least_length, len(self) - least_length + 1):
            is_peak = (
                self._steps[at] and self.sharpest_change(max(at - _TRANSITION, 0), at + _TRANSITION) == at
            )
            if is_peak and at >= previous + least_length:
                # Other pictures may lie between the two: a transition, or a slide that is skipped over.
                ends = [
                    end for end in (at, at - _TRANSITION, at - least_length) if end >= previous + least_length
                ]
                starts = at, min(at + _TRANSITION, len(self) - least_length)
                pairs = product(
                    (range(end - least_length, end) for end in ends),
                    (range(s, s + least_length) for s in starts),
                )
                if share := next(filter(None, starmap(self._replaced, pairs)), 0):
                    changes[at], previous = share < 0.5, at
        return changes

    def _replaced(self, before: range, after: range) -> float:
        """The share that differs between two still pictures. It is 0 if either moves, or if one only adds."""
        old, new = (np.stack([self._at(position) for position in each]) for each in (before, after))
        moves = np.maximum(old.std(axis=0), new.std(axis=0)) > _NOISE / 2
        old, new = old.mean(axis=0), new.mean(axis=0)
        differs = ~moves & (np.abs(old - new) > _NOISE)
        is_ink = np.abs(old - np.median(old, axis=0)) > _NOISE  # a new bullet point replaces only background
        is_replaced = differs.mean() > 0.5 or (differs & is_ink).mean() > _LEAST_REPLACED + moves.mean() / 2
        return float(differs.mean()) if is_replaced and moves.mean() < _MOST_MOTION else 0.0

    def _at(self, position: int) -> NDArray[np.float32]:
        (left, top), picture = self._bars, self._pictures[self.rows[position]]
        return picture[top : _SIZE[1] - top, left : _SIZE[0] - left].astype(np.float32).reshape(-1, 3)


def _bar(is_lit: NDArray[np.bool_]) -> int:
    """How many cells are black at both ends of a line. An upright video in a wide frame leaves a third."""
    return min(int(is_lit.argmax()), int(is_lit[::-1].argmax()), len(is_lit) // 3)


def shows_writing(picture: Image.Image) -> bool:
    """Whether it is a slide or a title card: a plain background, on which some lines cross many strokes."""
    grey = picture.convert("L")
    box = grey.point(lambda level: level > _BLACK).getbbox()
    # Black around a lit picture is bars, which are cut off. Between letters, it is a card's background.
    if box and np.median(np.asarray(grey.crop(box))) > _BLACK:
        picture = picture.crop(box)
    levels = np.asarray(picture.convert("RGB").resize((256, 144), Image.Resampling.BOX), np.int16)
    steps = np.abs(np.diff(levels, axis=1)).max(axis=2)
    background = np.mean(np.abs(levels - np.median(levels, axis=(0, 1))).max(axis=2) <= 2 * _NOISE)
    lines = np.sum((steps > 5 * _NOISE).sum(axis=1) >= 16)
    is_sparse = np.mean(steps <= _NOISE / 2) >= 0.85
    return bool(background >= 0.5 and lines >= (4 if is_sparse else 50))


def is_blank(levels: NDArray[Any]) -> bool:
    """Whether a picture is all black or all white."""
    return bool((levels.max() <= _BLACK or levels.min() >= 255 - _BLACK) and np.ptp(levels) <= _NOISE)
