"""EC-SL's training pass (Fig. 2): choose each sentence's proposal, describe it, and find it again."""

from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.models.ecsl.localiser import Match
from eventcap.models.ecsl.network import ECSL, Sentences, Videos
from eventcap.weakly.losses import caption_loss, localisation_loss, mil_loss
from eventcap.weakly.negatives import GlobalBatch, Pairs, contrastive_loss
from eventcap.weakly.rows import UntimedRows
from eventcap.weakly.settings import WeaklySettings


class ChosenProposals(NamedTuple):
    spans: Tensor  # Ĝ, (sentences, 2)
    states: Tensor  # the captioner's states under Ĝ, (sentences, 1, words, width)


def choose(network: ECSL, videos: Videos, sentences: Sentences, proposals: Tensor) -> ChosenProposals:
    """Ĝ is the proposal under which the sentence is likeliest. Only it is run again, with gradients."""
    if proposals.shape[1] > 1:
        best = network.confidences(videos, sentences, proposals).argmax(dim=1)
        proposals = proposals.take_along_dim(best[:, None, None], dim=1)
    torch.clear_autocast_cache()  # its weights were cast without gradients, so must not be reused
    return ChosenProposals(proposals[:, 0], network.read(videos, sentences, proposals))


def losses(
    network: ECSL,
    videos: Videos,
    rows: UntimedRows,
    choice: ChosenProposals,
    concept_weights: Tensor,
    settings: WeaklySettings,
    global_batch: GlobalBatch | None = None,
) -> tuple[dict[str, Tensor], Match]:
    """The terms of Eq. 19, and the match that they came from.

    Negatives come from the `global_batch` that the rows are part of, or without one from the rows alone.
    """
    words = rows.sentences.words
    log_probabilities = network.captioner.log_probabilities(network.dropout(choice.states), words)[:, 0]
    match = network.match(videos, rows.sentences, choice.states)
    pairs = Pairs(rows.video_ids, match.video, match.sentence)
    terms = {
        "captioning": caption_loss(log_probabilities, words, match.word_weights, settings.word_weight),
        "localisation": localisation_loss(match.frame_logits, choice.spans),
        "contrastive": contrastive_loss(pairs, global_batch.others(pairs) if global_batch else [], settings),
        "mil": mil_loss(videos.concepts, rows.concepts, concept_weights.to(words.device)),
    }
    return terms, match
