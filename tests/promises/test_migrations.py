"""An older file's missing settings are filled in, and a newer or damaged file is refused by name."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
import yaml
from released import RELEASES, read_json

import eventcap
from eventcap import EventcapError
from eventcap.core.distributed.journal import Journal
from eventcap.core.migrations import current_version, migrated
from eventcap.core.store.client import read_note
from eventcap.datasets.shards.write import written_shards
from eventcap.models.folder import load_model
from eventcap.training.checkpoints import Checkpoints
from eventcap.training.run_folder import stored_run

pytestmark = pytest.mark.usefixtures("released_folder")

# For each format: a file, what reads it, and a value that damages it.
FILES = {
    "shards": ("shards/val/manifest.json", lambda: eventcap.inspect("shards/val"), {"shards": 1}),
    "config": ("configs/paper.yaml", lambda: eventcap.load_config(file="configs/paper.yaml"), {"model": 1}),
    "run": (
        "stopped/pretrain/run.json",
        lambda: stored_run(Path("stopped/pretrain")),
        {"identity": {"stage": "pretrain", "model": []}},
    ),
    "checkpoint": (
        "stopped/pretrain/checkpoints/step-00000002/state.json",
        lambda: Checkpoints(Path("stopped/pretrain/checkpoints"), keep=1).load_optimizer(2),
        {"state": None},
    ),
    "model": ("models/joint/config.json", lambda: load_model("models/joint"), {"networks": {"joint": {}}}),
    "captions": (
        "outputs/captions/.report.json",
        lambda: eventcap.caption("models/joint", "videos", out="outputs/captions"),
        {"videos": {"a": 1}},
    ),
    "mlflow note": (
        "stopped/pretrain/mlflow.json",
        lambda: read_note(Path("stopped/pretrain")),
        {"format_version": ""},
    ),
    "parts": ("parts/shards/.parts/plan.json", lambda: eventcap.inspect("parts/shards"), {"parts": None}),
}


@pytest.fixture
def edit():
    """Changes the values in a stored file until the test ends."""
    originals = {}

    def edit(name, changes):
        if not (file := Path(name)).exists():
            pytest.skip("this release did not have the format")
        originals[file] = file.read_bytes()
        file.write_text(json.dumps(yaml.safe_load(originals[file]) | changes))

    yield edit
    for file, content in originals.items():
        file.write_bytes(content)


@pytest.mark.parametrize("kind", FILES)
def test_a_newer_file_is_refused(edit, kind):
    (name, read, _), newer = FILES[kind], current_version(kind) + 1
    edit(name, {"format_version": newer, "novelty": True})
    with pytest.raises(EventcapError, match=f"{name} has format version {newer}.*Upgrade"):
        read()


@pytest.mark.parametrize("kind", FILES)
def test_a_damaged_file_is_named(edit, kind):
    name, read, damage = FILES[kind]
    edit(name, damage)
    with pytest.raises(EventcapError, match=name):
        read()


@pytest.mark.parametrize("kind", FILES)
def test_no_step_fails_with_another_error_whatever_value_is_damaged(kind):
    if not (file := Path(FILES[kind][0])).exists():
        pytest.skip("this release did not have the format")

    def damaged(content):
        for name, value in content.items():
            yield {key: each for key, each in content.items() if key != name}
            inner = damaged(value) if isinstance(value, dict) else ()
            yield from (content | {name: other} for other in (None, 1, "a", [1], {}, *inner))

    for content in damaged(yaml.safe_load(file.read_bytes())):
        try:
            assert migrated(kind, content, file)["format_version"] == current_version(kind)
        except EventcapError as error:
            assert str(file) in str(error)


def test_a_newer_record_of_unfinished_shards_is_refused(tmp_path):
    with Journal(tmp_path) as journal:
        journal.append({"format_version": current_version("shard record") + 1})
    with pytest.raises(EventcapError, match="Upgrade"):
        list(written_shards(tmp_path))


@pytest.mark.parametrize("path", ["shards/val/manifest.json", "models/joint/config.json"])
def test_inspect_shows_the_version_that_is_stored(path):
    assert eventcap.inspect(Path(path).parent)["format_version"] == read_json(path)["format_version"] < 3


def test_a_feature_file_takes_the_new_version_only_when_it_is_added_to(tmp_path):
    def header():
        with h5py.File(out) as file:
            return json.loads(file.attrs["eventcap"])

    out = shutil.copy("features.h5", tmp_path)
    before = header()
    eventcap.prepare("val.json", features=out, out=tmp_path / "shards")
    assert header()["format_version"] == 1
    video = shutil.copy("videos/val_0003.mp4", tmp_path / "another.mp4")
    eventcap.extract(video, out=out, backbone="builtin", frame_rate=1)
    assert header() == before | {"format_version": 2}


def test_a_hand_written_config_follows_todays_preset(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("format_version: 1\npreset: small\nmodel: {dropout: 0.3}")
    expected = eventcap.load_config(train="shards", preset="small", settings={"model.dropout": 0.3})
    assert eventcap.load_config(train="shards", file=file) == expected


@pytest.mark.parametrize(("design", "windows"), [("default", True), ("paper", False)])
def test_a_runs_config_keeps_its_choice_of_windows(design, windows):
    assert eventcap.load_config(file=f"configs/{design}.yaml").weakly.predict_on_windows == windows


@pytest.mark.parametrize(("preset", "windows"), [("tiny", True), ("paper", False)])
@pytest.mark.parametrize("name", ["joint", "ecsl"])
def test_a_model_keeps_its_choice_of_windows(release, edit, name, preset, windows):
    edit(f"models/{name}/config.json", {"preset": preset})
    has_the_setting = name == "joint" and release != RELEASES[0]
    assert load_model(f"models/{name}").trained_on_windows == (windows or has_the_setting)
