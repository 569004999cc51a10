"""The public data sets' own files convert with the right counts."""

import json
import re

import numpy as np
import pytest
from helpers import random_features, write_hdf5

import eventcap
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.shards.read import Shards


@pytest.mark.real_data
@pytest.mark.slow
def test_activitynets_training_file(real_data, tmp_path):
    file = real_data / "activitynet/train.json"
    originals = read_annotations(file)
    features = write_hdf5(tmp_path / "f.h5", dict.fromkeys(originals, np.ones((1, 1))))
    out = eventcap.prepare(file, features=features, out=tmp_path / "shards")
    facts = eventcap.inspect(out)
    assert (facts["videos"], facts["events"]) == (10_009, 37_421)
    assert facts["repairs"] == {
        "events_past_end": 261,
        "events_without_length": 2,
        "videos_unsorted": 243,
        "captions_with_line_break": 5,
        "captions_non_ascii": 24,
    }
    assert Shards([out]).annotations() == [originals]


@pytest.mark.real_data
def test_msrvtts_files(real_data, tmp_path):
    folder = real_data / "msrvtt"
    out = eventcap.prepare(
        folder / "videodatainfo.json", features=folder / "features.h5", out=tmp_path, split="validate"
    )
    facts = eventcap.inspect(out)
    assert (facts["videos"], facts["events"], facts["captions"], facts["feature_width"]) == (
        200,
        200,
        4000,
        128,
    )


def counts(out):
    facts = eventcap.inspect(out, verify=True)
    return facts["videos"], facts["clips"], facts["events"], facts["captions"], facts["feature_width"]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("subset", "videos", "events"), [("training", 1333, 10_337), ("validation", 457, 3492)]
)
def test_youcook2s_file(real_data, tmp_path, subset, videos, events):
    file = real_data / "youcook2/yc2_annotations_trainval.json"
    for name in json.loads(file.read_bytes())["database"]:
        np.save(tmp_path / f"{name}_resnet.npy", np.ones((3, 2)))
        np.save(tmp_path / f"{name}_bn.npy", np.ones((3, 1)))
    out = eventcap.prepare(file, features=tmp_path, out=tmp_path / "shards", split=subset)
    assert counts(out) == (videos, 0, events, events, 3)


@pytest.mark.real_data
def test_tgifs_file(real_data, tmp_path):
    file = real_data / "tgif/tgif_excerpt.tsv"
    names = set(re.findall(r"/(\w+)\.gif\t", file.read_text()))
    features = write_hdf5(tmp_path / "f.h5", random_features(names, rows=2))
    out = eventcap.prepare(file, features=features, out=tmp_path / "shards")
    assert counts(out) == (len(names), len(names), len(names), 1500, 6)


@pytest.mark.real_data
@pytest.mark.parametrize(("language", "key"), [("en", "enCap"), ("zh", "chCap")])
def test_vatexs_file(real_data, tmp_path, language, key):
    file = real_data / "vatex/vatex_excerpt.json"
    clips = json.loads(file.read_bytes())
    for clip in clips:
        np.save(tmp_path / f"{clip['videoID']}.npy", np.ones((1, 2, 1024), dtype=np.float32))
    out = eventcap.prepare(file, features=tmp_path, out=tmp_path / "shards", language=language)
    assert counts(out) == (300, 300, 300, 1500, 1024)
    assert list(Shards([out]).captions()) == [" ".join(text.split()) for clip in clips for text in clip[key]]
