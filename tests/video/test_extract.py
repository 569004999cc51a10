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
from identity_cases import change_middle, padded
from servers import serve
from video_cases import ramp, save_backbone, write_video
from webdataset import TarWriter

import eventcap
from eventcap import EventcapError
from eventcap.core.refusals import accepting, is_accepted
from eventcap.datasets.features.write import stored_text
from eventcap.video.ahead import working_ahead
from eventcap.video.backbone import Extractor
from eventcap.video.builtin import BuiltinBackbone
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
    assert header["format_version"] == 2 and header["feature_space"].startswith("builtin-")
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
    with pytest.raises(EventcapError, match=r"2 unreadable videos are left out: b, gone.*unreadable-videos"):
        extract(folder, tmp_path / "f.h5")
    with h5py.File(tmp_path / "f.h5") as file:
        assert list(file) == ["a", "c"] and "Cannot read the video" in capsys.readouterr().err
    write_video(folder / "b.mp4", ramp())
    assert extract(folder, tmp_path / "f.h5", accept=["unreadable-videos"])[1].keys() == {"a", "b", "c"}


def test_of_several_parts_only_the_one_that_joins_fails_for_an_unreadable_video(folder, tmp_path, decoded):
    (folder / "a.mp4").write_bytes(b"not a video")
    part = partial(eventcap.extract, folder, out=tmp_path / "f.h5", backbone="builtin")
    part(part="1/2")
    with pytest.raises(EventcapError, match="1 unreadable video is left out: a"):
        part(part="2/2")
    with h5py.File(tmp_path / "f.h5") as file:
        assert list(file) == ["b", "c"] and decoded == ["a.mp4", "c.mp4", "b.mp4"]


def as_a_release_wrote_it(out):
    with h5py.File(out, "a") as file:
        for video in file.values():
            del video.attrs["source"]


@pytest.mark.parametrize("meanwhile", ["nothing", "day1 is deleted", "only a release knew day1"])
def test_a_video_never_replaces_another_of_its_name(tmp_path, meanwhile):
    first, second = (write_video(tmp_path / f"day{day}/clip.mp4", ramp(10 * day)) for day in (1, 2))
    extract(first, out := tmp_path / "f.h5")
    if "deleted" in meanwhile:
        shutil.rmtree(first.parent)
    if "release" in meanwhile:
        as_a_release_wrote_it(out)
    before = out.read_bytes()
    with pytest.raises(EventcapError, match=r"same name: clip.*--accept replaced-videos"):
        extract(second, out)
    assert out.read_bytes() == before
    assert len(extract(second, out, accept=["replaced-videos"])[1]["clip"]) == 4


@pytest.mark.parametrize("released", [False, True])
def test_a_video_is_read_once_and_again_only_if_its_middle_changes(tmp_path, decoded, monkeypatch, released):
    video, out = padded(write_video(tmp_path / "videos/a.mp4", ramp())), tmp_path / "f.h5"
    extract(video, out)
    if released:
        as_a_release_wrote_it(out)
    video = video.parent.rename(tmp_path / "moved") / video.name
    extract(video, out)
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", pytest.fail)
        extract(video, out)
    assert decoded == ["a.mp4"] and str(tmp_path).encode() not in out.read_bytes()
    change_middle(video)
    extract(video, out)
    assert decoded == ["a.mp4"] * 2


@pytest.mark.parametrize("replaced", ["a.mp4", "b.mp4"])
def test_a_video_that_is_replaced_between_parts_is_redone(folder, tmp_path, replaced):
    first, last = ("1/2", "2/2") if replaced == "a.mp4" else ("2/2", "1/2")
    eventcap.extract(folder, out=tmp_path / "f.h5", backbone="builtin", part=first)
    write_video(folder / replaced, ramp(23))
    np.testing.assert_equal(
        extract(folder, tmp_path / "f.h5", part=last), extract(folder, tmp_path / "new.h5")
    )


def test_a_tar_that_is_replaced_or_corrected_is_read_again(folder, tmp_path, decoded):
    def write_tar(name, key, video, caption):
        with (tmp_path / name).open("wb") as file, TarWriter(file) as writer:
            writer.write({"__key__": key, "mp4": (folder / video).read_bytes(), "txt": caption})
        return tmp_path / name

    tars, out = (
        [write_tar("0.tar", "x", "a.mp4", "old"), write_tar("1.tar", "y", "b.mp4", "old")],
        tmp_path / "f.h5",
    )
    eventcap.extract(tars, out=out, backbone="builtin", part="1/2")
    write_tar("0.tar", "x", "c.mp4", "old")
    assert len(extract(tars, out, part="2/2")[1]["x"]) == 4
    write_tar("1.tar", "y", "b.mp4", "new")
    extract(tars, out)
    assert [video.captions for video in stored_text(out)] == [("old",), ("new",)] and len(decoded) == 3
    with pytest.raises(EventcapError, match=r"same name: x \(from .*0\.tar"):
        extract(write_tar("2.tar", "x", "a.mp4", "another"), out)


def test_a_tars_url_is_stored_without_its_secrets(folder, tmp_path):
    with (tmp_path / "0.tar").open("wb") as file, TarWriter(file) as writer:
        writer.write({"__key__": "x", "mp4": (folder / "a.mp4").read_bytes()})
    with serve(tmp_path) as server:
        url = server.url.replace("//", "//me:secret@") + "/0.tar?sig=secret"
        for part in ("1/2", "2/2"):
            eventcap.extract(url, out=tmp_path / "out/f.h5", backbone="builtin", part=part)
            stored = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
            assert b"/0.tar" in stored and b"secret" not in stored


@pytest.mark.parametrize("part", [None, "1/2"])
def test_a_hub_backbone_keeps_the_revision_that_the_file_began_with(folder, tmp_path, monkeypatch, part):
    revisions = []

    class Hub(BuiltinBackbone):
        def __init__(self, source, batch_size, revision, precision):
            revisions.append(revision)
            self.source, self.preprocessing = source, {"model_type": "toy", "revision": revision or "first"}

    monkeypatch.setattr("eventcap.video.pretrained.PretrainedBackbone", Hub)
    for _ in range(2):
        eventcap.extract(folder, out=tmp_path / "f.h5", backbone="some/model", part=part)
    assert revisions == [None, "first"]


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
        (None, {"backbone": "./nowhere"}, "neither a folder"),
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
        monkeypatch.setattr("eventcap.core.precision.has_fast_bf16", lambda _: has_bf16)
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
    backbone = save_backbone(tmp_path / "backbone")
    assert extract(folder, tmp_path / "f.h5", backbone, accept=["unreadable-videos"])[1].keys() == {"a", "c"}


def test_the_decoding_thread_knows_what_was_accepted():
    cases = ["damaged-frames", "damaged-sound"]
    with accepting(cases[0]), working_ahead(is_accepted, cases, 1) as answers:
        assert list(answers) == [True, False]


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
