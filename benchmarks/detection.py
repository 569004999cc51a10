"""Does the detector beat its rivals, and do its confidences mean what they say?

    python benchmarks/detection.py DATA --out FOLDER [--variant joined|noise] [--seeds N]

DATA holds train.json, val_1.json and perhaps val_2.json in ActivityNet's layout, and features.h5. Or it holds
YouCook2's yc2_annotations_trainval.json and timed_speech.json, and the features are then the speech's
embeddings. Each run is `finetune --preset small --task detection`, and its model is its last, so nothing is
chosen on the scored videos. The same command, run again, resumes.
"""

import json
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import torch
import tyro

import eventcap
from eventcap.core.types import Predictions
from eventcap.datasets.frames import Features
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.metrics.overlap import spans, tiou

Video = tuple[str, list[dict[str, Any]], Features]  # its id, its entry in each reference file, its features

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_JOINED, _NOISE_WIDTH = 30, 16


def main(
    data: Path,
    /,
    *,
    out: Path,
    variant: Literal["plain", "joined", "noise"] = "plain",
    videos: tuple[int, int] | None = None,
    seeds: int = 3,
    steps: int | None = None,
) -> None:
    """Args:
    variant: `joined` joins the videos 30 at a time, and `noise` replaces their features by pure noise.
    videos: Use only the first so many training and validation videos.
    steps: In place of the preset's.
    """
    if (data / "timed_speech.json").exists():
        data = _embed_speech(data, out / "speech")
    train, val = (out / name for name in ("train", "val"))
    for shards, most in zip((train, val), videos or (None, None), strict=True):
        if not shards.exists():
            chosen = islice(_read(data, shards.name, noise=variant == "noise"), most)
            _prepare(_join(chosen) if variant == "joined" else chosen, shards)

    outcomes = []
    for seed in range(seeds):
        settings = {"seed": seed, "finetune.task": "detection"} | ({"finetune.steps": steps} if steps else {})
        started = time.process_time()
        config = eventcap.load_config(train=train, preset="small", settings=settings)
        model = eventcap.run_finetuning(config, out / f"seed-{seed}")
        seconds = time.process_time() - started
        outcomes += _outcomes(eventcap.predict(model, val, out=out / f"seed-{seed}.json"), Shards([val]))
        report = eventcap.evaluate(out / f"seed-{seed}.json", references=val, train=train, meteor=False)
        scores = {f"Seed {seed}": report.scores} | {name: each.scores for name, each in report.rivals.items()}
        low, high = report.intervals["f1"]
        print(
            ", ".join(f"{name}: F1 {each['f1']:.1f}" for name, each in scores.items()),
            f"(the model's 95% interval is {low:.1f} to {high:.1f},",
            f"with {report.scores['events_per_video']:.1f} events a video, after {seconds:.0f} CPU s)",
            flush=True,
        )
    _print_calibration(*np.transpose(outcomes))


def _outcomes(predictions: Predictions, val: Shards) -> list[tuple[float, bool]]:
    """Each event's confidence, and whether its tIoU with an event of the first reference is above 0.5."""
    outcomes = []
    for index, entry in enumerate(val.entries):
        found, annotated = predictions[entry.id], val.references(index)[0].original.events
        best = tiou(spans(found), spans(annotated)).max(axis=1)
        outcomes += [(event.confidence, overlap > 0.5) for event, overlap in zip(found, best, strict=True)]
    return outcomes


def _print_calibration(confidences: Features, matched: Features) -> None:
    print("| Confidence | Events | Mean confidence | Share with a tIoU above 0.5 |\n|---|---|---|---|")
    for low, high in pairwise(np.linspace(0, 1, 6)):
        if (inside := (low < confidences) & (confidences <= high)).any():
            means = f"{confidences[inside].mean():.2f} | {matched[inside].mean():.2f}"
            print(f"| {low:.1f} to {high:.1f} | {inside.sum()} | {means} |")


def _read(data: Path, split: str, noise: bool) -> Iterator[Video]:
    files = [json.loads(file.read_text()) for file in sorted(data.glob(f"{split}*.json"))]
    entries = {name: [file[name] for file in files] for name in files[0] if all(name in f for f in files)}
    if noise:
        rng = np.random.default_rng(list(split.encode()))
        for name, each in entries.items():
            yield name, each, rng.standard_normal((max(round(each[0]["duration"]), 1), _NOISE_WIDTH))
        return
    with h5py.File(data / "features.h5") as features:
        for name, each in entries.items():
            stored = features[name]
            yield name, each, (stored["c3d_features"] if isinstance(stored, h5py.Group) else stored)[:]


def _join(videos: Iterator[Video]) -> Iterator[Video]:
    while len(parts := list(islice(videos, _JOINED))) == _JOINED:
        names, entries, features = zip(*parts, strict=True)
        joined = []
        for in_one_file in zip(*entries, strict=True):
            duration, times, sentences = 0, [], []
            for entry in in_one_file:
                times += [[duration + start, duration + end] for start, end in entry["timestamps"]]
                sentences += entry["sentences"]
                duration += entry["duration"]
            joined.append({"duration": duration, "timestamps": times, "sentences": sentences})
        yield names[0], joined, np.concatenate(features)


def _prepare(videos: Iterator[Video], shards: Path) -> None:
    shards.parent.mkdir(parents=True, exist_ok=True)
    features, files = shards.with_suffix(".h5"), dict[Path, dict[str, Any]]()
    with h5py.File(features, "w") as stored:
        for name, entries, rows in videos:
            stored[name] = rows.astype(np.float16)
            for number, entry in enumerate(entries, start=1):
                files.setdefault(Path(f"{shards}_{number}.json"), {})[name] = entry
    for file, content in files.items():
        file.write_text(json.dumps(content))
    eventcap.prepare(list(files), features=features, out=shards, feature_space="benchmark")


def _embed_speech(youcook2: Path, out: Path) -> Path:
    """A data set with a row a second: the embedding of the sentence being spoken, or zeros in silence."""
    if (out / "val_1.json").exists():
        return out
    from transformers import AutoModel, AutoTokenizer

    speech = json.loads((youcook2 / "timed_speech.json").read_text())
    annotated = json.loads((youcook2 / "yc2_annotations_trainval.json").read_text())["database"]
    tokenizer, encoder = AutoTokenizer.from_pretrained(_ENCODER), AutoModel.from_pretrained(_ENCODER).eval()
    texts = sorted({line["text"] for lines in speech.values() for line in lines}, key=lambda t: (len(t), t))
    embeddings = {}
    for batch in (texts[first : first + 128] for first in range(0, len(texts), 128)):
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt")
        with torch.no_grad():
            sums = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(dim=1)
        embeddings |= dict(zip(batch, torch.nn.functional.normalize(sums).numpy(), strict=True))

    out.mkdir(parents=True, exist_ok=True)
    splits: dict[str, dict[str, Any]] = {"training": {}, "validation": {}}
    with h5py.File(out / "features.h5", "w") as features:
        for name, lines in speech.items():
            duration, steps = annotated[name]["duration"], annotated[name]["annotations"]
            seconds = (np.arange(round(duration)) + 0.5) / round(duration) * duration
            rows = np.zeros((len(seconds), encoder.config.hidden_size), np.float32)
            for line in lines:
                rows[(line["start"] <= seconds) & (seconds < line["end"])] = embeddings[line["text"]]
            features[name] = rows
            splits[annotated[name]["subset"]][name] = {
                "duration": duration,
                "timestamps": [step["segment"] for step in steps],
                "sentences": [step["sentence"] for step in steps],
            }
    (out / "train.json").write_text(json.dumps(splits["training"]))
    (out / "val_1.json").write_text(json.dumps(splits["validation"]))
    return out


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
