"""What each release stored opens whole and gives the same results, and its runs resume."""

import csv
import shutil
import sys
from pathlib import Path

import h5py
import mlflow
import numpy as np
import pytest
import yaml
from released import (
    OUTPUTS,
    STOPPED_AT,
    STOPPED_RUNS,
    SWEEP,
    SWEPT_VALUES,
    command,
    flat,
    losses,
    oldest_release_only,
    read_json,
    strays_from_curve,
)

import eventcap

pytestmark = pytest.mark.usefixtures("released_folder")


def assert_holds(found, stored):
    """`found` has the stored content, numbers to within rounding. Its mappings may have gained keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key in ("timestamp", "timestamps"):  # detected times are written in whole milliseconds
                np.testing.assert_allclose(found[key], value, atol=1e-3)
            else:
                assert_holds(found[key], value)
    elif isinstance(stored, list):
        for each, value in zip(found, stored, strict=True):
            assert_holds(each, value)
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=1e-4, abs=1e-6)
    else:
        assert found == stored


def events_in(path):
    """A predictions file's other entries describe the model's training data, and may come to say more."""
    content = read_json(path)
    return content.get("results", content)


def copy_of(path, tmp_path):
    """Tests write to a copy, so that none depends on another."""
    copy = tmp_path / Path(path).name
    return shutil.copytree(path, copy, symlinks=True) if Path(path).is_dir() else shutil.copy(path, copy)


def features_in(path):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in read_json("val.json") if name in file}


def results_in(sweep):
    return list(csv.DictReader(Path(sweep, "results.csv").read_text("utf-8").splitlines()))


def test_extracted_features_are_computed_alike_and_their_file_takes_more(tmp_path):
    stored = features_in("features.h5")
    fresh = features_in(eventcap.extract("videos", out=tmp_path / "new.h5", backbone="builtin", frame_rate=1))
    assert len(fresh) == 2
    for name, rows in fresh.items():
        np.testing.assert_allclose(rows, stored[name], atol=0.02)  # CPUs convert a video's colours unalike

    file = copy_of("features.h5", tmp_path)
    another = shutil.copy("videos/val_0003.mp4", tmp_path / "another.mp4")
    command(f"extract videos {another} --backbone builtin --frame-rate 1 --out {file}")
    np.testing.assert_equal(features_in(file), stored)
    with h5py.File(file) as extended:
        np.testing.assert_equal(extended["another"][:], fresh["val_0003"])


@pytest.mark.parametrize(("split", "videos"), [("train", 12), ("val", 4), ("clips", 12)])
def test_shards_are_whole(split, videos):
    facts = eventcap.inspect(f"shards/{split}", verify=True)
    assert (facts["videos"], facts["extraction"]["backbone"]) == (videos, "builtin")


def test_stored_features_prepared_over_stored_shards_still_suit_a_stored_model(tmp_path):
    shards, out = copy_of("shards/val", tmp_path), tmp_path / "predictions.json"
    command(f"prepare val.json --features features.h5 --out {shards}")
    command(f"predict models/joint {shards} --given-events --out {out}")
    assert_holds(events_in(out), events_in("outputs/joint.json"))


@pytest.mark.parametrize("file", ["configs/default.yaml", "configs/paper.yaml", "sweep/config.yaml"])
def test_a_config_keeps_every_value(file):
    stored = yaml.safe_load(Path(file).read_text("utf-8"))
    del stored["format_version"]
    assert_holds(eventcap.load_config(file=file).model_dump(mode="json"), stored)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name.endswith(".json")])
def test_a_model_writes_what_it_wrote_before_over_that_file(name, tmp_path):
    out, stored = copy_of(f"outputs/{name}", tmp_path), events_in(f"outputs/{name}")
    # A model this small may say the same of every event. Its confidences still show its weights.
    assert len({value for key, value in flat(stored).items() if "confidence" in key}) > 1
    written = out.stat().st_mtime_ns
    command(f"{OUTPUTS[name]} --out {out}")
    assert out.stat().st_mtime_ns > written
    assert_holds(events_in(out), stored)


@pytest.mark.parametrize("model", ["joint", "separate", "with-concepts"])
def test_a_model_still_detects_events(model):
    found, videos = eventcap.predict(f"models/{model}", "shards/val"), read_json("val.json")
    events = [(event, videos[name]["duration"]) for name in videos for event in found[name]]
    assert events and all(0 <= event.start < event.end <= seconds + 0.01 for event, seconds in events)


def test_caption_runs_again_over_its_folder(tmp_path):
    out, stored = copy_of("outputs/captions", tmp_path), Path("outputs/captions")
    (out / "val_0003.vtt").unlink()
    command(f"{OUTPUTS['captions']} --out {out}")
    assert_holds(*(without_confidences(folder / "captions.json") for folder in (out, stored)))
    for subtitles in ("val_0003.vtt", "val_0003.srt"):
        assert (out / subtitles).read_text("utf-8") == (stored / subtitles).read_text("utf-8")
    assert "val_0003" in (out / "report.html").read_text("utf-8")


def without_confidences(predictions):
    """A confidence shows the slightest difference in how a CPU decodes the video."""
    return {key: value for key, value in flat(events_in(predictions)).items() if "confidence" not in key}


@oldest_release_only
def test_predictions_are_scored_and_alignments_are_prepared(tmp_path):
    report = eventcap.evaluate("outputs/joint.json", references="shards/val", meteor=False)
    assert report.scores["f1"] == pytest.approx(100)  # they are of the annotated events
    shards = eventcap.prepare("outputs/alignments.json", features="features.h5", out=tmp_path / "shards")
    assert eventcap.inspect(shards)["captions"] == eventcap.inspect("shards/val")["captions"]


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stopped_run_resumes_by_the_command_that_began_it(release, name, tmp_path, capsys):
    """The command names a preset, whose defaults may have changed since. The run keeps its own."""
    run = copy_of(f"stopped/{name}", tmp_path)
    assert f"loss at {STOPPED_AT}" in losses(run) and f"loss at {STOPPED_AT + 1}" not in losses(run)
    said = command(f"{STOPPED_RUNS[name]} --out {run}") + capsys.readouterr().err
    assert f"step {STOPPED_AT} of" in " ".join(said.split())  # starting again would give these losses too
    assert strays_from_curve(run, release, f"{name}, resumed") == {}
    assert eventcap.inspect(run)["kind"] == "model"


@oldest_release_only
def test_a_stopped_run_resumes_by_its_own_config(release, tmp_path):
    run = copy_of("stopped/finetune", tmp_path)
    command(f"finetune --config {run / 'config.yaml'} --stop-after-minutes 60 --out {run}")
    assert strays_from_curve(run, release, "finetune, resumed") == {}


def test_a_finished_sweep_sums_up_alike_without_running_a_trial(tmp_path):
    sweep = copy_of("sweep", tmp_path)
    (sweep / "results.csv").unlink()
    shutil.rmtree(sweep / "model")
    command(f"{SWEEP} {SWEPT_VALUES} --out {sweep}")
    assert_holds(results_in(sweep), results_in("sweep"))
    assert_holds(read_json(sweep / "scores.json"), read_json("sweep/scores.json"))
    assert eventcap.inspect(sweep) == eventcap.inspect("sweep")
    assert [log.stat().st_size for log in sweep.glob("trials/*/log.txt")] == [0, 0]


@pytest.mark.slow
@oldest_release_only
def test_a_finished_sweep_takes_another_value_and_more_steps(tmp_path):
    sweep = copy_of("sweep", tmp_path)
    before = {trial: losses(trial) for trial in sweep.glob("trials/*")}
    longer = SWEEP.replace("--steps 2", "--set pretrain.steps=2 finetune.steps=3")
    command(f"{longer} {SWEPT_VALUES} 1/2 --out {sweep}")
    assert [row["state"] for row in results_in(sweep)] == ["finished"] * 3
    for trial, earlier in before.items():
        assert earlier.items() < losses(trial).items()


@pytest.mark.parametrize("address", ["models:/released/1", "models:/released@champion"])
def test_a_registered_model_predicts_by_its_address(address, tmp_path):
    command(f"predict {address} shards/val --given-events --out {tmp_path / 'predictions.json'}")
    assert_holds(events_in(tmp_path / "predictions.json"), events_in("outputs/joint.json"))


def test_a_registered_model_is_recognised_when_it_is_registered_again():
    assert eventcap.register("models/joint", "released") == "models:/released/1"


def test_mlflow_loads_a_registered_model_into_a_program_that_has_imported_eventcap(monkeypatch):
    """The version's own script then imports from today's eventcap, not from the copy that it carries."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts that copy on it
    served, features = mlflow.pyfunc.load_model("models:/released/1"), features_in("features.h5")
    stored = events_in("outputs/joint.json")
    request = [
        {"features": features[name].tolist(), "duration": video["duration"], "spans": video["timestamps"]}
        for name, video in read_json("val.json").items()
    ]
    found = [[event["sentence"] for event in answer["events"]] for answer in served.predict(request)]
    assert found == [[event["sentence"] for event in events] for events in stored.values()]
