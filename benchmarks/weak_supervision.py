"""EC-SL's Table 3 in small, and UEDVC trained on aligned captions beside UEDVC trained on true timestamps.

    python benchmarks/weak_supervision.py DATA --out FOLDER [--steps N] [--val-videos N]

DATA holds train.json and val_1.json in ActivityNet's layout, and features.h5. EC-SL gets the training
captions with their timestamps removed. The same command, run again, resumes.
"""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import tyro

import eventcap
from eventcap.core.types import Predictions
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation.baseline import fit_baseline
from eventcap.evaluation.metrics.overlap import spans, tiou
from eventcap.evaluation.scorer import Scorer
from eventcap.models.ecsl.segments import cut
from eventcap.models.ecsl.settings import EcslSettings

_WHOLE = "With word weights"
_NO_WEIGHTS = {"word_weight": 0}
_NO_SET = _NO_WEIGHTS | {"network.induced_set": False}
_LEARNED: dict[str, object] = {"network.principal_components": 0}
_GROUPING = {"network.change_points": False, "network.events": 4}
_EC_SL: dict[str, dict[str, object]] = {
    _WHOLE: {},
    "With gating": _NO_WEIGHTS,
    "With the induced set": _NO_WEIGHTS | {"network.gating": False},
    "With the MIL loss": _NO_SET,
    "Base": _NO_SET | {"mil_weight": 0},
    "The default without principal components": _LEARNED,
    "The default without those or change points": _LEARNED | _GROUPING,
    # A row stays a video with all its sentences, so that this run sees as many sentences as the others.
    "The paper's method": _LEARNED
    | _GROUPING
    | {
        "network.word_features": "hidden",
        "network.matching": "sum",
        "network.ranking": "sum",
        "network.shortcuts": False,
        "network.proposals": 9,
        "network.standardize_features": False,
        "contrast": "hinge",
        "whole_video_warmup": 0,
        "fresh_proposals": False,
    },
}
_UEDVC = {"UEDVC, aligned captions": "aligned", "UEDVC, true timestamps": "timed"}
_DENSE = ("recall", "precision", "meteor", "cider", "soda_c")
_R1 = "r1_tiou_0.5"


def main(data: Path, /, *, out: Path, steps: int = 900, val_videos: int = 1000, seed: int = 0) -> None:
    """Args:
    steps: Of each run. With no validation data, a run's model is its last, so nothing is chosen on scores.
    val_videos: How many of val_1's videos to score, from its first.
    """
    _require_same_arguments(
        out, {"data": str(data.resolve()), "steps": steps, "val": val_videos, "seed": seed}
    )
    train, val = (json.loads((data / f"{split}.json").read_text()) for split in ("train", "val_1"))
    untimed = {name: {"duration": v["duration"], "sentences": v["sentences"]} for name, v in train.items()}
    _prepare(out / "val", data, dict(islice(val.items(), val_videos)))
    _prepare(out / "untimed", data, untimed)
    folders = {name: out / "".join(filter(str.isalnum, name.title())) for name in _EC_SL | _UEDVC}

    for name, settings in _EC_SL.items():
        _train_and_predict("weakly", out / "untimed", folders[name], settings | {"steps": steps}, seed)
    if not (out / "aligned.json").exists():
        eventcap.align(folders[_WHOLE], out / "untimed", out=out / "aligned.json")
    _prepare(out / "aligned", data, json.loads((out / "aligned.json").read_text()))
    _prepare(out / "timed", data, train)
    for name, shards in _UEDVC.items():
        _train_and_predict("finetune", out / shards, folders[name], {"steps": steps}, seed)
    _print_table(folders, data / "train.json", out / "val.json")


def _require_same_arguments(out: Path, arguments: dict[str, object]) -> None:
    """Finished runs are skipped, so they must have been made with these."""
    out.mkdir(parents=True, exist_ok=True)
    file = out / "arguments.json"
    if file.exists() and json.loads(file.read_text()) != arguments:
        raise SystemExit(
            f"{out} holds runs with other arguments: {file.read_text()}. Give --out a new folder."
        )
    file.write_text(json.dumps(arguments))


def _prepare(folder: Path, data: Path, annotations: dict[str, object]) -> None:
    if not folder.exists():
        folder.with_suffix(".json").write_text(json.dumps(annotations))
        eventcap.prepare(folder.with_suffix(".json"), features=data / "features.h5", out=folder)


def _train_and_predict(stage: str, train: Path, run: Path, settings: dict[str, object], seed: int) -> None:
    if (run / "predictions.json").exists():
        return
    named = {f"{stage}.{key}": value for key, value in (settings | {"checkpoint_every": 50}).items()}
    config = eventcap.load_config(train=train, preset="small", settings=named | {"seed": seed})
    model = (eventcap.run_weakly if stage == "weakly" else eventcap.run_finetuning)(config, run)
    if stage == "weakly":
        eventcap.align(model, train.with_name("val"), out=run / "found.json")
    eventcap.predict(model, train.with_name("val"), out=run / "predictions.json")


def _print_table(folders: dict[str, Path], train: Path, val: Path) -> None:
    truth = read_annotations(val)
    print(f"| Run | {_R1} | {' | '.join(_DENSE)} |\n" + "|---" * (len(_DENSE) + 2) + "|")
    with Scorer([truth]) as evaluator:

        def row(name: str, found: str, predictions: Predictions) -> None:
            scores = evaluator.score(predictions)
            print(
                f"| {name} | {found} | {' | '.join(f'{scores[each]:.1f}' for each in _DENSE)} |", flush=True
            )

        for name in [*reversed(_EC_SL), *_UEDVC]:
            found = ""
            if name in _EC_SL:
                report = eventcap.evaluate(
                    folders[name] / "found.json", references=val, train=train, localisation=True
                )
                low, high = report.intervals[_R1]
                found = f"{report.scores[_R1]:.1f} ± {(high - low) / 2:.1f}"
            row(name, found, read_predictions(folders[name] / "predictions.json"))
        print(f"| A random segment | {_random_segment(folders[_WHOLE], val.with_suffix('')):.1f} |")
        blind = fit_baseline(list(read_annotations(train).values()))
        row(
            "Blind baseline",
            f"{report.baseline[_R1]:.1f}",
            {name: blind.predict(v) for name, v in truth.items()},
        )


def _random_segment(run: Path, val: Path) -> float:
    """The expected R@1 at tIoU 0.5 of answering each sentence with any of the segments that `align` had."""
    settings = EcslSettings(**eventcap.inspect(run)["networks"]["ecsl"]["settings"])
    shards, chances = Shards([val]), []
    for number in range(len(shards)):
        features, video = shards.features(number), shards.references(number)[0].original
        segments = np.array(cut(features, settings, len(video.events))) / len(features) * video.duration
        chances += list((tiou(spans(video.events), segments) >= 0.5).mean(axis=1))
    return 100 * float(np.mean(chances))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
