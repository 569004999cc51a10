"""The paper's four data sets in one run, through the commands, with one of them behind a URL."""

import json
import math
import re

import numpy as np
import pytest
from helpers import random_features, records, two_ranks, write_hdf5, write_json
from servers import serve

from eventcap.launch.cli import main


def command(*words):
    main([str(word) for word in words])


def prepare_all(data, out):
    """Real annotations throughout. Only MSR-VTT has real features; the others get noise in their layouts."""
    dense = dict(list(json.loads((data / "activitynet/train.json").read_bytes()).items())[:60])
    c3d = random_features([f"{name}/c3d_features" for name in dense], rows=40, width=500)
    gifs = set(re.findall(r"/(\w+)\.gif\t", (data / "tgif/tgif_excerpt.tsv").read_text()))
    (out / "i3d").mkdir()
    clips = [clip["videoID"] for clip in json.loads((data / "vatex/vatex_excerpt.json").read_bytes())]
    for name, rows in random_features(clips, rows=4, width=1024).items():
        np.save(out / "i3d" / f"{name}.npy", rows[None])
    inputs = {
        "activitynet": (write_json(out / "dense.json", dense), write_hdf5(out / "c3d.h5", c3d)),
        "msrvtt": (data / "msrvtt/videodatainfo.json", data / "msrvtt/features.h5"),
        "tgif": (data / "tgif/tgif_excerpt.tsv", write_hdf5(out / "gif.h5", random_features(gifs, 2, 2048))),
        "vatex": (data / "vatex/vatex_excerpt.json", out / "i3d"),
    }
    for name, (annotations, features) in inputs.items():
        split = ("--split", "train") if name == "msrvtt" else ()
        flags = ("--features", features, "--feature-space", name, *split)
        command("prepare", annotations, *flags, "--out", out / name)
    return [out / name for name in inputs]


@pytest.mark.real_data
def test_two_ranks_pretrain_on_four_sources_and_the_model_goes_on_to_predict(real_data, tmp_path):
    dense, *clips, vatex = prepare_all(real_data, tmp_path)
    quick = ("--preset", "tiny", "--batch-size", 4)
    with serve(tmp_path) as server:
        url = f"{server.url.replace('://', '://user:hunter2@')}/{vatex.name}"
        mixture = ("--train", dense, *clips, url, "--weights", 1, 1, 1, 1, "--lambda", "3/4")
        two_ranks("pretrain.py", *mixture, *quick, "--steps", 40, "--out", tmp_path / "pre")
    steps = records(tmp_path / "pre")
    assert {(step["batch_type"], step["source"]) for step in steps} == {("two_modality", "activitynet")} | {
        ("three_modality", name) for name in ("activitynet", "msrvtt", "tgif", "vatex")
    }
    assert all(math.isfinite(step[f"loss/{step['source']}"]) for step in steps)
    assert "hunter2" not in (tmp_path / "pre/config.yaml").read_text()

    start = ("--init", tmp_path / "pre", "--steps", 30)
    command("finetune", "--train", dense, *start, *quick, "--out", tmp_path / "fine")
    command("predict", tmp_path / "fine", dense, "--out", tmp_path / "predictions.json")
    results = json.loads((tmp_path / "predictions.json").read_text())["results"]
    assert len(results) == 60 and all(events and events[0]["sentence"] for events in results.values())
