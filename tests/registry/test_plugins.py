"""A model from an installed package: the example, installed from a copy into a folder of its own."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import mlflow
import numpy as np
import pytest
import torch
from helpers import ROOT, entry, make_shards, run, tiny

import eventcap
from eventcap import EventcapError, Prediction


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples/frame_tagger", folder / "source")
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"
    run(sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source)
    return folder / "site"


@pytest.fixture
def example(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    yield importlib.import_module("frame_tagger")
    sys.modules.pop("frame_tagger", None)


@pytest.fixture
def trained(example, site, toy):
    """The run folder, in which the first test to ask trains the model."""
    if not (out := site.with_name("run")).exists():
        example.main(toy / "train.json", toy / "train", out, 100)
    return out


def with_config(run_folder, copy, **changes):
    file = shutil.copytree(run_folder / "model", copy) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return copy


def add_package(folder, name, line):
    (metadata := folder / f"{name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[eventcap.models]\n{line}\n")


def test_the_example_learns_and_the_commands_take_it(example, site, trained, toy, tmp_path):
    assert Path(example.__file__).parent == site
    eventcap.predict(trained, toy / "train", out=tmp_path / "found.json")
    assert (
        eventcap.evaluate(tmp_path / "found.json", references=toy / "train.json", meteor=False).scores["f1"]
        > 50
    )
    videos = json.loads((toy / "train.json").read_text())
    given = eventcap.predict(trained, toy / "train", given_events=True)
    right = [
        e.sentence == s
        for name in videos
        for e, s in zip(given[name], videos[name]["sentences"], strict=True)
    ]
    assert np.mean(right) > 0.8
    described = eventcap.inspect(trained)
    assert (described["method"], described["settings"]["feature_width"]) == ("frame-tagger", 32)

    np.save(tmp_path / "video.npy", np.random.default_rng(0).standard_normal((20, 32)))
    [event] = eventcap.caption(
        trained, [tmp_path / "video.npy"], out=tmp_path / "out", clip=True, duration=20
    )["video"]
    assert event.sentence in described["settings"]["sentences"]

    other = make_shards(tmp_path, {"a": entry()}, {"a": np.full((10, 32), 500.0)}, feature_space="toy")
    with pytest.raises(EventcapError, match="unfamiliar-features"):
        eventcap.predict(trained, other)


def test_a_version_is_served_where_the_package_is_not_installed(trained, site, toy, monkeypatch):
    address, expected = eventcap.register(trained, "plugin"), eventcap.predict(trained, toy / "val")
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each != str(site)])
    del sys.modules["frame_tagger"]
    with pytest.raises(EventcapError, match=r"method 'frame-tagger', which neither .* Install the package"):
        eventcap.predict(address, toy / "val")

    with h5py.File(toy / "features.h5") as file:
        request = [{"features": file[name][:], "duration": len(file[name])} for name in expected]
    answers = mlflow.pyfunc.load_model(address).predict(request)
    served = [[(*e["timestamp"], e["sentence"]) for e in answer["events"]] for answer in answers]
    assert served == [[(e.start, e.end, e.sentence) for e in each] for each in expected.values()]
    assert any(served) and site not in Path(sys.modules["frame_tagger"].__file__).parents


def test_a_model_folder_cannot_name_code(trained, tmp_path, monkeypatch):
    (tmp_path / "unasked.py").write_text("class Model: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for number, name in enumerate(["unasked", "unasked:Model", "frame_tagger:FrameTagger"]):
        with pytest.raises(EventcapError, match="neither eventcap nor an installed package"):
            eventcap.inspect(with_config(trained, tmp_path / str(number), method=name))
    assert "unasked" not in sys.modules
    with pytest.raises(EventcapError, match=r"Cannot build .* install the version"):
        eventcap.inspect(with_config(trained, tmp_path / "older", settings={"width": 3}))


def test_a_damaged_size_is_refused_before_it_is_allocated(trained, tmp_path):
    settings = eventcap.inspect(trained)["settings"] | {"feature_width": 10**12}
    with pytest.raises(EventcapError, match="far larger than its stored weights"):
        eventcap.inspect(with_config(trained, tmp_path / "damaged", settings=settings))


def test_a_network_may_make_tensors_that_it_does_not_store(example, trained, monkeypatch):
    def with_mask(self, build=example.FrameTagger.__init__, **settings):
        build(self, **settings)
        self.register_buffer("mask", torch.ones(2048, 2048), persistent=False)

    monkeypatch.setattr(example.FrameTagger, "__init__", with_mask)
    assert eventcap.inspect(trained)["method"] == "frame-tagger"


def test_a_package_shadows_neither_eventcap_nor_another(example, trained, toy, tmp_path, monkeypatch):
    add_package(tmp_path, "usurper", "uedvc = missing:Model\nframe-tagger = missing:Model")
    monkeypatch.syspath_prepend(tmp_path)
    built_in = eventcap.run_finetuning(tiny(toy / "train", 1), tmp_path / "run")
    assert "networks" in eventcap.inspect(built_in)
    with pytest.raises(EventcapError, match="frame-tagger, usurper all add"):
        eventcap.inspect(trained)
    monkeypatch.setattr(example.FrameTagger, "method", "uedvc")
    with pytest.raises(EventcapError, match="cannot be uedvc"):
        example.main(toy / "train.json", toy / "train", tmp_path / "other", 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"feature_width": 32}, "Cannot build"),
        ({"feature_width": 32, "sentences": []}, "other weights"),
        ({"feature_width": 32, "sentences": {"a"}}, "settings.sentences"),
    ],
)
def test_a_network_that_would_not_load_is_refused_before_training(example, toy, tmp_path, settings, cause):
    network = example.FrameTagger(32, ["a"])
    network.settings = settings
    with pytest.raises(EventcapError, match=cause):
        eventcap.run_task(network, tiny(toy / "train"), tmp_path / "run", losses={"labels": 1})
    assert not (tmp_path / "run").exists()


def test_a_network_s_answers_are_checked(example, trained, toy, monkeypatch):
    def predict(*events, **options):
        monkeypatch.setattr(example.FrameTagger, "predict", lambda *_: events)
        return eventcap.predict(trained, toy / "val", **options)["val_0000"]

    late, early = Prediction(torch.tensor(3.0), 4, "b"), Prediction(0, 2, "a")
    assert predict(late, early) == [early, Prediction(3, 4, "b")]
    for fault in ({"end": -1}, {"start": float("nan")}, {"sentence": 7}):
        with pytest.raises(EventcapError, match="An event needs"):
            predict(replace(early, **fault))
    with pytest.raises(EventcapError, match="2 events for 1 span"):
        predict(late, early, clip=True)
