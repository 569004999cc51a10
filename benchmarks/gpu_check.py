"""Check that training and prediction on a GPU agree with the CPU, and time them. It takes under 8 minutes.

    make gpu-check [FLAGS="--json FILE"]

Every trainer and `predict` run twice on made-up data: in bf16 on the GPU, and in float32 on the CPU.
Then `base` is timed beside the plain baseline. Nothing is downloaded, and eventcap need not be installed.
The exit status is 1 if any part fails, and 2 if there is no GPU.
"""

import argparse
import gc
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpu_check_compare import TOLERANCES, Losses, Result, compare_losses, compare_predictions

ROOT = Path(__file__).resolve().parent.parent
TRAINERS = ("concepts", "masked", "generative", "finetune", "paper", "ecsl", "language")
PREDICTORS = ("finetune", "paper", "ecsl", "language")
# These runs start from the CPU's model of another run: as their weights, or for their concept features.
_STARTS_FROM = {"finetune": "generative", "paper": "concepts"}
AIM = 0.4  # of the bf16 matrix rate. Missing it is reported, and is no failure.
_LONGEST_JOB_SHARE = 1 / 3  # of the time limit, so that one job that hangs leaves time for the others


class JobError(Exception):
    """A worker's job has failed. The message's first line says why."""


class Worker:
    """A process that runs jobs on one device.

    A process chooses its device once, and a CUDA error spoils all its later work. So the CPU and the GPU
    each have a process, and the job after a failed one gets a new process.
    """

    def __init__(self, hide_gpus: bool, seconds: float) -> None:
        self._hide_gpus, self._longest_job = hide_gpus, _LONGEST_JOB_SHARE * seconds
        self._deadline = time.monotonic() + seconds
        self._process: Any = None

    def run(self, function: str, *arguments: object) -> Any:
        """Call a function, named as "module:function", in the process."""
        seconds = min(self._longest_job, self._deadline - time.monotonic())
        if seconds <= 0:
            raise JobError("No time was left. Raise --minutes, or choose fewer parts with --only.")
        if self._process is None:
            self._pipe, far_end = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            self._process = context.Process(target=_serve, args=(far_end, self._hide_gpus))
            self._process.start()
            far_end.close()
        try:
            self._pipe.send((function, arguments))
            late = None, f"{function} did not finish in {seconds:.0f} s. Raise --minutes to wait longer."
            value, error = self._pipe.recv() if self._pipe.poll(seconds) else late
        except (EOFError, ConnectionError):
            self._process.join(1)
            value, error = None, f"The process of {function} died, with status {self._process.exitcode}."
        if error:
            self.close()
            raise JobError(error)
        return value

    def close(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # it may not have made its group yet
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, hide_gpus: bool) -> None:
    os.setsid()  # a process group of its own lets `Worker.close` end its data loaders and compilers too
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the results
    if hide_gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((pkgutil.resolve_name(function)(*arguments), None))
            except Exception as error:
                pipe.send((None, _described(error)))
            # Free the job's networks. Freezing hides the libraries' objects from DeepSpeed's own collections.
            gc.collect()
            gc.freeze()


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}\n{traceback.format_exc()}"


class Check:
    """The parts of the check. Each returns its `status` and its figures."""

    def __init__(self, folder: Path, miniature: bool, captions: int | None, seconds: float) -> None:
        self._folder, self._miniature, self._captions = folder, miniature, captions
        self._cpu = Worker(hide_gpus=True, seconds=seconds)
        self._device = self._cpu if miniature else Worker(hide_gpus=False, seconds=seconds)
        self._references: dict[str, Losses] = {}

    def parts(self) -> dict[str, Callable[[], Result]]:
        """Compilation comes last, since it is the likeliest to run out of time."""
        return {
            **{f"train-{name}": partial(self._train, name) for name in TRAINERS},
            **{f"predict-{name}": partial(self._predict, name) for name in PREDICTORS},
            **{f"speed-{stage}": partial(self._speed, stage) for stage in ("pretrain", "finetune")},
            "compile-train": partial(self._train, "finetune", compiled=True),
            "compile-speed": partial(self._speed, "finetune", compiled=True),
        }

    def machine(self) -> dict[str, Any]:
        return self._device.run("gpu_check_jobs:machine")

    def close(self) -> None:
        self._cpu.close()
        self._device.close()

    def _reference(self, name: str) -> Losses:
        """The CPU's losses in float32. Its run also leaves the model that both devices predict with."""
        if name in _STARTS_FROM:
            self._reference(_STARTS_FROM[name])
        if name not in self._references:
            self._references[name] = self._losses(self._cpu, name, "float32")
        return self._references[name]

    def _losses(self, worker: Worker, name: str, precision: str, compiled: bool = False) -> Losses:
        steps, start = 4 if self._miniature else 12, _STARTS_FROM.get(name)
        return worker.run("gpu_check_jobs:train", self._folder, name, start, steps, precision, compiled)

    def _train(self, name: str, compiled: bool = False) -> Result:
        expected = self._reference(name)
        return compare_losses(self._losses(self._device, name, "bf16", compiled), expected, name)

    def _predict(self, name: str) -> Result:
        self._reference(name)
        expected = self._cpu.run("gpu_check_jobs:predict", self._folder, name, "float32")
        found = self._device.run("gpu_check_jobs:predict", self._folder, name, "bf16")
        return compare_predictions(found, expected)

    def _speed(self, stage: str, compiled: bool = False) -> Result:
        captions = self._captions or (8 if self._miniature else 1024)
        found = self._device.run(
            "gpu_check_jobs:time_steps", self._folder, stage, captions, compiled, self._miniature
        )
        ratio, share = (found["base"][figure]["median"] for figure in ("ratio", "utilisation"))
        summary = f"{ratio:.2f} times the baseline, at {share:.1%} of the matrix rate (the aim is {AIM:.0%})"
        return {"status": "passed", "summary": summary, "aim": AIM, "meets_aim": share >= AIM} | found


def run_parts(parts: Mapping[str, Callable[[], Result]], report: dict[str, Any], file: Path) -> int:
    """Run every part, whatever became of the others, and save after each. Returns the exit status."""
    results = {name: {"status": "not run", "summary": "The check ended before this part."} for name in parts}

    def save(status: str) -> None:
        file.write_text(json.dumps({"status": status, **report, "parts": results}, indent=2) + "\n")

    for name, part in parts.items():
        save("unfinished")
        started = time.monotonic()
        try:
            result = part()
        except Exception as error:
            trace = str(error) if isinstance(error, JobError) else _described(error)
            print(trace, file=sys.stderr)
            result = {"status": "failed", "summary": trace.splitlines()[0], "error": trace}
        results[name] = result | {"seconds": round(time.monotonic() - started, 1)}
        print(f"{name:17} {result['status']:8} {result['summary']}", flush=True)
    failed = [name for name, result in results.items() if result["status"] == "failed"]
    save("failed" if failed else "passed")
    print(f"Failed: {', '.join(failed) or 'nothing'}. The results are in {file}.")
    return 1 if failed else 0


def _use_this_checkout(folder: Path) -> None:
    """Let the workers import the checkout as `eventcap`, and keep their runs out of the user's MLflow."""
    (folder / "eventcap").symlink_to(ROOT)
    sys.path.insert(0, str(folder))
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"


def _reason_to_skip(part: str, flags: argparse.Namespace) -> str | None:
    if (flags.only and not _is_among(part, flags.only)) or _is_among(part, flags.skip):
        return "It was left out by --only or --skip."
    if part.endswith("language") and not find_spec("transformers"):
        return "transformers is not installed."
    return None


def _is_among(part: str, words: list[str]) -> bool:
    return not {part, *part.split("-")}.isdisjoint(words)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, default=Path("runs/gpu-check.json"), metavar="FILE", help="default: %(default)s")
    add("--cpu", action="store_true", help="try the check itself: bf16 on the CPU, at a miniature size")
    add("--only", nargs="+", default=[], metavar="PART", help="such as train-ecsl, or one word of the name")
    add("--skip", nargs="+", default=[], metavar="PART", help="such as compile")
    add("--captions", type=int, help="in a timed step; lower the default of 1024 for a small GPU")
    add("--minutes", type=float, default=7.5, help="the time limit; default: %(default)s")
    flags = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as folder,
        closing(Check(Path(folder), flags.cpu, flags.captions, 60 * flags.minutes)) as check,
    ):
        parts = check.parts()
        for word in (*flags.only, *flags.skip):
            if not any(_is_among(name, [word]) for name in parts):
                parser.error(f"There is no part '{word}'. Choose from {', '.join(parts)}.")
        for name in parts:
            if reason := _reason_to_skip(name, flags):
                parts[name] = partial(dict, status="not run", summary=reason)

        _use_this_checkout(Path(folder))
        try:
            machine = check.machine()
        except JobError as error:
            parser.exit(1, f"{error}\nThe check cannot start with {sys.executable}.\n")
        if not (flags.cpu or machine["gpu"]):
            torch = f"torch {machine['versions']['torch']} in {sys.executable}"
            parser.exit(2, f"{torch} finds no GPU. To try the check itself on the CPU, pass --cpu.\n")
        mode = "cpu miniature, which says nothing about a GPU" if flags.cpu else "gpu"
        print(f"Mode: {mode}" + ("" if flags.cpu else f", {machine['gpu']['name']}"), flush=True)
        flags.json.parent.mkdir(parents=True, exist_ok=True)
        return run_parts(parts, {"mode": mode, "machine": machine, "tolerances": TOLERANCES}, flags.json)


if __name__ == "__main__":
    sys.exit(main())
