"""`demo`: the real commands on a small made-up data set, and the result beside the truth."""

import shlex
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.table import Table

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.core.files import write_file
from eventcap.core.tracking import default_store_in
from eventcap.core.types import Annotations, AnyPath, Predictions
from eventcap.datasets.annotations import read_annotations
from eventcap.evaluation.predictions import read_predictions
from eventcap.launch.cli import run_command
from eventcap.launch.demo_data import write_demo_data

_VIDEOS = {"train": 1500, "val": 60, "test": 100}
_VIDEOS_SHOWN = 5
_MARKER = ".eventcap-demo"


def run_demo(out: AnyPath = "eventcap-demo") -> None:
    """Generate data in the folder `out`, train on it, and print the predictions and their scores."""
    out = Path(out)
    if out.exists() and not (out / _MARKER).exists() and (out.is_file() or any(out.iterdir())):
        raise EventcapError(f"{out} holds other files than a demo's. Give --out a new or empty folder.")
    write_file(out / _MARKER, b"")
    data, shards, predictions = out / "data", out / "shards", out / "predictions.json"
    write_demo_data(data, _VIDEOS)

    for split in _VIDEOS:
        features = ("--features", data / "features.h5", "--feature-space", "demo")
        _run("prepare", data / f"{split}.json", *features, "--out", shards / split)
    training = ("--train", shards / "train", "--val", shards / "val", "--preset", "tiny")
    with default_store_in(out):
        _run("pretrain", *training, "--out", out / "pretrain")
        _run("finetune", *training, "--init", out / "pretrain/model", "--out", out / "finetune")
    _run("predict", out / "finetune/model", shards / "test", "--out", predictions)
    _show_events(read_annotations(data / "test.json"), read_predictions(predictions))
    _run("evaluate", predictions, "--references", data / "test.json", "--train", data / "train.json")
    say("\nThese videos are made up and easy. The scores show that the system works, and no more.")


def _run(*words: str | Path) -> None:
    arguments = [str(word) for word in words]
    say(f"\n$ eventcap {shlex.join(arguments)}")
    run_command(arguments)


def _show_events(truth: Annotations, predictions: Predictions) -> None:
    table = Table("Seconds", "True event", "Seconds", "Predicted event", title="The first test videos")
    for video in list(truth.values())[:_VIDEOS_SHOWN]:
        true = [(f"{event.start:.0f}-{event.end:.0f}", event.captions[0]) for event in video.events]
        found = [(f"{event.start:.0f}-{event.end:.0f}", event.sentence) for event in predictions[video.id]]
        for left, right in zip_longest(true, found, fillvalue=("", "")):
            table.add_row(*left, *right)
        table.add_section()
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 110  # a log file needs no wrapping
    console.print(table)
