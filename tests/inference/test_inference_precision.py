"""`--precision` in `predict` and `caption`. Here the hardware is said to have bf16, whether it has or not."""

import numpy as np
import pytest
import torch
from describer_cases import save_describer
from helpers import WIDTH, WORDS, example, network, tiny

import eventcap
from eventcap.core.files import read_json
from eventcap.core.precision import captioning_in
from eventcap.core.types import FeatureSpace
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import Vocabulary
from eventcap.inference.serving import ServedModel, Video
from eventcap.launch.cli import main
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import find_model
from eventcap.models.protocol import VideoInput
from eventcap.models.uedvc import predict as uedvc
from eventcap.models.uedvc.network import UedvcNetwork


@pytest.fixture(autouse=True)
def fast_bf16(monkeypatch):
    monkeypatch.setattr("eventcap.core.precision.has_fast_bf16", lambda _: True)


@pytest.fixture(scope="module")
def model(toy, tmp_path_factory):
    return eventcap.run_finetuning(
        tiny(toy / "val", 1, model__max_words=4), tmp_path_factory.mktemp("trained") / "run"
    )


def test_auto_is_bf16_only_for_a_wide_captioner_and_serving_agrees(toy, model, monkeypatch):
    features = Shards([toy / "val"]).stored_features(0)

    def confidence(**options):
        return eventcap.Captioner.load(model, **options)(features, duration=9, span=(1, 5))[0].confidence

    exact, rounded = confidence(precision="float32"), confidence(precision="bf16")
    assert confidence() == exact != rounded
    monkeypatch.setattr("eventcap.core.precision.LEAST_WIDTH_FOR_BF16", 0)
    [served] = ServedModel(find_model(model))([Video(features=features, duration=9, spans=[[1, 5]])])
    assert served.events[0].confidence == confidence() == rounded


def test_the_flag_changes_no_detected_span(toy, model, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(uedvc, "captioning_in", lambda *a: asked.append(a[0]) or captioning_in(*a))
    spans = []
    for precision in ("float32", "bf16"):
        out = tmp_path / f"{precision}.json"
        main(["predict", str(model), str(toy / "val"), "--precision", precision, "--out", str(out)])
        spans.append([event["timestamp"] for each in read_json(out)["results"].values() for event in each])
    assert spans[0] and spans[0] == spans[1] and set(asked) == {"float32", "bf16"}


def test_one_network_generates_events_in_float32_and_captions_them_in_bf16():
    module, space = network(), FeatureSpace("toy", WIDTH)
    module.event.pointer.stop.bias.data.fill_(-9)  # so that it finds events
    joint = UedvcNetwork(module, Vocabulary([f"word{n}" for n in range(WORDS)]), (space,))
    videos = [VideoInput(example().features, 9)]
    exact, rounded = (
        uedvc.detect_and_describe(joint, joint, videos, DecodingSettings(precision=precision), space)[0]
        for precision in ("float32", "bf16")
    )
    assert exact and [(e.start, e.end) for e in exact] == [(e.start, e.end) for e in rounded]


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.bfloat16), ("float32", torch.float32)])
def test_the_describer_is_loaded_in_the_precision(tmp_path, precision, dtype):
    captioner = eventcap.Captioner.load(describer=save_describer(tmp_path), precision=precision)
    captioner(np.zeros((2, 16, 16, 3), np.uint8), duration=1)
    assert [each.model.dtype for each in captioner._pipeline.predictor.model._loaded.values()] == [dtype]
