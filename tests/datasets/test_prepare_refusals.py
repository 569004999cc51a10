"""What `prepare` refuses because the shards would be wrong, and what an append must not lose or repeat."""

import json
import resource
import shutil

import numpy as np
import pytest
from helpers import entry, make_shards, random_features, write_hdf5, write_json
from video_cases import ramp, write_video

import eventcap
from eventcap import EventcapError
from eventcap.datasets.shards.read import Shards

PHRASES = [{"start": 0, "end": 2, "text": "Now add the"}, {"start": 2, "end": 4, "text": "salt, and stir."}]


@pytest.fixture
def prepare(tmp_path):
    def prepare(annotations, features=None, speech=None, **options):
        features = features or [random_features(annotations)]
        return eventcap.prepare(
            write_json(tmp_path / "labels.json", annotations),
            features=[write_hdf5(tmp_path / f"{n}.h5", each) for n, each in enumerate(features)],
            speech=write_json(tmp_path / "speech.json", speech) if speech else (),
            out=tmp_path / "shards",
            **options,
        )

    return prepare


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("case", "annotations", "options"),
    [
        (
            "speech-as-captions",
            {"a": entry(events=[(0, 4, "now add the salt and stir")])},
            {"speech": {"a": PHRASES}},
        ),
        ("missing-durations", ["a"], {"speech": {"a": PHRASES}}),
        (
            "missing-features",
            {"a": entry(), "b": entry()},
            {"features": [random_features("a")], "speech": {"b": PHRASES}},
        ),
        ("unused-features", {"a": entry()}, {"features": [random_features("a"), random_features("z")]}),
    ],
)
def test_a_doubtful_input_is_refused_until_it_is_accepted(prepare, tmp_path, case, annotations, options):
    with pytest.raises(EventcapError, match=f"--accept {case}"):
        prepare(annotations, **options)
    assert not (tmp_path / "shards").exists()
    assert len(Shards([prepare(annotations, accept=[case], **options)])) == len(annotations)


def test_sound_input_is_not_refused(prepare, tmp_path):
    prepare({"a": entry(events=[(0, 4, "add the salt")])}, speech={"a": PHRASES})
    (tmp_path / "a.csv").write_text("video,caption,start,end\na,soup is seasoned,1,8\n")
    without_frames = eventcap.prepare(tmp_path / "a.csv", speech=tmp_path / "speech.json", out=tmp_path / "s")
    assert list(Shards([without_frames]).captions()) == ["soup is seasoned"]


@pytest.mark.parametrize("role", ["annotations", "speech"])
def test_an_exact_name_among_the_features_wins_over_a_language(tmp_path, role):
    (subtitles := tmp_path / "tour.uk.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello.\n")
    features = write_hdf5(tmp_path / "f.h5", random_features(["tour", "tour.uk"]))
    out = eventcap.prepare(
        **{role: subtitles}, features=features, out=tmp_path / "s", accept=["missing-durations"]
    )
    assert list(Shards([out]).ids()) == ["tour.uk"]


def test_labels_never_go_to_a_namesake_in_another_folder(tmp_path):
    video, _ = (write_video(tmp_path / f"day{n}/clip.mp4", ramp(10 + n)) for n in (2, 1))
    for n in (1, 2):
        np.save(tmp_path / f"day{n}/clip.npy", np.full((2, 2), n))
    (tmp_path / "link").symlink_to(video.parent)

    def prepare(names, features):
        labels = write_json(tmp_path / "labels.json", dict.fromkeys(names.split(), entry()))
        return len(
            Shards([eventcap.prepare(labels, features=features, out=tmp_path / "s", skip_missing=True)])
        )

    extracted = [
        eventcap.extract(video, out=tmp_path / f"{n}/f.h5", backbone="builtin") for n in ("a", "day2")
    ]
    for features in (*extracted, video.with_suffix(".npy")):
        for sound in ("day2/clip", "./clip.mp4", "renamed/clip.mp4", "/mnt/nas/clip.mp4", "link/clip.mp4"):
            assert prepare(sound, features) == 1
        for wrong in ("day1/clip", "day3/clip day2/other"):
            with pytest.raises(EventcapError, match="--accept other-folder"):
                prepare(wrong, features)
    with pytest.raises(EventcapError, match="--accept other-folder"):
        labels = write_json(tmp_path / "labels.json", {"day1/clip": entry()})
        eventcap.caption(video, references=labels, out=tmp_path / "captions", describer=tmp_path / "none")
    with pytest.raises(EventcapError, match=r"are missing.*They have day1/clip"):
        prepare("day3/clip", tmp_path)


def test_a_feature_file_named_by_hand_must_match_but_a_pattern_may_hold_other_splits(tmp_path):
    files = [tmp_path / f"{name}.npy" for name in "abcdef"]
    for file in files:
        np.save(file, np.ones((2, 2)))
    labels = write_json(tmp_path / "labels.json", {"a": entry()})
    with pytest.raises(EventcapError, match=r"is in \S*b\.npy.*--accept unused-features"):
        eventcap.prepare(labels, features=files[:2], out=tmp_path / "s")
    assert len(Shards([eventcap.prepare(labels, features=files, out=tmp_path / "s")])) == 1


def test_files_of_different_splits_are_not_mixed(tmp_path):
    rows = {"train": "a", "test": "b"}.items()
    files = [
        write_json(tmp_path / split, [{"video": id, "caption": "x", "split": split}]) for split, id in rows
    ]
    features = write_hdf5(tmp_path / "f.h5", random_features("ab"))
    with pytest.raises(EventcapError, match=r"splits test, train.*--accept merged-splits"):
        eventcap.prepare(files, features=features, out=tmp_path / "s")


def test_an_append_stores_a_video_once_under_any_spelling(prepare):
    prepare({"v_abc": entry()})
    out = prepare({"abc": entry(), "new": entry()}, append=True)
    assert list(Shards([out]).ids()) == ["v_abc", "new"]


def test_an_append_gives_no_video_the_features_of_one_that_the_shards_have(prepare):
    features = [random_features(["clip"])]
    prepare({"day1/clip": entry()}, features)
    with pytest.raises(EventcapError, match="clip is ambiguous"):
        prepare({"day1/clip": entry(), "day2/clip": entry()}, features, append=True)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (entry(events=[(0, 4, "a man walks"), (5, 10, "a dog sits")]), {}),
        (entry(events=[]), {}),
        (entry(duration=20), {}),
        (entry(), {"speech": {"a": PHRASES}}),
        (entry(), {"features": [random_features("ab", seed=1)]}),
    ],
)
def test_an_append_never_drops_a_change_unasked(prepare, labels, options):
    before = files_in(out := prepare({"a": entry() | {"model_labelled": True}}))
    with pytest.raises(EventcapError, match=r"1 video with other .*: a\. .*--accept changed-videos"):
        prepare({"a": labels, "b": entry()}, append=True, **options)
    assert files_in(out) == before
    shards = Shards([prepare({"a": labels, "b": entry()}, append=True, accept=["changed-videos"], **options)])
    assert (len(shards), shards.drafts) == (2, 1)


def test_corrected_labels_outrank_appended_drafts(prepare):
    prepare({"a": entry(events=[(0, 4, "corrected")])})
    out = prepare(
        {name: entry(events=[(0, 4, "draft")]) | {"model_labelled": True} for name in "ab"}, append=True
    )
    assert list(Shards([out]).captions()) == ["corrected", "draft"]


@pytest.mark.parametrize("append", [True, False])
def test_what_a_killed_append_left_is_cleared(prepare, tmp_path, append):
    before = shutil.copytree(prepare({"a": entry()}), tmp_path / "before")
    out = prepare(dict.fromkeys("bcd", entry()), append=True, videos_per_shard=1)
    shutil.copytree(before, out, dirs_exist_ok=True)  # as if the new manifest had never been written
    prepare({"e": entry()}, append=append)
    assert list(Shards([out]).ids()) == ["a"] * append + ["e"]
    assert set(files_in(out)) == {"manifest.json", *(file.name for file in Shards([out]).manifests[0].files)}


def test_an_append_leaves_a_users_file_with_a_shards_name(prepare):
    out = prepare({"a": entry()})
    (out / "shard-000001.tar").write_text("mine")
    before = files_in(out)
    with pytest.raises(EventcapError, match=r"shard-000001\.tar, which eventcap did not write"):
        prepare({"b": entry()}, append=True)
    assert all((out / name).read_bytes() == content for name, content in before.items())


@pytest.mark.parametrize("videos", [20, 300], ids=["in a shard", "in the scratch file"])
def test_a_disk_without_room_is_named_and_harms_no_shards(tmp_path, videos):
    annotations = {f"v{n}": entry() for n in range(videos)}
    out = make_shards(tmp_path, {"v0": entry()}, dict.fromkeys(annotations, np.ones((2, 2))))
    before, limits = files_in(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / "more.json").write_text(json.dumps(annotations))
    with pytest.raises(EventcapError, match=r"Cannot write .*shards: File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 1024, limits[1]))
            eventcap.prepare(tmp_path / "more.json", features=tmp_path / "features.h5", out=out)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(out) == before
