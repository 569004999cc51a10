"""How much faster is `caption --server` with many requests at once?

    python benchmarks/concurrency.py

The server is a stand-in on loopback that takes a second for each answer. Each video is one event, so the
requests overlap only if the videos do. Times are wall-clock seconds, and include writing the folder.
"""

import sys
import tempfile
import time
from pathlib import Path

import tyro
from PIL import Image

import eventcap
from eventcap.video.io import encode_mp4

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from chat_server import chat_server


def main(videos: int = 96, concurrency: int = 16) -> None:
    with tempfile.TemporaryDirectory() as scratch, chat_server(lambda _: time.sleep(1)) as server:
        (folder := Path(scratch, "videos")).mkdir()
        for number in range(videos):
            (folder / f"{number}.mp4").write_bytes(
                encode_mp4([Image.new("RGB", (64, 48), (number, 0, 0))] * 4, 2)
            )

        def timed(inputs: Path, out: str, at_once: int) -> float:
            started = time.monotonic()
            eventcap.caption(
                inputs, out=Path(scratch, out), server=server.url, describer="any", concurrency=at_once
            )
            return time.monotonic() - started

        timed(folder / "0.mp4", "warm-up", 1)
        one, many = timed(folder, "one", 1), timed(folder, "many", concurrency)
    print(f"1 at once: {one:.1f} s. {concurrency} at once: {many:.1f} s, {one / many:.1f} times as fast.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
