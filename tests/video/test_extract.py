import json
import shutil
import signal
import sys
from functools import partial

import h5py
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from filelock import FileLock
from helpers import random_features, run, write_hdf5
from video_cases import ramp, save_backbone, write_video

import eventcap
from eventcap import EventcapError
from eventcap.video.backbone import Extractor
from eventcap.video.io import SampledVideo


def extract(videos, out, backbone="builtin", **options):
    """The header, and the features by id."""
    with h5py.File(eventcap.extract(videos, out=out, backbone=backbone, **options)) as file:
        names = []
        file.visit(names.append)
        videos = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
        return json.loads(file.attrs["eventcap"]), videos


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate("abc"):
        write_video(tmp_path / "videos" / f"{name}.mp4", ramp(10 + 5 * number))
    return tmp_path / "videos"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files whose features get computed."""
    names, original = [], Extractor.from_file
    monkeypatch.setattr(
        Extractor,
        "from_file",
        lambda self, path, *more: names.append(path.name) or original(self, path, *more),
    )
    return names


def test_the_file_records_how_it_was_made(folder, tmp_path):
    header, videos = extract(folder, tmp_path / "f.h5", frame_rate=4)
    assert {name: len(rows) for name, rows in videos.items()} == {"a": 4, "b": 6, "c": 8}
    assert header["format_version"] == 1 and header["feature_space"].startswith("builtin-")
    assert (header["extraction"]["backbone"], header["extraction"]["frame_rate"]) == ("builtin", 4)
    with h5py.File(tmp_path / "f.h5") as file:
        assert [file[name].attrs["duration"] for name in "abc"] == pytest.approx([1, 1.5, 2])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.h5", "videos"]


def test_ids_are_the_paths_inside_the_folder(tmp_path):
    ids = ["my_clip-1.v2", "a.b", "a.c", "-x", "dir/y", "猫"]
    for name in [*ids, "._stub", ".hidden/z"]:
        write_video(tmp_path / "videos" / f"{name}.MP4", ramp(5))
    (tmp_path / "videos/notes.txt").write_text("not a video")
    assert extract(tmp_path / "videos", tmp_path / "f.h5")[1].keys() == set(ids)


def test_unreadable_files_are_listed_and_tried_again(folder, tmp_path, capsys):
    (folder / "b.mp4").write_bytes(b"not a video")
    (folder / "gone.mp4").symlink_to("nowhere")
    assert extract(folder, tmp_path / "f.h5")[1].keys() == {"a", "c"}
    assert "2 of 4 videos are unreadable, and left out: b, gone" in capsys.readouterr().err
    write_video(folder / "b.mp4", ramp())
    assert extract(folder, tmp_path / "f.h5")[1].keys() == {"a", "b", "c"}


def test_only_new_and_changed_videos_are_extracted(folder, tmp_path, decoded):
    _, before = extract(folder, tmp_path / "f.h5")
    moved = shutil.move(folder, tmp_path / "moved")
    write_video(moved / "b.mp4", ramp(20))
    write_video(moved / "d.mp4", ramp())
    (moved / "c.mp4").unlink()
    _, after = extract(moved, tmp_path / "f.h5")
    assert decoded == ["a.mp4", "b.mp4", "c.mp4", "b.mp4", "d.mp4"]
    assert (len(before["b"]), len(after["b"])) == (3, 4) and np.array_equal(before["c"], after["c"])


KILLED = """
import os, signal, sys, eventcap
from eventcap.datasets.features import in_place, write

# Die just after the given call of the given function.
owner, name, calls = eval(sys.argv[3]), sys.argv[4], iter(range(int(sys.argv[5]) - 1, -1, -1))
def call_and_die(*arguments, function=getattr(owner, name)):
    function(*arguments)
    next(calls) or os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, call_and_die)
eventcap.extract(sys.argv[1], out=sys.argv[2], backbone="builtin")
"""


@pytest.mark.parametrize(
    ("moment", "lost"),
    [("write.FeatureFile add 1", ["c.mp4"]), ("write _store 1", []), ("in_place _write_log 2", [])],
    ids=["between videos", "in the join", "before the old pages change"],
)
def test_a_kill_loses_at_most_the_video_in_hand(folder, tmp_path, decoded, moment, lost):
    _, whole = extract(folder, tmp_path / "whole.h5")
    out = eventcap.extract(folder / "a.mp4", out=tmp_path / "f.h5", backbone="builtin")
    before = out.read_bytes()
    killed = run(sys.executable, "-c", KILLED, folder, out, *moment.split(), check=False)
    assert killed.returncode == -signal.SIGKILL and out.read_bytes().startswith(before)

    decoded.clear()
    _, resumed = extract(folder, out)
    assert decoded == lost and all(np.array_equal(resumed[name], whole[name]) for name in "abc")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.h5", "videos", "whole.h5"]


def test_the_videos_that_a_killed_job_of_the_first_release_left_are_kept(folder, tmp_path, decoded):
    extract(folder / "a.mp4", tmp_path / "f.h5.parts" / f"{'0' * 32}.h5")
    assert extract(folder, tmp_path / "f.h5")[1].keys() == set("abc")
    assert decoded == ["a.mp4", "b.mp4", "c.mp4"] and not (tmp_path / "f.h5.parts").exists()


def test_adding_a_video_writes_little_and_disturbs_no_reader(folder, tmp_path):
    out = eventcap.extract(folder / "a.mp4", out=tmp_path / "f.h5", backbone="builtin")
    with h5py.File(out, "a") as file:
        file["large"] = np.ones((2000, 1000), np.float16)
    written = psutil.Process().io_counters().write_chars
    assert extract(folder / "b.mp4", out)[1]["large"].sum(dtype=float) == 2_000_000
    assert psutil.Process().io_counters().write_chars - written < 200_000
    with h5py.File(out) as reader:
        assert extract(folder, out)[1].keys() == {*"abc", "large"}
        assert list(reader) == ["a", "b", "large"]


def test_three_parts_one_of_them_interrupted_hold_what_one_process_gives(folder, tmp_path, monkeypatch):
    for name in "def":
        write_video(folder / f"{name}.mp4", ramp(ord(name) - 90))
    _, whole = extract(folder, tmp_path / "whole.h5")
    part = partial(eventcap.extract, folder, out=tmp_path / "f.h5", backbone="builtin")
    part(part="3/3")
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        once = iter([Extractor.from_file])
        patch.setattr(Extractor, "from_file", lambda *arguments: next(once)(*arguments))
        part(part="1/3")
    part(part="2/3")
    with pytest.raises(EventcapError, match="lacks part 1/3"):
        eventcap.prepare(features=tmp_path / "f.h5", out=tmp_path / "shards")
    with pytest.raises(EventcapError, match="differs in: --backbone or --frame-rate"):
        part(part="1/3", frame_rate=1)
    np.testing.assert_equal(extract(folder, tmp_path / "f.h5", part="1/3")[1], whole)


def test_a_list_names_videos_from_its_own_folder(folder, tmp_path):
    (tmp_path / "list.txt").write_text(f"videos/a.mp4\r\n\r\n{folder / 'c.mp4'}\r\n", "utf-8-sig")
    assert extract(tmp_path / "list.txt", tmp_path / "f.h5")[1].keys() == {"a", "c"}


def test_other_features_are_never_mixed_in_or_overwritten(folder, tmp_path):
    ours = eventcap.extract(folder, out=tmp_path / "ours.h5", backbone="builtin")
    theirs = write_hdf5(tmp_path / "theirs.h5", random_features("x"))
    for out, cause in (
        (ours, "at 2 frames a second"),
        (theirs, "which it did not write"),
        (folder / "a.mp4", "which this command reads"),
    ):
        before = out.read_bytes()
        with pytest.raises(EventcapError, match=cause):
            extract(folder, out, frame_rate=1)
        assert out.read_bytes() == before
    assert not list(tmp_path.rglob("*.parts"))


def test_a_second_job_is_kept_out(folder, tmp_path):
    with FileLock(tmp_path / "f.h5.parts/lock"), pytest.raises(EventcapError, match="Another job"):
        extract(folder, tmp_path / "f.h5")


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ("a.mkv", {}, "would share the id a"),
        ("a/x.mp4", {}, "both a video and the folder"),
        (None, {"frame_rate": 0}, "--frame-rate"),
        (None, {"frame_rate": float("nan")}, "--frame-rate"),
        (None, {"batch_size": 0}, "--batch-size"),
        (None, {"precision": "fp16"}, "--precision"),
        (None, {"backbone": "./nowhere"}, "not a folder"),
    ],
)
def test_a_mistake_leaves_nothing(folder, tmp_path, extra, options, cause):
    if extra:
        write_video(folder / extra, ramp(5))
    with pytest.raises(EventcapError, match=cause):
        extract(folder, tmp_path / "f.h5", **options)
    assert list(tmp_path.iterdir()) == [folder]


def test_with_nothing_readable_there_is_no_file(folder, tmp_path):
    for video in folder.iterdir():
        video.write_bytes(b"")
    with pytest.raises(EventcapError, match="None of the 3 videos"):
        extract(folder, tmp_path / "f.h5")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_features_are_the_models_own_at_any_batch_size(folder, tmp_path, kind):
    from transformers import AutoImageProcessor, AutoModel

    backbone = save_backbone(tmp_path / kind, kind)
    _, videos = extract(folder / "c.mp4", tmp_path / "f.h5", backbone, batch_size=3)
    pixels = AutoImageProcessor.from_pretrained(backbone, backend="pil")(
        list(SampledVideo(folder / "c.mp4", 2)), return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(backbone).get_image_features(**pixels).pooler_output
    assert videos["c"] == pytest.approx(expected.detach().numpy(), rel=2e-3, abs=1e-4)


def test_auto_is_bf16_only_for_a_large_backbone_on_fit_hardware(folder, tmp_path, monkeypatch, capsys):
    backbone, names = save_backbone(tmp_path / "backbone"), (tmp_path / f"{n}.h5" for n in range(9))

    def rows(has_bf16, **options):
        monkeypatch.setattr("eventcap.models.decoding.precision.has_fast_bf16", lambda _: has_bf16)
        return extract(folder / "a.mp4", next(names), backbone, **options)[1]["a"].tolist()

    exact, rounded = rows(True), rows(False, precision="bf16")
    assert "no bf16 instructions" in capsys.readouterr().err
    assert exact != rounded and np.allclose(exact, rounded, atol=0.1)
    monkeypatch.setattr("eventcap.video.pretrained._LARGE", 0)
    assert [rows(True), rows(False), rows(True, precision="float32")] == [rounded, exact, exact]


def test_parts_and_later_runs_in_another_precision_share_a_file(folder, tmp_path):
    add = partial(eventcap.extract, out=tmp_path / "f.h5", backbone=save_backbone(tmp_path / "backbone"))
    add(folder, part="1/2", precision="bf16")
    add(folder, part="2/2", precision="float32")
    with h5py.File(add(write_video(tmp_path / "d.mp4", ramp()), precision="bf16")) as file:
        assert list(file) == list("abcd")


def test_a_broken_video_does_not_stop_a_backbone_that_decodes_in_a_thread(folder, tmp_path):
    (folder / "b.mp4").write_bytes(b"not a video")
    assert extract(folder, tmp_path / "f.h5", save_backbone(tmp_path / "backbone"))[1].keys() == {"a", "c"}


def test_a_pooler_that_the_checkpoint_lacks_is_not_made_up(folder, tmp_path):
    backbone = save_backbone(tmp_path / "backbone", "classifier")
    first, second = (extract(folder, tmp_path / name, backbone)[1]["a"] for name in ("1.h5", "2.h5"))
    assert np.array_equal(first, second)


def test_the_name_follows_the_weights_and_the_preprocessing_but_not_the_place(folder, tmp_path):
    same, _, other = (
        save_backbone(tmp_path / name, seed=seed) for seed, name in zip((0, 0, 1), "xyz", strict=True)
    )
    brighter = shutil.copytree(same, tmp_path / "brighter")
    settings = brighter / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0, 0, 0]}))
    names = [
        extract(folder / "a.mp4", backbone / "f.h5", backbone)[0]["feature_space"]
        for backbone in (same, tmp_path / "y", other, brighter)
    ]
    assert names[0] == names[1] and len(set(names)) == 3


def pickled(backbone):
    torch.save(safetensors.torch.load_file(backbone / "model.safetensors"), backbone / "pytorch_model.bin")
    (backbone / "model.safetensors").unlink()


def with_own_code(backbone):
    (backbone / "own.py").write_text(f"open({str(backbone / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.UedvcModel"}
    (backbone / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))


def incomplete(backbone):
    weights = safetensors.torch.load((backbone / "model.safetensors").read_bytes())
    del weights["vision_model.post_layernorm.weight"]
    safetensors.torch.save_file(weights, backbone / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (pickled, "safetensors"),
        (with_own_code, "custom code"),
        (incomplete, "no weights for vision_model.post_layernorm"),
        (lambda backbone: save_backbone(backbone, "text"), "Cannot use"),
    ],
)
def test_an_unfit_backbone_is_refused(folder, tmp_path, spoil, cause):
    spoil(backbone := save_backbone(tmp_path / "backbone"))
    with pytest.raises(EventcapError, match=cause):
        extract(folder, tmp_path / "f.h5", backbone)
    assert not (backbone / "ran").exists() and not list(tmp_path.glob("f.h5*"))
