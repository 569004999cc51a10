"""A trained model: its networks, each with the words and the features that it knows."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from eventcap.core.tensors import send
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import match_space
from eventcap.datasets.text import UNKNOWN, Vocabulary
from eventcap.models.concept_tagger import ConceptNetwork
from eventcap.models.ecsl.network import ECSL
from eventcap.models.history import TrainingSet
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.rows import Rows

# What a network was trained for. A "joint" one both detects and captions.
Role = Literal["pretrained", "detector", "captioner", "joint"]


@dataclass(frozen=True)
class ConceptModel:
    module: ConceptNetwork
    concepts: tuple[str, ...]
    feature_space: FeatureSpace
    max_frames: int
    trained_on: tuple[TrainingSet, ...] = ()

    def folds(self, video_ids: Sequence[str]) -> torch.Tensor:
        """A video's fold depends on its id alone, so it is the same in any shards."""
        hashes = [zlib.crc32(name.encode(errors="backslashreplace")) for name in video_ids]
        return torch.tensor(hashes) % self.module.settings.folds

    @torch.no_grad()
    def joined(self, rows: Rows) -> Rows:
        """The rows with the concept features after their own."""
        module = self.module.eval()
        if module.mean.device != rows.features.device:  # on a GPU, every move lays the LSTMs out anew
            module.to(rows.features.device)
        with torch.autocast(rows.features.device.type, enabled=False):
            states = module(rows.features.float(), send(rows.present, rows.features.device), rows.folds)
        return replace(rows, features=torch.cat([rows.features, states.to(rows.features.dtype)], dim=-1))


@dataclass(frozen=True)
class Network:
    module: UEDVC
    vocabulary: Vocabulary
    feature_spaces: tuple[FeatureSpace, ...]  # one for each input projection, the main one first
    concepts: ConceptModel | None = None  # frozen, and so kept outside the module

    def input_for(self, space: FeatureSpace) -> int:
        """Which projection reads these features. Their name has been checked, or the user has waived that."""
        known = match_space(space, self.feature_spaces, "The input", "the model", any_name=True)
        return self.feature_spaces.index(known)

    def with_concepts(self, rows: Rows) -> Rows:
        if self.concepts is None or self.concepts.feature_space != self.feature_spaces[rows.space]:
            return rows
        return self.concepts.joined(rows)


@dataclass(frozen=True)
class Model:
    preset: str
    networks: dict[Role, Network]
    training_duration: float  # the seconds that 95% of the training videos stay under
    trained_on: tuple[TrainingSet, ...] = ()

    @property
    def feature_space(self) -> FeatureSpace:
        return next(iter(self.networks.values())).feature_spaces[0]

    @property
    def detector(self) -> Network | None:
        return self.networks.get("detector") or self.networks.get("joint")

    @property
    def captioner(self) -> Network | None:
        return self.networks.get("captioner") or self.networks.get("joint")

    def require_features(self, space: FeatureSpace, holder: str, name: str, any_name: bool) -> None:
        for network in self.networks.values():
            match_space(space, network.feature_spaces, holder, f"the model {name}", any_name)


@dataclass(frozen=True)
class WeakModel:
    """EC-SL: one network that detects, captions and finds sentences."""

    preset: str
    module: ECSL
    vocabulary: Vocabulary
    concepts: tuple[str, ...]
    feature_space: FeatureSpace
    training_duration: float
    trained_on: tuple[TrainingSet, ...] = ()

    @property
    def detector(self) -> ECSL:
        return self.module

    @property
    def captioner(self) -> ECSL:
        return self.module

    def knows_a_word(self, sentence: str) -> bool:
        return any(word != UNKNOWN for word in self.vocabulary.encode(sentence))

    def require_features(self, space: FeatureSpace, holder: str, name: str, any_name: bool) -> None:
        match_space(space, [self.feature_space], holder, f"the model {name}", any_name)


def input_widths(spaces: Sequence[FeatureSpace], concepts: ConceptModel | None) -> list[int]:
    return [
        space.width + (concepts.module.settings.width if concepts and concepts.feature_space == space else 0)
        for space in spaces
    ]
