"""Where a model came from: its MLflow run, settings, data and scores."""

import filecmp
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from eventcap.core.files import read_json, read_text
from eventcap.core.migrations import Content, Format, migrated
from eventcap.core.store.addresses import is_address
from eventcap.core.store.client import NOTE_FILE, read_note
from eventcap.training.run_folder import CHECKPOINT, validation_scores, validations

SETTINGS_FILE = "config.yaml"
SCORES_FILE = "scores.json"
TAG_PREFIXES = ("score.", "data.", "trained.")


@dataclass(frozen=True)
class Provenance:
    run_id: str | None = None  # the MLflow run that made the model
    config: str | None = None  # the text of config.yaml
    tags: dict[str, str] = field(default_factory=dict)


def run_folder_of(model: Path) -> Path | None:
    """The run folder whose model/ this is, or None. A folder under another name could hold any model."""
    model = model.resolve()
    is_run = any((model.parent / name).exists() for name in ("run.json", NOTE_FILE))
    return model.parent if is_run and model.name == "model" else None


def read_provenance(model: Path) -> Provenance:
    """Read each fact from the model's run folder, or else from the stage or trial that made its weights."""
    if (top := run_folder_of(model)) is None:
        return Provenance()
    inner = [file.parent for file in sorted(top.glob("*/**/run.json")) if _same_weights(file.parent, model)]
    runs = [top, *sorted(inner, key=lambda run: len(run.parts))]
    text = next((read_text(run / SETTINGS_FILE) for run in runs if (run / SETTINGS_FILE).exists()), None)
    identities = (_read("run", run / "run.json")["identity"] for run in runs if (run / "run.json").exists())
    identity: Content = next(identities, {})
    config = migrated("config", yaml.safe_load(text or "{}"), top / SETTINGS_FILE)
    scores: dict[str, float] = next(filter(None, map(_scores, runs)), {})
    tags = {
        **{f"score.{name}": value for name, value in scores.items()},
        "data.train": identity.get("train"),
        "data.val": identity.get("val"),
        "trained.by": identity.get("stage"),
        "trained.preset": config.get("preset"),
        **{
            f"trained.{key}": config[key]
            for key in ("init", "concept_model")
            if is_address(config.get(key, ""))
        },
    }
    run_id = next(filter(None, (read_note(run).get("run_id") for run in runs)), None)
    return Provenance(run_id, text, {name: str(value) for name, value in tags.items() if value is not None})


def _read(kind: Format, file: Path) -> Content:
    return migrated(kind, read_json(file), file)


def _same_weights(run: Path, model: Path) -> bool:
    weights = list((run / "model").glob("*.safetensors"))
    _, different, missing = filecmp.cmpfiles(run / "model", model, [w.name for w in weights], shallow=False)
    return bool(weights) and not different and not missing


def _scores(run: Path) -> dict[str, float]:
    """The scores from `train`'s evaluation, or else the validation figures of the model's step."""
    if (run / SCORES_FILE).exists():
        return {
            name: value for name, value in read_json(run / SCORES_FILE).items() if isinstance(value, float)
        }
    if not (states := sorted(run.glob(f"checkpoints/{CHECKPOINT}/state.json"))):
        return {}
    best = _read("checkpoint", states[-1])["state"]["best_step"]
    return validation_scores(next((r for r in validations(run / "metrics.jsonl") if r["step"] == best), {}))
