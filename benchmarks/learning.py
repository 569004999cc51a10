"""Does a model learn from the video? Train on two ranks, then score with true and with swapped features.

    python benchmarks/learning.py DATA --out FOLDER [--preset NAME] [--seed N]

DATA holds train.json, val_1.json and val_2.json in ActivityNet's layout, and features.h5.
"""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import h5py
import psutil
import tyro

import eventcap
from eventcap.datasets.shards.read import Shards

_LAUNCH = Path(__file__).resolve().parent.parent / "launch"
_SCORES = ("recall", "precision", "f1", "cider", "meteor", "soda_c")


def main(data: Path, /, *, out: Path, preset: str = "small", seed: int = 0) -> None:
    if out.exists():
        sys.exit(f"{out} exists. A resumed run would give no true time, so name a new folder.")
    references, features = [data / "val_1.json", data / "val_2.json"], data / "features.h5"
    train = eventcap.prepare(data / "train.json", features=features, out=out / "train")
    val = eventcap.prepare(references, features=features, out=out / "val")
    swapped = eventcap.prepare(
        references, features=_swap_features(val, out / "swapped.h5"), out=out / "swapped"
    )

    flags = ("--train", train, "--val", val, "--preset", preset, "--seed", seed)
    costs = [
        _train_on_two_ranks("pretrain", *flags, "--out", out / "pretrain"),
        _train_on_two_ranks("finetune", *flags, "--init", out / "pretrain/model", "--out", out / "finetune"),
    ]

    model, rows, sentences = out / "finetune/model", {}, []
    for name, shards in (("model", val), ("swapped features", swapped)):
        eventcap.predict(model, shards, out=out / f"{shards.name}.json")
        report = eventcap.evaluate(out / f"{shards.name}.json", references=references, train=train)
        rows[name] = report.scores
        described = eventcap.predict(model, shards, given_events=True)
        sentences.append([event.sentence for events in described.values() for event in events])
    rows["blind baseline"] = report.baseline

    print(*costs, sep="\n")
    print(f"{'':18}" + "".join(f"{score:>11}" for score in _SCORES))
    for name, scores in rows.items():
        print(f"{name:18}" + "".join(f"{scores[score]:11.2f}" for score in _SCORES))
    changed = sum(before != after for before, after in zip(*sentences, strict=True))
    print(
        f"Swapping the features changes {changed} of the {len(sentences[0])} captions of the annotated spans."
    )


def _swap_features(folder: Path, path: Path) -> Path:
    """Give each video the features of the next."""
    shards = Shards([folder])
    with h5py.File(path, "w") as file:
        for number, entry in enumerate(shards.entries):
            file[entry.id] = shards.features((number + 1) % len(shards))
    return path


def _train_on_two_ranks(stage: str, *flags: object) -> str:
    command = (Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2, _LAUNCH / f"{stage}.py", *flags)
    started, peak = time.monotonic(), 0
    with subprocess.Popen([str(word) for word in command], stdout=sys.stderr) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is being measured
                peak = max(peak, _largest_rank(launcher.pid))
            time.sleep(1)
    if launcher.returncode:
        sys.exit(f"{stage} failed.")
    return f"{stage}: {time.monotonic() - started:.0f} s, at most {peak / 1e9:.2f} GB a rank"


def _largest_rank(launcher: int) -> int:
    """The resident bytes of a rank with its own child processes, METEOR among them."""
    memory: dict[str, int] = defaultdict(int)
    for process in psutil.Process(launcher).children(recursive=True):
        if rank := process.environ().get("RANK"):
            memory[rank] += process.memory_info().rss
    return max(memory.values(), default=0)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
