"""Concept features (UEDVC, section 3.1): the hidden states of a BiLSTM that tags frames."""

import copy
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from eventcap.core.settings import Dropout, Settings
from eventcap.core.tensors import send
from eventcap.models.concept_tagger import ConceptNetworkSettings
from eventcap.training.precision import LSTM

BOUNDARIES = ("start", "middle", "end")


class Tags(NamedTuple):
    """Logits, (rows, frames, tags). Overlapping events can give a frame several of each."""

    concepts: Tensor
    boundaries: Tensor


class ConceptNetwork(nn.Module):
    """A BiLSTM for each fold of the training videos.

    A tagger's features are too good on the videos that it trained on. So with several folds, each BiLSTM
    leaves one fold out, and gives that fold's features. They start equal and share their output layers,
    which keeps their hidden states in one space.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, settings: ConceptNetworkSettings, feature_width: int, concepts: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("spread", torch.ones(feature_width))
        first = _BiLSTM(settings, feature_width)
        self.folds = nn.ModuleList(copy.deepcopy(first) for _ in range(settings.folds))
        self.dropout = nn.Dropout(settings.dropout)
        self.concept_head = nn.Linear(settings.width, concepts)
        self.boundary_head = nn.Linear(settings.width, len(BOUNDARIES))

    def states(self, features: Tensor, present: Tensor, fold: int) -> Tensor:
        """(rows, frames, feature width) to (rows, frames, width), by the BiLSTM that leaves `fold` out."""
        return self.folds[fold]((features - self.mean) / self.spread, present)

    def forward(self, features: Tensor, present: Tensor, folds: Tensor | None = None) -> Tensor:
        """The features of training videos, each in its fold, or without `folds` those of new videos.

        `folds` is on the host.
        """
        if folds is None:
            return torch.stack([self.states(features, present, k) for k in range(len(self.folds))]).mean(0)
        states = features.new_zeros(*present.shape, self.settings.width)
        for fold in folds.unique().tolist():
            rows = send((folds == fold).nonzero()[:, 0], features.device)
            states[rows] = self.states(features[rows], present[rows], fold)
        return states

    def tag(self, states: Tensor) -> Tags:
        states = self.dropout(states)
        return Tags(self.concept_head(states), self.boundary_head(states))


class _BiLSTM(nn.Module):
    """Two one-way LSTMs a layer, since packed sequences would take torch off its fast path on a CPU."""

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


class ConceptNetworkSettings(Settings):
    width: Annotated[int, Field(gt=0, multiple_of=2)] = 512  # of the concept features: both directions
    layers: PositiveInt = 1
    dropout: Dropout = 0.2
    folds: PositiveInt = 3  # 1 gives training videos the features of a tagger that has seen their labels
