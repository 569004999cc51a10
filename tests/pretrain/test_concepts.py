"""Concept features: the tagger, its labels, its folds, and the models that carry it."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import entry, make_shards, msrvtt, random_features, records, tiny
from torch import nn
from torch.testing import assert_close

import eventcap
from eventcap import EventcapError
from eventcap.core.distributed.world import World
from eventcap.datasets.text import concept_shares
from eventcap.launch.resolve import open_data
from eventcap.models.concept_tagger import ConceptNetwork, ConceptNetworkSettings
from eventcap.models.folder import load_model, save_model
from eventcap.pretrain.concept_task import ConceptTagging


def tagging(shards, **settings):
    config = tiny(shards, val=shards, concepts__fewest_captions=1, **settings)
    return ConceptTagging(open_data(config), config.concepts, config.model.max_frames, 0)


def everything(task):
    return next(task.validation_batches(World(0, 1, torch.device("cpu")), 100))


@pytest.fixture(scope="module")
def tagger(toy, tmp_path_factory):
    config = tiny(toy / "train", val=toy / "val", concepts__steps=60, concepts__validate_every=20)
    return eventcap.run_concepts(config, tmp_path_factory.mktemp("tagger"))


def test_concepts_are_common_noun_and_verb_lemmas():
    captions = [
        "Two men are dancing on the stage.",
        "A man dances while she is there",
        "The dogs danced; dance!",
    ]
    assert concept_shares(captions, fewest=2) == pytest.approx({"dance": 1, "man": 2 / 3})


@pytest.mark.real_data
def test_activitynet_has_about_as_many_concepts_as_published(real_data):
    from eventcap.datasets.annotations.read import read_annotations

    videos = read_annotations(real_data / "activitynet/train.json").values()
    captions = (caption for video in videos for event in video.events for caption in event.captions)
    assert len(concept_shares(captions, fewest=6)) == pytest.approx(2186, rel=0.1)


def test_the_bilstm_equals_torchs_on_each_video_alone():
    network = ConceptNetwork(ConceptNetworkSettings(width=8, layers=2, folds=1), 5, 3).eval()
    stock = nn.LSTM(5, 4, num_layers=2, bidirectional=True, batch_first=True)
    stock.load_state_dict(
        {
            name.replace("l0", f"l{depth}") + suffix: weight
            for suffix, layers in (("", network.folds[0].forwards), ("_reverse", network.folds[0].backwards))
            for depth, layer in enumerate(layers)
            for name, weight in layer.state_dict().items()
        }
    )
    features, lengths = torch.randn(3, 7, 5), torch.tensor([7, 4, 1])
    states = network(features, torch.arange(7) < lengths[:, None])
    for row, length in enumerate(lengths):
        assert_close(states[row, :length], stock(features[row, :length])[0])


def test_labels_and_losses_against_plain_arithmetic(tmp_path):
    video = entry(6, [(0, 4, "a man runs"), (3, 5, "dogs run")])
    task = tagging(
        make_shards(tmp_path, {"v": video}, random_features("v", rows=6)), concepts__network__folds=1
    )
    batch = everything(task)
    concepts = [[1, 0, 1]] * 3 + [[1, 1, 1], [1, 1, 0], [0, 0, 0]]  # run, dog, man
    boundaries = [[1, 0, 0], [0, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1], [0, 0, 0]]
    tags = task.module.tag(task.module(batch.inputs.rows.features, batch.inputs.rows.present)[0])

    def by_hand(logits, labels):
        chances = logits.sigmoid().flatten().tolist()
        return -sum(
            math.log(p if label else 1 - p) for p, label in zip(chances, np.ravel(labels), strict=True)
        )

    assert batch.targets == {"concepts": 6, "boundaries": 6}
    assert {name: loss.item() for name, loss in task.loss(batch.inputs).items()} == pytest.approx(
        {"concepts": by_hand(tags.concepts, concepts), "boundaries": by_hand(tags.boundaries, boundaries)},
        rel=1e-3,
    )


def test_clips_teach_no_boundaries(tmp_path):
    task = tagging(make_shards(tmp_path, msrvtt({"c": ["a dog runs"]}), random_features("c")))
    batch = task.batch(0, range(1))
    assert batch.targets == {"concepts": 10, "boundaries": 0} and task.loss(batch.inputs)["boundaries"] == 0


def in_fold(fold):
    """The `fold_rows` of a batch of one video."""
    return [torch.arange(int(number == fold)) for number in range(3)]


def test_a_video_trains_every_bilstm_but_the_one_that_gives_its_features(toy):
    task = tagging(toy / "train")
    folds = set()
    for step in range(12):
        inputs = task.batch(step, range(1)).inputs
        [fold] = inputs.folds.tolist()
        for part, expected in ((sum(task.loss(inputs).values()), False), (None, True)):
            task.module.zero_grad()
            rows = inputs.rows
            (
                task.module(rows.features, rows.present, in_fold(fold)).sum() if part is None else part
            ).backward()
            reached = [
                any(w.grad is not None and w.grad.any() for w in each.parameters())
                for each in task.module.folds
            ]
            assert reached == [(number == fold) == expected for number in range(3)]
        folds.add(fold)
    assert folds == {0, 1, 2}


def test_out_of_fold_features_are_no_better_than_those_of_new_videos(tmp_path):
    """The captions have nothing to do with the features, so only a memory of the labels can tag them."""
    words = np.random.default_rng(0).choice(["dog", "cat", "horse", "bird"], 60)
    videos = {f"v{n}": entry(10, [(0, 10, f"a {word}")]) for n, word in enumerate(words)}
    shards = make_shards(tmp_path, videos, random_features(videos, width=40))
    right = {}
    for folds in (1, 3):
        config = tiny(shards, concepts__steps=80, concepts__network__folds=folds, concepts__batch_size=20)
        model = load_model(eventcap.run_concepts(config, tmp_path / str(folds)))
        batch = everything(tagging(shards))
        rows = batch.inputs.rows
        states = model.module(rows.features, rows.present, model.fold_rows(batch.video_ids))
        best = model.module.tag(states).concepts.mean(dim=1).argmax(dim=1)
        right[folds] = np.mean(np.array(model.concepts)[best] == words)
    assert right[1] > 0.8 and right[3] < 0.45


def test_the_tagger_learns_in_the_common_loop(tagger):
    first, *_, last = (record for record in records(tagger.parent) if "val_loss" in record)
    assert last["val_loss_concepts"] < first["val_loss_concepts"]
    assert last["val_loss_boundaries"] < first["val_loss_boundaries"]
    assert eventcap.inspect(tagger)["concepts"] == len(load_model(tagger).concepts) > 10


def test_a_model_carries_its_tagger_and_applies_it(toy, tagger, tmp_path):
    copy = shutil.copytree(tagger, tmp_path / "tagger")
    pretrained = eventcap.run_pretraining(tiny(toy / "train", concept_model=copy), tmp_path / "one")
    shutil.rmtree(copy)
    folder = eventcap.run_finetuning(tiny(toy / "train", val=toy / "val", init=pretrained), tmp_path / "two")
    model = load_model(folder)
    concepts = model.captioner.concepts.module
    assert_close(concepts.state_dict(), load_model(tagger).module.state_dict())

    concepts.mean.add_(3)
    save_model(model, tmp_path / "altered")
    before, after = (
        eventcap.predict(each, toy / "val", given_events=True) for each in (folder, tmp_path / "altered")
    )
    assert before != after


def test_the_recipe_trains_concepts_for_its_target_source(toy, tmp_path):
    clips = make_shards(tmp_path, msrvtt({"c": ["a dog runs"]}), random_features("c"))
    settings = {"train_concepts": True, "weights": [1, 1]}
    eventcap.run_recipe(tiny([clips, toy / "train"], concepts__steps=2, **settings), tmp_path / "run")
    model = eventcap.run_recipe(tiny([clips, toy / "train"], concepts__steps=3, **settings), tmp_path / "run")
    assert (tmp_path / "run/pretrain.earlier-1").exists() and (tmp_path / "run/finetune.earlier-1").exists()
    pretrained = load_model(tmp_path / "run/pretrain").networks["pretrained"].module
    assert [each.projection.in_features for each in pretrained.video.inputs] == [6, 32 + 32]
    assert len(eventcap.predict(model, toy / "val")) == 9


def test_mistakes_with_concepts_are_named(toy, tagger, tmp_path):
    chinese = make_shards(tmp_path, {"v": entry(10, [(0, 5, "一只猫在睡觉")])})
    out = tmp_path / "out"
    for attempt, cause in (
        (lambda: eventcap.run_concepts(tiny(chinese), out), "No English noun or verb"),
        (lambda: eventcap.run_concepts(tiny([chinese, toy / "train"]), out), "one kind of features"),
        (lambda: eventcap.run_pretraining(tiny(chinese, concept_model=tagger), out), "'toy'.*'unnamed'"),
        (
            lambda: eventcap.run_pretraining(
                tiny(toy / "train", concept_model=tagger, model__max_frames=8), out
            ),
            "32 frames",
        ),
        (lambda: tiny(toy / "train", init=tagger), "--concept-model"),
        (lambda: eventcap.predict(tagger, toy / "val"), "only gives concept features"),
    ):
        with pytest.raises(EventcapError, match=cause):
            attempt()
    assert not out.exists()


@pytest.mark.parametrize("average_folds", [False, True])
def test_a_new_video_gets_one_folds_states_unless_the_model_averages_them(average_folds):
    network = ConceptNetwork(ConceptNetworkSettings(width=8, average_folds=average_folds), 5, 3).eval()
    for weight in network.folds[1].parameters():
        nn.init.normal_(weight)
    features, present = torch.randn(1, 7, 5), torch.ones(1, 7, dtype=torch.bool)
    in_training = torch.stack([network(features, present, in_fold(fold)) for fold in range(3)])
    assert_close(network(features, present), in_training.mean(dim=0) if average_folds else in_training[0])
