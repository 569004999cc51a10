"""Measure `prepare` and the training loader on a data set, and on the same repeated under new ids.

    python benchmarks/data.py DATA [--times 10] [--steps 60]

DATA holds train.json, in ActivityNet's layout, and features.h5. The shards go to the temporary folder, which
needs room for the features `times` over. It runs on Linux, each measurement in a new process on one core.
The loader's times are CPU time, so they leave out waiting for a disk.
"""

import os
import resource
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import h5py
import psutil
import tyro

import eventcap
from eventcap.core.console import console
from eventcap.core.files import json_bytes, read_json

RANKS = 4

Figures = dict[str, str]


def main(data: Path, /, times: int = 10, steps: int = 60) -> None:
    """Print a table with a column for each size.

    Args:
        data: The folder of annotations and features.
        times: How often the larger set repeats the data. With 1 there is none.
        steps: How many batches of pretraining to load, with the preset base.
    """
    columns = {}
    for size in sorted({1, times}):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            repeat(data, size, folder)
            columns[f"{size}×"] = alone(measure_prepare, folder) | alone(measure_loader, folder, steps)
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for row in columns["1×"]:
        print(f"| {row} |", " | ".join(figures[row] for figures in columns.values()), "|")


def repeat(data: Path, times: int, folder: Path) -> None:
    """The copies' features are links inside the HDF5 file. The shards hold each in full."""
    videos = read_json(data / "train.json")
    copies = {f"{name}-{copy}": video for copy in range(times) for name, video in videos.items()}
    (folder / "train.json").write_bytes(json_bytes(copies))
    with h5py.File(shutil.copyfile(data / "features.h5", folder / "features.h5"), "a") as file:
        for name in videos:
            stored = file[name]
            rows = next(iter(stored.values())) if isinstance(stored, h5py.Group) else stored
            for copy in range(times):
                file[f"{name}-{copy}"] = rows


def alone(measure: Callable[..., Figures], *arguments: object) -> Figures:
    core = {min(os.sched_getaffinity(0))}
    with ProcessPoolExecutor(1, get_context("spawn"), os.sched_setaffinity, (0, core)) as process:
        return process.submit(measure, *arguments).result()


def measure_prepare(folder: Path) -> Figures:
    console.quiet = True
    prepare = eventcap.prepare  # imports it, which is not timed
    start, busy = time.perf_counter(), time.process_time()
    shards = prepare(folder / "train.json", features=folder / "features.h5", out=folder / "shards")
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    facts = eventcap.inspect(shards)
    return {
        "Videos": f"{facts['videos']:,}",
        "Shards": f"{facts['bytes'] / 1e9:.1f} GB",
        "`prepare`: time, and CPU time": f"{seconds:.1f} s, {busy:.1f} s",
        "`prepare`: peak memory": f"{peak / 1e6:,.0f} MB",
    }


def measure_loader(folder: Path, steps: int) -> Figures:
    task, batch_size, starting = pretraining_task(folder / "shards")
    seconds, captions = Counter[str](), Counter[str]()
    for step in range(steps):
        start = time.process_time()
        batch = task.batch(step, range(batch_size))
        seconds[batch.type] += time.process_time() - start
        captions[batch.type] += batch.captions
    total = captions.total()
    with_captions = sum(seconds[kind] for kind in seconds if captions[kind])
    memory = psutil.Process().memory_info().rss

    alone_reads = bytes_read(task, steps, range(batch_size))
    rows = [range(rank * batch_size // RANKS, (rank + 1) * batch_size // RANKS) for rank in range(RANKS)]
    shares = [bytes_read(task, steps, each) / alone_reads for each in rows]
    return {
        "Loader: start, with the vocabulary and the network": f"{starting:.1f} s",
        "Loader: memory of the whole process": f"{memory / 1e6:,.0f} MB",
        "Loader: videos a second": f"{steps * batch_size / seconds.total():,.0f}",
        "Loader: captions a second of their own batches": f"{total / with_captions:,.0f}",
        "Loader: captions a second, with MEFM's batches between": f"{total / seconds.total():,.0f}",
        f"Read by one rank alone in {steps} steps": f"{alone_reads / 1e6:,.0f} MB",
        f"Share of that read by each of {RANKS} ranks": f"{min(shares):.1%} to {max(shares):.1%}",
    }


def pretraining_task(shards: Path) -> tuple[Any, int, float]:
    """The task as `pretrain` makes it, its batch size, and the seconds that making it takes."""
    from eventcap.launch.starting_model import starting_model
    from eventcap.launch.training import open_data  # torch is kept out of the process that prepares
    from eventcap.pretrain.task import Pretraining

    masked = {"pretrain.lambda": 0.5, "pretrain.generative": 0}
    config, start = eventcap.load_config(train=shards, preset="base", settings=masked), time.process_time()
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, config.seed)
    return task, config.pretrain.batch_size, time.process_time() - start


def bytes_read(task: Any, steps: int, rows: range) -> int:
    """As the operating system counts them, cached or not."""
    before = psutil.Process().io_counters().read_chars
    for step in range(steps):
        task.batch(step, rows)
    return psutil.Process().io_counters().read_chars - before


if __name__ == "__main__":
    tyro.cli(main)
