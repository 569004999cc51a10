"""Does `search` find the right clip, and how fast is it in a large library?

    python benchmarks/search.py CLIPS CAPTIONS --out FOLDER --drafts FILE [--steps recall scale]

CLIPS and CAPTIONS are as for describer.py, and are shuffled as there. FILE has its drafts of 150 clips.

recall   Searches among the first 100 of them, by each one's first human caption.
tuning   Searches among the other 50, by six captions each, with several weights for the pictures.
scale    Times a query among 100,000 events.
events   Searches the caption folder of --captioned for each sentence of --references.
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
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.identity import identify, place_of
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.html_report import Section
from eventcap.inference.search import cache_file, open_index
from eventcap.video.io import opened

Step = Literal["recall", "tuning", "scale", "events"]

_SCORED, _TUNING = slice(40, 140), slice(140, 190)
_WEIGHTS = (6.0, 12.0, 24.0, 36.0)
_VIDEOS, _EVENTS = 1000, 100


def main(
    clips: Path,
    captions: Path,
    /,
    *,
    out: Path,
    drafts: Path,
    captioned: Path | None = None,
    references: Path | None = None,
    steps: tuple[Step, ...] = ("recall", "tuning", "scale"),
) -> None:
    files = sorted(file for file in clips.glob("video*.mp4") if int(file.stem.removeprefix("video")) % 2 == 0)
    random.Random(0).shuffle(files)
    people = defaultdict(list)
    for sentence in json.loads(captions.read_text())["sentences"]:
        people[sentence["video_id"]].append(sentence["caption"])
    for step, pool, count, weights in (
        ("recall", _SCORED, 1, ()),
        ("tuning", _TUNING, 6, _WEIGHTS),
    ):
        if step in steps:
            queries = {file: people[file.stem][:count] for file in files[pool]}
            _recall(queries, read_predictions(drafts), weights, out / step)
    if "events" in steps:
        assert captioned and references, "Give --captioned and --references."
        _events(captioned, references)
    if "scale" in steps:
        _scale(files[0], files[1], people[files[0].stem][:10], out / "scale")


def _recall(
    queries: dict[Path, list[str]], drafts: Predictions, weights: tuple[float, ...], out: Path
) -> None:
    _add(out, {file.stem: (file, [drafts[file.stem][0].sentence]) for file in queries})
    index = open_index(out)
    ids = [video_id for video_id, _ in index.events]
    right = [ids.index(file.stem) for file, texts in queries.items() for _ in texts]
    by_text, by_pictures, _ = np.stack(
        [index.similarities(text) for each in queries.values() for text in each], 1
    )
    rankings = {"pictures alone": by_pictures, "captions alone": by_text}
    rankings |= {f"both, with weight {weight:g}": by_text + weight * by_pictures for weight in weights}
    rankings["as in search"] = np.array([index.scores(text) for each in queries.values() for text in each])
    for name, scores in rankings.items():
        ranks = (scores >= scores[np.arange(len(right)), right, None]).sum(axis=1)  # a tie counts against
        print(
            f"{len(ids)} clips, {name}: R@1 {np.mean(ranks <= 1):.1%}, R@5 {np.mean(ranks <= 5):.1%}",
            flush=True,
        )


def _events(captioned: Path, references: Path) -> None:
    """How often the top hit is in a sentence's video, overlaps its event, and lies mostly inside that."""
    index, counts = open_index(captioned), []
    held = {video_id for video_id, _ in index.events}
    for video in (video for video in read_annotations(references).values() if video.id in held):
        for event in video.events:
            [hit] = index.best(event.captions[0], 1)
            shared = (min(hit.end, event.end) - max(hit.start, event.start)) * (hit.video == video.id)
            counts.append([hit.video == video.id, shared > 0, shared > (hit.end - hit.start) / 2])
    print(
        f"{len(counts)} sentences, {len(index.events)} events of {len(held)} videos:",
        "right video {:.1%}, overlapping {:.1%}, mostly inside {:.1%}".format(*np.mean(counts, axis=0)),
    )


def _scale(clip: Path, other: Path, queries: list[str], out: Path) -> None:
    """Only one video is embedded, and the others get copies of its vectors, which take as long to rank.

    Times are CPU seconds.
    """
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
