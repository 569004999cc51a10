"""Measure what feeds training, on made-up videos with very small features and the smallest network.

    python benchmarks/scale.py prepare FOLDER --videos 1000000   # memory and time, from JSON Lines
    python benchmarks/scale.py start FOLDER --videos 1000000     # time to the first step, new and resumed
    python benchmarks/scale.py predict FOLDER --videos 1000000   # memory
    python benchmarks/scale.py remote FOLDER                     # rows a second over HTTP, with 30 ms added
    python benchmarks/scale.py extract FOLDER                    # two ranks against one

FOLDER keeps the data and the shards of each size, so that a stage makes only what no earlier one has made.
A million videos take 3 GB. It runs on Linux, each command in a new process with one thread.
"""

import asyncio
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, NamedTuple

import h5py
import numpy as np
import psutil
import tyro

EVENTCAP = (sys.executable, "-P", "-m", "eventcap")
WORDS, WORDS_A_CAPTION = 20_000, 8
SECONDS_AN_EVENT = 3
LATENCY = 0.03  # seconds


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak of resident memory, with any mapped files

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.megabytes:.0f} MB"


def main(
    stage: Literal["prepare", "start", "predict", "remote", "extract"],
    folder: Path,
    /,
    videos: int = 20_000,
    captions: int = 1,
) -> None:
    """Run one stage, and print its figures.

    Args:
        stage: What to measure.
        folder: Where the data, the shards and the runs go.
        videos: How many videos the shards hold.
        captions: Captions a video.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder.absolute()}/mlflow.db"
    folder.mkdir(parents=True, exist_ok=True)
    if stage == "extract":
        return measure_extract(folder / "extract")
    data = folder / f"{videos}x{captions}"
    print(f"{videos:,} videos, {videos * captions:,} captions", flush=True)
    if stage == "prepare" or not (data / "shards/manifest.json").exists():
        measure_prepare(data, videos, captions)
    if stage != "prepare":
        {"start": measure_start, "predict": measure_predict, "remote": measure_remote}[stage](data)
    return None


def run(*command: object, until: Path | None = None) -> Usage:
    """Run a command to its end. With `until`, the times are those at which that file first grows."""

    def size() -> int:
        return until.stat().st_size if until and until.exists() else 0

    before, started, times = size(), time.monotonic(), None
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    if until:
        watched = psutil.Process(process.pid)
        while size() == before and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
        times = time.monotonic() - started, sum(watched.cpu_times()[:4])
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    times = times or (time.monotonic() - started, used.ru_utime + used.ru_stime)
    return Usage(*times, used.ru_maxrss / 1e3)


def measure_prepare(data: Path, videos: int, captions: int) -> None:
    if not (data / "captions.jsonl").exists():
        # In a process of its own, since a command's peak memory would count from this one's.
        writer = get_context("fork").Process(target=write_data, args=(data, videos, captions))
        writer.start()
        writer.join()
    flags = ("--features", data / "features.h5", "--out", data / "shards")
    print("prepare:", run(*EVENTCAP, "prepare", data / "captions.jsonl", *flags), flush=True)


def write_data(data: Path, videos: int, captions: int) -> None:
    """Features of 4 rows by 8, and a row of JSON for each caption, whose words follow Zipf's law."""
    rng, rows = np.random.default_rng(0), np.zeros((4, 8), np.float16)
    words = np.array([f"w{number}" for number in range(WORDS)], object)
    space, kind = h5py.h5s.create_simple(rows.shape), h5py.h5t.py_create(rows.dtype)
    data.mkdir(exist_ok=True)
    with h5py.File(data / "features.h5", "w") as features, (data / "partial").open("w") as lines:
        for video in range(videos):
            name, rows[:] = f"v_{video:011d}", rng.standard_normal(rows.shape)
            # h5py's low-level calls are four times as fast as `features[name] = rows`.
            h5py.h5d.create(features.id, name.encode(), kind, space).write(space, space, rows, kind)
            drawn = words[(WORDS ** rng.random((captions, WORDS_A_CAPTION))).astype(int)]
            for event, caption in enumerate(drawn):
                start, duration = event * SECONDS_AN_EVENT, captions * SECONDS_AN_EVENT
                times = {"start": start, "end": start + SECONDS_AN_EVENT, "duration": duration}
                lines.write(json.dumps({"video": name, "caption": " ".join(caption), **times}) + "\n")
    (data / "partial").rename(data / "captions.jsonl")


def measure_start(data: Path) -> None:
    shutil.rmtree(out := data / "run", ignore_errors=True)
    for steps, kind in ((1, "new"), (2, "resumed")):
        flags = ("--preset", "tiny", "--train", data / "shards", "--steps", steps, "--out", out)
        print(f"first step, {kind}:", run(*EVENTCAP, "pretrain", *flags, until=out / "metrics.jsonl"))


def measure_predict(data: Path) -> None:
    if not (model := data.parent / "captioner/model").exists():
        sizes = (
            "width=16",
            "heads=1",
            "feedforward=16",
            "cross_layers=1",
            "max_words=2",
            "max_vocabulary=50",
        )
        flags = ("--preset", "tiny", "--task", "captioning", "--steps", 1, "--train", data / "shards")
        run(
            *EVENTCAP,
            "finetune",
            *flags,
            "--out",
            model.parent,
            "--set",
            *(f"model.{each}" for each in sizes),
        )
    decoding = ("--clip", "--beam-size", 1, "--batch-size", 256)
    print(
        "predict:", run(*EVENTCAP, "predict", model, data / "shards", *decoding, "--out", data / "found.json")
    )


def measure_remote(data: Path, steps: int = 100) -> None:
    """Build pretraining's batches as one loader worker does, from disk and over HTTP."""
    with slow_server(data / "shards") as url:
        import eventcap
        from eventcap.datasets.shards import read
        from eventcap.launch.resolve import open_data
        from eventcap.launch.stages import STAGES

        read._SMALL_INDEX_BYTES = 0  # as with a million videos, whose index is never downloaded
        drawn = []
        for name, location in (("from disk", data / "shards"), ("over HTTP", url)):
            config = eventcap.load_config(train=location, preset="tiny", settings={"pretrain.batch_size": 32})
            task = STAGES["pretrain"].factory(config).make_task(open_data(config))
            started, cpu = time.monotonic(), time.process_time()
            drawn.append([task.batch(step, range(32)).video_ids for step in range(steps)])
            seconds, cpu = time.monotonic() - started, time.process_time() - cpu
            print(f"{name}: {32 * steps / seconds:.0f} rows a second, {32 * steps / cpu:.0f} a second of CPU")
        assert drawn[0] == drawn[1]


@contextmanager
def slow_server(folder: Path) -> Iterator[str]:
    """Serve the folder on loopback from another process, which waits before each answer."""

    def serve() -> None:
        from aiohttp import web

        async def answer(request: web.Request) -> web.StreamResponse:
            await asyncio.sleep(LATENCY)
            return web.FileResponse(folder / request.match_info["name"])

        (app := web.Application()).router.add_get(r"/{name:[\w-]+\.\w+}", answer)
        web.run_app(app, sock=listener, print=None, access_log=None)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := get_context("fork").Process(target=serve)).start()
        try:
            os.environ["no_proxy"] = "127.0.0.1"
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def measure_extract(folder: Path, tars: int = 8, videos_a_tar: int = 80) -> None:
    """Extract tars of 20-second videos with the built-in backbone. Each rank is held to one core."""
    if not (folder / f"{tars - 1}.tar").exists():
        write_video_tars(folder, tars, videos_a_tar)
    seconds = []
    for ranks in (1, 2):
        with suppress(FileNotFoundError):
            (out := folder / "features.h5").unlink()
        flags = (f"{folder}/{{0..{tars - 1}}}.tar", "--backbone", "builtin", "--out", out)
        started, processes = time.monotonic(), []
        for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:ranks]):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks)}  # what any launcher sets
            command = ("taskset", "--cpu-list", core, *EVENTCAP, "extract", *flags)
            processes.append(subprocess.Popen(list(map(str, command)), env=os.environ | place))
        ends = [os.wait4(process.pid, 0) for process in processes]
        seconds.append(time.monotonic() - started)
        assert out.exists() and not any(status for _, status, _ in ends)
        cpu = " and ".join(f"{used.ru_utime + used.ru_stime:.1f}" for *_, used in ends)
        print(f"extract on {ranks}: {seconds[-1]:.1f} s, {cpu} s of CPU")
    print(f"Two ranks extract {seconds[0] / seconds[1]:.2f} times as many videos a second as one.")


def write_video_tars(folder: Path, tars: int, videos_a_tar: int) -> None:
    from PIL import Image

    from eventcap.video.io import encode_mp4

    pattern = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    picture = np.asarray(Image.fromarray(pattern).resize((320, 240)))
    video = encode_mp4((Image.fromarray(np.roll(picture, frame, 1)) for frame in range(500)), 25)
    folder.mkdir(exist_ok=True)
    for number in range(tars):
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for key in range(number * videos_a_tar, (number + 1) * videos_a_tar):
                for suffix, content in (("mp4", video), ("txt", b"a pattern moves")):
                    (member := tarfile.TarInfo(f"{key:08d}.{suffix}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    tyro.cli(main)
