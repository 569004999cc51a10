"""Every stored format's version, and the steps from each older one. No other code knows of older formats.

A reader passes the parsed file to `migrated`. Files are never rewritten, since checksums identify them.
To change a format, append a step to its list at the end of this file. A released step never changes.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from eventcap.core.errors import EventcapError

Format = Literal[
    "features",
    "shards",
    "shard record",
    "config",
    "run",
    "checkpoint",
    "model",
    "captions",
    "parts",
    "sweep",
    "trial",
    "mlflow note",
]
Content = dict[str, Any]

# A file of these formats may lack a version, and then has version 1.
_VERSION_IS_OPTIONAL = ("config", "sweep", "shard record", "mlflow note")


class NewerFormatError(EventcapError):
    """A later release wrote the file, so it must not be treated as damaged."""


def current_version(kind: Format) -> int:
    return len(_STEPS[kind]) + 1


def migrated(kind: Format, content: Any, source: str | Path) -> Content:
    """Bring a stored file's content to the current version. A later release's file is refused."""
    implied, current = 1 if kind in _VERSION_IS_OPTIONAL else None, current_version(kind)
    version = content.get("format_version", implied) if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise EventcapError(f"{source} has no valid format_version: it is damaged, or not eventcap's.")
    if version > current:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release reads up to {current}. "
            "Upgrade to a newer eventcap."
        )
    try:
        for step in _STEPS[kind][version - 1 :]:
            content = step(content)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else "a value is of the wrong kind"
        raise EventcapError(f"{source} is damaged: {fault}. Restore it from a copy.") from None
    return content | {"format_version": current}


def unlisted_model_files(folder: Path, skip_users_files: bool) -> list[str]:
    """The names of a model's files in version 1, whose config.json does not list them."""
    roles = ("pretrained", "joint", "detector", "captioner", "concepts", "ecsl")
    stems = [role + part for role in roles for part in ("", ".concepts")] if skip_users_files else ["*"]
    patterns = [stem + ending for stem in stems for ending in (".safetensors", ".vocabulary.json")]
    return [file.name for pattern in patterns for file in folder.glob(pattern)]


def short_model_digest(stored: str | None, files: Iterable[Path]) -> str | None:
    """Version 1 of a run identifies its starting model by this digest. None if `stored` is not one."""
    if not (stored and len(stored) == 16):
        return None
    weights = (file.read_bytes() for file in files if file.suffix == ".safetensors")
    return hashlib.sha256(b"".join(weights)).hexdigest()[:16]


# The settings that came after version 1, each with the value that describes a run from before it came.
_CAUSAL_STAGE = {"captioning_weight": 1.0, "stop_weight": 1.0, "language_rate_factor": 1.0}
_BEFORE_IT_CAME: Content = {
    "model": {
        "span_noise": 0.0,
        "max_rows": 256,
        "next_word": False,
        "unigram_start": False,
        "span_scorer": False,
        "train_on_windows": False,
    },
    "pretrain": _CAUSAL_STAGE
    | {"detection_weight": 0.2, "generative": 0.0, "mlm_weight": 1.0, "mvfr_weight": 1.0, "mefm_weight": 1.0},
    "finetune": _CAUSAL_STAGE,
    "concepts": {"concept_weight": 1.0, "network": {"average_folds": True}},
    "weakly": {
        "captioning_weight": 1.0,
        "network": {"principal_components": 0, "change_points": False, "change_penalty": None},
    },
}
# A config with all these keys was written by a run, and holds every setting of its day.
_WRITTEN_BY_A_RUN = {"train_concepts", "ignore_feature_space", "new_feature_space", "concepts", "weakly"}


def _filled(stored: Content, defaults: Content) -> Content:
    """Add the missing values to each section that is stored. A missing section stays missing."""
    values = {name: value for name, value in defaults.items() if not isinstance(value, dict)}
    sections = (defaults.keys() - values.keys()) & stored.keys()
    return values | stored | {name: _filled(stored[name], defaults[name]) for name in sections}


def _unchanged(content: Content) -> Content:
    """The next version only added optional fields, or a later step fills them in."""
    return content


def _list_the_index(manifest: Content) -> Content:
    others = {name: value for name, value in manifest.items() if name != "index"}
    return others | {"indexes": [manifest["index"]]}


def _rename_hears(content: Any) -> Any:
    """`hears` became `uses_speech`, in feature spaces and language models at any depth."""
    if isinstance(content, list):
        return [_rename_hears(item) for item in content]
    if not isinstance(content, dict):
        return content
    return {"uses_speech" if key == "hears" else key: _rename_hears(value) for key, value in content.items()}


def _complete_config(config: Content) -> Content:
    """A run's own config must repeat that run. A hand-written one follows its preset, as it is today."""
    if not config.keys() >= _WRITTEN_BY_A_RUN:
        return config
    windows = {"weakly": {"predict_on_windows": config.get("preset") != "paper"}}
    return _filled(_filled(config, _BEFORE_IT_CAME), windows)


def _complete_run(run: Content) -> Content:
    return run | {"identity": _filled(run["identity"], _BEFORE_IT_CAME)}


def _mark_score_outdated(checkpoint: Content) -> Content:
    """Version 1 validated in another way, so its best score cannot be compared with later ones."""
    return checkpoint | {"outdated_score": True}


def _complete_model(model: Content) -> Content:
    """Fill in later settings, and record the choice of windows, which went by the preset's name."""
    model, windows = _rename_hears(model), model.get("preset") != "paper"  # a copy, which may be changed
    match model["method"]:
        case "uedvc":
            for network in model["networks"].values():
                if "train_on_windows" not in network["settings"]:
                    model["predict_on_windows"] = windows
                network["settings"] = _filled(network["settings"], _BEFORE_IT_CAME["model"])
                if network.get("concepts"):
                    _complete_network(network["concepts"], "concepts")
        case "concepts":
            _complete_network(model["concepts"], "concepts")
        case "ecsl":
            _complete_network(model, "weakly")
            model["predict_on_windows"] = windows
    return model


def _complete_network(network: Content, stage: str) -> None:
    network["settings"] = _filled(network["settings"], _BEFORE_IT_CAME[stage]["network"])


_BEFORE_VERSION_4: Content = {
    "model": {"phrase_model": False, "span_seconds": False},
    "language": {"beam_size": 1},
}


def _config_decodes_greedily(config: Content) -> Content:
    return _filled(config, _BEFORE_VERSION_4) if config.keys() >= _WRITTEN_BY_A_RUN else config


def _run_decodes_greedily(run: Content) -> Content:
    return run | {"identity": _filled(run["identity"], _BEFORE_VERSION_4)}


def _model_decodes_greedily(model: Content) -> Content:
    """Before version 4, models decoded greedily, and the span scorer measured lengths in rows."""
    if model["method"] == "uedvc":
        before = {"settings": _BEFORE_VERSION_4["model"]}
        return _filled(model, {"networks": dict.fromkeys(model["networks"], before)})
    if model["method"] == "language":
        detector = model["detector"] and _model_decodes_greedily(model["detector"])
        return _filled(model, {"captioner": {"settings": _BEFORE_VERSION_4["language"]}}) | {
            "detector": detector
        }
    return model


def _locate_videos(captions: Content) -> Content:
    """Before version 3, only the player's address tells where a video was, unless it is of a preview."""
    places = {
        video_id: record | {"source": {"place": address}}
        for video_id, record in captions["videos"].items()
        if (address := record.get("address")) and not address.startswith(".previews")
    }
    return captions | {"videos": captions["videos"] | places}


def _compare_only_stored_settings(plan: Content) -> Content:
    """Version 1 recorded fewer settings, and those that it lacks cannot be compared."""
    return plan | {"compared": list(plan)}


# A format's first function takes version 1 to version 2, and so on.
_STEPS: dict[Format, list[Callable[[Content], Content]]] = {
    "features": [_unchanged],
    "shards": [_list_the_index, _rename_hears],
    "shard record": [_rename_hears],
    "config": [_unchanged, _complete_config, _config_decodes_greedily],
    "run": [_unchanged, _complete_run, _run_decodes_greedily],
    "checkpoint": [_mark_score_outdated, _unchanged],
    "model": [_unchanged, _complete_model, _model_decodes_greedily],
    "captions": [_unchanged, _locate_videos, _unchanged, _unchanged],
    "parts": [_compare_only_stored_settings],
    "sweep": [],
    "trial": [],
    "mlflow note": [],
}
