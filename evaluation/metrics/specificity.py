"""Two scores that generic captions can't earn: the share of distinct captions, and the own-video score."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.core.types import Predictions
from eventcap.evaluation.metrics.tally import Array, Tally, mean_tally
from eventcap.evaluation.references import References

if TYPE_CHECKING:
    from eventcap.models.sentence_embedder import TextEmbedder

DISTINCT, OWN_VIDEO = "distinct_captions", "own_video"

Sentences = Sequence[Sequence[str]]  # the predicted sentences of each reference video

_CAPTIONS_A_BATCH = 256
_TIE = 1e-5  # two cosines that are this close differ only by rounding


def sentences_of(references: References, predictions: Predictions) -> Sentences:
    videos = [predictions.get(video_id, []) for video_id in references.ids]
    if references.clips:
        videos = [sorted(events, key=lambda event: -event.confidence)[:1] for events in videos]
    return [[event.sentence for event in events] for events in videos]


def distinct_tally(sentences: Sentences, included: Array) -> Tally:
    """A caption that the included videos have n times counts as 1/n. Case and punctuation are ignored."""
    videos = [
        [tuple(re.findall(r"\w+", sentence.casefold())) for sentence in each] if counts else []
        for each, counts in zip(sentences, included, strict=True)
    ]
    times = Counter(words for video in videos for words in video)
    shares = [sum(100 / times[words] for words in video if words) for video in videos]
    return mean_tally(shares, list(map(len, videos)))


class OwnVideo:
    """For a caption, the share of other videos whose references are farther from it than its own video's."""

    def __init__(self, references: References, embedder: "TextEmbedder") -> None:
        written = (
            [text for video in versions for event in video.events for text in event.captions if text.strip()]
            for versions in map(references.versions, references.ids)
        )
        captioned = {place: texts for place, texts in enumerate(written) if texts}
        if len(captioned) < 2:
            raise EventcapError("--own-video needs references with captions for two videos. Leave it out.")
        self._embedder, self._places = embedder, list(captioned)
        vectors = embedder.embed([text for texts in captioned.values() for text in texts])
        sums = np.add.reduceat(vectors, np.cumsum([0, *map(len, captioned.values())])[:-1])
        self._videos = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)

    def tally(self, sentences: Sentences) -> Tally:
        """The mean within each video, which is 0 for one without predictions. A tie counts as half."""
        videos = [sentences[place] for place in self._places]
        sizes = np.array(list(map(len, videos)))
        owners = np.repeat(np.arange(len(videos)), sizes)
        distinct: dict[str, int] = {}
        rows = [distinct.setdefault(sentence, len(distinct)) for video in videos for sentence in video]
        vectors, totals = self._embedder.embed(list(distinct)), np.zeros(len(videos))
        for first in range(0, len(rows), _CAPTIONS_A_BATCH):
            batch = slice(first, first + _CAPTIONS_A_BATCH)
            cosines = vectors[rows[batch]] @ self._videos.T
            own = np.take_along_axis(cosines, owners[batch, None], axis=1)
            lead = (cosines < own - _TIE).sum(axis=1) - (cosines > own + _TIE).sum(axis=1)
            np.add.at(totals, owners[batch], 50 + 50 * lead / (len(videos) - 1))
        return mean_tally(totals / sizes.clip(min=1)).regrouped(self._places, len(sentences))
