"""Pretraining, fine-tuning and prediction together, on the awkward data that users have."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import yaml
from helpers import entry, make_shards, msrvtt, random_features, records, run, tiny, two_ranks, write_json

import eventcap
from eventcap import EventcapError
from eventcap.core.distributed.world import World
from eventcap.launch.resolve import open_data
from eventcap.models.folder import load_model, save_model
from eventcap.models.start import starting_model
from eventcap.pretrain.task import Pretraining

CAPTIONS = [
    "a man rides a horse",
    "two girls skip rope",
    "the chef slices an onion",
    "waves",
    "un garçon boit du café",
    "一只猫在睡觉",
    "a man rides a bike",
    "someone paints the fence white",
]
EIGHT = {f"v{n}": entry(10, [(n, n + 3, caption)]) for n, caption in enumerate(CAPTIONS)}


def sentences(predictions):
    return [event.sentence for events in predictions.values() for event in events]


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    """A folder with the shards of eight videos, and a model overfitted to them."""
    folder = tmp_path_factory.mktemp("eight")
    shards = make_shards(folder, EIGHT, feature_space="ours")
    shutil.copytree(eventcap.run_finetuning(tiny(shards, 200), folder / "run"), folder / "model")
    return folder


@pytest.mark.parametrize("beam_size", [1, 3])
def test_eight_videos_are_learned_by_heart(eight, tmp_path, beam_size):
    eventcap.predict(
        eight / "model", eight / "shards", out=tmp_path / "p.json", beam_size=beam_size, batch_size=3
    )
    written = json.loads((tmp_path / "p.json").read_text())
    assert written.keys() == {"version", "results", "external_data"}
    for video_id, video in EIGHT.items():
        [event] = written["results"][video_id]
        assert [event["sentence"]] == video["sentences"]
        assert event["timestamp"] == pytest.approx(video["timestamps"][0])
        assert 0.5 < event["confidence"] <= 1


def test_captions_follow_the_features_even_without_annotations(eight, tmp_path):
    features = dict(zip(EIGHT, reversed(random_features(EIGHT).values()), strict=True))
    test_set = make_shards(
        tmp_path, {name: {"duration": 10} for name in EIGHT}, features, feature_space="ours"
    )
    assert sentences(eventcap.predict(eight / "model", test_set)) == CAPTIONS[::-1]
    with pytest.raises(EventcapError, match="no annotated events"):
        eventcap.predict(eight / "model", test_set, given_events=True)
    with pytest.raises(EventcapError, match="no captions to train on"):
        eventcap.run_pretraining(tiny(test_set), tmp_path / "run")


def test_given_events_come_back_exactly_as_annotated(eight, tmp_path):
    spans = [(6.25, 10.01), (0.1, 3.3), (2, 2)]
    shards = make_shards(tmp_path, {"v0": entry(10, [(*span, "x") for span in spans])}, feature_space="ours")
    [events] = eventcap.predict(eight / "model", shards, given_events=True).values()
    assert [(event.start, event.end) for event in events] == spans
    assert events[1].sentence == CAPTIONS[0]


def test_fine_tuning_learns_new_words(eight, tmp_path):
    animals = "aardvark bison capybara dingo emu ferret gecko heron ibex jackal".split()  # noqa: SIM905
    annotations = {name: entry(10, [(2, 8, f"a man rides the {name}")]) for name in animals}
    shards = make_shards(tmp_path, annotations, random_features(animals, seed=1), feature_space="ours")
    model = eventcap.run_finetuning(tiny(shards, 200, preset=None, init=eight / "run"), tmp_path / "run")
    before, after = (load_model(folder).captioner.vocabulary.tokens for folder in (eight / "model", model))
    assert after == (*before, *animals)
    assert sentences(eventcap.predict(model, shards)) == [f"a man rides the {name}" for name in animals]


def test_fine_tuning_one_job_keeps_the_network_for_the_other(eight, tmp_path):
    config = tiny(
        eight / "shards", 2, init=eight / "model", finetune__task="detection", finetune__learning_rate=1e-6
    )
    model = eventcap.run_finetuning(config, tmp_path)
    assert eventcap.inspect(model)["networks"].keys() == {"detector", "captioner"}
    assert sentences(eventcap.predict(model, eight / "shards")) == CAPTIONS


def test_features_from_another_extractor_are_refused_by_name(eight, tmp_path):
    theirs = make_shards(tmp_path / "theirs", EIGHT, feature_space="theirs")
    for attempt in (
        lambda: eventcap.predict(eight / "model", theirs, out=tmp_path / "out"),
        lambda: eventcap.run_finetuning(tiny(theirs, init=eight / "model"), tmp_path / "out"),
        lambda: eventcap.run_pretraining(tiny(eight / "shards", val=theirs), tmp_path / "out"),
    ):
        with pytest.raises(EventcapError, match=r"'theirs'.*'ours'.*--ignore-feature-space"):
            attempt()
    assert not (tmp_path / "out").exists()
    assert sentences(eventcap.predict(eight / "model", theirs, ignore_feature_space=True)) == CAPTIONS

    wider = make_shards(tmp_path / "wider", EIGHT, random_features(EIGHT, width=7), feature_space="ours")
    with pytest.raises(EventcapError, match="width 7"):
        eventcap.predict(eight / "model", wider, ignore_feature_space=True)


def test_a_moved_model_gives_the_same_captions_without_the_training_libraries(eight, tmp_path):
    moved = shutil.copytree(eight / "model", tmp_path / "elsewhere")
    program = (
        "import eventcap, json, sys; found = eventcap.predict(*sys.argv[1:]);"
        "print(json.dumps([[e.sentence for es in found.values() for e in es], list(sys.modules)]))"
    )
    captions, modules = json.loads(
        run(sys.executable, "-c", program, moved, eight / "shards", cwd=tmp_path).stdout
    )
    assert captions == CAPTIONS
    assert not {"deepspeed", "mlflow", "ray"} & set(modules)


def test_a_model_that_finds_no_event_gives_a_scorable_file_and_says_so(eight, tmp_path, capsys):
    model = load_model(eight / "model")
    model.detector.module.scorer.span_head.bias.data[:] = -100  # no span is likely, and no event expected
    save_model(model, tmp_path / "model")
    eventcap.predict(tmp_path / "model", eight / "shards", out=tmp_path / "p.json")
    assert "found no event in 8 of 8 videos" in capsys.readouterr().err
    assert eventcap.evaluate(tmp_path / "p.json", references=eight / "shards", meteor=False).scores["f1"] == 0


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_awkward_videos_give_finite_losses(tmp_path, preset):
    annotations = {
        "one_frame": entry(1, [(0, 0.4, "a dog barks"), (0.5, 1, "it stops")]),
        "one_word": entry(10, [(3, 3, "rain")]),
        "no_word": entry(10, [(3, 4, "..."), (5, 6, " ")]),
        "many": entry(300, [(10 * n, 10 * n + 15, f"step {n} " + "and so on " * n) for n in range(27)]),
        "none": entry(10, []),
    }
    features = (
        random_features(annotations)
        | random_features(["one_frame"], rows=1)
        | random_features(["many"], rows=700)
    )
    shards = make_shards(tmp_path, annotations, features)
    settings = {"pretrain__micro_batch_size": 1, "finetune__micro_batch_size": 1}
    pretrained = eventcap.run_pretraining(tiny(shards, 6, preset, val=shards, **settings), tmp_path / "one")
    eventcap.run_finetuning(
        tiny(shards, 6, preset, val=shards, init=pretrained, **settings), tmp_path / "two"
    )
    figures = [
        value
        for stage in ("one", "two")
        for r in records(tmp_path / stage)
        for key, value in r.items()
        if "loss" in key
    ]
    assert len(figures) > 30 and all(map(math.isfinite, figures))


def test_more_than_eight_events_are_learned_and_found(tmp_path):
    video = entry(24, [(2 * n, 2 * n + 2, "a step") for n in range(12)])
    shards = make_shards(tmp_path, {"v": video}, random_features("v", rows=24))
    model = eventcap.run_finetuning(
        tiny(shards, 150, finetune__task="detection", finetune__batch_size=1), tmp_path / "run"
    )
    found = [(event.start, event.end) for event in eventcap.predict(model, shards)["v"]]
    np.testing.assert_allclose(found, video["timestamps"])


@pytest.mark.parametrize("ranks", [1, 2, 4, 12])
def test_validation_sees_each_video_once_whatever_the_shards_and_ranks(tmp_path, ranks):
    folders = [make_shards(tmp_path / str(n), {f"{n}-{k}": entry() for k in range(n)}) for n in (5, 3, 1)]
    everything = {f"v{k}": entry() for k in range(9)}
    val = make_shards(tmp_path / "val", everything, videos_per_shard=4)
    config = tiny(folders, val=val, pretrain__lambda=1)
    data = open_data(config)
    task = Pretraining(
        starting_model(config, data.train, "pretrained"),
        data,
        config.pretrain,
        0,
    )
    batches = [
        batch for rank in range(ranks) for batch in task.validation_batches(World(rank, ranks, "cpu"), 2)
    ]
    assert sorted(name for batch in batches for name in batch.video_ids) == list(everything)


@pytest.mark.slow
def test_two_ranks_can_validate_on_one_video(toy, tmp_path):
    val = make_shards(tmp_path, {"only": entry()}, random_features(["only"], width=32), feature_space="toy")
    two_ranks(
        "finetune.py",
        "--train",
        toy / "train",
        "--val",
        val,
        "--preset",
        "tiny",
        "--steps",
        2,
        "--out",
        tmp_path / "run",
    )
    assert records(tmp_path / "run")[-1]["val_videos"] == 1


def test_a_row_is_a_video_or_under_paper_a_video_with_one_caption(toy):
    captions = {}
    for preset in ("tiny", "paper"):
        config = tiny(toy / "train", 40, preset, pretrain__lambda=1)
        data = open_data(config)
        task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
        captions[preset] = [task.batch(step, range(8)).captions for step in range(5)]
    assert sum(captions["tiny"]) == eventcap.inspect(toy / "train")["captions"]  # five steps are an epoch
    assert captions["paper"] == [8] * 5


def test_clips_train_no_event_task(tmp_path, capsys):
    clips = {f"clip{n}": [caption, caption + " again"] for n, caption in enumerate(CAPTIONS)}
    shards = make_shards(tmp_path, msrvtt(clips), random_features(clips))
    model = eventcap.run_recipe(tiny(shards, 6, val=shards), tmp_path / "run")
    assert {record["batch_type"] for record in records(tmp_path / "run/pretrain")} == {"three_modality"}
    assert "every batch trains MLM and MVFR" in capsys.readouterr().err
    assert {(e.start, e.end) for events in eventcap.predict(model, shards).values() for e in events} == {
        (0, 10)
    }
    with pytest.raises(EventcapError, match="no timed events"):
        eventcap.run_finetuning(tiny(shards, finetune__task="both"), tmp_path / "other")

    dense = make_shards(tmp_path / "dense", EIGHT)
    with pytest.raises(EventcapError, match="only captions"):
        eventcap.predict(model, dense)
    with pytest.raises(EventcapError, match="only pretrained"):
        eventcap.predict(tmp_path / "run/pretrain", dense)

    config = tiny([shards, dense], 40)
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    seen = {
        (b.type, name[0]) for b in (task.batch(step, range(8)) for step in range(40)) for name in b.video_ids
    }
    assert seen == {("three_modality", "c"), ("three_modality", "v"), ("two_modality", "v")}


def test_the_papers_recipe_pretrains_twice_and_keeps_two_networks(toy, tmp_path, capsys):
    model = eventcap.run_recipe(tiny(toy / "train", 3, "paper", val=toy / "val"), tmp_path)
    shares = [
        yaml.safe_load((tmp_path / f"pretrain-{job}/config.yaml").read_text())["pretrain"]["lambda"]
        for job in ("detection", "captioning")
    ]
    assert shares == pytest.approx([1 / 3, 1 / 2])
    assert eventcap.inspect(model)["networks"].keys() == {"detector", "captioner"}
    assert len(json.loads((tmp_path / "predictions.json").read_text())["results"]) == 9
    assert "f1" in json.loads((tmp_path / "scores.json").read_text())
    assert "blind" in capsys.readouterr().out.lower()


def test_the_recipe_resumes_and_can_be_given_more_steps(toy, tmp_path):
    def steps_done():
        return {log.parent.name: len(records(log.parent)) for log in tmp_path.glob("*/metrics.jsonl")}

    eventcap.run_recipe(tiny(toy / "train", 2), tmp_path)
    eventcap.run_recipe(tiny(toy / "train", 2, finetune__steps=3), tmp_path)
    assert steps_done() == {"pretrain": 2, "finetune": 3}
    eventcap.run_recipe(tiny(toy / "train", 4), tmp_path)
    assert steps_done() == {"pretrain": 4, "finetune": 4, "finetune.earlier-1": 3}


def test_validation_picks_by_soda_with_java(toy, tmp_path, capsys):
    eventcap.run_finetuning(
        tiny(toy / "train", 40, val=toy / "val", finetune__meteor=True, finetune__validate_every=20), tmp_path
    )
    scores = {record["step"]: record["val_soda_c"] for record in records(tmp_path) if "val_loss" in record}
    assert list(scores) == [20, 40] and max(scores.values()) > 0
    assert (
        f"from step {max(scores, key=scores.get)}, the best by validation soda_c" in capsys.readouterr().err
    )


def test_a_lack_of_java_is_known_before_training(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(EventcapError, match="needs Java"):
        eventcap.run_recipe(
            tiny(toy / "train", val=toy / "val", finetune__meteor=True, finetune__best_by="soda_c"),
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()

    eventcap.run_recipe(tiny(toy / "train", val=toy / "val", finetune__meteor=True), tmp_path / "run")
    messages = capsys.readouterr().err
    assert messages.index("Without Java") < messages.index("pretrain 1/4")
    assert "cider" in json.loads((tmp_path / "run/scores.json").read_text())


def test_a_run_that_began_without_java_resumes_with_it(toy, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        eventcap.run_finetuning(
            tiny(toy / "train", 2, val=toy / "val", finetune__meteor=True), tmp_path / "run"
        )
    capsys.readouterr()
    eventcap.run_finetuning(tiny(toy / "train", 2, val=toy / "val", finetune__meteor=True), tmp_path / "run")
    assert "the best by validation cider" in capsys.readouterr().err


def test_a_detector_is_kept_with_its_duration_unless_it_cannot_read_the_new_features(eight, tmp_path):
    clips = write_json(tmp_path / "ids.json", {"c": {"duration": 4}})
    for name, roles in (("ours", {"captioner", "detector"}), ("theirs", {"captioner"})):
        shards = make_shards(tmp_path / name, {"c": entry(4, [(0, 4, "rain")])}, feature_space=name)
        config = tiny(shards, 1, init=eight / "model", finetune__task="captioning", new_feature_space=True)
        folder = eventcap.run_finetuning(config, tmp_path / name / "run")
        model = load_model(folder)
        assert (model.networks.keys(), model.training_duration) == (roles, 10 if name == "ours" else 4)
    ids = eventcap.prepare(
        clips, features=tmp_path / name / "features.h5", out=tmp_path / "ids", feature_space=name
    )
    [event] = eventcap.predict(folder, ids, clip=True)["c"]
    assert (event.start, event.end) == (0, 4) and event.sentence
