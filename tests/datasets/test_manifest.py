"""A manifest has no checksum of its own, so its facts are checked against the shards' content."""

import json

import pytest
from helpers import entry, make_shards

import eventcap
from eventcap import EventcapError
from eventcap.datasets.shards.read import Shards


@pytest.fixture
def shards(tmp_path):
    annotations = {name: entry() for name in "abc"} | {"d": entry(9.5)}
    folder = make_shards(tmp_path, annotations, videos_per_shard=2)
    assert eventcap.inspect(folder, verify=True)["videos"] == 4
    return folder


def alter(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("width", [-1, 0, 5, 7, 10**12])
def test_a_wrong_width_is_refused_on_opening(shards, width):
    alter(shards, lambda manifest: manifest["feature_space"].update(width=width))
    with pytest.raises(EventcapError, match=rf"manifest\.json is altered: .*width of {width}"):
        Shards([shards])


def move_a_video(manifest):
    manifest["shards"][0]["videos"], manifest["shards"][1]["videos"] = 1, 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(events=9), "counts 9 events, and the index has 8"),
        (lambda manifest: manifest.update(captions=0), "counts 0 captions"),
        (lambda manifest: manifest.update(references=2), "counts 2 references"),
        (lambda manifest: manifest.update(skipped=["b"]), "video b as skipped"),
        (lambda manifest: manifest.update(repairs={}), "counts 0 events_past_end"),
        (lambda manifest: manifest["repairs"].update(durations_unknown=5), "unknown durations"),
        (lambda manifest: manifest["shards"].reverse(), "fails its checksum"),
        (move_a_video, "do not end with that file"),
    ],
)
def test_verify_refuses_a_fact_that_the_content_contradicts(shards, change, cause):
    alter(shards, change)
    with pytest.raises(EventcapError, match=cause):
        eventcap.inspect(shards, verify=True)
