"""Made-up videos whose events show in their features."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from eventcap.core.files import json_bytes

_CHOICES = (
    ("a man", "a woman", "a child", "a dog", "two friends", "the chef"),
    ("running", "dancing", "jumping", "sleeping", "eating lunch", "playing with a ball"),
    ("in the kitchen", "on the beach", "in a park", "on a stage", "by the river"),
)
_WIDTH = 32
_NOISE = 1.0


def write_demo_data(folder: Path, videos: dict[str, int], seed: int = 0) -> None:
    """Write features.h5, and for each split a file in ActivityNet's layout with so many videos."""
    rng = np.random.default_rng(seed)
    looks = {phrase: rng.standard_normal(_WIDTH) for phrases in _CHOICES for phrase in phrases}
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "features.h5", "w") as features:
        for split, count in videos.items():
            annotations = {}
            for number in range(count):
                video_id = f"{split}_{number:04d}"
                annotations[video_id], features[video_id] = _video(looks, rng)
            (folder / f"{split}.json").write_bytes(json_bytes(annotations))


def _video(looks: dict[str, np.ndarray], rng: np.random.Generator) -> tuple[dict[str, Any], np.ndarray]:
    """A row a second: noise, plus the looks of who does what and where. Nothing happens between events."""
    rows, timestamps, sentences = [], [], []
    for _ in range(rng.integers(1, 5)):
        rows += [np.zeros(_WIDTH)] * rng.integers(0, 12)
        who, what, where = (str(rng.choice(phrases)) for phrases in _CHOICES)
        start = len(rows)
        rows += [looks[who] + looks[what] + looks[where]] * rng.integers(10, 30)
        timestamps.append([start, len(rows)])
        sentences.append(f"{who} {'are' if who == 'two friends' else 'is'} {what} {where}")
    rows += [np.zeros(_WIDTH)] * rng.integers(0, 12)
    features = np.array(rows) + _NOISE * rng.standard_normal((len(rows), _WIDTH))
    return {"duration": len(rows), "timestamps": timestamps, "sentences": sentences}, features.astype(
        np.float32
    )
