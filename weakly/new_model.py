"""The model that weak supervision starts from. It depends on the features and the sentences alone."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, counted
from eventcap.datasets.frames import Features
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.statistics import feature_statistics, long_duration, sample_frames
from eventcap.datasets.text import Vocabulary
from eventcap.models.ecsl.localiser import ComponentMatcher
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.ecsl.network import ECSL
from eventcap.models.ecsl.segments import fit_penalty
from eventcap.models.files import TrainingSet
from eventcap.pretrain.concept_task import find_concepts
from eventcap.weakly.rows import count_sentences
from eventcap.weakly.settings import WeaklySettings

_FEWEST_CONCEPTS_A_CAPTION = 0.5  # on average
_FRAMES_FOR_COMPONENTS = 24  # of each sampled video
_VIDEOS_FOR_PENALTY = 256  # of each source


@torch.no_grad()
def new_model(train: Mixture, settings: WeaklySettings, preset: str, seed: int) -> tuple[EcslModel, Tensor]:
    """An untrained model for the data, and the share of the captions that each concept is in."""
    train.require_captions()
    space, *others = train.feature_spaces
    if others:
        raise EventcapError(
            f"EC-SL reads one kind of features, and --train has {space} and {others[0]}. Leave one out."
        )
    design = settings.network
    if design.change_points and design.change_penalty is None:
        design = design.model_copy(update={"change_penalty": fit_penalty(_counted_videos(train))})
    concepts = _concepts(train, settings)
    vocabulary = Vocabulary().extended(train.counts, design.max_vocabulary)
    torch.manual_seed(seed)
    module = ECSL(design, space.width, len(vocabulary), len(concepts))
    module.set_statistics(*feature_statistics(train.shards_in(space), design.frames))
    if isinstance(module.matcher, ComponentMatcher):
        frames = np.concatenate(list(sample_frames(train.shards_in(space), _FRAMES_FOR_COMPONENTS)))
        module.matcher.fit(module.standardize(torch.from_numpy(frames)))
    shares = torch.tensor(list(concepts.values()))
    # Nearly all labels are 0. A bias that starts at each concept's rate saves the steps of learning that.
    module.concept_learner.classifier.bias.copy_(shares.logit(eps=1e-4))
    model = EcslModel(
        module=module,
        vocabulary=vocabulary,
        concepts=tuple(concepts),
        feature_space=space,
        preset=preset,
        predict_on_windows=settings.predict_on_windows,
        training_duration=long_duration(train),
        trained_on=TrainingSet.all_of(train),
    )
    return model, shares


def _counted_videos(train: Mixture) -> Iterator[tuple[Features, float]]:
    """Evenly spaced captioned videos, each with its number of sentences."""
    for shards in (source.shards for source in train.sources):
        captioned = np.flatnonzero(shards.entries.captions)
        shards.prefetch(videos := captioned[:: len(captioned) // _VIDEOS_FOR_PENALTY + 1].tolist())
        for video in videos:
            yield shards.features(video), count_sentences(shards, video)


def _concepts(train: Mixture, settings: WeaklySettings) -> dict[str, float]:
    shares = find_concepts(train, settings.fewest_captions, "weakly")
    if sum(shares.values()) < _FEWEST_CONCEPTS_A_CAPTION:
        warn(
            f"Most captions of {train.label} hold none of the concepts, which are common English nouns and "
            "verbs. For another language, pass --set weakly.mil_weight=0 weakly.network.induced_set=false."
        )
    concepts, design = dict(islice(shares.items(), settings.max_concepts)), settings.network
    if design.induced_set and design.inducing_points == "top" and len(concepts) < design.induced_set_size:
        points = counted(len(concepts), "point")
        say(f"The induced set has {points}, not {design.induced_set_size}: one a concept.")
    return concepts
