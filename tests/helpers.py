"""Small data sets and networks for the tests."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import torch

import eventcap
from eventcap.datasets.sampling.examples import Caption, Example
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.pretrain.causal_rows import CausalRows

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
WIDTH, WORDS = 6, 20

CHANGES = ("frame_positions", "event_pointer", "event_focus", "shared_frames", "all_targets")
DESIGNS = {
    "base": {},
    "paper": dict.fromkeys(CHANGES, False),
    "next_word": {"next_word": True},
    "unshared": {"shared_frames": False},
    "shared_only": dict.fromkeys(CHANGES, False) | {"shared_frames": True},
}


def network(design="base", **settings):
    """A small untrained network, in evaluation mode."""
    torch.manual_seed(0)
    sizes = {"width": 16, "heads": 2, "feedforward": 32, "cross_layers": 2, "max_frames": 12, "max_words": 8}
    plain = {"next_word": False, "unigram_start": False, "span_scorer": False, "span_noise": 0}
    return UEDVC(ModelSettings(**sizes | plain | DESIGNS[design] | settings), [WIDTH], WORDS).eval()


def causal(model):
    """The left-to-right rows of this network's design, with every position a target."""
    return CausalRows(all_targets=True, mask_rate=0.15, next_word=model.settings.next_word)


def example(frames=12, spans=((0, 4), (3, 9), (9, 12)), words=((5, 6, 7, 8), (9, 10), (11, 12, 13)), seed=0):
    features = np.random.default_rng(seed).standard_normal((frames, WIDTH)).astype(np.float32)
    return Example("video", features, list(spans), [Caption(n, list(each)) for n, each in enumerate(words)])


def entry(duration=10.0, events=((0, 4, "a man runs"), (5, 10, "a dog sits"))):
    """One video of an ActivityNet file."""
    return {
        "duration": duration,
        "timestamps": [[start, end] for start, end, _ in events],
        "sentences": [sentence for *_, sentence in events],
    }


def random_features(ids, rows=10, width=WIDTH, seed=0):
    """Each video has a look of its own, and noise."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.standard_normal(width) + 0.3 * rng.standard_normal((rows, width))).astype(np.float32)
        for name in ids
    }


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_hdf5(path, features):
    with h5py.File(path, "w") as file:
        for name, rows in features.items():
            file[name] = rows
    return path


def make_shards(folder, annotations, features=None, **options):
    features = random_features(annotations) if features is None else features
    return eventcap.prepare(
        write_json(folder / "annotations.json", annotations),
        features=write_hdf5(folder / "features.h5", features),
        out=folder / "shards",
        **options,
    )


def msrvtt(captions_by_id, splits=None):
    return {
        "videos": [
            {
                "video_id": name,
                "start time": 3.5,
                "end time": 13.5,
                "split": (splits or {}).get(name, "train"),
            }
            for name in captions_by_id
        ],
        "sentences": [
            {"video_id": name, "caption": text} for name, texts in captions_by_id.items() for text in texts
        ],
    }


def tiny(train, steps=4, preset="tiny", val=None, init=None, **settings):
    """A quick config. A double underscore in a setting's name stands for the dot."""
    quick = {
        f"{stage}.{key}": value
        for stage in ("pretrain", "finetune")
        for key, value in (("steps", steps), ("batch_size", 8))
    }
    if preset == "paper":
        quick |= {"model.width": 32, "model.heads": 2, "model.feedforward": 64, "model.cross_layers": 2}
    settings = (
        quick
        | {"finetune.meteor": False}
        | {name.replace("__", "."): value for name, value in settings.items()}
    )
    accept = ["val-overlap"] if val == train else []  # a test that validates on its training data means it
    return eventcap.load_config(
        train=train, val=val, init=init, preset=preset, settings=settings, accept=accept
    )


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run(*command, check=True, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=600, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def two_ranks(script, *flags, **options):
    launcher = (
        BIN / "deepspeed",
        "--num_gpus",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    )
    return run(*launcher, ROOT / "launch" / script, *flags, **options)
