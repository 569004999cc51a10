"""`prepare` in parts and with --append, and what the shards store so that a run need not read them all."""

import json
from functools import partial

import numpy as np
import pytest
from helpers import entry, make_shards, random_features, write_hdf5, write_json

import eventcap
from eventcap import EventcapError
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.sampling.statistics import feature_statistics, mean_and_std, sample_frames
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import CaptionCounts
from eventcap.launch.cli import main

VIDEOS = {
    f"v{n}": entry(events=[(0, 4, f"a man runs {n}"), (5, 10.5, "dogs are running")]) for n in range(20)
}


@pytest.fixture
def whole(tmp_path):
    return make_shards(tmp_path, VIDEOS, random_features(VIDEOS, rows=70), videos_per_shard=2)


@pytest.fixture
def prepare(whole, tmp_path):
    return partial(
        eventcap.prepare, features=tmp_path / "features.h5", out=tmp_path / "new", videos_per_shard=2
    )


def content(folder):
    shards, facts = Shards([folder]), eventcap.inspect(folder, verify=True)
    videos = {e.id: (shards.references(n), shards.features(n).tolist()) for n, e in enumerate(shards.entries)}
    return videos, shards.counts, [facts[key] for key in ("videos", "events", "captions", "repairs")]


def interrupted(call, monkeypatch):
    """Make `call` fail once it has read the features of three videos."""
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        three = [FeatureReader.read] * 3
        patch.setattr(FeatureReader, "read", lambda *arguments: three.pop()(*arguments))
        call()


def test_three_parts_one_of_them_interrupted_hold_what_one_process_gives(
    whole, prepare, tmp_path, monkeypatch
):
    part = partial(prepare, tmp_path / "annotations.json")
    out = part(part="1/3")
    interrupted(partial(part, part="3/3"), monkeypatch)
    with (out / ".parts/part-3/journal").open("ab") as journal:
        journal.write(b"half a record")
    for use in (eventcap.inspect, lambda folder: Shards([folder])):
        with pytest.raises(EventcapError, match="lacks parts 2/3, 3/3"):
            use(out)
    with pytest.raises(EventcapError, match="differs in: annotations"):
        prepare(write_json(tmp_path / "other.json", {"v1": entry()}), part="2/3")
    part(part="2/3")
    part(part="3/3")
    assert content(out) == content(whole) and not (out / ".parts").exists()


def test_the_scratch_file_of_a_running_part_on_nfs_stops_no_other(whole, prepare, tmp_path):
    out = prepare(tmp_path / "annotations.json", part="1/2")
    (out / ".nfs000000000012d68700000001").touch()
    with pytest.raises(EventcapError, match="lacks part 2/2"):
        Shards([out])
    assert content(prepare(tmp_path / "annotations.json", part="2/2")) == content(whole)


def test_a_kill_while_the_work_is_deleted_leaves_none_to_resume(whole, prepare, tmp_path, monkeypatch):
    def delete_one_shard(folder, **_):
        if (folder / "journal").exists():
            (folder / "shard-000000.tar").unlink()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.rmtree", delete_one_shard)
        patch.setattr("eventcap.core.distributed.parts.Work._stop", lambda _: None)
        prepare(tmp_path / "annotations.json")
    out = prepare(tmp_path / "annotations.json")
    assert content(out) == content(whole) and not (out / ".parts").exists()


def test_a_run_is_not_resumed_with_another_choice_of_videos(prepare, tmp_path, monkeypatch):
    annotations = write_json(tmp_path / "more.json", {"heard": entry()} | VIDEOS)
    speech = write_json(tmp_path / "speech.json", {"heard": [{"start": 1, "end": 2, "text": "hello"}]})
    interrupted(partial(prepare, annotations, speech=speech, accept=["missing-features"]), monkeypatch)
    out = prepare(annotations, speech=speech, skip_missing=True)
    assert [each.id for each in Shards([out]).entries] == list(VIDEOS)


def test_append_adds_only_new_videos_and_rewrites_no_shard(whole, prepare, tmp_path, capsys):
    out = prepare(write_json(tmp_path / "first.json", dict(list(VIDEOS.items())[:5])), append=True)
    before = {file: file.stat().st_mtime_ns for file in [*out.glob("*.tar"), out / "index.jsonl"]}
    for part in ("2/2", "1/2", None):
        prepare(tmp_path / "annotations.json", append=True, part=part)
    assert "already has 5 of the videos" in capsys.readouterr().err
    assert content(out) == content(whole)
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert len(list(out.glob("table*"))) == len(list(out.glob("summary*"))) == 1

    narrow = write_hdf5(tmp_path / "narrow.h5", random_features(["x"], width=3))
    with pytest.raises(EventcapError, match="--append needs the same features"):
        prepare(write_json(tmp_path / "x.json", {"x": entry()}), features=narrow, append=True)
    assert content(out) == content(whole) and not (out / ".parts").exists()


def test_an_append_that_skipped_videos_can_be_run_again(whole, prepare, tmp_path):
    annotations = write_json(tmp_path / "more.json", VIDEOS | {"absent": entry()})
    for _ in range(2):
        out = prepare(annotations, append=True, skip_missing=True)
    assert content(out) == content(whole)
    with pytest.raises(EventcapError, match=r"1 of 21 videos are missing .*--skip-missing"):
        prepare(annotations, append=True)


def test_shards_of_format_1_give_the_same_and_take_more(whole, tmp_path):
    expected, entries = content(whole), list(Shards([whole]).entries)
    manifest = json.loads((whole / "manifest.json").read_text())
    for key in ("table", "summary"):
        (whole / manifest.pop(key)["name"]).unlink()
    [index] = manifest.pop("indexes")
    write_json(whole / "manifest.json", manifest | {"format_version": 1, "index": index})
    assert content(whole) == expected and list(Shards([whole]).entries) == entries
    make_shards(tmp_path, {"x": entry()}, append=True)
    shards = Shards([whole])
    assert list(shards.entries)[:-1] == entries and shards.summary.counts == CaptionCounts.of(
        shards.captions()
    )


@pytest.mark.parametrize("frames", [24, 100, 7])
def test_stored_statistics_are_those_of_the_features(whole, frames, monkeypatch):
    shards = Shards([whole])
    expected = mean_and_std(sample_frames([shards, shards], frames))
    if frames != 7:  # no preset has 7 frames, so those statistics are not stored
        monkeypatch.setattr(Shards, "features", None)
    np.testing.assert_allclose(feature_statistics([shards, shards], frames), expected, rtol=1e-6, atol=1e-7)


def test_stored_counts_are_those_of_the_captions(whole, monkeypatch):
    monkeypatch.setattr(Shards, "all_references", None)
    counts = Shards([whole]).counts
    assert (counts.captions, counts.words["running"], counts.words["3"]) == (40, 20, 1)
    assert counts.concepts == {"run": 40, "man": 20, "dog": 20}


def test_records_far_apart_are_one_video(whole, prepare):
    records = (
        {"video": name, "start": start, "end": end, "caption": video["sentences"][event], "duration": 10}
        for event in range(2)
        for name, video in VIDEOS.items()
        for start, end in [video["timestamps"][event]]
    )
    assert content(prepare(records)) == content(whole)


def test_the_command_takes_a_part(whole, tmp_path):
    for part in ("1/2", "2/2"):
        flags = ["--features", tmp_path / "features.h5", "--part", part, "--out", tmp_path / "new"]
        main(["prepare", *map(str, [tmp_path / "annotations.json", *flags])])
    assert content(tmp_path / "new") == content(whole)
