"""Fitting the phrase models that guide a captioner, on the data that it trains on."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from eventcap.datasets.sampling.examples import Example, Examples
from eventcap.datasets.sampling.mixture import Mixture, Source
from eventcap.datasets.sampling.order import Draw
from eventcap.models.decoding.phrases import PhraseModel
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import Role, UedvcNetwork

_MOST_VIDEOS, _MOST_CAPTIONS_AN_EVENT = 2000, 20


def with_phrase_models(model: UedvcModel, role: Role, train: Mixture, keep: bool = False) -> UedvcModel:
    """Fit a phrase model for each feature space that has timed events.

    That of --init stays with `keep`, or where the videos are too few.
    """
    network = model.networks[role]
    if not network.module.settings.phrase_model:
        return model
    phrases = dict(network.phrases)
    for space in train.feature_spaces:
        number = network.input_for(space)
        # Narration is left out, since spoken sentences are unlike annotated events.
        sources = [
            s for s in train.sources if s.space == space and s.has_captions and not s.shards.is_narrated
        ]
        if (keep and number in phrases) or not any(source.has_timed_events for source in sources):
            continue
        if fitted := PhraseModel.fit(_random_examples(network, sources, model.training_duration)):
            phrases[number] = fitted
    return replace(model, networks=model.networks | {role: replace(network, phrases=phrases)})


def _random_examples(network: UedvcNetwork, sources: list[Source], window: float) -> Iterator[Example]:
    """Some of the sources' captioned videos, cut or stitched as in training. They are the same in any run."""
    design, rng = network.module.settings, np.random.default_rng(0)
    window = window if design.train_on_windows else math.inf
    readers = [
        Examples(
            each.shards, network.vocabulary, design.max_frames, design.max_words, each.stitch, None, window
        )
        for each in sources
    ]
    captioned = [np.flatnonzero(each.shards.entries.captions) for each in sources]
    owners = np.repeat(np.arange(len(sources)), list(map(len, captioned)))
    videos = np.concatenate([np.empty(0, int), *captioned])
    for place in rng.permutation(len(videos))[:_MOST_VIDEOS]:
        yield readers[owners[place]].sampled(Draw(int(videos[place]), 0, rng), _MOST_CAPTIONS_AN_EVENT)
