"""Other people's WebDataset: tars of videos as video2dataset writes them, and tars of .npy features."""

import gzip
import io
import json
import pickle
import tarfile
import time

import h5py
import numpy as np
import pytest
from helpers import entry, random_features, write_json
from servers import serve
from video_cases import ramp, write_video

import eventcap
from eventcap import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.tar_text import read_text_files
from eventcap.datasets.tars import read_samples


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def npy(rows):
    np.save(content := io.BytesIO(), rows)
    return content.getvalue()


def cue(start, end, *lines):
    return {"start": f"00:00:{start:06.3f}", "end": f"00:00:{end:06.3f}", "lines": lines}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds four videos of 1 to 2.5 s, loose in `videos` and in two tars in `tars`."""
    root, ids = tmp_path_factory.mktemp("tars"), ["000", "001", "a.1", "a.2"]
    first, second, third, fourth = (
        write_video(root / "videos" / f"{name}.mp4", ramp(10 + 5 * number, first=number)).read_bytes()
        for number, name in enumerate(ids)
    )
    subtitles = {"de": [cue(0, 1, "nein")], "en": [cue(0, 1, "first", "line"), cue(1, 9, "second")]}
    write_tar(
        root / "tars/00.tar",
        {
            "000.json": {"caption": "a title", "key": "000"},
            "000.mp4": first,
            "000.txt": b"a ramp\n",
            "001.json": {"caption": "a title", "yt_meta_dict": {"subtitles": subtitles}},
            "001.mp4": second,
        },
    )
    members = {
        "./a.1.mp4": third,
        "./a.1.txt": "un café".encode(),
        "./a.2.mp4": fourth,
        "./._a.2.mp4": b"stub",
    }
    write_tar(root / "tars/01.tar", members | {"./a.2.pyd": pickle.dumps(1)[:-1]})
    eventcap.extract(root / "videos", out=root / "loose.h5", backbone="builtin")
    return root


def features_in(path):
    with h5py.File(path) as file:
        return {name: file[name][()].tolist() for name in file}


def extract(videos, out, **options):
    return eventcap.extract(videos, out=out, backbone="builtin", **options)


def test_tars_give_the_features_of_their_videos_and_their_text_comes_along(root, tmp_path):
    out = extract(root / "tars/{00..01}.tar", tmp_path / "f.h5")
    assert features_in(out) == features_in(root / "loose.h5")
    [videos] = Shards([eventcap.prepare(features=out, out=tmp_path / "shards")]).annotations()
    assert {name: (video.clip, video.events) for name, video in videos.items()} == {
        "000": (True, (Event(0, 1, ("a ramp",)),)),
        "001": (False, (Event(0, 1, ("first line",)), Event(1, 1.5, ("second",)))),
        "a.1": (True, (Event(0, 2, ("un café",)),)),
        "a.2": (False, ()),
    }


@pytest.mark.parametrize("parts", [2, 3], ids=["a tar each", "more parts than tars"])
def test_parts_share_out_remote_tars(root, tmp_path, parts):
    with serve(root) as server:
        for number in range(parts, 0, -1):
            extract(f"{server.url}/tars/0{{0,1}}.tar?token=x", tmp_path / "f.h5", part=f"{number}/{parts}")
    assert features_in(tmp_path / "f.h5") == features_in(root / "loose.h5")
    assert sum(method == "GET" for method, *_ in server.requests) == (2 if parts == 2 else 6)


def test_a_folder_of_tars_and_a_compressed_one_are_read(root, tmp_path):
    (tmp_path / "00.tgz").write_bytes(gzip.compress((root / "tars/00.tar").read_bytes()))
    assert list(features_in(extract(tmp_path / "00.tgz", tmp_path / "f.h5"))) == ["000", "001"]
    assert features_in(extract(root / "tars", tmp_path / "f.h5")) == features_in(root / "loose.h5")


def test_a_cut_or_damaged_tar_is_named(root, tmp_path):
    whole = (root / "tars/00.tar").read_bytes()
    with tarfile.open(root / "tars/00.tar") as tar:
        third = tar.getmembers()[2].offset
    for content in (whole[:third], whole[: third + 100], whole[:third] + b"?" * 512 + whole[third + 512 :]):
        (tmp_path / "00.tar").write_bytes(content)
        with pytest.raises(EventcapError, match=r"00\.tar is damaged"):
            extract(tmp_path / "00.tar", tmp_path / "f.h5")


@pytest.mark.parametrize("parts", [1, 2])
def test_two_tars_may_not_share_a_key(root, tmp_path, parts):
    (tmp_path / "again.tar").write_bytes((root / "tars/00.tar").read_bytes())
    with pytest.raises(EventcapError, match="would share the id 000"):
        for number in range(1, parts + 1):
            extract(
                [root / "tars/00.tar", tmp_path / "again.tar"], tmp_path / "f.h5", part=f"{number}/{parts}"
            )


def test_a_pipe_url_runs_nothing(tmp_path):
    with pytest.raises(EventcapError, match="does not exist"):
        extract(f"pipe:touch {tmp_path}/ran.tar", tmp_path / "f.h5")
    assert list(tmp_path.iterdir()) == []


CUT = ["00:00:10.000", "00:00:14.000"]
SRT = "1\n00:00:01,000 --> 00:00:02,000\n{}\n"
BY_LANGUAGE = cue(11, 12) | {"lines": {"de": ["nein"], "en-US": ["salt &amp;", "pepper"]}}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({".txt": "a cat\r\n\r\na pet\n"}, [(0, 4, "a cat", "a pet")]),
        ({".txt": "0:00 a cat\n0:03 a dog"}, [(0, 3, "a cat"), (3, 4, "a dog")]),
        ({".txt": SRT.format("a cat")}, [(1, 2, "a cat")]),
        ({".txt": "3:10 to Yuma"}, [(0, 4, "3:10 to Yuma")]),
        ({".txt": "a cat\nsits", ".json": {"caption": "a cat\nsits"}}, [(0, 4, "a cat\nsits")]),
        ({".txt": "['a', 'b']", ".json": {"caption": ["a", "b"]}}, [(0, 4, "a", "b")]),
        ({".json": {"caption": "a", "captions": ["a", "b"]}}, [(0, 4, "a", "b")]),
        ({".json": {"sentences": ["a", "b"], "width": 9}}, [(0, 4, "a", "b")]),
        (
            {".json": {"caption": "title", "sentences": ["a", "b"], "timestamps": [[0, 1], [2, 3]]}},
            [(0, 1, "a"), (2, 3, "b")],
        ),
        ({".json": [{"start": 1, "caption": "a"}]}, [(1, 4, "a")]),
        ({".de.srt": SRT.format("nein"), ".en-US.srt": SRT.format("yes")}, [(1, 2, "yes")]),
        ({".json": {"subtitles": {"de": [cue(1, 2, "nein")], "en-US": [cue(1, 2, "yes")]}}}, [(1, 2, "yes")]),
        ({".txt": "a cat", ".srt": SRT.format("hello")}, [(0, 4, "a cat")]),
        ({".json": {"clips": [CUT], "clip_subtitles": [cue(9, 11, "a"), cue(20, 21, "b")]}}, [(0, 1, "a")]),
        (
            {".txt": str(BY_LANGUAGE["lines"]), ".json": {"clips": [CUT], "clip_subtitles": [BY_LANGUAGE]}},
            [(1, 2, "salt & pepper")],
        ),
        ({".json": {"clips": str([tuple(CUT)]), "clip_subtitles": [cue(11, 12, "a")]}}, [(1, 2, "a")]),
        (
            {
                ".json": {
                    "caption": "own",
                    "clips": str([CUT]),
                    "yt_meta_dict": {"subtitles": [cue(11, 12, "a")]},
                }
            },
            [(0, 4, "own")],
        ),
        ({".json": {"subtitles": [cue(1.99, 2, "a"), cue(2.99, 3, "b")]}}, [(0, 2, "a"), (2, 3, "b")]),
    ],
)
def test_the_text_beside_a_video_of_four_seconds(texts, expected):
    files = {name: (t if isinstance(t, str) else json.dumps(t)).encode() for name, t in texts.items()}
    text = read_text_files(files, "a video")
    video = text.model_validate_json(text.model_dump_json()).as_annotations("a", 4).video()
    assert [(event.start, event.end, *event.captions) for event in video.events] == expected


def test_a_clip_does_not_last_as_long_as_the_video_that_it_was_cut_from():
    facts = {"clips": [[10, 14.5]], "video_metadata": {"format": {"duration": "300.0"}}}
    assert read_text_files({".json": json.dumps(facts).encode()}, "a clip").duration == 4.5


def test_members_are_grouped_by_name_in_any_order(tmp_path, capsys):
    names = "a.npy b.npy a.1.npy c.rgb.npy a.txt b.txt a.1.txt a.2.txt a.1.en.vtt c.txt"
    tar = write_tar(tmp_path / "0.tar", {name: name.encode() for name in names.split()})
    with tarfile.open(tar, "a") as file:
        link = tarfile.TarInfo("b.srt")
        link.type, link.linkname = tarfile.LNKTYPE, "a.1.en.vtt"
        file.addfile(link)
    assert {each.content: each.texts for each in read_samples(tar, "0.tar", [".npy"])} == {
        b"a.npy": {".txt": b"a.txt"},
        b"b.npy": {".txt": b"b.txt", ".srt": b"a.1.en.vtt"},
        b"a.1.npy": {".txt": b"a.1.txt", ".en.vtt": b"a.1.en.vtt"},
        b"c.rgb.npy": {".txt": b"c.txt"},
    }
    assert "Skipped 1 text file in 0.tar, named after no video: a.2.txt" in capsys.readouterr().err


def test_samples_that_share_a_key_are_read_in_linear_time(tmp_path):
    def seconds(samples):
        members = {f"clip.{n:04d}.{kind}": b"x" for n in range(samples) for kind in ("npy", "txt")}
        tar, start = write_tar(tmp_path / "0.tar", members), time.thread_time()
        assert sum(len(each.texts) for each in read_samples(tar, "0.tar", [".npy"])) == samples
        return time.thread_time() - start

    assert seconds(1000) < 40 * seconds(100)


def test_prepare_reads_tars_of_features_with_their_own_text_or_with_annotations(tmp_path):
    features = random_features("abc")
    for number, (name, rows) in enumerate(features.items()):
        members = {f"{name}.json": {"caption": f"video {name}", "duration": 7}, f"{name}.npy": npy(rows)}
        write_tar(tmp_path / f"tars/{number}.tar", members)
    with serve(tmp_path) as server:
        own = Shards([eventcap.prepare(features=f"{server.url}/tars/{{0..2}}.tar", out=tmp_path / "own")])
    assert list(own.captions()) == ["video a", "video b", "video c"] and own.entries[0].duration == 7
    annotations = write_json(tmp_path / "a.json", dict.fromkeys("ca", entry()))
    shards = Shards([eventcap.prepare(annotations, features=tmp_path / "tars", out=tmp_path / "shards")])
    for number, name in enumerate("ca"):
        np.testing.assert_array_equal(shards.features(number), features[name].astype(np.float16))

    write_tar(tmp_path / "tars/0.tar", {"a.npy": npy(np.array([[{}]]))})
    with pytest.raises(EventcapError, match=r"video a .*not real numbers"):
        eventcap.prepare(annotations, features=tmp_path / "tars", out=tmp_path / "shards")


def test_parts_do_not_mix_two_versions_of_a_compressed_tar(tmp_path):
    def prepare(seed, part):
        members = {f"{name}.npy": npy(rows) for name, rows in random_features("abcd", seed=seed).items()}
        (tmp_path / "f.tgz").write_bytes(gzip.compress(write_tar(tmp_path / "f.tar", members).read_bytes()))
        return eventcap.prepare(features=tmp_path / "f.tgz", out=tmp_path / "shards", part=part)

    prepare(0, "1/2")
    with pytest.raises(EventcapError, match="differs in: features"):
        prepare(1, "2/2")
    assert len(Shards([prepare(0, "2/2")])) == 4


def test_text_that_comes_with_two_kinds_of_features_counts_once(tmp_path):
    members = {"a.npy": npy(np.ones((4, 3))), "a.txt": b"a cat"}
    tars = [write_tar(tmp_path / kind / "0.tar", members) for kind in ("rgb", "flow")]
    shards = Shards([eventcap.prepare(features=tars, out=tmp_path / "shards")])
    assert list(shards.captions()) == ["a cat"] and shards.stored_space.width == 6


def test_subtitles_are_narration_where_a_video_has_speech(tmp_path):
    """As annotations, they would be targets that a model can copy from its input."""
    members = {}
    for name, rows in random_features(["heard", "silent"]).items():
        facts = {"subtitles": [cue(1, 3, "add the salt")], "duration": 7}
        members |= {f"{name}.json": facts, f"{name}.npy": npy(rows)}
    members |= {"bare.npy": npy(rows), "titled.npy": npy(rows), "titled.txt": b"soup"}
    phrases = [{"start": 1, "end": 3, "text": "Add the salt."}]
    speech = write_json(tmp_path / "s.json", dict.fromkeys(["heard", "bare", "titled"], phrases))
    tar = write_tar(tmp_path / "0.tar", members)
    out = eventcap.prepare(features=tar, speech=speech, out=tmp_path / "s", accept=["missing-durations"])
    shards = Shards([out]).with_speech_features(True)
    [heard], [silent], [bare], [titled] = shards.all_references()
    assert heard.narrated and not shards.features(0)[:, shards.stored_space.width :].any()
    assert heard.video.events == bare.video.events == (Event(1, 3, ("Add the salt.",)),)
    assert heard.original.events == () and shards.manifests[0].repairs["videos_subtitles_unused"] == 1
    assert titled.video.clip and not titled.narrated
    assert silent.video.events == (Event(1, 3, ("add the salt",)),)
