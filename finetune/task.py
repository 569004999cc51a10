"""Fine-tuning (UEDVC, section 3.3): event detection, event captioning, or both in one network."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.examples import Example, Examples
from eventcap.datasets.sampling.mixture import Data, Mixture, Source
from eventcap.datasets.sampling.order import Draw
from eventcap.finetune.settings import FinetuneSettings, Goal
from eventcap.finetune.validation import make_validator
from eventcap.models.decoding.phrases import PhraseModel
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import Role, UedvcNetwork
from eventcap.pretrain.causal_rows import CausalLayouts, causal_layouts
from eventcap.pretrain.masked_task import MaskedTask, RowLayout

ROLES: dict[Goal, Role] = {"detection": "detector", "captioning": "captioner", "both": "joint"}
_PHRASE_VIDEOS, _PHRASE_CAPTIONS_AN_EVENT = 2000, 20  # the most that a phrase model is fitted on


def choose_goal(asked: Goal | None, train: Mixture) -> Goal:
    goal = asked or ("both" if train.has_timed_events else "captioning")
    if goal != "detection":
        train.require_captions()
    if goal != "captioning" and not train.has_timed_events:
        raise EventcapError(
            f"{train.label} has no timed events to learn detection from. Use --task captioning, or --stitch."
        )
    return goal


class Finetuning(MaskedTask):
    def __init__(
        self, model: UedvcModel, goal: Goal, data: Data, settings: FinetuneSettings, seed: int
    ) -> None:
        network = model.networks[ROLES[goal]]
        if goal != "detection" and network.module.settings.phrase_model:
            network = _with_phrase_models(network, data.train, model.training_duration)
            model = replace(model, networks=model.networks | {ROLES[goal]: network})
        design = network.module.settings
        layouts = _layouts(goal, causal_layouts(design, settings.mask_rate), design.shared_frames)
        super().__init__(model, ROLES[goal], data, settings, seed, layouts)
        self.loss_weights = settings.causal_weights() | ({} if goal == "both" else {"detection": 1.0})

        # Validation judges the network without guidance, with which even an untrained one would score well.
        self.scored_part = replace(model, networks={ROLES[goal]: replace(network, phrases={})})
        self.validator = make_validator(data.val, goal, settings)
        if self.validator:
            self.best_by = self.validator.best_by


def _with_phrase_models(network: UedvcNetwork, train: Mixture, window: float) -> UedvcNetwork:
    """Fit a phrase model for each feature space. Where the videos are too few, that of --init stays."""
    phrases = dict(network.phrases)
    for space in train.feature_spaces:
        sources = [s for s in train.sources if s.space == space and s.has_timed_events and s.has_captions]
        if fitted := PhraseModel.fit(_random_examples(network, sources, window)):
            phrases[network.input_for(space)] = fitted
    return replace(network, phrases=phrases)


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
    for place in rng.permutation(len(videos))[:_PHRASE_VIDEOS]:
        yield readers[owners[place]].sampled(Draw(int(videos[place]), 0, rng), _PHRASE_CAPTIONS_AN_EVENT)


def _layouts(goal: Goal, causal: CausalLayouts, shared_frames: bool) -> list[RowLayout]:
    if goal == "both" and shared_frames:
        return [causal.joint]
    detection = {"detection": 1.0, "captioning": 0.0, "both": 0.5}[goal]
    return [
        replace(causal.detection, probability=detection),
        replace(causal.captioning, probability=1 - detection),
    ]
