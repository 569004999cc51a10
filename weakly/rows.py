"""What EC-SL trains on: videos with their sentences. Timestamps are never read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eventcap.core.tensors import Tensors
from eventcap.datasets.frames import Features, Span, resample
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import concept_of, tokenize
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.ecsl.network import Sentences
from eventcap.models.ecsl.segments import Segments, cut


class UntimedRow(NamedTuple):
    id: str
    features: Features  # (frames, width)
    concepts: list[int]  # of all the video's sentences, whichever of them the row holds
    sentences: dict[int, list[int]]  # their words, by their keys in the table of proposals
    segments: Segments | None = None  # only if proposals come from change points


@dataclass(frozen=True)
class UntimedRows(Tensors):
    features: Tensor  # (rows, frames, width)
    concepts: Tensor  # (rows, concepts)
    sentences: Sentences
    keys: Tensor  # (sentences,)
    row_ids: Sequence[str]  # the video of each row; one video may be in several
    video_ids: Sequence[str]  # the video of each sentence
    segments: Sequence[Segments] = ()  # of each row, if proposals come from change points
    warming_up: bool = False

    @classmethod
    def stack(cls, rows: Sequence[UntimedRow], concepts: int) -> "UntimedRows":
        labels = np.zeros((len(rows), concepts), dtype=bool)
        for number, row in enumerate(rows):
            labels[number, row.concepts] = True
        owners = [number for number, row in enumerate(rows) for _ in row.sentences]
        return cls(
            torch.from_numpy(np.stack([row.features for row in rows])),
            torch.from_numpy(labels),
            Sentences.stack(owners, [words for row in rows for words in row.sentences.values()]),
            torch.tensor([key for row in rows for key in row.sentences]),
            [row.id for row in rows],
            [rows[owner].id for owner in owners],
            [row.segments for row in rows if row.segments],
        )


def count_sentences(shards: Shards, video: int) -> float:
    """How many events the video's sentences describe: one each, averaged over its annotation files.

    A clip is one event, however many captions it has.
    """
    entry = shards.entries[video]
    return 1 if entry.clip and not entry.untimed else entry.captions / len(shards.references(video))


class UntimedReader:
    """Reads rows from shards. Each sentence has a key in the table of proposals, from `first_key` up."""

    def __init__(self, shards: Shards, model: EcslModel, first_key: int = 0) -> None:
        self.shards, self._model = shards, model
        self._concepts = {concept: number for number, concept in enumerate(model.concepts)}
        self._first_keys = first_key + np.concatenate([[0], shards.entries.captions.cumsum()])
        self.keys = range(first_key, int(self._first_keys[-1]))
        self._cuts: dict[int, list[Span]] = {}  # by video, so that later epochs need not search again

    def row(self, video: int, part: int = 0, parts: int = 1) -> UntimedRow:
        """The video with some of its sentences: they are dealt into `parts`, and the row gets one part."""
        settings = self._model.module.settings
        events = [event for reference in self.shards.references(video) for event in reference.video.events]
        # Shards keep events in order of time. Sorted by their text, sentences keep no trace of that.
        texts = sorted(text for event in events for text in event.captions)
        lemmas = {concept_of(word) for text in texts for word in tokenize(text)}
        features, first_key = self.shards.features(video), int(self._first_keys[video])
        return UntimedRow(
            self.shards.entries[video].id,
            resample(features, settings.frames),
            [self._concepts[lemma] for lemma in lemmas if lemma in self._concepts],
            {
                first_key + number: self._model.vocabulary.encode(text)[: settings.max_words]
                for number, text in enumerate(texts)
                if number % parts == part
            },
            self._segments(video, features) if settings.change_points else None,
        )

    def _segments(self, video: int, features: Features) -> Segments:
        if video not in self._cuts:
            sentences = round(count_sentences(self.shards, video))
            self._cuts[video] = cut(features, self._model.module.settings, sentences)
        return Segments.of(features, self._cuts[video])
