"""Concept features (UEDVC, section 3.1): the hidden states of a BiLSTM that tags frames."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from eventcap.core.precision import LSTM
from eventcap.core.settings import Dropout, Settings
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.tensors import Standardizing
from eventcap.core.types import FeatureSpace
from eventcap.datasets.text import read_words, write_words
from eventcap.models.files import ModelConfig, TrainingSet, count_parameters, read_weights, write_weights
from eventcap.models.protocol import Ability, TrainedModel
from eventcap.training.task import StateOf

BOUNDARIES = ("start", "middle", "end")


class ConceptNetworkSettings(Settings):
    width: Annotated[int, Field(gt=0, multiple_of=2)] = 512  # the hidden size of both directions together
    layers: PositiveInt = 1
    dropout: Dropout = 0.2
    folds: PositiveInt = 3  # 1 gives training videos the features of a tagger that has seen their labels
    # Whether a new video gets the mean of the folds' states, which is smoother than anything that the network
    # saw in training. Otherwise it gets the first fold's states, as that fold's training videos did.
    average_folds: bool = False


class Tags(NamedTuple):
    """Logits of shape (rows, frames, tags). Overlapping events can give a frame several tags of each kind."""

    concepts: Tensor
    boundaries: Tensor


class ConceptNetwork(Standardizing):
    """A BiLSTM for each fold of the training videos.

    A tagger's features are too good on the videos that it trained on. So with several folds, each BiLSTM
    leaves one fold out, and gives that fold's features. The BiLSTMs start equal and share their output
    layers, which keeps their hidden states in one space.
    """

    def __init__(self, settings: ConceptNetworkSettings, feature_width: int, concepts: int) -> None:
        super().__init__(feature_width)
        self.settings = settings
        first = _BiLSTM(settings, feature_width)
        self.folds = nn.ModuleList(copy.deepcopy(first) for _ in range(settings.folds))
        self.dropout = nn.Dropout(settings.dropout)
        self.concept_head = nn.Linear(settings.width, concepts)
        self.boundary_head = nn.Linear(settings.width, len(BOUNDARIES))

    def states(self, features: Tensor, present: Tensor, fold: int) -> Tensor:
        """Hidden states, (rows, frames, width), from the BiLSTM that was trained without `fold`."""
        return self.folds[fold](self.standardize(features), present)

    def forward(self, features: Tensor, present: Tensor, fold_rows: Sequence[Tensor] | None = None) -> Tensor:
        """Compute concept features. `fold_rows` gives the rows of the training videos in each fold.

        New videos are in no fold, and get the first BiLSTM's states or the mean of them all.
        """
        if fold_rows is None and not self.settings.average_folds:
            return self.states(features, present, 0)
        if fold_rows is None:
            return torch.stack([self.states(features, present, k) for k in range(len(self.folds))]).mean(0)
        states = features.new_zeros(*present.shape, self.settings.width)
        for fold, rows in enumerate(fold_rows):
            if len(rows):
                states[rows] = self.states(features[rows], present[rows], fold)
        return states

    def tag(self, states: Tensor) -> Tags:
        states = self.dropout(states)
        return Tags(self.concept_head(states), self.boundary_head(states))


class _BiLSTM(nn.Module):
    """A BiLSTM made of one-way LSTMs, since packed sequences would take torch off its fast path on a CPU."""

    def __init__(self, settings: ConceptNetworkSettings, feature_width: int) -> None:
        super().__init__()
        widths = [feature_width] + [settings.width] * (settings.layers - 1)
        self.forwards, self.backwards = (
            nn.ModuleList(LSTM(width, settings.width // 2, batch_first=True) for width in widths)
            for _ in range(2)
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, states: Tensor, present: Tensor) -> Tensor:
        # Reversing each video within its own length keeps the padding last in both directions.
        frame = torch.arange(present.shape[1], device=present.device)
        mirror = torch.where(present, present.sum(dim=1, keepdim=True) - 1 - frame, frame)[..., None]
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            states = self.dropout(states)
            from_end = backwards(states.take_along_dim(mirror, dim=1))[0].take_along_dim(mirror, dim=1)
            states = torch.cat([forwards(states)[0], from_end], dim=-1)
        return states


class TaggerConfig(Settings):
    feature_space: FeatureSpace
    max_frames: PositiveInt
    settings: ConceptNetworkSettings


class _Config(ModelConfig):
    concepts: TaggerConfig


@dataclass
class ConceptModel(TrainedModel):
    method = "concepts"
    title = "a concept model"
    abilities = frozenset[Ability]()
    usage = "It only gives concept features. Train with it as --concept-model."

    module: ConceptNetwork
    concepts: tuple[str, ...]
    feature_space: FeatureSpace
    max_frames: int
    trained_on: tuple[TrainingSet, ...] = ()

    @property
    def feature_spaces(self) -> tuple[FeatureSpace, ...]:
        return (self.feature_space,)

    def folds(self, video_ids: Sequence[str]) -> torch.Tensor:
        """Assign each video to a fold by its id alone, so that it has the same fold in any shards."""
        hashes = [zlib.crc32(name.encode(errors="backslashreplace")) for name in video_ids]
        return torch.tensor(hashes) % self.module.settings.folds

    def fold_rows(self, video_ids: Sequence[str]) -> tuple[Tensor, ...]:
        """For each fold, the indices of the videos that are in it."""
        folds = self.folds(video_ids)
        return tuple((folds == fold).nonzero()[:, 0] for fold in range(self.module.settings.folds))

    @torch.no_grad()
    def appended_to(self, features: Tensor, present: Tensor, fold_rows: Sequence[Tensor] | None) -> Tensor:
        """The features, (rows, frames, width), with the concept features after them along the width."""
        module = self.module.eval()
        if module.mean.device != features.device:  # on a GPU, each `to` repacks the LSTMs' weights
            module.to(features.device)
        with torch.autocast(features.device.type, enabled=False):
            states = module(features.float(), present, fold_rows)
        return torch.cat([features, states.to(features.dtype)], dim=-1)

    def describe(self) -> dict[str, Any]:
        return {
            "parameters": count_parameters(self.module),
            "concepts": len(self.concepts),
            "settings": self.module.settings.model_dump(),
        }

    def save(self, folder: Path, state_of: StateOf) -> ModelConfig:
        return _Config(method=self.method, concepts=self.write(folder / "concepts", state_of))

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any], device: torch.device | str) -> Self:
        """Load the tagger on the CPU. It moves to another device when it is given features that are there."""
        return cls.read(folder / "concepts", _Config.parse(config, folder / CONFIG_FILE).concepts)

    def write(self, stem: Path, state_of: StateOf) -> TaggerConfig:
        """Write the tagger's files. A UEDVC model calls this too, to store its tagger in its own folder."""
        write_weights(self.module, stem, state_of)
        write_words(self.concepts, stem)
        return TaggerConfig(
            feature_space=self.feature_space, max_frames=self.max_frames, settings=self.module.settings
        )

    @classmethod
    def read(cls, stem: Path, stored: TaggerConfig) -> Self:
        concepts, width = read_words(stem), stored.feature_space.width
        module = read_weights(lambda: ConceptNetwork(stored.settings, width, len(concepts)), stem)
        return cls(module, concepts, stored.feature_space, stored.max_frames)
