"""A run's settings: a preset, then a config file, then single values, each overriding the one before.

When a run resumes, its stored settings take the preset's place, so that no change to a preset affects it.
launch/resolve.py then settles what depends on the data and the machine.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PrivateAttr, model_validator

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.locations import Location
from eventcap.core.migrations import current_version, migrated
from eventcap.core.refusals import Case
from eventcap.core.settings import Settings, flatten, nest
from eventcap.core.settings_file import parse_yaml, read_settings_file
from eventcap.core.store.addresses import VersionAddress, is_address, parse_address
from eventcap.core.store.client import default_store_of
from eventcap.core.types import AnyPath
from eventcap.finetune.adapt.settings import AdaptSettings
from eventcap.finetune.settings import FinetuneSettings
from eventcap.models.folder import find_model
from eventcap.models.language.settings import LanguageSettings
from eventcap.models.start import settings_of
from eventcap.models.stored import look_up
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.pretrain.settings import ConceptSettings, PretrainSettings
from eventcap.training.run_folder import StoredRun, refuse_as_config, stored_run
from eventcap.weakly.settings import WeaklySettings

PRESETS = ("tiny", "small", "base", "paper")
_MODELS = ("init", "concept_model")
_FITTING = "fit_to_data"  # the section of a preset that launch/schedule.py reads
# These settings suit one job and its machines, so the next job of the same run does not inherit them.
_PER_JOB_SETTINGS = {
    "stop_after_minutes",
    "timeout_minutes",
    "workers",
    "micro_batch_size",
    "zero_stage",
    "deepspeed",
    "compile",
    "cache",
}


@dataclass(frozen=True)
class _Origin:
    """Where a config's values came from. Comparisons of configs ignore this."""

    file: Path | None = field(default=None, compare=False)
    defaulted: dict[str, Any] = field(default_factory=dict, compare=False)  # values that the user left alone


class Config(Settings):
    """Everything that decides a training run. Make one with `load_config`."""

    format_version: int = current_version("config")
    preset: str
    train: list[str]  # folders of shards, by path or URL
    weights: list[PositiveFloat] | None = None  # one for each source in `train`; None weighs by size
    stitch: bool = False
    val: str | None = None
    init: Path | None = None  # this and `concept_model` are each a folder or an MLflow address
    concept_model: Path | None = None
    train_concepts: bool = False  # whether `train` begins by training a concept model
    # A pretrained model that writes the captions in UEDVC's place: its name on the hub, or its folder.
    language_model: Annotated[str, Field(min_length=1)] | None = None
    use_speech: bool = True  # whether the networks use the speech, if the training shards have any
    ignore_feature_space: bool = False
    new_feature_space: bool = False
    accept: list[Case] = Field(default_factory=list)  # the refusals to go on despite, as with --accept
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: ModelSettings = ModelSettings()
    language: LanguageSettings = LanguageSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    concepts: ConceptSettings = ConceptSettings()
    weakly: WeaklySettings = WeaklySettings()
    adapt: AdaptSettings = AdaptSettings()
    _versions: dict[str, str] = PrivateAttr(default_factory=dict)
    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    @property
    def versions(self) -> dict[str, str]:
        """The fixed address that `load_config` resolved each model alias to."""
        return self._versions

    def unchosen(self) -> set[str]:
        """The dotted names of the settings that the user has left to the preset or to their defaults."""
        now = flatten(self.model_dump(mode="json"))
        return {name for name, value in self._origin.defaulted.items() if now.get(name) == value}

    def resumed_in(self, out: Path, earlier: StoredRun, overwrite: bool = False) -> "Config":
        """The config that `load_config` would have given, had it been told of the `earlier` run in `out`."""
        if self._origin.file:
            refuse_as_config(self._origin.file, out)
        free = self.unchosen()
        moved = any(self.versions.get(alias, fixed) != fixed for alias, fixed in earlier.versions.items())
        if overwrite or not earlier.identity or not (free or moved):  # then there is nothing to fill in
            return self
        values = flatten(self.model_dump(mode="json"))
        aliases = {str(Path(fixed)): alias for alias, fixed in self.versions.items()}
        values |= {key: aliases.get(values[key], values[key]) for key in _MODELS}
        return load_config(settings={name: values[name] for name in values if name not in free}, out=out)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(
                f"--weights has {counted(len(self.weights), 'number')}, "
                f"for the {counted(len(self.train), 'source')} in --train"
            )
        if self.concept_model and self.train_concepts:
            raise ValueError("--concepts trains a concept model and --concept-model names one, so give one")
        if self.init and (self.concept_model or self.train_concepts):
            raise ValueError(
                "the model in --init keeps the concept features that it has, or lacks. "
                "Leave out --concepts and --concept-model, or a config's train_concepts and concept_model"
            )
        return self


def load_config(
    *,
    train: AnyPath | Sequence[AnyPath] = (),
    val: AnyPath | None = None,
    init: AnyPath | None = None,
    preset: str | None = None,
    file: AnyPath | None = None,
    settings: Mapping[str, object] | None = None,
    out: AnyPath | None = None,
    accept: Sequence[Case] = (),
) -> Config:
    """Put a config together. `settings` holds single values by dotted name, such as "pretrain.lambda".

    With `init`, the preset and the network's settings default to that model's. `out` is the run folder
    that the config is for. If it holds a run, that run's settings take the preset's place, and an alias
    resolves to the same version as when the run began. `accept` names the refusals to go on despite.
    """
    given = _read_file(Path(file)) if file is not None else {}
    sources = [os.fspath(each) for each in ([train] if isinstance(train, str | PathLike) else train)]
    chosen = {"train": sources or None, "val": val and os.fspath(val), "init": init, "preset": preset}
    given |= {"accept": accept} if accept else {}
    given |= {key: value for key, value in chosen.items() if value is not None}
    given = _overridden(given, steps_over_epochs(settings or {}))
    run = None if out is None else Path(out)
    earlier = stored_run(run) if run else StoredRun({}, {})
    stored = _stored_settings(run, earlier, given.get("preset")) if run else {}
    if not given.get("train", stored.get("train")):
        raise EventcapError("There is nothing to train on. Pass --train SHARDS.")
    given |= {key: [given[key]] for key in ("train", "accept") if isinstance(given.get(key), str)}

    asked = {key: str(given[key]) for key in _MODELS if given.get(key)}
    with default_store_of(run):
        versions = _resolve_aliases(asked.values(), earlier.versions)
        given |= {key: versions.get(_canonical(model), _canonical(model)) for key, model in asked.items()}
        inherited = settings_of(Path(given["init"])) if given.get("init") else {}
    preset_name = given.get("preset", stored.get("preset", inherited.get("preset", "base")))
    if inherited.get("preset") != preset_name:
        inherited.pop("model", None)  # another preset describes the network itself
    defaults = _read_preset(preset_name) | inherited | {"preset": preset_name}
    defaults.pop(_FITTING, None)
    source = f"{file} and the flags" if file else "Settings"
    config = Config.parse(_merged(_overridden(defaults, stored), given), source)
    config, explicit = _with_absolute_paths(config, versions), flatten(given)
    values = flatten(config.model_dump(mode="json"))
    # A resumed run's settings all count as chosen, so that none is fitted to the data a second time.
    defaulted = {name: value for name, value in values.items() if not stored and name not in explicit}
    config._origin = _Origin(None if file is None else Path(file).absolute(), defaulted)
    for alias in versions.keys() & earlier.versions.keys():
        say(f"{run} began when {alias} was {versions[alias]}, and keeps that version.")
    if stored:
        fresh = flatten(Config(preset=preset_name, train=[]).model_dump(mode="json")) | flatten(defaults)
        if kept := [name for name in stored if name not in explicit and stored[name] != fresh.get(name)]:
            say(f"The run in {run} keeps its own {name_some(kept)}.")
    return config


def steps_over_epochs(settings: Mapping[str, object]) -> dict[str, object]:
    """The settings, with `epochs` cleared for each stage whose `steps` they give, so that the steps apply."""
    stages = [name.removesuffix(".steps") for name in settings if name.endswith(".steps")]
    return {f"{stage}.epochs": None for stage in stages if stage in Config.model_fields} | dict(settings)


def read_fitting(preset: str) -> dict[str, Any]:
    """The section of a preset that says how its schedules follow the size of the data."""
    return _read_preset(preset).get(_FITTING, {})


def _stored_settings(out: Path, earlier: StoredRun, preset: str | None) -> dict[str, Any]:
    """The stored settings of the run in `out`, by dotted name. Empty if `preset` is not the run's preset."""
    identity = earlier.identity
    is_sweep = identity.get("stage", "").startswith("tune ")
    files = list(out.glob("trials/*/config.yaml" if is_sweep else "config.yaml")) if identity else []
    if not files:
        return {}
    file = max(files, key=lambda each: each.stat().st_mtime_ns)
    content = _read_file(file)
    if is_sweep:
        # Each trial has its own seed and swept values, so take the shared ones from the sweep's identity.
        # The identity holds only checksums of the data and models, so the user has to name those again.
        shared = {key: value for key, value in identity.items() if key in Config.model_fields}
        content = _merged(content, shared | {"train": [], "weights": None} | dict.fromkeys(("val", *_MODELS)))
    stored = flatten(Config.parse(content, file).model_dump(mode="json"))
    if is_sweep:
        stored["weights"] = identity["weights"]
    if preset not in (None, stored["preset"]):
        return {}
    return {name: value for name, value in stored.items() if _PER_JOB_SETTINGS.isdisjoint(name.split("."))}


def with_settings(config: Config, settings: Mapping[str, object], source: str) -> Config:
    """Copy the config with other values, given by dotted name. An error names `source` as their origin.

    Every setting of the copy counts as chosen, so none is fitted to the data or taken from a run again.
    """
    changed = Config.parse(_overridden(config.model_dump(mode="json"), settings), source)
    return _with_absolute_paths(changed, config.versions)


def _with_absolute_paths(config: Config, versions: dict[str, str]) -> Config:
    """Make the config's paths absolute, so that the run's config.yaml works from any folder."""
    adapt = config.adapt
    places = {"describer": _folder_or_name(adapt.describer), "embedder": _folder_or_name(adapt.embedder)}
    config = config.model_copy(
        update={
            "train": [Location(place).absolute().given for place in config.train],
            "val": config.val and Location(config.val).absolute().given,
            "init": config.init and _located(config.init),
            "concept_model": config.concept_model and _located(config.concept_model),
            "language_model": config.language_model and _folder_or_name(config.language_model),
            "adapt": adapt.model_copy(update=places | {"cache": adapt.cache and adapt.cache.absolute()}),
        }
    )
    config._versions = versions
    return config


def _resolve_aliases(models: Iterable[str], began: Mapping[str, str]) -> dict[str, str]:
    """The fixed version of each alias or `latest` in `models`: as in `began`, or else as it is today."""
    addresses = [parse_address(model) for model in models if is_address(model)]
    moving = [str(each) for each in addresses if isinstance(each, VersionAddress) and not each.version]
    return {alias: began.get(alias) or str(look_up(alias).address) for alias in moving}


def _canonical(model: str) -> str:
    return str(parse_address(model)) if is_address(model) else model


def _located(model: Path) -> Path:
    return model if is_address(model) else find_model(model).absolute()


def _folder_or_name(pretrained: str) -> str:
    return os.path.abspath(pretrained) if os.path.isdir(pretrained) else pretrained  # noqa: PTH100, PTH112


def _read_preset(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise EventcapError(f"There is no preset '{name}'. Give --preset one of {', '.join(PRESETS)}.")
    preset = resources.files("eventcap.launch") / "presets" / f"{name}.yaml"
    return parse_yaml(preset.read_bytes(), f"The preset {name}")


def _read_file(path: Path) -> dict[str, Any]:
    return migrated("config", nest(read_settings_file(path), path), path)


def _overridden(given: dict[str, Any], settings: Mapping[str, object]) -> dict[str, Any]:
    for name, value in settings.items():
        given = _merged(given, nest({name: value}, "Settings"))
    return given


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
