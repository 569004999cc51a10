"""`demo`: the real commands on short videos of shapes, from the files to the report."""

import shlex
import shutil
import sys
from functools import partial
from itertools import zip_longest
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from eventcap.core.console import console, say
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import check_folder, user_files, write_file
from eventcap.core.store.client import default_store_in
from eventcap.core.types import AnyPath, Prediction, Video
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.read import read_annotations
from eventcap.inference.caption_folder import CAPTIONS_FILE, REPORT_FILE
from eventcap.launch.cli import run_command
from eventcap.launch.demo.videos import render_videos

_VIDEOS = {"train": 250, "val": 20, "test": 50}
_VIDEOS_IN_REPORT = 5
_LOG_FILE = "demo.log"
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
    model, predictions, report = out / "finetune/model", out / "predictions.json", out / "report"
    training = ("--train", shards / "train", "--val", shards / "val", "--preset", "tiny")
    run = partial(_run, out / _LOG_FILE, overwrite)

    say(f"Rendering {sum(_VIDEOS.values())} videos. The commands that follow are in {out / _LOG_FILE}.")
    render_videos(data, _VIDEOS, overwrite=overwrite)
    say("Extracting their features, and packing those into shards.")
    run("extract", data / "videos", "--backbone", "builtin", "--out", features)
    for split in _VIDEOS:
        run("prepare", data / f"{split}.json", "--features", features, "--out", shards / split)
    say("Pretraining and fine-tuning a tiny model.")
    with default_store_in(out):
        run("pretrain", *training, "--out", out / "pretrain")
        run("finetune", *training, "--init", out / "pretrain/model", "--out", out / "finetune")
    say(f"Captioning the {_VIDEOS['test']} test videos, and scoring the captions.\n")
    run("predict", model, shards / "test", "--out", predictions)
    shown = sorted((data / "videos").glob("test_*"))[:_VIDEOS_IN_REPORT]
    run("caption", model, *shown, "--references", data / "test.json", "--out", report)
    run("evaluate", predictions, "--references", shards / "test", "--train", shards / "train")

    first = shown[0].stem
    _show_events(read_annotations(data / "test.json")[first], read_predictions(report / CAPTIONS_FILE)[first])
    program = "eventcap" if shutil.which("eventcap") else f"{shlex.quote(sys.executable)} -m eventcap"
    say("These videos are made up and easy. The scores show that the system works, and no more.")
    say(f"Watch them with their captions: {(report / REPORT_FILE).resolve().as_uri()}")
    say("Now try a video of your own. That needs no training, and downloads a 2 GB model:")
    say(f"  {program} caption YOUR_VIDEO.mp4 --out captions")


def _run(log_file: Path, overwrite: bool, command: str, *words: str | Path) -> None:
    """Run a command with its messages going to the log. Its results and any error reach the terminal."""
    arguments = [command, *map(str, words), *["--overwrite"] * (overwrite and command != "evaluate")]
    with log_file.open("a", encoding="utf-8", errors="backslashreplace") as log:
        console.file = log
        try:
            say(f"$ eventcap {shlex.join(arguments)}")
            run_command(arguments)
        finally:
            console.file = None  # type: ignore[assignment]  # rich then writes to standard error again


def _show_events(truth: Video, predictions: list[Prediction]) -> None:
    table = Table("Seconds", f"True event in {truth.id}", "Seconds", "Predicted event", box=box.SIMPLE_HEAD)
    true = [(f"{event.start:.1f}-{event.end:.1f}", event.captions[0]) for event in truth.events]
    found = [(f"{event.start:.1f}-{event.end:.1f}", event.sentence) for event in predictions]
    for left, right in zip_longest(true, found, fillvalue=("", "")):
        table.add_row(*left, *right)
    stdout = Console(highlight=False)
    stdout.width = stdout.width if stdout.is_terminal else 110  # a file needs no wrapping
    stdout.print(table)
