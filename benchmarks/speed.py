"""Training and decoding speed at the paper's size: ours and a plain PyTorch baseline, in turn.

    python benchmarks/speed.py ACTIVITYNET_TRAIN_JSON [--json [FILE]]

The annotations give the captions and events. The features are noise, since no speed depends on their values.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from speed_workloads import Bench, Done, Workload, make_bench

from eventcap.core.console import say
from eventcap.core.distributed.world import default_device
from eventcap.core.precision import matrix_rate

BASELINE = "baseline"
_STEPS_TO_EMPTY_A_LOADER = 12
Starters = Mapping[str, Callable[[], Workload]]


class Timed(NamedTuple):
    done: Done
    seconds: float


def contests(bench: Bench) -> dict[str, dict[str, Callable[[], Workload]]]:
    return {
        "Pretraining, captions a second": {
            BASELINE: partial(bench.plain, "pretrain"),
            "paper": partial(bench.ours, "paper", "pretrain"),
            "base": partial(bench.ours, "base", "pretrain"),
        },
        "Fine-tuning, targets a second": {
            BASELINE: partial(bench.plain, "finetune"),
            "base": partial(bench.ours, "base", "finetune"),
        },
        # Without a cache, a whole batch would take the baseline minutes on a CPU.
        "Detect and describe in float32, videos a second": {
            BASELINE: partial(bench.plain_decoding, 2 if default_device().type == "cpu" else 32),
            "base": partial(bench.our_decoding, 32),
        },
    }


def race(starters: Starters, repeats: int) -> dict[str, list[Timed]]:
    """The runners take turns, so that all feel a change in the machine's speed. The first is not counted."""
    workloads = {name: start() for name, start in starters.items()}
    times: dict[str, list[Timed]] = {name: [] for name in workloads}
    for _ in range(1 + repeats):
        for name, workload in workloads.items():
            if torch.cuda.is_available():  # use up what its workers have loaded during the others' turns
                list(islice(workload, _STEPS_TO_EMPTY_A_LOADER))
                torch.cuda.synchronize()
            started = time.perf_counter()
            done = next(workload)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(Timed(done, time.perf_counter() - started))
    return {name: each[1:] for name, each in times.items()}


def figures(times: dict[str, list[Timed]], best_rate: float) -> dict[str, dict[str, Any]]:
    rates = {name: [t.done.units / t.seconds for t in each] for name, each in times.items()}
    found: dict[str, dict[str, Any]] = {}
    for name, each in times.items():
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[BASELINE], strict=True)]
        found[name] = {"rate": _spread(rates[name]), "ratio": _spread(ratios)}
        if each[0].done.operations:
            found[name]["utilisation"] = _spread([t.done.operations / t.seconds / best_rate for t in each])
            found[name]["data_wait"] = _spread([t.done.waited / t.seconds for t in each])
    return found


def peak_bytes(start: Callable[[], Workload]) -> int:
    """Over three steps in a new process: all its resident memory, or on a GPU what torch allocates there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_own_peak, start).result()


def _own_peak(start: Callable[[], Workload]) -> int:
    multiprocessing.set_start_method("fork", force=True)  # a loader's workers, as in any other process
    list(islice(start(), 3))
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "low": min(values), "high": max(values)}


def _machine() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    facts = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def measure(bench: Bench, entries: Mapping[str, Starters], repeats: int) -> dict[str, Any]:
    def yardstick() -> float:
        return matrix_rate.__wrapped__(default_device(), bench.precision, seconds=0.2)

    rates, times = [yardstick()], {}
    for title, starters in entries.items():
        say(f"{title}...")
        times[title] = race(starters, repeats)
        rates.append(yardstick())
    say("Peak memory...")
    return {
        "machine": _machine(),
        "precision": bench.precision,
        "captions_a_step": bench.captions,
        "matrix_gflop_per_second": _spread([rate / 1e9 for rate in rates]),
        "speed": {title: figures(each, median(rates)) for title, each in times.items()},
        "pretraining_peak_bytes": {
            name: peak_bytes(start) for name, start in next(iter(entries.values())).items()
        },
    }


def as_table(results: dict[str, Any]) -> str:
    def cell(spread: dict[str, float] | None, form: str) -> str:
        return (
            f"{spread['median']:{form}} ({spread['low']:{form}} to {spread['high']:{form}})" if spread else ""
        )

    forms = {"rate": ",.1f", "ratio": ".2f", "utilisation": ".0%", "data_wait": ".1%"}
    lines = (
        [title, name, *(cell(found.get(key), form) for key, form in forms.items())]
        for title, runners in results["speed"].items()
        for name, found in runners.items()
    )
    peaks = results["pretraining_peak_bytes"]
    return "\n".join(
        [
            f"{results['machine']}, {results['precision']}, {results['captions_a_step']} captions a step. "
            f"Matrix products run at {cell(results['matrix_gflop_per_second'], ',.0f')} GFLOP/s.\n",
            "| Job | Runner | Median (range) | Times the baseline | Of the matrix rate | Waiting for data |",
            "|---" * 6 + "|",
            *(f"| {' | '.join(line)} |" for line in lines),
            "\nPeak memory in pretraining: "
            + ", ".join(f"{n} {size / 1e9:.2f} GB" for n, size in peaks.items()),
        ]
    )


def main() -> None:
    on_gpu, data = torch.cuda.is_available(), os.environ.get("EVENTCAP_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "annotations", type=Path, nargs="?", default=data and f"{data}/activitynet/train.json"
    )
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="alone, it prints JSON instead")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps of each runner")
    parser.add_argument("--captions", type=int, default=1024 if on_gpu else 64, help="a step, in one pass")
    parser.add_argument("--precision", choices=("float32", "bf16"), default="bf16" if on_gpu else "float32")
    parser.add_argument("--compile", action="store_true", help="our training, as the trainers' flag does")
    flags = parser.parse_args()
    if not (flags.annotations and flags.annotations.is_file()):
        parser.error("Name ActivityNet Captions' train.json.")

    with tempfile.TemporaryDirectory() as folder:
        settings = {f"{stage}.compile": flags.compile for stage in ("pretrain", "finetune")}
        bench = make_bench(flags.annotations, Path(folder), flags.captions, flags.precision, settings)
        results = measure(bench, contests(bench), flags.repeats) | {"compile": flags.compile}
    print(json.dumps(results, indent=2) if flags.json == "-" else as_table(results))
    if flags.json not in (None, "-"):
        Path(flags.json).write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
