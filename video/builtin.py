"""A backbone without weights: a picture's colours and edges, and how the edges have moved.

It is enough for the demo's shapes and for trying the commands offline, but not for real footage.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from eventcap.datasets.frames import Features

_SIDE = 64  # pictures are shrunk to this square
_LEVELS = 3  # of red, green and blue
_DIRECTIONS = 12  # of edges
_FAINT = 0.08  # a weaker gradient is noise from compression
_FAST = 0.05  # a move of this share of the picture, between two samples


class BuiltinBackbone:
    def __init__(self) -> None:
        self.source = "builtin"
        # Models depend on these features, so any change to them needs a new version.
        self.preprocessing: dict[str, Any] = {"model_type": "builtin", "version": 1}

    def embed(self, pictures: Iterable[Image.Image]) -> Iterator[Features]:
        earlier = None
        for picture in pictures:
            pixels = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float32) / 256
            strength, angle = _edges(pixels)
            place = _place(strength)
            motion = np.zeros(3) if earlier is None or place is None else np.tanh((place - earlier) / _FAST)
            where = np.zeros(3) if place is None else place
            yield np.concatenate([_colours(pixels), _directions(strength, angle), where, motion])[None]
            earlier = place


def _colours(pixels: Features) -> Features:
    """The share of each colour. The root lets a small patch show beside a large background."""
    bins = (pixels * _LEVELS).astype(int) @ _LEVELS ** np.arange(3)
    return np.sqrt(np.bincount(bins.ravel(), minlength=_LEVELS**3) / bins.size)


def _edges(pixels: Features) -> tuple[Features, Features]:
    """The strength and the angle of the gradient at each pixel."""
    brightness = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    down, across = np.gradient(brightness)
    return np.maximum(np.hypot(down, across) - _FAINT, 0), np.arctan2(down, across)


def _directions(strength: Features, angle: Features) -> Features:
    """The share of the edges that faces each way."""
    bins = np.round(angle / (2 * np.pi) * _DIRECTIONS).astype(int) % _DIRECTIONS
    totals = np.bincount(bins.ravel(), strength.ravel(), _DIRECTIONS)
    return totals / (totals.sum() or 1)


def _place(strength: Features) -> Features | None:
    """The centre (x, y) of the edges and their diameter, as shares of the picture. None if it is blank."""
    if not (total := strength.sum()):
        return None
    positions = (np.arange(_SIDE) + 0.5) / _SIDE
    profiles = np.stack([strength.sum(axis=0), strength.sum(axis=1)]) / total  # (2, side)
    centre = profiles @ positions
    variance = (profiles * (positions - centre[:, None]) ** 2).sum()
    return np.append(centre, 2 * np.sqrt(variance))
