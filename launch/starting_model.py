"""The model that a run starts from: a new one, or the one that --init names, fitted to the new data."""

import hashlib

import torch

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.settings import differences
from eventcap.datasets.examples import feature_statistics
from eventcap.datasets.shards import Shards
from eventcap.datasets.vocabulary import SPECIAL_TOKENS, Vocabulary
from eventcap.launch.config import Config
from eventcap.models.folder import Model, Network, Role, load_model
from eventcap.models.settings import TRAINING_ONLY
from eventcap.models.uedvc import UEDVC


def starting_model(config: Config, train: Shards, role: Role) -> Model:
    """A model whose network `role` is ready to train. It depends on the config and the data alone."""
    torch.manual_seed(config.seed)
    if config.init is None:
        networks = {role: _new_network(config, train)}
    else:
        start = load_model(config.init)
        train.require_features(start.feature_space, f"the model {config.init}", config.ignore_feature_space)
        networks = {role: _continued(_source(start, role, config), config, train)}
        # Fine-tuning for one job keeps the network that does the other, so the model can still do both.
        if role == "detector" and start.captioner:
            networks["captioner"] = start.captioner
        if role == "captioner" and start.detector:
            networks["detector"] = start.detector
    if role != "detector" and len(networks[role].vocabulary) == len(SPECIAL_TOKENS) and any(train.captions()):
        raise EventcapError(f"The captions of {train.label} hold no words, only punctuation.")
    return Model(config.preset, train.feature_space, networks)


def checksum_of_init(config: Config) -> str | None:
    if config.init is None:
        return None
    digest = hashlib.sha256()
    for path in sorted(config.init.glob("*.safetensors")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _new_network(config: Config, train: Shards) -> Network:
    vocabulary = Vocabulary().extended(train.captions(), config.model.max_vocabulary)
    module = UEDVC(config.model, train.feature_space.width, len(vocabulary))
    if config.model.standardize_features:
        mean, spread = feature_statistics(train, config.model.max_frames)
        module.video.mean.copy_(torch.from_numpy(mean))
        module.video.spread.copy_(torch.from_numpy(spread))
    return Network(module, vocabulary)


def _source(start: Model, role: Role, config: Config) -> Network:
    if role in start.networks:
        return start.networks[role]
    if len(start.networks) > 1:
        raise EventcapError(
            f"--init {config.init} holds a separate detector and captioner, which cannot become one network. "
            "Fine-tune it with --task detection or --task captioning."
        )
    return next(iter(start.networks.values()))


def _continued(source: Network, config: Config, train: Shards) -> Network:
    before, after = (
        settings.model_dump(exclude=TRAINING_ONLY) for settings in (source.module.settings, config.model)
    )
    if changes := differences(before, after, "model."):
        raise EventcapError(
            f"The settings do not fit the network in --init {config.init}: {name_some(changes, most=3)}. "
            "Leave out --preset and the model's settings, and its own are used."
        )
    module = UEDVC(config.model, train.feature_space.width, len(source.vocabulary))
    module.load_state_dict(source.module.state_dict())
    vocabulary = source.vocabulary.extended(train.captions(), config.model.max_vocabulary)
    if new_words := len(vocabulary) - len(source.vocabulary):
        module.text.grow(len(vocabulary))
        say(f"The vocabulary grows by {new_words:,} words, to {len(vocabulary):,}.")
    return Network(module, vocabulary)
