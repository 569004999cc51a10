"""Which videos a rival is fitted on, so that it is not scored on annotations that it has seen."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Event, Video
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.references import References, ScoredTask, has_caption

FittedOn = Literal["train", "train_and_references", "held_out_references"]


@dataclass(frozen=True)
class AnnotatedVideo:
    """One annotation of a video. If it came from shards, its features can be read when they are needed."""

    video: Video
    shards: Shards | None = None
    index: int = 0

    def features(self) -> Features:
        assert self.shards is not None
        return self.shards.features(self.index)

    @property
    def has_captions(self) -> bool:
        return any(map(has_caption, self.video.events))

    @property
    def can_be_fitted_on(self) -> bool:
        video = self.video
        return video.duration > 0 and (self.has_captions or (bool(video.events) and not video.clip))


@dataclass(frozen=True)
class Fold:
    train: list[AnnotatedVideo]
    test: list[AnnotatedVideo]  # these have no events, or only the times of given ones


@dataclass(frozen=True)
class RivalData:
    """The videos that rivals are fitted and scored on. If they allow no folds, an error says why."""

    task: ScoredTask
    references: References
    stored: dict[str, AnnotatedVideo]  # the reference videos that came from shards, by id
    train: Sequence[AnnotatedVideo]

    def folds(self) -> tuple[FittedOn, list[Fold]]:
        """The folds for a rival that reads annotations alone."""
        train = [each for each in self.train if each.video.clip == self.references.clips] or list(self.train)
        if not train:
            return "held_out_references", self._halves()
        seen = any(self.references.versions(each.video.id) for each in train)
        fold = Fold(train, self._unlabelled(self.references.ids))
        return "train_and_references" if seen else "train", [fold]

    def folds_with_features(self) -> tuple[FittedOn, list[Fold]]:
        """The folds for a rival that reads features, with the videos to fit on in sampling order.

        A training video counts only if its features and its kind of annotations are like the references'.
        A reference video never counts, since it would be its own nearest neighbour.
        """
        if missing := [name for name in self.references.ids if name not in self.stored]:
            videos = name_some(missing, 3) if self.stored else "the references"
            raise EventcapError(f"There are no features for {videos}. Give --references as shards.")
        spaces = {each.shards.feature_space for each in self.stored.values() if each.shards}
        if len(spaces) > 1:
            raise EventcapError(f"The references mix features from {name_some(sorted(map(str, spaces)))}.")
        train = [
            each
            for each in self.train
            if each.shards
            and each.shards.feature_space in spaces
            and each.video.clip == self.references.clips
            and each.video.id not in self.stored
            and (each.has_captions or self.task == "detection")
        ]
        folds = [Fold(train, self._unlabelled(self.references.ids))] if train else self._halves()
        for fold in folds:
            fold.train.sort(key=lambda each: sampling_order(each.shards, each.index))
        return "train" if train else "held_out_references", folds

    def _halves(self) -> list[Fold]:
        """Two folds, each fitted on one half of the references and scored on the other."""
        folds, ids = [], self.references.ids
        for half, other_half in permutations([ids[::2], ids[1::2]]):
            train = (self._with_features(v) for name in other_half for v in self.references.versions(name))
            folds.append(Fold([each for each in train if each.can_be_fitted_on], self._unlabelled(half)))
        if not all(fold.train for fold in folds):
            raise EventcapError("The references are too few to fit on. Give --train of the same kind.")
        return folds

    def _unlabelled(self, video_ids: Sequence[str]) -> list[AnnotatedVideo]:
        """The reference videos as a rival sees them. Only given events and clips keep their times."""
        videos = []
        for versions in map(self.references.versions, video_ids):
            given = {"given_events": versions, "clip_captioning": versions[:1]}.get(self.task, [])
            events = Counter[Event]()
            for video in given:  # one answer serves all the files that share its span
                events |= Counter(replace(event, captions=()) for event in video.events)
            videos.append(self._with_features(replace(versions[0], events=tuple(events.elements()))))
        return videos

    def _with_features(self, video: Video) -> AnnotatedVideo:
        return replace(self.stored.get(video.id, AnnotatedVideo(video)), video=video)


def sampling_order(shards: Shards | None, index: int) -> tuple[int, int]:
    """A sort key that shuffles the shards, and the videos within each, in the same way every time.

    The first videos in this order are a sample that touches few shards, which matters if they are downloaded.
    """
    shard = f"{shards.checksum} {shards.shard_of[index]}" if shards else ""
    return zlib.crc32(shard.encode()), zlib.crc32(str(index).encode())
