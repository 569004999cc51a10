"""Training the concept tagger (UEDVC, section 3.1): each frame's concepts, and its place in its events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.core.tensors import Tensors, send
from eventcap.datasets.sampling.examples import Example, Examples
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.datasets.sampling.statistics import feature_statistics
from eventcap.datasets.text import Vocabulary, concept_of, concept_shares
from eventcap.models.concept_tagger import BOUNDARIES, ConceptModel, ConceptNetwork
from eventcap.models.files import TrainingSet
from eventcap.models.uedvc.rows import Row, Rows
from eventcap.pretrain.model_task import ModelTask
from eventcap.pretrain.settings import ConceptSettings
from eventcap.training.task import Batch, ForwardPass, RowLabels, label_outputs

_ALL = 10**9  # a limit on words that no caption or vocabulary reaches


@dataclass(frozen=True)
class Labelled(Tensors):
    rows: Rows
    concepts: Tensor  # (rows, frames, concepts)
    boundaries: Tensor  # (rows, frames, 3)
    timed: Tensor  # (rows,): a clip has no boundaries to learn from
    folds: Tensor | None  # (rows,): in training, the fold that each video is in


class ConceptTagging(ModelTask[Labelled]):
    model: ConceptModel
    few_shapes = True  # only the number of frames varies, and oneDNN's LSTM is twice as fast as torch's own

    def __init__(self, data: Data, settings: ConceptSettings, max_frames: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = _new_model(data.train, settings, max_frames)
        self.module = self.model.module
        self.loss_weights = {"concepts": settings.concept_weight, "boundaries": settings.boundary_weight}
        self.best_by = "loss" if data.val else None
        self._data, self._captions_an_event = data, settings.captions_an_event

        vocabulary = Vocabulary().extended(data.train.counts, _ALL)
        places = {concept: place for place, concept in enumerate(self.model.concepts)}
        self._concept_of_word = [places.get(concept_of(word) or "") for word in vocabulary.tokens]
        self._train = [
            Examples(source.shards, vocabulary, max_frames, _ALL, source.stitch)
            for source in data.train.sources
        ]
        self._val = data.val and Examples(data.val, vocabulary, max_frames, _ALL)
        kinds = [BatchKind("concepts", 1, lambda source: source.shards.entries.captions > 0)]
        self._feed = Feed(data.train, kinds, seed=seed, steps=settings.steps, batch_size=settings.batch_size)

    def batch(self, step: int, rows: range) -> Batch[Labelled]:
        _, source, draws = self._feed.draw(step, rows)
        examples = [self._train[source].sampled(draw, self._captions_an_event) for draw in draws]
        batch = self._batch(examples, self.model.folds([example.id for example in examples]))
        return replace(batch, source=self._data.train.logged_name(source))

    def forward(self, inputs: Labelled) -> ForwardPass:
        rows, network = inputs.rows, self.model.module
        present = send(rows.present, rows.features.device)
        outputs = label_outputs(rows.labels) | {"frame_mask": present}
        if inputs.folds is None or network.settings.folds == 1:
            states = network(rows.features, present)
            return ForwardPass(self._losses(states, inputs, present), outputs | {"frames": states})
        # Each BiLSTM learns from the videos outside its fold, so a video counts for all but one of them.
        by_fold, parts = [], []
        for fold in range(network.settings.folds):
            by_fold.append(network.states(rows.features, present, fold))
            counted = present & (inputs.folds != fold)[:, None]
            parts.append(self._losses(by_fold[-1], inputs, counted))
        losses = {
            name: torch.stack([part[name] for part in parts]).sum() / (len(parts) - 1) for name in parts[0]
        }
        return ForwardPass(losses, outputs | {"frames": torch.stack(by_fold).mean(dim=0)})

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Labelled]]:
        assert self._val
        entries = self._val.shards.entries
        videos = [video for video in world.share(len(entries)) if entries.captions[video]]
        for first in range(0, len(videos), size):
            yield self._batch([self._val.whole(video) for video in videos[first : first + size]], folds=None)

    def _losses(self, states: Tensor, inputs: Labelled, counted: Tensor) -> dict[str, Tensor]:
        """Binary cross-entropy, summed over the tags of the counted frames."""
        tags = self.model.module.tag(states[counted])
        timed = inputs.timed[:, None].expand_as(counted)[counted]
        pairs = {
            "concepts": (tags.concepts, inputs.concepts[counted]),
            "boundaries": (tags.boundaries[timed], inputs.boundaries[counted][timed]),
        }
        return {
            name: F.binary_cross_entropy_with_logits(logits.float(), labels.float(), reduction="sum")
            for name, (logits, labels) in pairs.items()
        }

    def _batch(self, examples: Sequence[Example], folds: Tensor | None) -> Batch[Labelled]:
        labels = [RowLabels(example.id, example.spans) for example in examples]
        rows = replace(Rows.stack([Row(example.features) for example in examples]), labels=labels)
        concepts = np.zeros((*rows.present.shape, len(self.model.concepts)), dtype=bool)
        boundaries = np.zeros((*rows.present.shape, len(BOUNDARIES)), dtype=bool)
        for row, example in enumerate(examples):
            for event, words in example.captions:
                named = [place for word in words if (place := self._concept_of_word[word]) is not None]
                concepts[row, slice(*example.spans[event]), named] = True
            for first, last in example.spans:
                for tag, part in enumerate([(first, first + 1), (first + 1, last - 1), (last - 1, last)]):
                    boundaries[row, slice(*part), tag] = True
        timed = torch.tensor([not example.clip for example in examples])
        return Batch(
            "concepts",
            [example.id for example in examples],
            sum(len(example.captions) for example in examples),
            {"concepts": int(rows.present.sum()), "boundaries": int(rows.present[timed].sum())},
            Labelled(rows, torch.from_numpy(concepts), torch.from_numpy(boundaries), timed, folds),
        )


def find_concepts(train: Mixture, fewest_captions: int, stage: str) -> dict[str, float]:
    """The training captions' concepts, each with its share of them. Having none is an error."""
    if shares := concept_shares(train.counts, fewest_captions):
        return shares
    raise EventcapError(
        f"No English noun or verb is in {fewest_captions} or more captions of {train.label}. "
        f"For a small English set, lower {stage}.fewest_captions with --set."
    )


@torch.no_grad()
def _new_model(train: Mixture, settings: ConceptSettings, max_frames: int) -> ConceptModel:
    train.require_captions()
    space, *others = train.feature_spaces
    if others:
        raise EventcapError(
            f"A concept model reads one kind of features, and --train has {space} and {others[0]}. "
            "Give it the shards that you will fine-tune on."
        )
    shares = find_concepts(train, settings.fewest_captions, "concepts")
    module = ConceptNetwork(settings.network, space.width, len(shares))
    module.set_statistics(*feature_statistics(train.shards_in(space), max_frames))
    # Nearly all labels are 0. Each bias starts at its concept's rate, so no steps are spent on learning that.
    module.concept_head.bias.copy_(torch.tensor(list(shares.values())).logit(eps=1e-4))
    return ConceptModel(module, tuple(shares), space, max_frames, TrainingSet.all_of(train))
