"""Default fine-tuning in captions a second: this checkout of eventcap and another one, in turn.

    python benchmarks/against.py OTHER_CHECKOUT ANNOTATIONS FEATURES

Each runner is a real run in a process of its own, which waits after every step until its next turn.
It uses only the public API, so the other checkout may be any release.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STEPS = {"small": (10, 40), "base": (1, 3)}  # to warm up, and to time


class Runner:
    def __init__(self, checkout: Path, folder: Path, job: dict[str, object]) -> None:
        folder.mkdir()
        (folder / "eventcap").symlink_to(checkout.resolve())  # so that the checkout may have any name
        environment = {"PYTHONPATH": str(folder), "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        self._folder, self.seconds = folder, []
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).resolve(), "--run", json.dumps(job)],
                cwd=folder,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def wait(self) -> float:
        """Wait for the end of the run's current step, and return its seconds."""
        if not (line := self._process.stdout.readline()):
            sys.exit(f"A run has failed:\n{(self._folder / 'log').read_text()[-2000:]}")
        return float(line)

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.seconds.append(self.wait())

    def finish(self) -> list[float]:
        """Let the run end. Returns the captions of each step."""
        self._process.communicate("\n")
        records = map(json.loads, (self._folder / "run/metrics.jsonl").read_text().splitlines())
        return [record["captions_per_second"] * record["seconds"] for record in records]


def run(annotations: str, features: str, preset: str, settings: dict[str, object], cpu_time: bool) -> None:
    """A runner's process. After each update it reports the step's seconds, and waits for a line of input."""
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import eventcap

    clock = time.process_time if cpu_time else time.perf_counter
    started = clock()

    def pause(*_: object) -> None:
        nonlocal started
        print(clock() - started, file=reports, flush=True)
        if not sys.stdin.readline():
            os._exit(1)  # the race has ended early
        started = clock()

    register_optimizer_step_post_hook(pause)
    shards = eventcap.prepare(annotations, features=features, out="shards")
    eventcap.run_finetuning(eventcap.load_config(train=shards, preset=preset, settings=settings), "run")


def race(preset: str, runners: dict[str, Runner], warm_up: int, timed: int) -> None:
    """Print each runner's speed, and its ratio to the first one's."""
    for runner in runners.values():
        runner.wait()  # a run starts with an update at a learning rate of 0
    for _ in range(warm_up + timed):
        for runner in runners.values():
            runner.take_turn()
    steps = {
        name: list(zip(each.finish(), each.seconds, strict=True))[warm_up:] for name, each in runners.items()
    }
    rates = {name: [captions / seconds for captions, seconds in each] for name, each in steps.items()}
    for name, each in steps.items():
        captions, seconds = map(sum, zip(*each, strict=True))
        ratios = [ours / theirs for ours, theirs in zip(rates[name], next(iter(rates.values())), strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {preset} | {name} | {captions / seconds:,.1f} | {spread} |", flush=True)


def main() -> None:
    import torch

    from eventcap.core.precision import has_fast_bf16

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("other", "annotations", "features"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--presets", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    flags = parser.parse_args()
    if not (flags.other / "__init__.py").is_file():
        parser.error(f"{flags.other} is not a checkout of eventcap.")

    precisions = ["float32", "bf16"] if has_fast_bf16(torch.device("cpu")) else ["float32"]
    entries = {"the other": (flags.other, {})} | {
        f"this, in {each}": (Path(__file__).resolve().parents[1], {"finetune.precision": each})
        for each in precisions
    }
    job = {name: str(getattr(flags, name).resolve()) for name in ("annotations", "features")}
    print(
        "| Preset | Checkout | Captions a second | Times the other, a step's median (range) |\n"
        + "|---" * 4
        + "|"
    )
    for preset in flags.presets:
        job |= {"preset": preset, "cpu_time": flags.cpu_time}
        steps = {"finetune.steps": sum(STEPS[preset])}
        with tempfile.TemporaryDirectory() as folder:
            runners = {
                name: Runner(checkout, Path(folder, str(number)), job | {"settings": steps | settings})
                for number, (name, (checkout, settings)) in enumerate(entries.items())
            }
            race(preset, runners, *STEPS[preset])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(**json.loads(sys.argv[2]))
    else:
        main()
