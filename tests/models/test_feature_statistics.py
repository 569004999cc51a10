import pytest
from helpers import entry, make_shards, random_features, tiny

import eventcap
from eventcap.models.folder import load_model


def test_a_model_that_does_not_standardise_still_refuses_unfamiliar_features(tmp_path):
    videos = {name: entry() for name in "abc"}
    near = make_shards(tmp_path / "near", videos)
    far = make_shards(tmp_path / "far", videos, {n: rows + 50 for n, rows in random_features(videos).items()})
    folder = eventcap.run_finetuning(tiny(near, 1, "paper"), tmp_path / "run")
    assert eventcap.predict(folder, near, clip=True).keys() == videos.keys()
    with pytest.raises(eventcap.EventcapError, match="unfamiliar-features"):
        eventcap.predict(folder, far, clip=True)
    reader = load_model(folder).detector.module.video.input(0)
    assert reader.mean.any() and reader.standardize(reader.mean).equal(reader.mean)
