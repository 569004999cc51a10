"""Stored files carry a format version, and a newer or damaged one is refused by name."""

import json
import shutil

import pytest
import yaml
from helpers import tiny

import eventcap
from eventcap import EventcapError


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(toy / "train", folder / "shards")
    eventcap.run_finetuning(tiny(folder / "shards", 2), folder / "run")
    return folder


def use_everything(folder):
    config = eventcap.load_config(file=folder / "run/config.yaml", train=folder / "shards")
    return eventcap.inspect(eventcap.run_finetuning(config, folder / "run"))


def test_a_run_and_its_data_can_be_moved(finished, tmp_path):
    assert use_everything(shutil.copytree(finished, tmp_path / "moved")) == eventcap.inspect(finished / "run")


@pytest.mark.parametrize(
    "name",
    [
        "shards/manifest.json",
        "run/config.yaml",
        "run/run.json",
        "run/checkpoints/step-00000002/state.json",
        "run/model/config.json",
    ],
)
def test_a_newer_format_is_refused(finished, tmp_path, name):
    folder = shutil.copytree(finished, tmp_path / "copy")
    content = yaml.safe_load((folder / name).read_text())
    assert content["format_version"] == 1
    (folder / name).write_text(json.dumps(content | {"format_version": 2, "novelty": True}))
    with pytest.raises(EventcapError, match=f"{name} has format version 2.*Upgrade"):
        use_everything(folder)


@pytest.mark.parametrize("name", ["joint.safetensors", "joint.vocabulary.json", "config.json"])
def test_a_truncated_model_file_is_named(finished, tmp_path, name):
    model = shutil.copytree(finished / "run/model", tmp_path / "model")
    (model / name).write_bytes((model / name).read_bytes()[:-40])
    with pytest.raises(EventcapError, match=name):
        eventcap.predict(model, finished / "shards")
