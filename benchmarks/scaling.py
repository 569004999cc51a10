"""Count the operations and bytes of a pretraining step, and estimate from them how it scales to 64 GPUs.

    python benchmarks/scaling.py

The counts are measured, on made-up videos of ActivityNet's shape. The times follow from the constants below.
"""

import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
from host_work import META, count, make_task
from torch.utils.flop_counter import FlopCounterMode

import eventcap

VIDEOS, FRAMES, FEATURE_WIDTH, EVENTS, WORDS, VOCABULARY = 200, 100, 500, 4, 14, 10_000
COUNTED_ROWS = 32

FLOPS = 100e12  # sustained in bf16
SECONDS_A_CALL = 15e-6  # of the CPU, to hand the GPU one operation
GPUS_A_NODE = 8
BYTES_A_SECOND_WITHIN_NODE, BYTES_A_SECOND_BETWEEN_NODES = 150e9, 25e9
SECONDS_A_HOP = 10e-6


def made_up_shards(folder: Path) -> Path:
    words = ("".join(chr(97 + int(digit)) for digit in f"{n % VOCABULARY:05}") for n in range(10**6))
    videos = {
        f"v{number}": {
            "duration": 120,
            "timestamps": [[30 * event, 30 * event + 30] for event in range(EVENTS)],
            "sentences": [" ".join(next(words) for _ in range(WORDS)) for _ in range(EVENTS)],
        }
        for number in range(VIDEOS)
    }
    (folder / "videos.json").write_text(json.dumps(videos))
    with h5py.File(folder / "features.h5", "w") as file:
        for number, name in enumerate(videos):
            file[name] = np.random.default_rng(number).standard_normal((FRAMES, FEATURE_WIDTH))
    return eventcap.prepare(folder / "videos.json", features=folder / "features.h5", out=folder / "shards")


def count_step() -> tuple[int, float, int]:
    """The weights, the FLOPs a row and the calls a micro-batch of `base`'s default pretraining in bf16."""
    with tempfile.TemporaryDirectory() as folder:
        task = make_task(made_up_shards(Path(folder)), "pretrain", {})
        calls = sum(count(task, COUNTED_ROWS))
        inputs = task.batch(0, range(COUNTED_ROWS)).inputs.to(META)
    with FlopCounterMode(display=False) as flops:
        task.total(task.loss(inputs)).backward()
    weights = sum(weight.numel() for weight in task.module.parameters())
    return weights, flops.get_total_flops() / COUNTED_ROWS, calls


def all_reduce_seconds(size: float, gpus: int) -> float:
    """In a ring, which the slowest link holds up."""
    speed = BYTES_A_SECOND_WITHIN_NODE if gpus <= GPUS_A_NODE else BYTES_A_SECOND_BETWEEN_NODES
    return 2 * (gpus - 1) * (size / gpus / speed + SECONDS_A_HOP)


def main() -> None:
    weights, flops, calls = count_step()
    print(f"{weights / 1e6:.1f} M weights, {flops / 1e9:.1f} GFLOP a row, {calls:,} calls a micro-batch")
    for rows in (32, 256):
        computing = max(rows * flops / FLOPS, calls * SECONDS_A_CALL)
        print(f"\n{rows} rows a GPU, in one micro-batch of {1000 * computing:.0f} ms")
        for gpus in (1, 8, 16, 32, 64):
            talking = all_reduce_seconds(4 * weights, gpus)
            speed, efficiency = gpus * rows / (computing + talking), computing / (computing + talking)
            print(
                f"{gpus:3} GPUs: all-reduce {1000 * talking:4.1f} ms, {speed:9,.0f} rows/s, {efficiency:.0%}"
            )


if __name__ == "__main__":
    main()
