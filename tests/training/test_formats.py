"""Stored files carry a format version, and a newer or damaged one is refused by name."""

import json
import shutil

import pytest
import yaml
from helpers import records, tiny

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
    newer = content["format_version"] + 1
    (folder / name).write_text(json.dumps(content | {"format_version": newer, "novelty": True}))
    with pytest.raises(EventcapError, match=f"{name} has format version {newer}.*Upgrade"):
        use_everything(folder)


@pytest.mark.parametrize("name", ["joint.safetensors", "joint.vocabulary.json", "config.json"])
def test_a_truncated_model_file_is_named(finished, tmp_path, name):
    model = shutil.copytree(finished / "run/model", tmp_path / "model")
    (model / name).write_bytes((model / name).read_bytes()[:-40])
    with pytest.raises(EventcapError, match=name):
        eventcap.predict(model, finished / "shards")


def test_altered_weights_are_refused(finished, tmp_path):
    model = shutil.copytree(finished / "run/model", tmp_path / "model")
    weights = bytearray((model / "joint.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "joint.safetensors").write_bytes(weights)
    for use in (eventcap.inspect, eventcap.Captioner.load):
        with pytest.raises(EventcapError, match=r"joint\.safetensors is altered"):
            use(model)


@pytest.mark.parametrize("size", ["width", "feedforward", "max_frames", "cross_layers"])
def test_sizes_that_the_weights_do_not_have_are_refused_before_they_are_allocated(finished, tmp_path, size):
    model = shutil.copytree(finished / "run/model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["networks"]["joint"]["settings"][size] = 10**10
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(EventcapError, match="does not fit the sizes"):
        eventcap.inspect(model)


def test_predictions_declare_other_data_that_the_model_was_trained_on(finished, toy, tmp_path):
    def declared(model):
        eventcap.predict(model, toy / "val", out=tmp_path / "predictions.json")
        return json.loads((tmp_path / "predictions.json").read_text())["external_data"]

    same = eventcap.run_finetuning(tiny(toy / "train", 1, init=finished / "run"), tmp_path / "same")
    assert declared(same) == {"used": False, "details": ""}
    other = eventcap.run_finetuning(tiny(toy / "val", 1, init=finished / "run"), tmp_path / "other")
    assert declared(other) == {"used": True, "details": "Trained on shards (40 videos), val (9 videos)."}


@pytest.mark.parametrize(("version", "validated_again"), [(1, True), (2, False)])
def test_a_best_score_on_an_earlier_scale_is_computed_again(toy, tmp_path, version, validated_again):
    def train(steps):
        eventcap.run_pretraining(tiny(toy / "train", steps, val=toy / "val"), tmp_path)
        return json.loads((tmp_path / "checkpoints/last/state.json").read_text())

    stored = train(1)
    true_loss, stored["state"]["best_value"] = stored["state"]["best_value"], 0.0  # which no step can beat
    (tmp_path / "checkpoints/last/state.json").write_text(json.dumps(stored | {"format_version": version}))
    best = train(2)["state"]["best_value"]
    assert best == pytest.approx(min(true_loss, records(tmp_path)[-1]["val_loss"]) if validated_again else 0)
