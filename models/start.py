"""The model that a run starts from: a new one, or the one that --init names, fitted to the new data."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.settings import differences
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import find_space, match_space
from eventcap.datasets.sampling.event_statistics import window_duration
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.sampling.statistics import (
    feature_statistics,
    long_duration,
    mean_and_std,
    sample_frames,
)
from eventcap.datasets.text import SPECIAL_TOKENS, Vocabulary
from eventcap.models.concept_tagger import ConceptModel
from eventcap.models.files import TrainingSet, distinct
from eventcap.models.folder import find_model, load_as, load_model, read_config
from eventcap.models.language.captioner import LanguageCaptioner
from eventcap.models.language.model import LanguageConfig, LanguageModel
from eventcap.models.language.settings import LanguageSettings
from eventcap.models.uedvc.model import UedvcConfig, UedvcModel
from eventcap.models.uedvc.network import UEDVC, Role, UedvcNetwork, input_widths
from eventcap.models.uedvc.rows import Row, Rows
from eventcap.models.uedvc.settings import ADJUSTABLE, ModelSettings


class StartConfig(Protocol):
    """The settings of `eventcap.Config` that decide which network a run starts from."""

    preset: str
    seed: int
    init: Path | None
    concept_model: Path | None
    train_concepts: bool
    language_model: str | None
    ignore_feature_space: bool
    new_feature_space: bool
    model: ModelSettings
    language: LanguageSettings


class Start(NamedTuple):
    """The model in --init, and its parts that training can continue from."""

    model: UedvcModel | LanguageModel
    uedvc: UedvcModel | None
    captioner: LanguageCaptioner | None


def load_start(init: Path) -> Start:
    match model := load_model(init):
        case UedvcModel():
            return Start(model, model, None)
        case LanguageModel():
            return Start(model, model.detector, model.captioner)
    raise EventcapError(f"{init} is {model.title}, not {UedvcModel.title}. {model.usage}")


def settings_of(init: Path) -> dict[str, Any]:
    """The preset and the networks' settings of the model in --init, read without loading its weights."""
    folder = find_model(init)
    (content, common), file = read_config(folder), folder / CONFIG_FILE
    if common.method not in (UedvcModel.method, LanguageModel.method):
        load_start(init)  # raises an error that says what kind of model this is
    settings: dict[str, Any] = {}
    if common.method == LanguageModel.method:
        language = LanguageConfig.parse(content, file)
        settings = {
            "preset": language.preset,
            "language_model": language.captioner.name,
            "language": language.captioner.settings.model_dump(),
        }
        content = language.detector or {}
    if content:
        uedvc = UedvcConfig.parse(content, file)
        network = next(iter(uedvc.networks.values()))
        settings = {"preset": uedvc.preset, "model": network.settings.model_dump()} | settings
    return settings


def generative_data(start: Start | None) -> set[str]:
    """The checksums of the shards that `start` was trained on, if it is a generatively pretrained UEDVC."""
    if start and isinstance(start.model, UedvcModel) and start.model.generative:
        return {each.checksum for each in start.model.trained_on}
    return set()


def starting_model(config: StartConfig, train: Mixture, role: Role, start: Start | None = None) -> UedvcModel:
    """A model whose network `role` is ready to train. `start` is the model in --init, and is not changed."""
    duration = (
        window_duration(train, config.model.max_frames)
        if config.model.train_on_windows
        else long_duration(train)
    )
    if start is None:
        networks = {role: _new_network(config, train)}
        earlier = concepts.trained_on if (concepts := networks[role].concepts) else ()
    else:
        if start.uedvc is None:
            raise EventcapError(f"--init {config.init} is a language model. Leave out language_model=null.")
        renamed = {name: _renamed(each, config, train) for name, each in start.uedvc.networks.items()}
        model, earlier = replace(start.uedvc, networks=renamed), start.model.trained_on
        networks = {role: _continued(_source(model, role, config), config, train)}
        networks |= _other_network(model, role, train)
        if role == "captioner" and "detector" in networks:  # long videos are cut to suit the detector
            duration = model.training_duration
    if role != "detector" and len(networks[role].vocabulary) == len(SPECIAL_TOKENS) and train.counts.captions:
        raise EventcapError(f"The captions of {train.label} hold no words, only punctuation.")
    return UedvcModel(
        networks=networks,
        preset=config.preset,
        training_duration=duration,
        trained_on=distinct(earlier, TrainingSet.all_of(train)),
    )


def _other_network(start: UedvcModel, role: Role, train: Mixture) -> dict[Role, UedvcNetwork]:
    """Fine-tuning a detector keeps the captioner of --init, and the reverse, so the model still does both."""
    other: Role = "captioner" if role == "detector" else "detector"
    network = start.captioner if role == "detector" else start.detector
    if role not in ("detector", "captioner") or network is None:
        return {}
    if not set(train.feature_spaces) <= set(network.feature_spaces):
        say(f"The {other} in --init cannot read these features, so the new model has none.")
        return {}
    return {other: network}


def _new_network(config: StartConfig, train: Mixture) -> UedvcNetwork:
    concepts = _concept_model(config, train)
    vocabulary = Vocabulary().extended(train.counts, config.model.max_vocabulary)
    network = _untrained(config, train, vocabulary, concepts)
    if config.model.unigram_start:
        network.module.text.start_as_unigram(vocabulary.occurrences(train.counts))
    for space in train.feature_spaces:
        _measure_features(network, space, train)
    return network


def _continued(source: UedvcNetwork, config: StartConfig, train: Mixture) -> UedvcNetwork:
    """A copy of `source`, with an input projection for each of the data's feature spaces and no others."""
    before, after = (
        settings.model_dump(exclude=ADJUSTABLE) for settings in (source.module.settings, config.model)
    )
    if changes := differences(before, after, "model."):
        raise EventcapError(
            f"The settings do not fit the network in --init {config.init}: {name_some(changes, most=3)}. "
            "Leave out --preset and the model's settings, and its own are used."
        )
    needed = source.concepts and source.concepts.feature_space in train.feature_spaces
    network = _untrained(config, train, source.vocabulary, source.concepts if needed else None)
    phrases = {}
    for number, space in enumerate(train.feature_spaces):
        if space in source.feature_spaces:
            if config.model.phrase_model and (fitted := source.phrases.get(source.input_for(space))):
                phrases[number] = fitted
            trained = source.module.video.input(source.input_for(space))
            network.module.video.input(number).load_state_dict(trained.state_dict(), strict=False)
        else:
            _allow_new_space(space, source, config, train)
            _measure_features(network, space, train)
    shared = {
        name: w for name, w in source.module.state_dict().items() if not name.startswith("video.inputs.")
    }
    network.module.load_state_dict(shared, strict=False)  # a span scorer may have been added or dropped

    vocabulary = source.vocabulary.extended(train.counts, config.model.max_vocabulary)
    if new_words := len(vocabulary) - len(source.vocabulary):
        network.module.text.grow(len(vocabulary))
        say(f"The vocabulary grows by {counted(new_words, 'word')}, to {len(vocabulary):,}.")
    return replace(network, vocabulary=vocabulary, phrases=phrases)


def _untrained(
    config: StartConfig, train: Mixture, vocabulary: Vocabulary, concepts: ConceptModel | None
) -> UedvcNetwork:
    torch.manual_seed(config.seed)
    module = UEDVC(config.model, input_widths(train.feature_spaces, concepts), len(vocabulary))
    return UedvcNetwork(module, vocabulary, tuple(train.feature_spaces), concepts)


def _measure_features(network: UedvcNetwork, space: FeatureSpace, train: Mixture) -> None:
    settings, number = network.module.settings, network.input_for(space)
    if network.concepts is None:
        mean, std = feature_statistics(train.shards_in(space), settings.max_frames)
    else:
        videos = (
            network.with_concepts(Rows.stack([Row(features)], number)).features[0].numpy()
            for features in sample_frames(train.shards_in(space), settings.max_frames)
        )
        mean, std = mean_and_std(videos, split_at=[space.width])  # concept features follow the video's own
    network.module.video.input(number).set_statistics(mean, std)


def _concept_model(config: StartConfig, train: Mixture) -> ConceptModel | None:
    if config.train_concepts:
        raise EventcapError(
            "Only `train` can train a concept model. Run `eventcap concepts` first, "
            "and pass --concept-model RUN --set train_concepts=false."
        )
    if config.concept_model is None:
        return None
    model = load_as(ConceptModel, config.concept_model)
    holder = f"The concept model {config.concept_model}"
    space = match_space(
        model.feature_space, train.feature_spaces, holder, "--train", config.ignore_feature_space
    )
    if model.max_frames != config.model.max_frames:
        raise EventcapError(
            f"{holder} was trained on {model.max_frames} frames a video, and model.max_frames is "
            f"{config.model.max_frames}. Train both with the same --preset."
        )
    return replace(model, feature_space=space)


def _renamed(network: UedvcNetwork, config: StartConfig, train: Mixture) -> UedvcNetwork:
    """Rename the network's feature spaces to the data's names for the same features."""
    names = {}
    for space in train.feature_spaces:
        if known := find_space(space, network.feature_spaces, config.ignore_feature_space):
            names[known] = space
    concepts = network.concepts
    if concepts and concepts.feature_space in names:
        concepts = replace(concepts, feature_space=names[concepts.feature_space])
    spaces = tuple(names.get(space, space) for space in network.feature_spaces)
    return replace(network, feature_spaces=spaces, concepts=concepts)


def _allow_new_space(space: FeatureSpace, source: UedvcNetwork, config: StartConfig, train: Mixture) -> None:
    if not config.new_feature_space:
        holder, user = train.shards_in(space)[0].label, f"the model {config.init}"
        try:
            match_space(space, source.feature_spaces, holder, user, any_name=False)
        except EventcapError as error:
            raise EventcapError(
                f"{error} To teach the model new features, pass --new-feature-space."
            ) from None
    say(f"The model gets a new input projection, for {space}.")


def _source(start: UedvcModel, role: Role, config: StartConfig) -> UedvcNetwork:
    if role in start.networks:
        return start.networks[role]
    if len(start.networks) > 1:
        raise EventcapError(
            f"--init {config.init} holds a separate detector and captioner, which cannot become one network. "
            "Fine-tune it with --task detection or --task captioning."
        )
    return next(iter(start.networks.values()))
