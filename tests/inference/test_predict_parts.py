"""`predict` and `align` in parts: the file of one process, and never a mixture of two models."""

from functools import partial

import pytest
from helpers import random_features, tiny, write_hdf5

import eventcap
from eventcap import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.datasets.features.read import FeatureReader
from eventcap.datasets.shards.read import Shards
from eventcap.inference.predictor import Predictor


@pytest.fixture(scope="module")
def model(toy, tmp_path_factory):
    return eventcap.run_finetuning(tiny(toy / "val", 1), tmp_path_factory.mktemp("trained") / "run")


def test_three_parts_one_of_them_interrupted_write_the_file_of_one_process(toy, model, tmp_path, monkeypatch):
    predict = partial(eventcap.predict, model, toy / "val", given_events=True, batch_size=2)
    assert predict(out=tmp_path / "whole.json") == predict()
    part = partial(predict, out=(out := tmp_path / "parts.json"))
    assert part(part="3/3") == {}
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        once = [Predictor.predict]
        patch.setattr(Predictor, "predict", lambda *arguments: once.pop()(*arguments))
        part(part="2/3")
    with pytest.raises(EventcapError, match="lacks parts 1/3, 2/3"):
        eventcap.evaluate(out, references=toy / "val")
    with pytest.raises(EventcapError, match="differs in: --beam-size"):
        part(part="1/3", beam_size=2)
    part(part="1/3")
    part(part="2/3")
    assert out.read_bytes() == (tmp_path / "whole.json").read_bytes()
    left = {file.name for file in tmp_path.iterdir() if file.suffix != ".checksum"}
    assert left == {"parts.json", "whole.json"}


def test_a_part_of_caption_reads_only_its_own_features(toy, model, tmp_path, monkeypatch):
    width = Shards([toy / "val"]).stored_space.width
    features = write_hdf5(tmp_path / "f.h5", random_features("abcd", width=width))
    seen, read = [], FeatureReader.read
    monkeypatch.setattr(FeatureReader, "read", lambda *given: seen.append(given[1]) or read(*given))
    options = {"out": tmp_path / "out", "duration": 9, "clip": True, "beam_size": 1}
    own = eventcap.caption(model, features, part="1/2", **options)
    assert seen == list(own) and 0 < len(own) < 4
    eventcap.caption(model, features, part="2/2", **options)
    assert sorted(read_json(tmp_path / "out/captions.json")["results"]) == list("abcd")

    # Another file may repeat these videos, but may not give their ids to others.
    eventcap.caption(model, write_hdf5(tmp_path / "g.h5", random_features("abcde", width=width)), **options)
    with pytest.raises(EventcapError, match="--accept replaced-videos"):
        eventcap.caption(model, write_hdf5(tmp_path / "h.h5", random_features("b", width=width)), **options)


def test_a_file_that_arrives_during_the_work_is_not_replaced(toy, model, tmp_path, monkeypatch):
    out, predict = tmp_path / "out.json", Predictor.predict
    monkeypatch.setattr(Predictor, "predict", lambda *given: out.write_text("mine") and predict(*given))
    with pytest.raises(EventcapError, match="which it did not write"):
        eventcap.predict(model, toy / "val", clip=True, beam_size=1, out=out)
    assert out.read_text() == "mine"


def test_align_in_parts_writes_the_file_of_one_process(toy, tmp_path):
    settings = {"weakly.steps": 1, "weakly.fewest_captions": 1}
    config = eventcap.load_config(train=toy / "val", preset="tiny", settings=settings)
    align = partial(eventcap.align, eventcap.run_weakly(config, tmp_path / "run"), toy / "val")
    align(out=(whole := tmp_path / "whole.json"))
    for part in ("2/2", "1/2"):
        align(out=tmp_path / "parts.json", part=part)
    assert (
        (tmp_path / "parts.json").read_bytes() == whole.read_bytes() == json_bytes(read_json(whole), indent=1)
    )
