"""Several sources, several feature spaces, and stitched clips."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import entry, make_shards, msrvtt, random_features, records, tiny
from hypothesis import given
from hypothesis import strategies as st

import eventcap
from eventcap import EventcapError
from eventcap.core.types import Event, FeatureSpace, Video
from eventcap.datasets.sampling.stitching import choose_clips, stitch
from eventcap.launch.resolve import open_data
from eventcap.models.folder import load_model
from eventcap.models.start import load_start, starting_model
from eventcap.pretrain.task import Pretraining

ANIMALS = ["ant", "bee", "cat", "dog", "elk", "fox"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Untrimmed videos, clips with the same features, and clips with wider ones."""
    folder = tmp_path_factory.mktemp("sources")
    clips = {f"clip-{name}": [f"the {name} sleeps", f"the {name} rests"] for name in ANIMALS}
    wide = {f"wide-{n}": ["a river flows"] for n in range(18)}
    return [
        make_shards(folder / "dense", {f"dense-{n}": entry() for n in range(6)}, feature_space="c3d"),
        make_shards(folder / "clips", msrvtt(clips), random_features(clips, rows=8), feature_space="c3d"),
        make_shards(folder / "wide", msrvtt(wide), random_features(wide, width=9), feature_space="i3d"),
    ]


@pytest.fixture(scope="module")
def pretrained(sources, tmp_path_factory):
    return eventcap.run_pretraining(tiny(sources, 36, weights=[1, 1, 1]), tmp_path_factory.mktemp("mixed"))


def batches(config, rows=1):
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, config.seed)
    return [task.batch(step, range(rows)) for step in range(config.pretrain.steps)]


@pytest.mark.parametrize(
    ("weights", "shares"), [(None, (0.2, 0.2, 0.6)), ([4, 3, 1], (0.5, 0.375, 0.125))], ids=["sizes", "given"]
)
def test_lambda_holds_and_the_weights_share_it_out(sources, weights, shares):
    drawn = batches(tiny(sources, 2000, weights=weights, pretrain__lambda=0.75))
    assert all(
        batch.source == f"{batch.video_ids[0].partition('-')[0].replace('clip', 'clips')}-shards"
        for batch in drawn
    )
    counts = Counter((batch.type, batch.source.removesuffix("-shards")) for batch in drawn)
    expected = {("two_modality", "dense"): 0.25} | {
        ("three_modality", name): 0.75 * share
        for name, share in zip(("dense", "clips", "wide"), shares, strict=True)
    }
    assert {key: count / 2000 for key, count in counts.items()} == pytest.approx(expected, abs=0.03)


def test_losses_are_logged_by_source(pretrained):
    logged = {
        key
        for record in records(pretrained.parent)
        for key in record
        if key.startswith("loss_") and "/" in key
    }
    assert logged == {"loss_mefm/dense-shards", "loss_spans/dense-shards"} | {
        f"loss_{loss}/{name}-shards" for loss in ("mlm", "mvfr") for name in ("dense", "clips", "wide")
    }


def test_each_feature_space_trains_its_own_projection(sources):
    config = tiny(sources, 40, pretrain__lambda=1)
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    trained = set()
    for step in range(40):
        batch = task.batch(step, range(2))
        task.module.zero_grad()
        sum(task.loss(batch.inputs).values()).backward()
        inputs = task.module.video.inputs
        trained |= {
            (batch.source, each.projection.in_features)
            for each in inputs
            if each.projection.weight.grad is not None
        }
    assert trained == {("dense-shards", 6), ("clips-shards", 6), ("wide-shards", 9)}


@pytest.mark.parametrize("chosen", [0, 2])
def test_fine_tuning_carries_on_with_its_datas_projection(sources, pretrained, chosen):
    config = tiny(sources[chosen], init=pretrained)
    before = load_model(pretrained).networks["pretrained"]
    after = starting_model(config, open_data(config).train, "captioner", load_start(pretrained)).captioner
    [space] = after.feature_spaces
    torch.testing.assert_close(
        after.module.video.input(0).state_dict(),
        before.module.video.input(before.input_for(space)).state_dict(),
    )
    torch.testing.assert_close(
        after.module.cross_encoder.state_dict(), before.module.cross_encoder.state_dict()
    )
    assert space.width == (6, None, 9)[chosen]


def test_a_model_learns_new_features_only_when_asked(pretrained, toy, tmp_path):
    with pytest.raises(EventcapError, match=r"'toy'.*'c3d'.*'i3d'.*--new-feature-space"):
        eventcap.run_finetuning(tiny(toy / "train", init=pretrained), tmp_path)
    model = eventcap.run_finetuning(tiny(toy / "train", 2, init=pretrained, new_feature_space=True), tmp_path)
    assert load_model(model).feature_spaces == (FeatureSpace("toy", 32),)
    assert len(eventcap.predict(model, toy / "val")) == 9


def test_a_model_fine_tuned_on_two_feature_spaces_captions_both(sources, tmp_path):
    model = eventcap.run_finetuning(tiny(sources[1:], 120, weights=[3, 1], model__clip_samples=0), tmp_path)
    clips, wide = (eventcap.predict(model, shards) for shards in sources[1:])
    assert [events[0].sentence.split()[1] for events in clips.values()] == ANIMALS
    assert {events[0].sentence for events in wide.values()} == {"a river flows"}


def test_the_recipe_pretrains_on_all_and_fine_tunes_on_the_target(sources, tmp_path):
    eventcap.run_recipe(tiny(sources[::-1], 2, weights=[1, 2, 3]), tmp_path)
    first, second = (
        eventcap.load_config(file=tmp_path / f"{s}/config.yaml") for s in ("pretrain", "finetune")
    )
    assert (len(first.train), second.train, second.weights) == (3, [str(sources[0])], [3])


def test_a_source_of_no_use_is_named(sources, capsys):
    batches(tiny(sources[:2], 1, pretrain__lambda=0))
    assert "clips/shards has nothing that this training can use" in capsys.readouterr().err


def test_weights_are_checked_and_belong_to_the_run(sources, pretrained):
    with pytest.raises(EventcapError, match="2 numbers, for the 3 sources"):
        tiny(sources, weights=[1, 2])
    with pytest.raises(EventcapError, match=r"weights\.1 should be greater than 0"):
        tiny(sources, weights=[1, 0, 1])
    with pytest.raises(EventcapError, match="differs in weights"):
        eventcap.run_pretraining(tiny(sources, 36, weights=[1, 1, 2]), pretrained.parent)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(0, 2**32))
def test_a_stitched_videos_events_tile_it_and_hold_their_own_clips(lengths, seed):
    rng = np.random.default_rng(seed)
    chosen = choose_clips(0, range(len(lengths)), rng)
    assert 0 in chosen and min(2, len(lengths)) <= len(set(chosen)) == len(chosen) <= 6
    clips = [
        (
            Video(str(n), 5, (Event(0, 5, (f"clip {n}",)),), True),
            np.c_[np.full(lengths[n], n), range(lengths[n])],
        )
        for n in chosen
    ]
    video, features = stitch(clips, rng)
    assert [event.start for event in video.events] + [video.duration] == [0] + [e.end for e in video.events]
    assert video.duration == len(features) and not video.clip
    for n, event in zip(chosen, video.events, strict=True):
        clip, row = features[event.start : event.end].T
        assert set(clip) == {n} and event.captions == (f"clip {n}",) and set(np.diff(row)) <= {1}


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_stitched_clips_feed_every_task_with_their_own_captions(sources, preset):
    config = tiny(sources[1], 30, preset, stitch=True, pretrain__mask_rate=0)
    drawn = batches(config)
    assert {batch.type for batch in drawn} == {"two_modality", "three_modality"}
    words = starting_model(config, open_data(config).train, "pretrained").networks["pretrained"].vocabulary
    for batch in drawn:
        if (blocks := batch.inputs.captions) is not None:
            animals = [name.removeprefix("clip-") for name in batch.video_ids[0].split("+")]
            said = np.where(blocks.words.asked, blocks.words.target, blocks.words.token)[:, 2]
            assert words.decode(said.tolist()).split() == [
                animals[p - 1] for p in blocks.events.position[:, 0]
            ]


@pytest.mark.slow
def test_stitched_clips_alone_teach_detection(sources, tmp_path):
    model = eventcap.run_finetuning(
        tiny(sources[1], 250, stitch=True, finetune__batch_size=16), tmp_path / "run"
    )
    clips = random_features(ANIMALS, rows=8)
    features = {"v": np.concatenate([clips["elk"][:4], clips["ant"], clips["cat"][:5]])}
    video = make_shards(tmp_path, {"v": {"duration": 17}}, features, feature_space="c3d")
    found = [
        (event.start, event.end, event.sentence.split()[1]) for event in eventcap.predict(model, video)["v"]
    ]
    assert [name for *_, name in found] == ["elk", "ant", "cat"]
    np.testing.assert_allclose([times for *times, _ in found], [(0, 4), (4, 12), (12, 17)], atol=1.01)
