"""What a model remembers of its training."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, Self

from eventcap.core.settings import Settings
from eventcap.datasets.sampling.mixture import Mixture


class TrainingSet(Settings):
    name: str  # the last part of its path, since a model is shared and a whole path is private
    videos: int
    checksum: str

    @classmethod
    def all_of(cls, train: Mixture) -> tuple[Self, ...]:
        return tuple(
            cls(
                name=PurePosixPath(source.shards.label).name,
                videos=len(source.shards),
                checksum=source.shards.checksum,
            )
            for source in train.sources
        )


def distinct(*histories: Sequence[TrainingSet]) -> tuple[TrainingSet, ...]:
    """The same shards count once, wherever they were kept."""
    return tuple({each.checksum: each for history in histories for each in history}.values())


def external_data(trained_on: Sequence[TrainingSet]) -> dict[str, Any]:
    """The ActivityNet challenge's declaration. Any data beyond a single training set counts as external."""
    if not trained_on:
        return {"used": False, "details": "Unknown: the model folder does not record its training data."}
    names = ", ".join(f"{each.name} ({each.videos:,} videos)" for each in trained_on)
    return {"used": len(trained_on) > 1, "details": f"Trained on {names}." if len(trained_on) > 1 else ""}
