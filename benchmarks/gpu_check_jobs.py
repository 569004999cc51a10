"""The jobs of gpu_check.py. Each runs in a worker process, on the device that the process sees."""

import json
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gpu_check_compare import Events, Losses
from gpu_check_data import tiny_language_model, toy_shards, write_timing_annotations

import eventcap

Precision = Literal["float32", "bf16"]

_PACKAGES = ("torch", "triton", "deepspeed", "transformers", "numpy")
_SCHEDULE = {
    "batch_size": 8,
    "micro_batch_size": 4,
    "learning_rate": 3e-3,
    "least_warmup_steps": 2,
    "decay": "none",
}
_SIZES = {"model.width": 64, "model.heads": 2, "model.feedforward": 128, "model.cross_layers": 2}
_SMALL = _SIZES | {
    "model.max_frames": 32,
    "model.max_words": 12,
    "concepts.network.width": 32,
    "language.max_tokens": 12,
    "language.learning_rate": 3e-3,
    "language.train_embeddings": True,
    "weakly.network.width": 32,
    "weakly.network.heads": 2,
    "weakly.network.frames": 24,
    "weakly.network.max_words": 12,
    "weakly.network.principal_components": 16,
    "weakly.network.induced_set_size": 4,
}
# A GPU draws other random numbers than a CPU, so the compared runs have no dropout or noise. The timed runs
# keep both. The first weights, the order of the data and the masks are drawn on the host, and so are equal.
_NO_NOISE = {
    "model.dropout": 0,
    "model.feature_noise": 0,
    "model.span_noise": 0,
    "concepts.network.dropout": 0,
    "language.dropout": 0,
    "weakly.network.dropout": 0,
}


class _Trainer(NamedTuple):
    function: str  # in eventcap
    stage: str
    preset: str
    settings: dict[str, object]


_TRAINERS = {
    "concepts": _Trainer("run_concepts", "concepts", "base", {"concepts.learning_rate": 1e-2}),
    "masked": _Trainer(
        "run_pretraining", "pretrain", "base", {"pretrain.generative": 0, "pretrain.lambda": 0.5}
    ),
    "generative": _Trainer("run_pretraining", "pretrain", "base", {"pretrain.generative": 1}),
    "finetune": _Trainer("run_finetuning", "finetune", "base", {}),
    "paper": _Trainer("run_finetuning", "finetune", "paper", {}),
    "ecsl": _Trainer("run_weakly", "weakly", "base", {}),
    "language": _Trainer("run_finetuning", "finetune", "base", {}),
}


def machine() -> dict[str, Any]:
    versions: dict[str, object] = {"python": platform.python_version()} | dict.fromkeys(_PACKAGES)
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = None
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        gpu = {"name": card.name, "bytes": card.total_memory, "capability": f"{card.major}.{card.minor}"}
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            versions["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.split("\n")[0]
    source = str(Path(eventcap.__file__).resolve().parent)
    return {"gpu": gpu, "cores": os.cpu_count(), "versions": versions, "source": source}


def train(
    folder: Path, name: str, start: str | None, steps: int, precision: Precision, compiled: bool
) -> Losses:
    """Run a trainer, from the CPU's model of the trainer `start` if any. Returns every logged loss."""
    function, stage, preset, own = _TRAINERS[name]
    loop = _SCHEDULE | {"steps": steps, "precision": precision} | ({"compile": True} if compiled else {})
    settings = _SMALL | _NO_NOISE | {f"{stage}.{key}": value for key, value in loop.items()} | own
    if name == "language":
        settings["language_model"] = str(tiny_language_model(folder))
    if start:
        settings["concept_model" if start == "concepts" else "init"] = _run_folder(folder, start, "float32")
    # The other stages' validation scores captions, which needs Java or NLTK. `predict` covers its decoding.
    val = toy_shards(folder, "val") if stage in ("concepts", "pretrain") else None
    config = eventcap.load_config(
        train=toy_shards(folder, "train"), val=val, preset=preset, settings=settings
    )
    run = _run_folder(folder, f"{name}-compiled" if compiled else name, precision)
    getattr(eventcap, function)(config, run)
    return {
        f"step {record['step']} {key}": value
        for record in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        for key, value in record.items()
        if key.startswith(("loss", "val_loss"))
    }


def predict(folder: Path, name: str, precision: Precision) -> Events:
    """Predict with the model that the CPU trained, so that differences in training play no part."""
    model, shards = _run_folder(folder, name, "float32"), toy_shards(folder, "val")
    found = eventcap.predict(model, shards, precision=precision)
    return {video: [asdict(event) for event in events] for video, events in found.items()}


def time_steps(
    folder: Path, stage: Literal["pretrain", "finetune"], captions: int, compiled: bool, miniature: bool
) -> dict[str, Any]:
    """Time `base` and the plain baseline in turn, in bf16, as speed.py does."""
    # These import all of training, so a package that is missing there must not fail `machine` too.
    from speed import BASELINE, figures, race
    from speed_workloads import make_bench

    from eventcap.core.precision import matrix_rate

    data = Path(tempfile.mkdtemp(dir=folder))
    annotations = write_timing_annotations(data / "annotations.json", videos=16 if miniature else 512)
    settings = {f"{stage}.compile": compiled} | (_SIZES if miniature else {})
    bench = make_bench(annotations, data, captions, "bf16", settings)
    starters = {BASELINE: partial(bench.plain, stage), "base": partial(bench.ours, "base", stage)}
    times = race(starters, 1 if miniature else 5)
    rate = matrix_rate(_device(), "bf16")
    return {
        "unit": "captions a second" if stage == "pretrain" else "targets a second",
        "captions_a_step": captions,
        "matrix_gflop_per_second": rate / 1e9,
        **figures(times, rate),
    }


def _run_folder(folder: Path, name: str, precision: Precision) -> Path:
    return folder / "runs" / f"{name}-{precision}"


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
