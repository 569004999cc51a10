"""Times `eventcap extract` at its defaults beside another checkout's, and compares their features.

git worktree add ../before/eventcap 313ae75
python benchmarks/extract.py video.mp4 --against ../before/eventcap
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import tyro
from numpy.typing import NDArray


def main(video: Path, /, *, against: Path) -> None:
    """Run this on an idle machine, with the backbone downloaded already. The times include start-up.

    Args:
        video: A video file. It should last some minutes, or start-up takes much of the time.
        against: The folder of another checkout.
    """
    if not (against / "__main__.py").is_file():
        sys.exit(f"{against} is not a checkout of eventcap.")
    # This checkout goes first, so that a cold disk cache counts against it.
    ours, our_rows = timed(Path(__file__).parents[1], video)
    theirs, their_rows = timed(against, video)
    if our_rows.shape != their_rows.shape:
        sys.exit(f"The features differ in shape: {our_rows.shape} against {their_rows.shape}.")
    cosine = (our_rows * their_rows).sum(axis=1).min()
    print(f"{theirs / ours:.2f} times as fast. The lowest cosine of {len(our_rows):,} rows is {cosine:.5f}.")


def timed(checkout: Path, video: Path) -> tuple[float, NDArray[np.float64]]:
    """The wall time of one checkout's command, and its rows at unit length."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "eventcap").symlink_to(checkout.resolve())  # the checkout's own folder may have any name
        command = [sys.executable, "-m", "eventcap", "extract", str(video.resolve()), "--out", "features.h5"]
        before, started = os.times(), time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, check=True)
        seconds, after = time.perf_counter() - started, os.times()
        with h5py.File(Path(folder, "features.h5")) as file:
            rows = file[video.stem][()].astype(np.float64)
    used = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{checkout}: {seconds:.1f} s, and {used:.1f} s of CPU time", flush=True)
    return seconds, rows / np.linalg.norm(rows, axis=1, keepdims=True)


if __name__ == "__main__":
    tyro.cli(main)
