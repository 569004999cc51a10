"""A tally keeps a score as counts for each video, so that any subset or resample is scored by one sum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Scores = dict[str, float]


@dataclass(frozen=True)
class Tally:
    """`formula` turns the sum of the videos' `counts` into the score, and keeps any leading axes."""

    counts: Array  # (videos, ...)
    formula: Callable[[Array], Array]

    def score(self, weights: Array) -> Array:
        """The score with each video counted `weights` times: (..., videos) gives (...)."""
        return self.formula(np.tensordot(weights, self.counts, axes=1))

    def regrouped(self, places: Sequence[int], videos: int) -> "Tally":
        """A tally of `videos` rows, with row i added to row `places[i]`. Empty rows do not count."""
        counts = np.zeros((videos, *self.counts.shape[1:]))
        np.add.at(counts, list(places), self.counts)
        return Tally(counts, self.formula)


Tallies = dict[str, Tally]


def ratio(above: ArrayLike, below: ArrayLike) -> Array:
    """Divide, with 0 wherever the divisor is 0."""
    above, below = np.broadcast_arrays(above, below)
    return np.divide(above, below, out=np.zeros(above.shape), where=below != 0)


def mean_tally(values: ArrayLike, sizes: ArrayLike = 1.0) -> Tally:
    """The sum of the values divided by the sum of the sizes. A video with 0 for both does not count."""
    counts = np.stack(np.broadcast_arrays(values, sizes), axis=-1).astype(float)
    return Tally(counts, lambda sums: ratio(sums[..., 0], sums[..., 1]))


def mean_of_tallies(parts: Sequence[Tally]) -> Tally:
    """The mean of scores that share a formula, leaving out any part that has none of the counted videos."""
    formula = parts[0].formula

    def mean(sums: Array) -> Array:
        scores = formula(sums)  # (..., parts)
        counted = sums.reshape(*scores.shape, -1).any(axis=-1)
        return ratio((scores * counted).sum(axis=-1), counted.sum(axis=-1))

    return Tally(np.stack([part.counts for part in parts], axis=1), mean)


def scores_of(tallies: Mapping[str, Tally], weights: Array) -> Scores:
    return {name: float(tally.score(weights)) for name, tally in tallies.items()}
