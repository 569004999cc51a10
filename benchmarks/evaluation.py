"""Time `evaluate` on every ActivityNet validation video, and check its scores against the official tools'.

    python benchmarks/evaluation.py DATA [--times 10]

DATA holds activitynet/{train,val_1,val_2}.json, and scoring/full_size/{predictions,expected}.json, where
expected.json is what the official evaluators print for those predictions.
"""

import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import tyro

from eventcap.core.files import read_json
from eventcap.core.types import Prediction, Predictions
from eventcap.datasets.annotations.predictions import read_predictions, write_predictions
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.report import Report

TOLERANCE = 0.001


def main(data: Path, /, times: int = 1) -> None:
    """Print the time and the memory that every score takes, with the blind baseline and intervals.

    Args:
        data: The folder of annotations and predictions.
        times: Afterwards, time this many times the predictions a video, all different.
    """
    case = data / "scoring" / "full_size"
    report, seconds = timed(case / "predictions.json", data)
    expected = read_json(case / "expected.json")
    by_tiou = expected.pop("by_tiou")
    pairs = [(expected, report.scores), *((by_tiou[key], report.by_tiou[key]) for key in by_tiou)]
    errors = [abs(ours[name] - value) for official, ours in pairs for name, value in official.items()]
    print(f"{len(errors)} official values, the furthest off by {max(errors):.6f}")
    if max(errors) > TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")

    if times > 1:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "predictions.json"
            write_predictions(multiply(read_predictions(case / "predictions.json"), times), path)
            _, longer = timed(path, data)
        print(f"{times} times the predictions took {longer / seconds:.1f} times as long")


def timed(predictions: Path, data: Path) -> tuple[Report, float]:
    folder = data / "activitynet"
    start = time.perf_counter()
    report = evaluate(
        predictions, references=[folder / "val_1.json", folder / "val_2.json"], train=folder / "train.json"
    )
    seconds = time.perf_counter() - start
    python, java = (
        resource.getrusage(who).ru_maxrss * 1024 / 1e9
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(
        f"{report.videos:,} videos, {report.scores['events_per_video']:.1f} predictions each: "
        f"{seconds:.1f} s, {python + java:.2f} GB at most (Python {python:.2f}, Java {java:.2f})",
        flush=True,
    )
    return report, seconds


def multiply(predictions: Predictions, times: int) -> Predictions:
    """Vary each event's span and shuffle its words, so that no work can be saved on repeats."""
    chance = random.Random(0)

    def vary(event: Prediction) -> Prediction:
        shift = chance.uniform(-0.2, 0.2) * (event.end - event.start)
        words = event.sentence.split()
        return Prediction(event.start + shift, event.end + shift, " ".join(chance.sample(words, len(words))))

    return {
        name: [vary(event) for event in events for _ in range(times)] for name, events in predictions.items()
    }


if __name__ == "__main__":
    tyro.cli(main)
