"""The contrastive loss over a step's whole batch, however that is cut into ranks and micro-batches.

Every rank holds the embeddings of the whole batch, without gradients. Each micro-batch puts its own in their
place, with gradients, and computes the whole batch's loss. By the chain rule, the gradients of the
micro-batches then add up to that of one pass over the whole batch. This is the gradient caching of Gao et
al. (2021), and it needs no communication in the backward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.core.distributed.world import World
from eventcap.core.tensors import send
from eventcap.weakly.losses import hinge_loss, softmax_loss
from eventcap.weakly.settings import WeaklySettings


class Pairs(NamedTuple):
    """Sentences and their videos in the joint space. Pairs of different videos are each other's negatives."""

    video_ids: Sequence[str]  # one for each sentence
    videos: Tensor  # V̄ and S̄, as unit vectors: (sentences, width)
    sentences: Tensor

    def on_host(self) -> "Pairs":
        return Pairs(self.video_ids, self.videos.detach().cpu(), self.sentences.detach().cpu())


class GlobalBatch:
    """The pairs of one training step, from all ranks."""

    def __init__(self, world: World, later: Sequence[Pairs]) -> None:
        """`later` holds the pairs of this rank's micro-batches after the first, without gradients."""
        self._world, self._later = world, later
        self._micro_batches: list[Pairs] = []
        self._place = world.rank * (1 + len(later))  # the index of this rank's next micro-batch

    def others(self, own: Pairs) -> list[Pairs]:
        """The pairs of all other micro-batches. Call this once for each micro-batch, in order.

        Ranks exchange their pairs during the first micro-batch, so only later ones need a no-grad pass.
        """
        if not self._micro_batches:
            ranks = self._world.gather([pairs.on_host() for pairs in (own, *self._later)])
            self._micro_batches = [pairs for rank in ranks for pairs in rank]
        others = self._micro_batches[: self._place] + self._micro_batches[self._place + 1 :]
        self._place += 1
        return others


def contrastive_loss(own: Pairs, others: Sequence[Pairs], settings: WeaklySettings) -> Tensor:
    """Eq. 7, summed over the `own` pairs, with negatives from among both those and the `others`.

    Its gradient is that of the sum over all pairs, since the own pairs are the others' negatives too.
    """
    parts, device = (own, *others), own.videos.device
    videos = torch.cat([send(part.videos, device) for part in parts])
    sentences = torch.cat([send(part.sentences, device) for part in parts])
    similarities = (videos @ sentences.T).float()

    ids = [video_id for part in parts for video_id in part.video_ids]
    numbers = {video_id: number for number, video_id in enumerate(ids)}
    owners = send(torch.tensor([numbers[video_id] for video_id in ids]), device)
    negatives = owners[:, None] != owners

    if settings.contrast == "hinge":
        losses = hinge_loss(similarities, negatives, settings.margin)
    else:
        losses = softmax_loss(similarities, negatives)
    total = losses.sum()  # the result has the own pairs' value, and this total's gradient
    return losses[: len(own.video_ids)].sum().detach() + (total - total.detach())
