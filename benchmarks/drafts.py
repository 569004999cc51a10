"""How good are captions without training, and what is a model that is trained on them worth?

    python benchmarks/drafts.py CLIPS CAPTIONS --out FOLDER [--steps clips joined loop]

CLIPS is a folder of raw MSR-VTT clips, video<number>.mp4, and CAPTIONS is MSR-VTT's videodatainfo.json. The
even-numbered clips are shuffled. The first 40 chose the describer's prompt and settings and are never scored,
and the next 150 are scored. Times are CPU seconds, without start-up.
"""

import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

import av
import tyro
from PIL import Image, ImageOps

import eventcap
from eventcap.core.types import Prediction, Predictions
from eventcap.datasets.annotations.predictions import read_predictions, write_predictions
from eventcap.inference.pipeline import Pipeline
from eventcap.models.protocol import VideoInput
from eventcap.video.io import SampledVideo, encode_mp4

Step = Literal["clips", "joined", "loop"]
Captions = dict[str, list[str]]  # people's, by clip

_TUNING, _SCORED = 40, 150
_CLIP_FRAME_RATE = 3
_BATCH = 8
_FOLDS, _FEW = 3, 25


def main(
    clips: Path,
    captions: Path,
    /,
    *,
    out: Path,
    steps: tuple[Step, ...] = ("clips", "joined", "loop"),
    joined_videos: int = 30,
    frame_rate: float = 0.5,
    training_steps: int = 150,
) -> None:
    files = sorted(file for file in clips.glob("video*.mp4") if int(file.stem.removeprefix("video")) % 2 == 0)
    random.Random(0).shuffle(files)
    scored = files[_TUNING : _TUNING + _SCORED]
    people: Captions = defaultdict(list)
    for sentence in json.loads(captions.read_text())["sentences"]:
        people[sentence["video_id"]].append(sentence["caption"])
    out.mkdir(parents=True, exist_ok=True)

    if "clips" in steps:
        seconds = _draft(scored, out / "clips.json")
        _score("no training", out / "clips.json", _annotate(scored, people, out / "scored.json"), seconds)
    if "joined" in steps:
        _joined(scored, people, joined_videos, out)
    if "loop" in steps:
        _loop(scored, people, frame_rate, training_steps, out)


def _draft(files: list[Path], path: Path) -> float:
    """Describe clips as `caption --clip` does, but several at once. Returns the seconds for each."""
    pipeline = Pipeline.load(None, backbone=None, describer=None, detail=None, speech=False, transcriber=None)
    events: dict[str, list[Prediction]] = {}
    durations, started = {}, time.process_time()
    for first in range(0, len(files), _BATCH):
        videos = {file.stem: pipeline.read_file(file) for file in files[first : first + _BATCH]}
        inputs = [VideoInput(v.features, v.duration, clip=True, pictures=v.pictures) for v in videos.values()]
        events |= zip(videos, pipeline.predictor.predict(inputs), strict=True)
        durations |= {name: video.duration for name, video in videos.items()}
        write_predictions(events, path, durations=durations)
    return (time.process_time() - started) / len(files)


def _joined(scored: list[Path], people: Captions, count: int, out: Path) -> None:
    """Join three to five clips into each video. Each clip is one event, with its first caption."""
    draw, remaining, truth = random.Random(0), iter(scored), {}
    (folder := out / "joined").mkdir(exist_ok=True)
    for number in range(count):
        members, ends = [next(remaining) for _ in range(draw.randint(3, 5))], [0.0]
        (folder / f"{number}.mp4").write_bytes(
            encode_mp4(_one_after_another(members, ends), _CLIP_FRAME_RATE)
        )
        truth[str(number)] = {
            "duration": ends[-1],
            "timestamps": list(pairwise(ends)),
            "sentences": [people[file.stem][0] for file in members],
        }
    (references := out / "joined.json").write_text(json.dumps(truth))
    videos = [folder / f"{name}.mp4" for name in truth]
    seconds = _timed(lambda: eventcap.caption(videos, out=out / "joined-captions")) / count
    report = eventcap.evaluate(out / "joined-captions/captions.json", references=references)
    for name, scores in (("describer", report.scores), ("blind baseline", report.baseline)):
        print(f"joined, {name}: F1 {scores['f1']:.1f}, SODA_c {scores['soda_c']:.1f}", flush=True)
    print(f"joined: {seconds:.1f} s a video", flush=True)


def _one_after_another(files: Iterable[Path], ends: list[float]) -> Iterator[Image.Image]:
    """The clips' pictures, cropped to one size. Appends the time at which each clip ends."""
    for file in files:
        pictures = [ImageOps.fit(picture, (320, 240)) for picture in SampledVideo(file, _CLIP_FRAME_RATE)]
        ends.append(ends[-1] + len(pictures) / _CLIP_FRAME_RATE)
        yield from pictures


def _loop(scored: list[Path], people: Captions, frame_rate: float, steps: int, out: Path) -> None:
    """Train on two thirds of the clips and caption the other third, three times over, so that all are scored.

    The drafts are those of the step `clips`. A labelled clip has one caption by a person, as a corrected
    draft would.
    """
    features = out / "features.h5"
    extraction = _timed(partial(eventcap.extract, scored, out=features, frame_rate=frame_rate)) / len(scored)
    drafts, first_captions = read_predictions(out / "clips.json"), {k: v[:1] for k, v in people.items()}
    found: dict[str, Predictions] = defaultdict(dict)
    seconds: dict[str, float] = defaultdict(float)
    for fold in range(_FOLDS):
        (folder := out / f"fold-{fold}").mkdir(exist_ok=True)
        test = scored[fold::_FOLDS]
        train = [file for file in scored if file not in test]
        own = {file.stem: drafts[file.stem] for file in train}
        write_predictions(own, folder / "drafts.json", durations={k: v[0].end for k, v in own.items()})
        for name, files in {"few": train[:_FEW], "all": train, "test": test}.items():
            _annotate(files, first_captions, folder / f"{name}.json")
        shards = {
            name: eventcap.prepare(folder / f"{name}.json", features=features, out=folder / name)
            for name in ("drafts", "few", "all", "test")
        }
        drafted = folder / "runs/drafts"
        rows = {  # the data, the model to start from, and the steps
            "drafts": ("drafts", None, steps),
            f"{_FEW} labels": ("few", None, steps),
            f"drafts, then {_FEW} labels": ("few", drafted, steps // 5),
            f"{len(train)} labels": ("all", None, steps),
            f"drafts, then {len(train)} labels": ("all", drafted, steps // 5),
        }
        for name, (data, start, count) in rows.items():
            settings = {"finetune.task": "captioning", "finetune.steps": count, "finetune.batch_size": 16}
            config = eventcap.load_config(train=shards[data], init=start, preset="small", settings=settings)
            model, started = eventcap.run_finetuning(config, folder / "runs" / name), time.process_time()
            found[name] |= eventcap.predict(model, shards["test"], clip=True)
            seconds[name] += (time.process_time() - started) / len(scored)
    for name, predictions in found.items():
        write_predictions(predictions, path := out / f"trained on {name}.json")
        _score(path.stem, path, out / "scored.json", extraction + seconds[name])


def _annotate(files: list[Path], people: Captions, path: Path) -> Path:
    """Write the clips' captions in MSR-VTT's layout."""
    names = [file.stem for file in files]
    videos = [
        {"video_id": name, "split": "test", "start time": 0, "end time": _duration(file)}
        for name, file in zip(names, files, strict=True)
    ]
    sentences = [{"video_id": name, "caption": caption} for name in names for caption in people[name]]
    path.write_text(json.dumps({"videos": videos, "sentences": sentences}))
    return path


def _duration(file: Path) -> float:
    with av.open(str(file)) as container:
        return (container.duration or 0) / av.time_base


def _score(name: str, predictions: Path, references: Path, seconds: float) -> None:
    report = eventcap.evaluate(predictions, references=references, meteor=False)
    print(report, file=sys.stderr)
    print(
        f"{name}: CIDEr {report.scores['cider']:.1f} (blind {report.baseline['cider']:.1f}), "
        f"{seconds:.2f} s a clip",
        flush=True,
    )


def _timed(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
