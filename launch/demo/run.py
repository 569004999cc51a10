"""`demo`: the real commands on short videos of shapes, from the files to the report."""

import shlex
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.table import Table

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import check_folder, user_files, write_file
from eventcap.core.store.client import default_store_in
from eventcap.core.types import Annotations, AnyPath, Predictions
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.read import read_annotations
from eventcap.inference.caption_folder import CAPTIONS_FILE, REPORT_FILE
from eventcap.launch.cli import run_command
from eventcap.launch.demo.videos import render_videos

_VIDEOS = {"train": 250, "val": 20, "test": 50}
_VIDEOS_SHOWN = 5
_MARKER = ".eventcap-demo"


def run_demo(out: AnyPath = "eventcap-demo", *, overwrite: bool = False) -> None:
    """Render videos in the folder `out`, train on them, print the scores, and write a report."""
    out = Path(out)
    check_folder(out)
    if not overwrite and not (out / _MARKER).exists() and user_files(out):
        raise EventcapError(
            f"{out} holds other files than a demo's. Give --out a new or empty folder, or pass --overwrite."
        )
    write_file(out / _MARKER, b"")
    data, features, shards = out / "data", out / "features.h5", out / "shards"
    model, predictions = out / "finetune/model", out / "predictions.json"

    def run(*words: str | Path) -> None:
        _run(*words, *["--overwrite"] * overwrite)

    say(f"Rendering {sum(_VIDEOS.values())} videos to {data / 'videos'}.")
    render_videos(data, _VIDEOS, overwrite=overwrite)

    run("extract", data / "videos", "--backbone", "builtin", "--out", features)
    for split in _VIDEOS:
        run("prepare", data / f"{split}.json", "--features", features, "--out", shards / split)
    training = ("--train", shards / "train", "--val", shards / "val", "--preset", "tiny")
    with default_store_in(out):
        run("pretrain", *training, "--out", out / "pretrain")
        run("finetune", *training, "--init", out / "pretrain/model", "--out", out / "finetune")
    run("predict", model, shards / "test", "--out", predictions)
    _run("evaluate", predictions, "--references", shards / "test", "--train", shards / "train")

    shown = sorted((data / "videos").glob("test_*"))[:_VIDEOS_SHOWN]
    run("caption", model, *shown, "--references", data / "test.json", "--out", out / "report")
    _show_events(read_annotations(data / "test.json"), read_predictions(out / "report" / CAPTIONS_FILE))
    say("\nThese videos are made up and easy. The scores show that the system works, and no more.")
    say(f"Watch them with their captions: {(out / 'report' / REPORT_FILE).resolve().as_uri()}")


def _run(*words: str | Path) -> None:
    arguments = [str(word) for word in words]
    say(f"\n$ eventcap {shlex.join(arguments)}")
    run_command(arguments)


def _show_events(truth: Annotations, predictions: Predictions) -> None:
    table = Table("Seconds", "True event", "Seconds", "Predicted event", title="The first test videos")
    for video_id, events in predictions.items():
        true = [(f"{event.start:.1f}-{event.end:.1f}", event.captions[0]) for event in truth[video_id].events]
        found = [(f"{event.start:.1f}-{event.end:.1f}", event.sentence) for event in events]
        for left, right in zip_longest(true, found, fillvalue=("", "")):
            table.add_row(*left, *right)
        table.add_section()
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 110  # a log file needs no wrapping
    console.print(table)
