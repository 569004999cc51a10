"""How good are captions without training, and what do a hundred of people's captions teach the describer?

    python benchmarks/describer.py CLIPS CAPTIONS --out FOLDER [--seeds 0 1 2] [--labels 100] [--shuffled]

CLIPS is a folder of raw MSR-VTT clips, video<number>.mp4, and CAPTIONS is MSR-VTT's videodatainfo.json. The
even-numbered clips are shuffled. The first 40 chose the describer's settings, and the next 150 are scored.
For each seed, the describer is adapted to the first caption of other clips. Times are CPU seconds.
"""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

import tyro

import eventcap

_SCORED = slice(40, 190)


def main(
    clips: Path,
    captions: Path,
    /,
    *,
    out: Path,
    labels: int = 100,
    seeds: tuple[int, ...] = (),
    shuffled: bool = False,
) -> None:
    files = sorted(file for file in clips.glob("video*.mp4") if int(file.stem.removeprefix("video")) % 2 == 0)
    random.Random(0).shuffle(files)
    scored = files[_SCORED]
    taught = [file for file in files if file not in scored][:labels]
    people = defaultdict(list)
    for sentence in json.loads(captions.read_text())["sentences"]:
        people[sentence["video_id"]].append(sentence["caption"])
    texts = [people[file.stem][0] for file in taught]
    if shuffled:
        random.Random(0).shuffle(texts)
    name = f"{len(taught)}{'-shuffled' * shuffled}"
    given = _write(
        out / f"{name}.json", [(file.stem, text) for file, text in zip(taught, texts, strict=True)]
    )
    truth = _write(out / "scored.json", [(file.stem, text) for file in scored for text in people[file.stem]])

    _score(None, scored, truth, out / "unadapted")
    for seed in seeds:
        started, run = time.process_time(), out / f"{name}-seed{seed}"
        eventcap.adapt(given, videos=taught, seed=seed, out=run)
        print(f"{run.name} took {time.process_time() - started:.0f} s")
        _score(run, scored, truth, run / "captions")


def _write(path: Path, rows: list[tuple[str, str]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([{"video": video, "caption": caption} for video, caption in rows]))
    return path


def _score(model: Path | None, files: list[Path], truth: Path, out: Path) -> None:
    started = time.process_time()
    eventcap.caption(model, files, clip=True, out=out)
    seconds = (time.process_time() - started) / len(files)
    report = eventcap.evaluate(out / "captions.json", references=truth, meteor=False, own_video=True)
    print(f"{out}, {seconds:.2f} s a clip")
    report.show()


if __name__ == "__main__":
    tyro.cli(main)
