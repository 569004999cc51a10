"""eventcap replaces only what it wrote itself, never an input, and checks --out before the work."""

import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import h5py
import pytest
from helpers import entry, make_shards, random_features, tiny, write_hdf5, write_json
from video_cases import ramp, write_video

import eventcap
from eventcap import EventcapError
from eventcap.core.outputs import check_file, check_folder, new_folder, publish, publish_or_keep
from eventcap.core.store.contents import replaceable_files
from eventcap.datasets.features.read import FeatureReader
from eventcap.launch import recipe
from eventcap.launch.demo.videos import render_videos

REFUSED = "which it did not write"


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    return eventcap.run_finetuning(tiny(toy / "train", 2), tmp_path_factory.mktemp("trained") / "run").parent


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", symlinks=True)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_model_outlives_its_checkpoints(toy, run, seed):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(EventcapError, match="trained model, but no checkpoint"):
        eventcap.run_finetuning(tiny(toy / "train", 1, seed=seed), run)
    assert contents(run) == before


def test_overwrite_replaces_another_run_and_resumes_the_same_one(toy, run, capsys):
    mine = [write_json(run / name, "mine") for name in ("notes.txt", "model/README.md", "checkpoints/a.txt")]
    for steps in (1, 2):
        eventcap.run_finetuning(tiny(toy / "train", steps, seed=1), run, overwrite=True)
    assert capsys.readouterr().err.count("Resuming") == 1
    assert json.loads((run / "run.json").read_text())["identity"]["seed"] == 1
    assert [file.read_text() for file in mine] == ['"mine"'] * 3
    assert eventcap.inspect(run)["kind"] == "model"


def test_overwrite_reaches_the_stages_of_train_and_spares_a_users_files_there(toy, tmp_path):
    mine = [write_json(tmp_path / name, "mine") for name in ("pretrain/task.py", "finetune/model/README.md")]
    eventcap.run_recipe(tiny(toy / "train", 1), tmp_path, overwrite=True)
    shutil.rmtree(tmp_path / "pretrain/checkpoints")
    eventcap.run_recipe(tiny(toy / "train", 1), tmp_path, overwrite=True)
    assert (tmp_path / "pretrain/checkpoints/last").exists()
    assert [file.read_text() for file in mine] == ['"mine"'] * 2


def test_the_checkpoints_of_a_run_inside_it_do_not_make_a_run_resumable(toy, trained, run):
    shutil.copytree(trained, run / "another", symlinks=True)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(EventcapError, match="trained model, but no checkpoint"):
        eventcap.run_finetuning(tiny(toy / "train", 1), run)


def test_a_model_folder_with_only_a_users_file_left_gets_its_model_back(toy, run):
    shutil.rmtree(run / "model")
    write_json(run / "model/README.md", "mine")
    assert eventcap.inspect(eventcap.run_finetuning(tiny(toy / "train", 2), run))["kind"] == "model"


@pytest.mark.parametrize("overwrite", [False, True])
def test_training_never_replaces_the_users_config(toy, tmp_path, overwrite):
    (file := tmp_path / "config.yaml").write_text("preset: tiny  # mine\npretrain.steps: 1")
    with pytest.raises(EventcapError, match="Rename that file"):
        config = eventcap.load_config(file=file, train=toy / "train")
        eventcap.run_pretraining(config, tmp_path, overwrite=overwrite)
    assert "# mine" in file.read_text()


def test_train_spares_predictions_that_arrive_while_it_runs(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "merge_models", lambda *_: write_json(tmp_path / "predictions.json", "mine"))
    with pytest.raises(EventcapError, match=REFUSED):
        eventcap.run_recipe(tiny(toy / "train", 1, val=toy / "val", finetune__task="detection"), tmp_path)
    assert (tmp_path / "predictions.json").read_text() == '"mine"'


def test_a_users_weights_are_no_part_of_what_replaces_a_format_1_model(tmp_path):
    ours = ["config.json", "joint.concepts.safetensors", "joint.safetensors", "joint.vocabulary.json"]
    for name in (*ours, "best.safetensors", "joint.old.safetensors"):
        write_json(tmp_path / name, {"format_version": 1})
    assert [file.name for file in replaceable_files(tmp_path)] == ours


@pytest.mark.parametrize(
    "names",
    [["run.json", "model/mine.py"], ["predictions.json"], ["scores.json"], ["mlflow.json"], ["pretrain/a"]],
)
def test_training_leaves_a_users_files_alone(toy, tmp_path, names):
    for name in names:
        write_json(tmp_path / name, {"mine": True})
    before = contents(tmp_path)
    with pytest.raises(EventcapError, match=REFUSED):
        eventcap.run_recipe(tiny(toy / "train", 1, val=toy / "val"), tmp_path)
    assert contents(tmp_path) == before


def test_resuming_keeps_a_users_files_in_the_model_folder(toy, run):
    mine = [write_json(run / "model" / name, "mine") for name in ("README.md", "best.safetensors", "a/b")]
    before = (run / "model/joint.safetensors").read_bytes()
    eventcap.run_finetuning(tiny(toy / "train", 3), run)
    assert (run / "model/joint.safetensors").read_bytes() != before
    assert [file.read_text() for file in mine] == ['"mine"'] * 3


def test_training_never_deletes_its_own_data(toy, tmp_path):
    shards = shutil.copytree(toy / "train", tmp_path / "model")
    with pytest.raises(EventcapError, match="which this command reads"):
        eventcap.run_finetuning(tiny(shards, 1), tmp_path, overwrite=True)


def test_predict_replaces_only_predictions(toy, run, tmp_path):
    shards = shutil.copytree(toy / "val", tmp_path / "val")
    os.link(run / "model/joint.safetensors", tmp_path / "alias")
    theirs = write_json(
        tmp_path / "theirs.json", {"version": "VERSION 1.0", "results": {}, "external_data": {}}
    )
    before = contents(tmp_path)
    for out in (shards / "manifest.json", run / "model/config.json", tmp_path / "alias"):
        with pytest.raises(EventcapError, match="which this command reads"):
            eventcap.predict(run, shards, out=out, overwrite=True)
    for out in (toy / "features.h5", toy / "val.json", theirs):
        with pytest.raises(EventcapError, match=REFUSED):
            eventcap.predict(run, shards, out=out)
    assert contents(tmp_path) == before
    eventcap.predict(run, shards, out=theirs, overwrite=True)
    assert (
        eventcap.predict(run, shards, out=theirs).keys() == json.loads(theirs.read_text())["results"].keys()
    )


def test_align_replaces_only_alignments(toy, tmp_path):
    settings = {"weakly.steps": 1, "weakly.fewest_captions": 1}
    config = eventcap.load_config(train=toy / "val", preset="tiny", settings=settings)
    model = eventcap.run_weakly(config, tmp_path / "run")
    with pytest.raises(EventcapError, match=REFUSED):
        eventcap.align(model, toy / "val", out=toy / "val.json")
    first, second = (eventcap.align(model, toy / "val", out=tmp_path / "aligned.json") for _ in range(2))
    assert first == second
    edited = edit(tmp_path / "aligned.json", '"sentences": [\n   "')
    with pytest.raises(EventcapError, match="has been edited"):
        eventcap.align(model, toy / "val", out=tmp_path / "aligned.json")
    assert (tmp_path / "aligned.json").read_text() == edited


def edit(file, after):
    """Add a word, and keep the file's layout."""
    text = file.read_text()
    assert after in text
    file.write_text(edited := text.replace(after, f"{after}Corrected ", 1))
    return edited


def test_an_edited_prediction_is_never_lost(toy, trained, tmp_path):
    predict = partial(eventcap.predict, trained, toy / "val", clip=True, beam_size=1)
    predict(out=(out := tmp_path / "out.json"))
    original, edited = out.read_text(), edit(out, '"sentence": "')
    with pytest.raises(EventcapError, match="has been edited"):
        predict(out=out)
    assert out.read_text() == edited

    predict(out=(copy := shutil.copy(out, tmp_path / "copy.json")))  # it has no checksum, like a release's
    assert (copy.read_text(), (tmp_path / "copy.json.bak").read_text()) == (original, edited)

    predict(out=out, overwrite=True)
    assert out.read_text() == original
    out.write_text(edited)  # what was overwritten once has not become ours
    with pytest.raises(EventcapError, match="has been edited"):
        predict(out=out)


def test_only_a_file_that_changes_and_has_no_checksum_is_backed_up(tmp_path):
    for name, text in {"same": "new", "other": "old", "other.bak": "older"}.items():
        (tmp_path / name).write_text(text)
    for content in (b"new", b"newer"):
        for name in ("same", "other"):
            publish(tmp_path / name, content, Path.exists)
    found = {file.name: file.read_text() for file in tmp_path.glob("[!.]*")}
    assert found == {"same": "newer", "other": "newer", "other.bak": "older", "other.bak1": "old"}


def test_a_kill_between_the_checksum_and_its_file_is_no_edit(tmp_path, monkeypatch):
    file, replace = tmp_path / ("猫" * 80), Path.replace
    publish_or_keep(file, b"first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda self, to: 1 / 0 if to == file else replace(self, to))
        publish_or_keep(file, b"second")
    publish_or_keep(file, b"third")
    assert file.read_text() == "third"


def test_the_demo_keeps_edited_annotations(tmp_path):
    render_videos(tmp_path, {"train": 1, "val": 1})
    edited = edit(tmp_path / "train.json", '"sentences": ["')
    render_videos(tmp_path, {"train": 1, "val": 2})
    assert (tmp_path / "train.json").read_text() == edited
    assert len(json.loads((tmp_path / "val.json").read_text())) == 2


def test_a_link_stays_a_link_and_a_pipe_a_pipe(toy, trained, tmp_path):
    (tmp_path / "link").symlink_to("elsewhere/target.json")
    eventcap.predict(trained, toy / "val", out=tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert "results" in json.loads((tmp_path / "elsewhere/target.json").read_text())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(EventcapError, match="pipe or a device"):
        eventcap.predict(trained, toy / "val", out=tmp_path / "pipe", overwrite=True)
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("name", ["file/out", "x" * 300])
def test_an_unusable_out_is_found_before_the_work(toy, trained, tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    monkeypatch.setattr("eventcap.inference.predictor.Predictor.predict", None)
    monkeypatch.setattr(FeatureReader, "read", None)
    for command in (
        lambda out: eventcap.predict(trained, toy / "val", out=out),
        lambda out: eventcap.caption(trained, toy / "features.h5", duration=9, out=out),
        lambda out: eventcap.prepare(toy / "val.json", features=toy / "features.h5", out=out),
        lambda out: eventcap.run_finetuning(tiny(toy / "train"), out),
    ):
        with pytest.raises(EventcapError, match="Cannot write"):
            command(tmp_path / name)


def caption(model, folder, *video_ids, **options):
    features = write_hdf5(folder / "features.h5", random_features(video_ids, width=32))
    return eventcap.caption(model, features, duration=10, clip=True, out=folder / "out", **options)


def test_a_second_batch_of_captions_joins_the_first(trained, tmp_path):
    for batch in (["first"], ["second"], ["first"]):
        assert list(caption(trained, tmp_path, *batch)) == batch
    assert list(json.loads((tmp_path / "out/captions.json").read_text())["results"]) == ["first", "second"]
    assert "second" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("name", ["report.html", "captions.json"])
def test_caption_leaves_edited_files_alone(trained, tmp_path, name):
    caption(trained, tmp_path, "a")
    (tmp_path / "out" / name).write_text("mine")
    before = contents(tmp_path / "out")
    with pytest.raises(EventcapError, match=f"{name}, {REFUSED}"):
        caption(trained, tmp_path, "a")
    assert contents(tmp_path / "out") == before
    caption(trained, tmp_path, "a", overwrite=True)
    assert (tmp_path / "out" / name).read_text() != "mine"


def test_caption_never_replaces_its_references(trained, tmp_path):
    references = write_json(tmp_path / "out/captions.json", {"a": entry()})
    with pytest.raises(EventcapError, match="which this command reads"):
        caption(trained, tmp_path, "a", references=references, overwrite=True)


def test_a_video_id_may_be_longer_than_a_files_name(trained, tmp_path):
    video_ids = ["x" * 237, "猫" * 100 + "a", "猫" * 100 + "b"]
    assert sorted(caption(trained, tmp_path, *video_ids)) == video_ids
    assert (tmp_path / "out" / f"{video_ids[0]}.vtt").exists()
    assert len(list((tmp_path / "out").glob("*.srt"))) == 3


def test_extract_replaces_another_tools_features_only_when_told(tmp_path):
    video = write_video(tmp_path / "a.mp4", ramp())
    theirs = write_hdf5(tmp_path / "theirs.h5", random_features(["b"]))
    with pytest.raises(EventcapError, match="which this command reads"):
        eventcap.extract(video, out=video, backbone="builtin", overwrite=True)
    with pytest.raises(EventcapError, match=REFUSED):
        eventcap.extract(video, out=theirs, backbone="builtin")
    with h5py.File(eventcap.extract(video, out=theirs, backbone="builtin", overwrite=True)) as file:
        assert list(file) == ["a"]


@pytest.mark.parametrize("current_folder", [False, True])
def test_prepare_keeps_a_file_that_arrives_while_it_runs(tmp_path, monkeypatch, current_folder):
    out, read = make_shards(tmp_path, dict.fromkeys("ab", entry()), videos_per_shard=1), FeatureReader.read
    monkeypatch.chdir(out if current_folder else tmp_path)
    monkeypatch.setattr(FeatureReader, "read", lambda *given: write_json(out / "notes", 1) and read(*given))
    make_shards(tmp_path, {"c": entry()})
    ours = ["index.jsonl", "manifest.json"]
    assert sorted(os.listdir(out)) == [*ours, "notes", "shard-000000.tar", "summary.json", "table.bin"]  # noqa: PTH208
    assert eventcap.inspect("." if current_folder else out, verify=True)["videos"] == 1


def test_prepare_writes_onto_a_mount_point(tmp_path):
    (out := tmp_path / "shards").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", out], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    try:
        (out / "lost+found").mkdir()
        for video_ids in ("a", "bc"):
            make_shards(tmp_path, dict.fromkeys(video_ids, entry()))
            assert eventcap.inspect(out, verify=True)["videos"] == len(video_ids)
    finally:
        subprocess.run(["umount", out], check=True)


def test_a_users_file_survives_a_kill_between_two_renames(tmp_path):
    for name in ("ours", "mine"):
        write_json(tmp_path / ".model.0123abcd.replaced" / name, name)
    with new_folder(tmp_path / "model", lambda folder: [folder / "ours"]) as staging:
        (staging / "new").touch()
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["mine", "model", "new"]


def test_a_url_is_no_place_for_results(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "http://me:HUSH@127.0.0.1:1/out?sig=HUSH"
    for write in (
        lambda: check_file(Path(url), Path.exists),
        lambda: check_folder(Path(url)),
        lambda: eventcap.run_pretraining(tiny(toy / "train", 1), url),
    ):
        with pytest.raises(EventcapError, match="--out takes paths on this machine") as refusal:
            write()
        assert "HUSH" not in str(refusal.value) and not Path("http:").exists()
