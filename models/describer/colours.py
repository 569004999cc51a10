"""Colour histograms: a backbone without weights, whose features cost very little."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from eventcap.datasets.frames import Features

COLOURS = "colours"  # the backbone's name
BINS = (12, 4, 4)  # of hue, saturation and value
WIDTH = int(np.prod(BINS))

_SIDE = 64  # pictures are shrunk to this square


class ColourBackbone:
    def __init__(self) -> None:
        self.source = COLOURS
        self.preprocessing: dict[str, Any] = {"model_type": COLOURS, "version": 1}

    def embed(self, pictures: Iterable[Image.Image]) -> Iterator[Features]:
        return (colour_histogram(picture)[None] for picture in pictures)


def colour_histogram(picture: Image.Image) -> Features:
    """The square root of each bin's share, so that distances between histograms are Hellinger distances."""
    small = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("HSV")
    levels = np.asarray(small).reshape(-1, 3) * np.array(BINS) // 256
    counts = np.bincount(np.ravel_multi_index(tuple(levels.T), BINS), minlength=WIDTH)
    return np.sqrt(counts / len(levels))
