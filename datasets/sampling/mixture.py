"""The sources that a run trains on. A step takes all its rows from one of them."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from eventcap.core.errors import EventcapError
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import find_space
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import CaptionCounts


@dataclass(frozen=True)
class Source:
    """One folder of shards in a mixture."""

    name: str  # short, for the logs
    shards: Shards
    space: FeatureSpace  # the shards' own, or an earlier source's under --ignore-feature-space
    weight: float | None = None  # None weighs a source by its rows
    stitch: bool = False  # whether its clips are joined into untrimmed videos

    @cached_property
    def has_timed_events(self) -> bool:
        return self.shards.has_timed_events or (self.stitch and bool(self.shards.entries.trimmed.any()))

    @cached_property
    def has_captions(self) -> bool:
        return bool(self.shards.entries.captions.any())


class Mixture:
    def __init__(
        self,
        locations: Sequence[str],
        weights: Sequence[float] | None = None,
        stitch: bool = False,
        any_name: bool = False,
        use_speech: bool = True,
    ) -> None:
        """With `any_name`, features of one width are one feature space.

        With `use_speech`, the features of all sources get columns for the speech, if any source has some.
        """
        self.sources: list[Source] = []
        opened = [Shards([location]) for location in locations]
        self.uses_speech = use_speech and any(shards.has_speech for shards in opened)
        opened = [shards.with_speech_features(self.uses_speech) for shards in opened]
        for number, name in enumerate(_short_names([shards.label for shards in opened])):
            shards, own = opened[number], opened[number].feature_space
            space = find_space(own, self.feature_spaces, any_name) or own
            self.sources.append(Source(name, shards, space, weights[number] if weights else None, stitch))
        self.label = ", ".join(shards.label for shards in opened)
        self.checksum = hashlib.sha256("".join(s.checksum for s in opened).encode()).hexdigest()[:16]

    @property
    def feature_spaces(self) -> list[FeatureSpace]:
        return list(dict.fromkeys(source.space for source in self.sources))

    @property
    def has_timed_events(self) -> bool:
        return any(source.has_timed_events for source in self.sources)

    def only(self, wanted: Callable[[Source], bool]) -> "Mixture":
        """Some of the sources, for a network that has no use for the others."""
        mixture = copy.copy(self)
        mixture.sources = list(filter(wanted, self.sources))
        vars(mixture).pop("counts", None)
        return mixture

    def require_input(self) -> None:
        """Refuse a source whose rows would all be blank."""
        for shards in (source.shards for source in self.sources):
            if shards.has_only_narration:
                raise EventcapError(
                    f"{shards.label} has no features, and its speech is the target, so only a language model "
                    "can learn from it. Prepare it with --features, or pretrain with --language-model."
                )
            if not shards.feature_space.width:
                raise EventcapError(f"{shards.label} has only speech. Leave out use_speech=false.")

    def logged_name(self, number: int) -> str | None:
        """The name under which a source's losses are logged, or None if it is the only source."""
        return self.sources[number].name if len(self.sources) > 1 else None

    def shards_in(self, space: FeatureSpace) -> list[Shards]:
        return [source.shards for source in self.sources if source.space == space]

    @cached_property
    def counts(self) -> CaptionCounts:
        """The words and concepts of all sources' captions."""
        total = CaptionCounts()
        for source in self.sources:
            total.add(source.shards.counts)
        return total

    def captions(self) -> Iterator[str]:
        for source in self.sources:
            yield from source.shards.captions()

    def require_captions(self) -> None:
        if not any(source.has_captions for source in self.sources):
            raise EventcapError(
                f"{self.label} has no captions to train on. Prepare it from annotated videos."
            )


@dataclass(frozen=True)
class Data:
    train: Mixture
    val: Shards | None


def _short_names(labels: Sequence[str]) -> list[str]:
    """Name each path by as few of its last parts as make it unique, in characters that MLflow accepts."""
    parts = [re.findall(r"[^/\\]+", label) for label in labels]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["-".join(re.sub(r"[^\w-]", "_", part) for part in each[-depth:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [f"source-{number}" for number in range(1, len(labels) + 1)]
