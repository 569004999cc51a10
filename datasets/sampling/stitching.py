"""Joining clips into an untrimmed video with known boundaries, so that clip data teaches detection too."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from eventcap.core.types import Event, Video
from eventcap.datasets.frames import Features

FEWEST_CLIPS, MOST_CLIPS = 2, 6
# The least share of a clip that a crop keeps. Whole clips of one length would give the boundaries away.
_SHORTEST_CROP = 0.25


def choose_clips(first: int, clips: Sequence[int], rng: Generator) -> list[int]:
    """`first` and a few other clips, in a random order."""
    count = min(int(rng.integers(FEWEST_CLIPS, MOST_CLIPS + 1)), len(clips))
    others = [clips[place] for place in rng.choice(len(clips), count, replace=False) if clips[place] != first]
    return [int(clip) for clip in rng.permutation([first, *others[: count - 1]])]


def stitch(clips: Sequence[tuple[Video, Features]], rng: Generator) -> tuple[Video, Features]:
    """Join a random crop of each clip into a video with an event for each. Its times count rows."""
    pieces, events, start = [], [], 0
    for clip, features in clips:
        rows = max(1, round(len(features) * rng.uniform(_SHORTEST_CROP, 1)))
        first = rng.integers(len(features) - rows + 1)
        pieces.append(features[first : first + rows])
        events.append(Event(start, start + rows, tuple(t for event in clip.events for t in event.captions)))
        start += rows
    return Video("+".join(clip.id for clip, _ in clips), start, tuple(events)), np.concatenate(pieces)
