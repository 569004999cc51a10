"""UEDVC's Tables 4 and 5 in small: what each pretraining task, concept features and extra clips are worth.

    python benchmarks/ablation.py STITCHED MSRVTT --out FOLDER

STITCHED holds train.json, val_1.json, val_2.json and features.h5, of videos joined from MSR-VTT's clips.
MSRVTT holds those clips' videodatainfo.json and features.h5. The same command, run again, resumes.
"""

import json
import time
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import tyro

import eventcap
from eventcap.datasets.annotations.predictions import read_predictions, write_predictions
from eventcap.datasets.annotations.read import read_annotations
from eventcap.evaluation.report import Report

_CONTROL = "No pretraining"
_EXTRA = {"extra": True, "weights": [1, 1]}
_ROWS: dict[str, dict[str, object]] = {
    _CONTROL: {},
    "MLM": {"pretrain.lambda": 1, "pretrain.mvfr": False},
    "MLM, MVFR": {"pretrain.lambda": 1},
    "MEFM": {"pretrain.lambda": 0},
    "MEFM, MLM": {"pretrain.mvfr": False},
    "All three": {},
    "All three, concepts": {"train_concepts": True},
    "All three, extra clips": _EXTRA,
    "All three, extra clips stitched": _EXTRA | {"stitch": True},
}
_COLUMNS = {"given": ("bleu_4", "meteor", "cider"), "detected": ("recall", "precision", "soda_c")}


def main(stitched: Path, msrvtt: Path, /, *, out: Path, steps: int = 600, seed: int = 0) -> None:
    """Args:
    steps: Each run's budget. Half is pretraining, where there is any.
    """
    references = [stitched / "val_1.json", stitched / "val_2.json"]
    if not (out / "val").exists():
        _split_training_clips(stitched, msrvtt, out)
        eventcap.prepare(references, features=stitched / "features.h5", out=out / "val")
    folders = {name: out / name.lower().replace(",", "").replace(" ", "-") for name in _ROWS}
    for name, folder in folders.items():
        _train_and_predict(name, out, folder, steps, seed)

    def score(file: Path, compare: Path | None) -> Report:
        return eventcap.evaluate(file, references=references, train=out / "train", compare=compare)

    print("| Run | CPU s | " + " | ".join(score for each in _COLUMNS.values() for score in each) + " |")
    print("|---" * 8 + "|")
    for name, folder in folders.items():
        cells = []
        for events, scores in _COLUMNS.items():
            report = score(folder / f"{events}.json", folders[_CONTROL] / f"{events}.json")
            cells += [_cell(report, each) for each in scores]
        print(f"| {name} | {(folder / 'seconds').read_text()} | {' | '.join(cells)} |", flush=True)

    # On given events, the blind baseline is its constant caption on the annotated spans.
    caption, given = report.baseline_fits[0].caption, read_predictions(folders[_CONTROL] / "given.json")
    constant = {name: [replace(event, sentence=caption) for event in each] for name, each in given.items()}
    write_predictions(constant, out / "blind.json")
    blind = {"given": score(out / "blind.json", None).scores, "detected": report.baseline}
    cells = [f"{blind[events][each]:.1f}" for events, scores in _COLUMNS.items() for each in scores]
    print(f"| Blind baseline | | {' | '.join(cells)} |")


def _train_and_predict(name: str, data: Path, folder: Path, steps: int, seed: int) -> None:
    if (folder / "seconds").exists():
        return
    settings = dict(_ROWS[name])
    train = [data / "train", data / "extra"] if settings.pop("extra", False) else [data / "train"]
    budget = {"concepts.steps": steps // 4, "pretrain.steps": steps // 2, "finetune.steps": steps // 2}
    settings |= {"seed": seed} | ({"finetune.steps": steps} if name == _CONTROL else budget)
    # With no validation data, a run's model is its last, so nothing is chosen on the scored videos.
    config = eventcap.load_config(train=train, preset="small", settings=settings)
    started = time.process_time()
    model = (eventcap.run_finetuning if name == _CONTROL else eventcap.run_recipe)(config, folder)
    seconds = time.process_time() - started
    for events in _COLUMNS:
        eventcap.predict(model, data / "val", out=folder / f"{events}.json", given_events=events == "given")
    (folder / "seconds").write_text(f"{seconds:.0f}")


def _cell(report: Report, score: str) -> str:
    """The score and half its 95% interval, with an arrow where it clearly differs from the control's."""
    assert report.comparison is not None
    (low, high), (least, most) = report.intervals[score], report.comparison.differences[score].interval
    arrow = " ↑" if least > 0 else " ↓" if most < 0 else ""
    return f"{report.scores[score]:.1f} ± {(high - low) / 2:.1f}{arrow}"


def _split_training_clips(stitched: Path, msrvtt: Path, out: Path) -> None:
    """Refill the training videos from half the training clips. The other half become the extra data."""
    rng = np.random.default_rng(0)
    clips = list(read_annotations(msrvtt / "videodatainfo.json", "train").values())
    kept, held_out = clips[::2], {clip.id for clip in clips[1::2]}
    out.mkdir(parents=True, exist_ok=True)

    videos = json.loads((stitched / "train.json").read_text())
    with (
        h5py.File(msrvtt / "features.h5") as source,
        h5py.File(stitched / "features.h5") as original,
        h5py.File(out / "train.h5", "w") as refilled,
    ):
        for name, video in videos.items():
            rate, pieces = len(original[name]) / video["duration"], []
            chosen = [kept[n] for n in rng.choice(len(kept), len(video["timestamps"]), replace=False)]
            for clip, (start, end) in zip(chosen, video["timestamps"], strict=True):
                rows = round((end - start) * rate)
                first = rng.integers(len(source[clip.id]) - rows + 1)
                pieces.append(source[clip.id][first : first + rows])
            refilled[name] = np.concatenate(pieces)
            video["sentences"] = [str(rng.choice(clip.events[0].captions)) for clip in chosen]
    (out / "train.json").write_text(json.dumps(videos))
    eventcap.prepare(out / "train.json", features=out / "train.h5", out=out / "train")

    info = json.loads((msrvtt / "videodatainfo.json").read_text())
    extra = {
        key: [each for each in info[key] if each["video_id"] in held_out] for key in ("videos", "sentences")
    }
    (out / "extra.json").write_text(json.dumps(extra))
    eventcap.prepare(out / "extra.json", features=msrvtt / "features.h5", out=out / "extra")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
