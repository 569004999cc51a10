"""Does `search` find the right clip, and how fast is it in a large library?

    python benchmarks/search.py CLIPS CAPTIONS --out FOLDER [--drafts FILE] [--steps recall scale]

CLIPS and CAPTIONS are as for drafts.py, and are shuffled as there. FILE has the describer's drafts, as
`caption --clip` writes them. Times are CPU seconds.

recall   Searches among 100 scored clips, by each one's first human caption. Unless all have drafts, only
         their pictures are ranked.
drafted  Searches among those of them that have drafts, by three captions each.
tuning   The same among the 40 tuning clips, with several weights for the pictures.
"""

import json
import random
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import eventcap
from eventcap.core.types import Prediction, Predictions
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.identity import identify, place_of
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.html_report import Section
from eventcap.inference.search import PICTURE_WEIGHT, cache_file, open_index
from eventcap.video.io import opened

Step = Literal["recall", "drafted", "tuning", "scale"]

_TUNING, _SCORED = 40, 100
_QUERIES = 3  # for each clip, where there are few clips
_WEIGHTS = (1.5, 3.0, 6.0, 12.0, 24.0)
_VIDEOS, _EVENTS = 1000, 100


def main(
    clips: Path,
    captions: Path,
    /,
    *,
    out: Path,
    drafts: Path | None = None,
    steps: tuple[Step, ...] = ("recall", "drafted", "tuning", "scale"),
) -> None:
    files = sorted(file for file in clips.glob("video*.mp4") if int(file.stem.removeprefix("video")) % 2 == 0)
    random.Random(0).shuffle(files)
    people = defaultdict(list)
    for sentence in json.loads(captions.read_text())["sentences"]:
        people[sentence["video_id"]].append(sentence["caption"])
    drafted = read_predictions(drafts) if drafts else {}

    tuning, scored = files[:_TUNING], files[_TUNING : _TUNING + _SCORED]
    if "recall" in steps:
        _recall({file: people[file.stem][:1] for file in scored}, drafted, (PICTURE_WEIGHT,), out / "scored")
    for step, pool, weights in (("drafted", scored, (PICTURE_WEIGHT,)), ("tuning", tuning, _WEIGHTS)):
        queries = {file: people[file.stem][:_QUERIES] for file in pool if file.stem in drafted}
        if step in steps and queries:
            _recall(queries, drafted, weights, out / step)
    if "scale" in steps:
        _scale(files[0], files[1], people[files[0].stem][:10], out / "scale")


def _recall(
    queries: dict[Path, list[str]], drafts: Predictions, weights: tuple[float, ...], out: Path
) -> None:
    drafts = drafts if all(file.stem in drafts for file in queries) else {}
    sentences = {file: drafts[file.stem][0].sentence if drafts else "A video." for file in queries}
    _add(out, {file.stem: (file, [sentence]) for file, sentence in sentences.items()})
    index = open_index(out)
    ids = [video_id for video_id, _ in index.events]
    right = [ids.index(file.stem) for file, texts in queries.items() for _ in texts]
    by_text, by_pictures = np.stack(
        [index.similarities(text) for each in queries.values() for text in each], 1
    )
    rankings = {"pictures alone": by_pictures}
    if drafts:
        rankings["captions alone"] = by_text
        rankings |= {f"both, with weight {weight:g}": by_text + weight * by_pictures for weight in weights}
    for name, scores in rankings.items():
        ranks = (scores >= scores[np.arange(len(right)), right, None]).sum(axis=1)  # a tie counts against
        print(
            f"{len(ids)} {out.name}, {name}: R@1 {np.mean(ranks <= 1):.1%}, R@5 {np.mean(ranks <= 5):.1%}",
            flush=True,
        )


def _scale(clip: Path, other: Path, queries: list[str], out: Path) -> None:
    """Only one video is embedded, and the others get copies of its vectors, which take as long to rank."""
    shutil.rmtree(out, ignore_errors=True)
    video = clip, [f"This is event {number}." for number in range(_EVENTS)]
    _add(out, {"0": video})
    open_index(out)
    _add(out, copies := {str(number): video for number in range(1, _VIDEOS)})
    for video_id in copies:
        shutil.copy(cache_file(out, "0"), cache_file(out, video_id))

    def seconds(query: str) -> float:
        started = time.process_time()
        eventcap.search(out, query)
        return time.process_time() - started

    print(f"{_VIDEOS * _EVENTS:,} events: {seconds(queries[0]):.1f} s to load the index", flush=True)
    print(f"a query: {statistics.median(map(seconds, queries)):.3f} s", flush=True)
    before = {file: file.stat().st_mtime_ns for file in cache_file(out, "0").parent.iterdir()}
    _add(out, {"new": (other, ["A new event."])})
    taken = seconds(queries[0])
    written = sum(
        file.stat().st_mtime_ns != before.get(file) for file in cache_file(out, "0").parent.iterdir()
    )
    print(f"after adding a video: {taken:.1f} s, and {written} embedded", flush=True)


def _add(out: Path, videos: dict[str, tuple[Path, list[str]]]) -> None:
    """Put videos in a caption folder, with an event over the whole video for each of their sentences."""
    folder = CaptionFolder(out, videos, [], overwrite=False)
    for video_id, (file, sentences) in videos.items():
        with opened(file) as (container, _):
            duration = (container.duration or 0) / 1e6
        section = Section(video_id, duration, [Prediction(0, duration, each) for each in sentences], [])
        folder.add(section, file, "drafts", "drafts", identify(file, place_of(file, out)))
    folder.publish({"used": True, "details": "Drafts"})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
