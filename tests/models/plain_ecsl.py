"""EC-SL's choice among proposals: as training makes it, and as plain loops for a test to compare with."""

from functools import partial

import torch
from torch import Tensor

from eventcap.models.ecsl.captioner import confidence
from eventcap.models.ecsl.network import ECSL, Videos
from eventcap.weakly.objective import ChosenProposals, choose
from eventcap.weakly.rows import UntimedRows


def together(network: ECSL, rows: UntimedRows, proposals: Tensor) -> tuple[Videos, ChosenProposals]:
    videos = network.encode(rows.features)
    return videos, choose(network, videos, rows.sentences, proposals)


def one_by_one(
    network: ECSL, rows: UntimedRows, proposals: Tensor, share: bool
) -> tuple[Videos, ChosenProposals]:
    """A pass with gradients for each proposal, from which the winners are picked."""
    videos, words, states, scores = network.encode(rows.features), rows.sentences.words, [], []
    for number, spans in enumerate(proposals.split(1, dim=1)):
        if number and not share:
            videos = network.encode(rows.features)
        states.append(network.read(videos, rows.sentences, spans))
        scores.append(confidence(network.captioner.log_probabilities(states[-1], words), words))
    winners = torch.arange(len(words)), torch.cat(scores, dim=1).argmax(dim=1)
    return videos, ChosenProposals(proposals[winners], torch.cat(states, dim=1)[winners][:, None])


WAYS = {
    "Together": together,
    "Plain loop": partial(one_by_one, share=False),
    "Loop that encodes once": partial(one_by_one, share=True),
}
