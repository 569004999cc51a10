"""Shards at a URL, from loopback servers that drop connections, stall, or ignore Range."""

import base64
import json
import os
import pickle
import shutil
import tempfile
import time

import numpy as np
import pytest
from helpers import entry, free_port, make_shards, random_features, write_json
from servers import serve
from torch.utils.data import DataLoader

import eventcap
from eventcap import EventcapError
from eventcap.core.files import cache_folder
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Mixture
from eventcap.datasets.shards import read, remote
from eventcap.datasets.shards.read import Shards
from eventcap.launch.cli import main

VIDEOS = [f"video{number}" for number in range(12)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `shards`: four of three videos each."""
    folder = tmp_path_factory.mktemp("served")
    annotations = {name: entry(events=[(0, 4, f"{name} begins"), (5, 10, "a dog sits")]) for name in VIDEOS}
    make_shards(folder, annotations, random_features(VIDEOS, rows=100, width=500), videos_per_shard=3)
    return folder


@pytest.fixture(autouse=True)
def own_cache_and_short_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(remote, "_LONGEST_PAUSE", 0.01)
    remote._filesystem.cache_clear()  # an earlier client has another test's time-outs and endpoint


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_AT_FIRST", 0.05)
    monkeypatch.setattr(remote, "_RETRY", 0.05)


@pytest.fixture
def s3(root, tmp_path, monkeypatch):
    """A mock whose bucket `shards` is the folder of that name. Nothing but it can be contacted."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serve(root) as server:
        for name, value in {
            "ENDPOINT_URL": server.url,
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": tmp_path / "none",
            "SHARED_CREDENTIALS_FILE": tmp_path / "none",
            "MAX_ATTEMPTS": 1,
        }.items():
            monkeypatch.setenv(f"AWS_{name}", str(value))
        yield server


def unreliable(number, path):
    return ["cut", "hang up", None, 503, "cut", None, 429, None, None][number % 9]


def assert_same(shards, root):
    local = Shards([root / "shards"])
    assert (shards.checksum, list(shards.entries)) == (local.checksum, list(local.entries))
    assert shards.annotations() == local.annotations()
    for video in range(len(local)):
        np.testing.assert_array_equal(shards.features(video), local.features(video))


def gets(server, suffix):
    return [headers for method, path, headers in server.requests if method == "GET" and suffix in path]


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_change_nothing(root, ranges):
    with serve(root, unreliable, ranges) as server:
        assert_same(Shards([f"{server.url}/shards/"]), root)
        assert eventcap.inspect(f"{server.url}/shards", verify=True) == eventcap.inspect(root / "shards")


def test_a_video_costs_one_request_for_its_own_bytes_and_annotations_one_in_all(root):
    with serve(root) as server:
        shards = Shards([f"{server.url}/shards"])
        assert len(list(shards.captions())) == 24 and shards.annotations()
        assert (len(gets(server, "index.jsonl")), gets(server, ".tar")) == (1, [])
        shards.features(4)
    offset, size, _ = shards.entries[4].features
    assert [headers["Range"] for headers in gets(server, ".tar")] == [f"bytes={offset}-{offset + size - 1}"]


def test_without_ranges_each_shard_is_downloaded_once(root, capsys):
    with serve(root, ranges=False) as server:
        for _ in range(2):
            assert_same(Shards([f"{server.url}/shards"]), root)
    assert len([headers for headers in gets(server, ".tar") if "Range" not in headers]) == 4
    assert "ignores Range" in capsys.readouterr().err


def test_the_cache_keeps_to_its_limit(root, monkeypatch):
    limit = 2.5 * (root / "shards/shard-000000.tar").stat().st_size
    monkeypatch.setenv("EVENTCAP_CACHE_GB", str(limit / 1e9))
    held = []

    def measure(number, path):
        held.append(sum(file.stat().st_size for file in cache_folder().glob("*.copy")))

    with serve(root, measure, ranges=False) as server:
        shards = Shards([f"{server.url}/shards"])
        assert_same(shards, root)
        measure(0, "")
        assert limit / 2 < max(held) <= limit
        monkeypatch.setenv("EVENTCAP_CACHE_GB", "0.0001")
        with pytest.raises(EventcapError, match="more than EVENTCAP_CACHE_GB allows"):
            shards.features(0)


def rows_of(location, steps):
    """What a worker that is given these steps reads."""
    train = Mixture([location])
    feed = Feed(train, [BatchKind("all", 1, lambda source: [1] * 12)], seed=0, steps=20, batch_size=5)
    shards = train.sources[0].shards
    for step in steps:
        for draw in feed.draw(step, range(5))[2]:
            yield shards.references(draw.video), shards.features(draw.video).tobytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_prefetching_gives_the_rows_of_the_disk_whatever_the_server_does(root, ranges):
    with serve(root, unreliable, ranges) as server:
        assert list(rows_of(f"{server.url}/shards", range(9))) == list(rows_of(root / "shards", range(9)))


def test_a_worker_has_its_coming_rows_before_it_needs_them_and_never_a_large_index(root, monkeypatch):
    monkeypatch.setattr(read, "_SMALL_INDEX_BYTES", 0)
    expected = list(rows_of(root / "shards", range(1, 20, 3)))
    with serve(root) as server:
        rows = rows_of(f"{server.url}/shards", range(1, 20, 3))
        found = [next(rows) for _ in range(6)]  # the second step shows that every third is this worker's
        wanted = len({features for _, features in expected[5:]})
        deadline = time.monotonic() + 30
        while len(gets(server, ".tar")) < 5 + wanted and time.monotonic() < deadline:
            time.sleep(0.01)
        assert found + list(rows) == expected
    assert (len(gets(server, ".tar")), gets(server, "index.jsonl")) == (5 + wanted, [])
    assert time.monotonic() < deadline
    with serve(root) as server:
        found = list(Shards([f"{server.url}/shards"]).all_references([7, 2]))
    assert found == list(Shards([root / "shards"]).all_references([7, 2])) and not gets(server, "index.jsonl")


def test_http_proxy_is_honoured(root, monkeypatch):
    with serve(root) as proxy:  # it answers a request for any URL from its own folder
        monkeypatch.setenv("http_proxy", proxy.host)
        monkeypatch.setenv("no_proxy", "")
        url = f"http://127.0.0.1:{free_port()}/shards"
        assert list(rows_of(url, range(2))) == list(rows_of(root / "shards", range(2)))
    assert all(path.startswith(url) for _, path, _ in proxy.requests)


class Sums:
    def __init__(self, shards):
        self.shards = shards

    def __getitem__(self, video):
        return self.shards.references(video)[0].video.id, float(self.shards.features(video).sum(dtype=float))


@pytest.mark.parametrize("ranges", [True, False])
def test_workers_read_beside_their_parent(root, ranges):
    expected = [list(Sums(Shards([root / "shards"]))[video]) for video in range(12)]
    with serve(root, unreliable, ranges) as server:
        sums = Sums(Shards([f"{server.url}/shards"]))
        loader = DataLoader(
            sums,
            batch_size=None,
            sampler=range(12),
            num_workers=2,
            multiprocessing_context="fork",
            timeout=60,
        )
        assert list(loader) == expected
        assert list(pickle.loads(pickle.dumps(sums))[5]) == expected[5]


def test_a_stalled_request_is_given_up_and_repeated(root, monkeypatch):
    monkeypatch.setattr(remote, "_TIMEOUT", 0.3)
    with serve(root) as server:
        shards = Shards([f"{server.url}/shards"])
        fates = iter(["stall"])
        server.fault = lambda number, path: next(fates, None)
        assert_same(shards, root)


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        ("hang up", "drops the connection, also on retrying"),
        (503, "503 Service Unavailable, also on retrying"),
        (403, "403 Forbidden. Check the URL and the credentials"),
        (404, "is missing"),
        ("stall", "does not answer"),
    ],
)
def test_a_lasting_fault_names_the_shard_and_no_secret(root, impatient, monkeypatch, fate, cause):
    with serve(root) as server:
        shards = Shards([f"http://me:hunter2@{server.host}/shards?token=sesame"])
        assert shards.label == f"{server.url}/shards"
        if fate == "stall":
            monkeypatch.setattr(remote, "_TIMEOUT", 0.1)
            remote._filesystem.cache_clear()
        server.fault = lambda number, path: fate
        with pytest.raises(EventcapError, match=rf"{server.url}/shards/shard-000001\.tar.*{cause}") as caught:
            shards.features(3)
    assert "hunter2" not in str(caught.value) and "sesame" not in str(caught.value)
    for _, path, headers in server.requests:
        assert path.endswith("?token=sesame")
        assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"


def test_a_signed_url_is_sent_as_given(root, tmp_path):
    shutil.copytree(root / "shards", tmp_path / "a%20b%7E")
    query = "?sig=a%2Fb%3d+c%7E&to=me@x"
    with serve(tmp_path) as server:
        assert list(rows_of(f"{server.url}/a b%7E{query}", range(2))) == list(
            rows_of(root / "shards", range(2))
        )
    assert all(path.endswith(query) for _, path, _ in server.requests)


def test_wrong_urls(root, impatient):
    with serve(root) as server:
        for url, cause in {
            f"{server.url}/other?hunter2": "other is not a folder of shards",
            f"http://me:hunter2@127.0.0.1:{free_port()}/shards": "Cannot connect.*Check the URL",
            f"http://me:hunter2/3@{server.host}/shards": "malformed",
            f"ftp://me:hunter2@{server.host}/shards": "should start with http",
        }.items():
            with pytest.raises(EventcapError, match=cause) as caught:
                eventcap.inspect(url)
            assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_damaged_remote_shard_is_named(root, tmp_path, ranges):
    tar = shutil.copytree(root / "shards", tmp_path / "shards") / "shard-000002.tar"
    content = tar.read_bytes()
    with serve(tmp_path, ranges=ranges) as server:
        shards = Shards([url := f"{server.url}/shards"])
        for damaged in (content[:5000] + b"?" + content[5001:], content[:5000], content + bytes(512)):
            tar.write_bytes(damaged)
            with pytest.raises(EventcapError, match=r"shard-000002\.tar is (truncated or )?altered"):
                eventcap.inspect(url, verify=True)
            if len(damaged) <= len(content):
                with pytest.raises(EventcapError, match=r"shard-000002\.tar is (damaged|altered)"):
                    shards.features(6)


def test_the_commands_take_urls(root, tmp_path, capsys):
    results = {name: [{"sentence": "", "timestamp": [0, 4]}] for name in VIDEOS}
    predictions = str(write_json(tmp_path / "predictions.json", {"results": results}))
    with serve(root) as server:
        main(["inspect", f"{server.url}/shards", "--json", "--verify"])
        assert json.loads(capsys.readouterr().out)["videos"] == 12
        main(["evaluate", predictions, "--references", f"{server.url}/shards", "--json"])
    assert json.loads(capsys.readouterr().out)["recall"] == 50
    assert eventcap.inspect((root / "shards").as_uri())["videos"] == 12


def test_prepare_does_not_take_a_url_for_a_folders_name(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EventcapError, match="not URLs"):
        eventcap.prepare(root / "annotations.json", features=root / "features.h5", out="s3://shards")


def test_s3(root, s3):
    s3.fault = lambda number, path: {3: "hang up", 9: "cut", 12: 503, 15: "hang up"}.get(number)
    assert_same(Shards(["s3://shards"]), root)
    assert eventcap.inspect("s3://shards/", verify=True) == eventcap.inspect(root / "shards")
    assert list(rows_of("s3://shards", range(3))) == list(rows_of(root / "shards", range(3)))
    assert all("Credential=dummy/" in headers["Authorization"] for *_, headers in s3.requests)

    with pytest.raises(EventcapError, match="s3://shards/other is not a folder of shards"):
        Shards(["s3://shards/other"])
    with pytest.raises(EventcapError, match=r"^The URL of s3://shards holds credentials"):
        Shards(["s3://key:hunter2@shards"])
    s3.fault = lambda number, path: 403
    with pytest.raises(EventcapError, match="Check the URL and the credentials"):
        Shards(["s3://shards"])


def test_s3_without_s3fs_says_what_to_install(s3, monkeypatch):
    monkeypatch.setattr(remote, "find_spec", lambda name: None)
    with pytest.raises(EventcapError, match=r"pip install s3fs"):
        Shards(["s3://shards"])
