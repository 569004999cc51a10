import json
import re

import numpy as np
import pytest
import webdataset
from helpers import entry, make_shards, msrvtt, random_features, write_hdf5, write_json
from hypothesis import given, settings
from hypothesis import strategies as st

import eventcap
from eventcap import EventcapError
from eventcap.core.ids import match_ids
from eventcap.core.types import Event
from eventcap.datasets.annotations import read_annotations
from eventcap.datasets.shards import Shards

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
            lambda e: (e[0], e[0] + e[1], e[2])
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
    assert "1 events ended past the duration" in capsys.readouterr().err
    assert list(Shards([out]).captions()) == ["un café 猫", "two lines"]


def test_the_same_input_gives_the_same_bytes(tmp_path):
    first, second = (make_shards(tmp_path / name, {"a": entry(), "b": entry()}) for name in "12")
    assert {f.name: f.read_bytes() for f in first.iterdir()} == {
        f.name: f.read_bytes() for f in second.iterdir()
    }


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
    assert list(read_annotations(file)) == ["a", "b"]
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


def test_streams_are_aligned_in_time_and_joined(tmp_path, capsys):
    (tmp_path / "tsn").mkdir()
    np.save(tmp_path / "tsn/abc_resnet.npy", [[1], [2], [3], [4]])
    np.save(tmp_path / "tsn/abc_bn.npy", [[5], [6], [7], [8]])
    c3d = write_hdf5(tmp_path / "c3d.h5", {"v_abc/c3d_features": np.array([[10.0], [20.0]])})
    annotations = write_json(tmp_path / "a.json", {"v_abc": entry()})
    out = eventcap.prepare(annotations, features=[tmp_path / "tsn", c3d], out=tmp_path / "shards")
    assert features_by_id(out)["v_abc"].tolist() == [[1, 5, 10], [2, 6, 10], [3, 7, 20], [4, 8, 20]]
    assert "v_abc to abc" in capsys.readouterr().err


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
        (entry() | {"sentences": ["one"]}, "2 timestamps but 1 sentences"),
        (entry(duration=0, events=[]), "duration"),
        (entry(duration=float("nan")), "duration"),
        (entry(events=[(0, "soon", "x")]), "soon"),
        (entry(events=[(0, 1, None)]), "should be text"),
        ({"timestamps": [], "sentences": []}, "no 'duration'"),
        ({"duration": 5, "segments": [[0, 1]], "captions": ["x"]}, "segments, captions"),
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


@pytest.mark.parametrize("name", ["../other.tar", "pipe:cat a.tar", "/a.tar"])
def test_a_manifest_names_only_files_beside_it(tmp_path, name):
    out = make_shards(tmp_path, {"a": entry()})
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["shards"][0]["name"] = name
    write_json(out / "manifest.json", manifest)
    with pytest.raises(EventcapError, match=r"shards\.0\.name"):
        Shards([out])


@pytest.mark.real_data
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
