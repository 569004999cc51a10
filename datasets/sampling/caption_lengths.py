"""The lengths of the training captions: the limit that fits them, and how many a limit cuts."""

from collections.abc import Callable, Sized

import numpy as np
from numpy.typing import NDArray

from eventcap.core.console import say
from eventcap.core.errors import counted
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.shards.summary import sampled_videos

Encode = Callable[[str], Sized]  # turns a caption into its words or tokens

_CAPTIONS_READ = 100_000  # a source with more is measured on a sample of its videos
_ALWAYS_KEPT, _HIGHEST_LIMIT = 64, 512


def fitting_limit(train: Mixture, encode: Encode) -> int:
    """The longest caption's length. A stray essay does not count, since decoding may run to the limit."""
    if not len(lengths := _lengths(train, encode)):
        return 0
    usual = np.quantile(lengths, 0.99, method="lower")
    return int(min(lengths.max(), max(2 * usual, _ALWAYS_KEPT), _HIGHEST_LIMIT))


def report_cut_captions(train: Mixture, encode: Encode, limit: int, setting: str) -> None:
    lengths = _lengths(train, encode)
    if cut := int((lengths > limit).sum()):
        whole = len(lengths) == sum(source.shards.entries.captions.sum() for source in train.sources)
        measured = counted(len(lengths), "training caption" if whole else "sampled training caption")
        say(f"{setting}={limit} cuts {cut:,} of {measured}. To cut none, set it to {lengths.max()}.")


def _lengths(train: Mixture, encode: Encode) -> NDArray[np.int64]:
    lengths = []
    for shards in (source.shards for source in train.sources):
        videos = None if shards.entries.captions.sum() <= _CAPTIONS_READ else sampled_videos(len(shards))
        for references in shards.all_references(videos):
            events = (event for reference in references for event in reference.video.events)
            lengths += [len(encode(caption)) for event in events for caption in event.captions]
    return np.array(lengths, np.int64)
