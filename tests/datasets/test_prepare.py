import json
import re
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import webdataset
from helpers import entry, make_shards, msrvtt, random_features, write_hdf5, write_json
from hypothesis import given, settings
from hypothesis import strategies as st

import eventcap
from eventcap import EventcapError
from eventcap.core.types import Event, Extraction, Video
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.ids import match_ids
from eventcap.datasets.shards.read import Shards
from eventcap.launch.cli import main

AWKWARD_IDS = ["my_clip-1.v2", "a.b", "a.c", "-x", "dir/y", "../z", "猫"]


def features_by_id(folder):
    shards = Shards([folder])
    return {each.id: shards.features(number) for number, each in enumerate(shards.entries)}


def test_the_stock_reader_opens_the_shards_and_awkward_ids_survive(tmp_path):
    features = random_features(AWKWARD_IDS)
    out = make_shards(tmp_path / "in", dict.fromkeys(AWKWARD_IDS, entry()), features, videos_per_shard=3)

    tars = sorted(map(str, out.glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert len(tars) == 3
    assert [sample["json"]["id"] for sample in samples] == AWKWARD_IDS
    for sample in samples:
        assert sample["npy"].dtype == np.float16
        np.testing.assert_array_equal(sample["npy"], features[sample["json"]["id"]].astype(np.float16))
        assert sample["json"]["references"][0]["events"][0]["captions"] == ["a man runs"]
    outside = {path.name for path in tmp_path.rglob("*") if out not in path.parents}
    assert outside == {"in", "annotations.json", "features.h5", "shards"}


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.floats(0, 9), st.floats(0, 20), st.text(max_size=20)).map(
            lambda e: (e[0], min(e[0] + e[1], 12), e[2])
        ),
        max_size=5,
    )
)
def test_shards_keep_the_original_events_beside_the_repaired_ones(tmp_path_factory, events):
    shards = Shards([make_shards(tmp_path_factory.mktemp("any"), {"v": entry(10, events)})])
    [reference] = shards.references(0)
    assert reference.original.events == tuple(Event(start, end, (text,)) for start, end, text in events)
    repaired = [(event.start, event.end) for event in reference.video.events]
    assert repaired == [(start, min(end, 10)) for start, end, _ in sorted(events, key=lambda e: e[0])]


def test_repairs_are_counted(tmp_path, capsys):
    events = [(6, 10.5, "two\nlines"), (2, 2, "un café 猫"), (-1, 3, " ")]
    out = make_shards(tmp_path, {"v": entry(10, events)})
    assert eventcap.inspect(out)["repairs"] == {
        "events_past_end": 1,
        "events_before_start": 1,
        "events_without_length": 1,
        "videos_unsorted": 1,
        "captions_with_line_break": 1,
        "captions_blank": 1,
        "captions_non_ascii": 1,
    }
    assert "Events ended past the duration, and were cut to it: 1" in capsys.readouterr().err
    assert list(Shards([out]).captions()) == ["un café 猫", "two lines"]


def test_the_same_input_gives_the_same_bytes(tmp_path):
    first, second = (make_shards(tmp_path / name, {"a": entry(), "b": entry()}) for name in "12")
    rows = "".join(f"{name};0;4,0;a man runs;10\r\n{name};5;0:10;a dog sits;10\r\n" for name in "ab")
    (tmp_path / "saved.csv").write_text(f"Video;Start;End;Caption;Duration\r\n{rows}", encoding="utf-16")
    third = eventcap.prepare(tmp_path / "saved.csv", features=tmp_path / "1/features.h5", out=tmp_path / "3")
    contents = [{file.name: file.read_bytes() for file in out.iterdir()} for out in (first, second, third)]
    assert contents[0] == contents[1] == contents[2]


def test_files_about_the_same_videos_are_several_references(tmp_path):
    files = [
        write_json(tmp_path / "one.json", {"a": entry(), "b": entry()}),
        write_json(tmp_path / "two.json", {"b": entry(events=[(1, 2, "other")]), "c": entry()}),
    ]
    features = write_hdf5(tmp_path / "f.h5", random_features("abc"))
    out = eventcap.prepare(files, features=features, out=tmp_path / "shards")
    assert Shards([out]).annotations() == [read_annotations(file) for file in files]
    facts = eventcap.inspect(out)
    assert (facts["videos"], facts["events"], facts["captions"], facts["feature_width"]) == (3, 7, 7, 6)


def test_msrvtt_splits(tmp_path):
    file = write_json(tmp_path / "m.json", msrvtt({"a": ["one", "two"], "b": ["three"]}, {"b": "validate"}))
    [clip] = read_annotations(file, "train").values()
    assert (clip.id, clip.clip, clip.events) == ("a", True, (Event(0, 10, ("one", "two")),))
    with pytest.raises(EventcapError, match="merged-splits"):
        read_annotations(file)
    with pytest.raises(EventcapError, match=r"no split 'val'.*train, validate"):
        read_annotations(file, "val")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_numbers_as_strings(tmp_path, encoding):
    content = {"v": {"duration": "10", "timestamps": [["1.5", 2]], "sentences": ["café"]}}
    (tmp_path / "a.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    assert read_annotations(tmp_path / "a.json")["v"].events == (Event(1.5, 2, ("café",)),)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("v_abc.npy", lambda rows: rows),
        ("abc.npy", lambda rows: rows),
        ("v_abc.mp4.npy", lambda rows: rows),
        ("abc.npy", lambda rows: rows[None]),
    ],
)
def test_npy_layouts(tmp_path, name, stored):
    rows = np.arange(12.0).reshape(4, 3)
    np.save(tmp_path / name, stored(rows))
    annotations = write_json(tmp_path / "a.json", {"v_abc": entry()})
    for features in (tmp_path, tmp_path / name):
        out = eventcap.prepare(annotations, features=features, out=tmp_path / "shards")
        np.testing.assert_array_equal(features_by_id(out)["v_abc"], rows)


def test_npz_layouts_and_subfolders(tmp_path):
    features = random_features(["a", "b"])
    annotations = write_json(tmp_path / "a.json", {"v_a": entry(), "v_b": entry()})
    np.savez_compressed(tmp_path / "all.npz", **features)
    (each := tmp_path / "each/training").mkdir(parents=True)
    np.savez(each / "a.npz", features["a"])
    np.savez(each / "b.npz", times=np.arange(10), features=features["b"])
    for paths in (tmp_path / "all.npz", each, each.parent, sorted(each.iterdir())):
        stored = features_by_id(eventcap.prepare(annotations, features=paths, out=tmp_path / "shards"))
        for name, rows in features.items():
            np.testing.assert_array_equal(stored[f"v_{name}"], rows.astype(np.float16))
    np.savez(each / "b.npz", rgb=features["a"], flow=features["b"])
    with pytest.raises(EventcapError, match=r"video v_b.*holds rgb, flow"):
        eventcap.prepare(annotations, features=each, out=tmp_path / "shards")


def test_a_feature_file_is_never_unpickled_or_believed_about_its_size(tmp_path):
    annotations, shape = write_json(tmp_path / "a.json", {"a": entry()}), (10**9, 10**3)
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("a", shape, "f4", chunks=(1, 1000))
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    np.savez(tmp_path / "objects.npz", a=np.array([[{}]]))
    for name, cause in {
        "huge.h5": "past the limit",
        "a.npy": "past the limit",
        "objects.npz": "not real",
    }.items():
        with pytest.raises(EventcapError, match=f"video a .*{cause}"):
            eventcap.prepare(annotations, features=tmp_path / name, out=tmp_path / "shards")


def extracted(path, version=1):
    extraction = {"backbone": "tiny", "frame_rate": 2.0, "preprocessing": {"size": 8}}
    with h5py.File(write_hdf5(path, random_features("a")), "a") as file:
        file["a"].attrs["duration"] = 5.5
        origin = {"format_version": version, "feature_space": "tiny-2fps", "extraction": extraction}
        file.attrs["eventcap"] = json.dumps(origin)
    return path


def test_extracted_features_bring_their_space_and_their_durations(tmp_path):
    ids, features = write_json(tmp_path / "ids.json", ["a"]), extracted(tmp_path / "f.h5")

    def prepared(annotations=ids, features=features, **options):
        shards = Shards(
            [eventcap.prepare(annotations, features=features, out=tmp_path / "shards", **options)]
        )
        return (
            shards.feature_space.name,
            shards.feature_space.extraction,
            shards.references(0)[0].video.duration,
        )

    extraction = Extraction("tiny", 2.0, {"size": 8})
    assert prepared() == ("tiny-2fps", extraction, 5.5)
    timed = write_json(tmp_path / "timed.json", {"a": entry(10)})
    assert prepared(timed, feature_space="mine") == ("mine", extraction, 10)
    assert prepared(features=[features, features]) == ("tiny-2fps+tiny-2fps", None, 5.5)
    with pytest.raises(EventcapError, match=r"f\.h5 and .*day2\.h5 both hold a .*repeated-features"):
        prepared(features=[features, extracted(tmp_path / "day2.h5")])
    with pytest.raises(EventcapError, match=r"new\.h5 has format version 3"):
        prepared(features=extracted(tmp_path / "new.h5", version=3))


def test_unknown_durations_and_untimed_captions_are_recorded(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("video,caption,start,end\na,x,1,8\nb,first,,\nb,second,,\nc,,,\n")
    features = write_hdf5(tmp_path / "f.h5", random_features("abc"))
    with pytest.raises(EventcapError, match=r"no duration for 1 video: a\..*--accept missing-durations"):
        eventcap.prepare(tmp_path / "a.csv", features=features, out=(out := tmp_path / "shards"))
    assert not out.exists()
    main(
        [
            "prepare",
            *map(str, [tmp_path / "a.csv", "--features", features, "--out", out]),
            "--accept",
            "missing-durations",
        ]
    )
    shards = Shards([out])
    assert [shards.references(video)[0].video for video in range(3)] == [
        Video("a", 8, (Event(1, 8, ("x",)),)),
        Video("b", 1, (Event(0, 1, ("first", "second")),), clip=True),
        Video("c", 1, ()),
    ]
    assert [each.untimed for each in shards.entries] == [False, True, False]
    assert shards.references(1)[0].untimed
    repairs = {"videos_untimed": 1, "durations_from_events": 1, "durations_unknown": 2}
    assert eventcap.inspect(out)["repairs"] == repairs
    assert "wrong frames" in capsys.readouterr().err


def test_untimed_captions_never_pass_for_timed_events(tmp_path):
    untimed = {"a": {"duration": 10, "sentences": ["one", "two"]}}
    assert not Shards([make_shards(tmp_path, untimed)]).has_timed_events
    for other, cause in (({"a": entry()}, "has times in .* and none in"), (["a"], "give it with --split")):
        files = [tmp_path / "annotations.json", write_json(tmp_path / "other.json", other)]
        with pytest.raises(EventcapError, match=cause):
            eventcap.prepare(files, features=tmp_path / "features.h5", out=tmp_path / "both")


def test_streams_are_aligned_in_time_and_joined(tmp_path, capsys):
    (tmp_path / "tsn").mkdir()
    np.save(tmp_path / "tsn/abc_resnet.npy", [[1], [2], [3], [4]])
    np.save(tmp_path / "tsn/abc_bn.npy", [[5], [6], [7], [8]])
    c3d = write_hdf5(tmp_path / "c3d.h5", {"v_abc/c3d_features": np.array([[10.0], [20.0]])})
    annotations = write_json(tmp_path / "a.json", {"v_abc": entry()})
    out = eventcap.prepare(annotations, features=[tmp_path / "tsn", c3d], out=tmp_path / "shards")
    assert features_by_id(out)["v_abc"].tolist() == [[1, 5, 10], [2, 6, 10], [3, 7, 20], [4, 8, 20]]
    assert "v_abc to abc" in capsys.readouterr().err
    assert eventcap.inspect(out)["repairs"] == {"streams_aligned": 1}


def test_ids_match_only_when_unambiguous():
    assert match_ids(["v_a", "b.mp4", "c", "d"], ["a", "b", "v_c.mp4"]) == {
        "v_a": "a",
        "b.mp4": "b",
        "c": "v_c.mp4",
    }
    assert match_ids(["v_a", "a"], ["a"]) == {"a": "a"}
    for wanted, available in ((["a"], ["a.mp4", "a.avi"]), (["a.mp4", "a.avi"], ["a"])):
        with pytest.raises(EventcapError, match="ambiguous"):
            match_ids(wanted, available)


folders = st.lists(st.sampled_from(["day1/", "day2/"]), max_size=3).map("".join)


@given(folders, folders, st.sampled_from(["clip", "v_clip", "clip.mp4"]))
def test_ids_may_differ_only_in_outer_folders(ours, theirs, name):
    is_same = ours.endswith(theirs) or theirs.endswith(ours)
    assert bool(match_ids([f"{ours}clip"], [theirs + name, "other"])) == is_same


def test_shards_know_which_videos_they_share(tmp_path):
    train, val = (
        Shards([make_shards(tmp_path / name, dict.fromkeys(ids, entry()))])
        for name, ids in {"train": ["v_abc", "day1/clip", "x"], "val": ["abc", "day2/clip", "x", "y"]}.items()
    )
    assert (val.shared_with(train), train.shared_with(val)) == (["abc", "x"], ["v_abc", "x"])


def test_an_id_is_shared_only_if_the_labels_or_the_features_agree(tmp_path):
    ours, theirs = random_features("0123"), random_features("0123", seed=1)
    other = entry(events=[(1, 2, "another annotator")])
    train = make_shards(tmp_path / "train", dict.fromkeys("0123", entry()), ours)
    labels = {"0": other, "1": other, "2": entry(), "3": entry(60)}
    val = make_shards(tmp_path / "val", labels, theirs | {"1": ours["1"] * 1.01})
    assert Shards([val]).shared_with(Shards([train])) == ["1", "2"]


def test_missing_features_are_an_error_or_are_left_out_and_recorded(tmp_path):
    annotations = {f"v{number}": entry() for number in range(20)}
    features = random_features(list(annotations)[2:])
    with pytest.raises(EventcapError, match=r"2 of 20 videos .*v0, v1.*--skip-missing"):
        make_shards(tmp_path, annotations, features)
    facts = eventcap.inspect(make_shards(tmp_path, annotations, features, skip_missing=True))
    assert (facts["videos"], facts["skipped"]) == (18, ["v0", "v1"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (entry(events=[(5, 2, "x")]), "ends before it starts"),
        (entry(events=[(11, 12, "x")]), "outside"),
        (entry(events=[(10, 12, "x")]), "outside"),
        (entry(events=[(-3, -1, "x")]), "outside"),
        (entry() | {"sentences": ["one"]}, "2 timestamps but 1 sentence"),
        (entry(duration=0, events=[]), "duration"),
        (entry(duration=float("nan")), "duration"),
        (entry(events=[(0, "soon", "x")]), "soon"),
        (entry(events=[(0, 1, None)]), "should be text"),
        ({"timestamps": [], "sentences": []}, "no 'duration'"),
        ({"duration": 5, "segments": [[0, 1]], "captions": ["x"]}, "has segments"),
    ],
)
def test_a_bad_annotation_names_the_video(tmp_path, bad, cause):
    with pytest.raises(EventcapError, match=cause) as caught:
        make_shards(tmp_path, {"good": entry(), "culprit": bad})
    assert "culprit" in str(caught.value) and "annotations.json" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("{}", "no videos"), ("[[1]]", "not a known"), ('{"a": {}, "a": {}}', "twice")],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(EventcapError, match=cause):
        read_annotations(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.full((3, 6), np.nan), "NaN"),
        (np.zeros((0, 6)), "no rows"),
        (np.zeros((3, 7)), "width 7"),
        (np.full((3, 6), -1e5), "float16"),
        (np.zeros(6), "shape"),
    ],
)
def test_bad_features_name_the_video_and_harm_no_earlier_shards(tmp_path, rows, cause):
    out = make_shards(tmp_path, {"earlier": entry()})
    with pytest.raises(EventcapError, match=f"culprit.*{cause}"):
        make_shards(
            tmp_path, {"good": entry(), "culprit": entry()}, random_features(["good"]) | {"culprit": rows}
        )
    assert list(features_by_id(out)) == ["earlier"]
    assert {path.name for path in tmp_path.iterdir()} == {"annotations.json", "features.h5", "shards"}


STOPS_MIDWAY = """
import sys, eventcap
from eventcap.datasets.features.read import FeatureReader

def read(self, video_id, repairs, read=FeatureReader.read):
    if video_id == "c":
        print(flush=True)
        sys.stdin.read()
    return read(self, video_id, repairs)

FeatureReader.read = read
eventcap.prepare("annotations.json", features="features.h5", out="shards", videos_per_shard=1)
"""


def test_a_kill_harms_no_shards_and_the_next_run_resumes(tmp_path, capsys):
    out = make_shards(tmp_path, {"earlier": entry()}, random_features(["earlier", *"abc"]))
    annotations = write_json(tmp_path / "annotations.json", dict.fromkeys("abc", entry()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STOPS_MIDWAY], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        rival = write_json(tmp_path / "rival.json", {"earlier": entry()})
        eventcap.prepare(rival, features=tmp_path / "features.h5", out=out)
        writer.kill()
    assert eventcap.inspect(out, verify=True)["videos"] == 1
    options = {"features": tmp_path / "features.h5", "videos_per_shard": 1}
    eventcap.prepare(annotations, out=out, **options)
    assert "Resuming after 2 of 3 videos" in capsys.readouterr().err  # the rival left the writer's work alone
    whole = eventcap.prepare(annotations, out=tmp_path / "whole", **options)
    resumed, expected = ({file.name: file.read_bytes() for file in each.iterdir()} for each in (out, whole))
    assert resumed == expected


def test_a_folder_with_other_files_is_not_replaced(tmp_path):
    out = make_shards(tmp_path, {"a": entry()})
    (out / "notes.txt").write_text("mine")
    with pytest.raises(EventcapError, match="holds more than readable shards"):
        make_shards(tmp_path, {"b": entry()})
    assert (out / "notes.txt").read_text() == "mine"


def test_a_damaged_shard_is_named(tmp_path):
    out = make_shards(tmp_path, {"a": entry()})
    shards, tar = Shards([out]), out / "shard-000000.tar"
    content = bytearray(tar.read_bytes())
    content[shards.entries[0].features.offset + 200] ^= 1
    tar.write_bytes(content)
    with pytest.raises(EventcapError, match=re.escape(f"{tar} is damaged")):
        shards.features(0)
    tar.write_bytes(content[:-512])
    with pytest.raises(EventcapError, match=re.escape(f"{tar} is truncated")):
        Shards([out])


def test_no_byte_of_a_shard_or_the_index_goes_unchecked(tmp_path):
    out = make_shards(tmp_path, {"a": entry(), "b": entry()})
    for file in (out / "shard-000000.tar", out / "index.jsonl", out / "table.bin"):
        content = file.read_bytes()
        for place in [*range(0, len(content), 211), len(content) - 1]:
            file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            with pytest.raises(EventcapError, match=re.escape(str(file))):
                features_by_id(out)
        file.write_bytes(content)


def test_verify_names_every_damaged_shard_and_prepare_can_replace_them(tmp_path):
    annotations = dict.fromkeys("abcd", entry())
    out = make_shards(tmp_path, annotations, videos_per_shard=1)
    altered, sound, truncated, missing = sorted(out.glob("*.tar"))
    altered.write_bytes(altered.read_bytes()[:-1] + b"x")
    assert eventcap.inspect(out)["videos"] == 4
    truncated.write_bytes(truncated.read_bytes()[:1024])
    missing.unlink()
    with pytest.raises(
        EventcapError, match=f"{altered.name} is altered.*{truncated.name}, {missing.name}"
    ) as caught:
        eventcap.inspect(out, verify=True)
    assert sound.name not in str(caught.value)
    assert eventcap.inspect(make_shards(tmp_path, annotations), verify=True)["videos"] == 4


def test_open_shards_take_little_memory_a_video(tmp_path):
    annotations = {f"v_{number:011}": entry() for number in range(500)}
    out = make_shards(tmp_path, annotations, dict.fromkeys(annotations, np.ones((1, 1))))
    tracemalloc.start()
    try:
        shards = Shards([out])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / len(shards) < 200


@pytest.mark.parametrize("name", ["../other.tar", "pipe:cat a.tar", "/a.tar"])
def test_a_manifest_names_only_files_beside_it(tmp_path, name):
    out = make_shards(tmp_path, {"a": entry()})
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["shards"][0]["name"] = name
    write_json(out / "manifest.json", manifest)
    with pytest.raises(EventcapError, match=r"shards\.0\.name"):
        Shards([out])
