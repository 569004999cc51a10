"""Training without timestamps, and what its model does."""

import json
import math
import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from helpers import entry, make_shards, records, tiny, two_ranks, write_json
from safetensors.torch import load_file
from test_loop import interrupted, losses, mlflow_runs

import eventcap
from eventcap import Captioner, EventcapError
from eventcap.core.distributed.world import World
from eventcap.core.refusals import accepting
from eventcap.datasets.shards.read import Shards
from eventcap.inference.windows import plan_windows
from eventcap.launch.cli import run_command
from eventcap.launch.resolve import open_data
from eventcap.models.ecsl.grouping import windows
from eventcap.weakly.negatives import GlobalBatch
from eventcap.weakly.task import WeakSupervision

SMALL_PAPER = {"width": 16, "heads": 2, "frames": 12, "max_words": 8, "induced_set_size": 4}
ALONE = World(0, 1, torch.device("cpu"))


def weak(train, steps=3, preset="tiny", val=None, **settings):
    """A quick config. Settings are under `weakly`, and a double underscore stands for the dot."""
    quick = {"steps": steps, "batch_size": 8, "meteor": False} | (
        {"network": SMALL_PAPER} if preset == "paper" else {}
    )
    named = {f"weakly.{name.replace('__', '.')}": value for name, value in (quick | settings).items()}
    accept = ["val-overlap"] if val == train else []
    return eventcap.load_config(train=train, val=val, preset=preset, settings=named, accept=accept)


def task_for(config):
    return WeakSupervision(open_data(config), config.weakly, config.preset, config.seed)


def last_checkpoint(run):
    return load_file(run / "checkpoints/last/weights.safetensors")


def retimed(toy, folder, times):
    """The toy training set, with the timestamps that `times` makes of each video's."""
    videos = json.loads((toy / "train.json").read_text())
    for video in videos.values():
        video["timestamps"] = times(video["timestamps"])
    file = write_json(folder / "train.json", videos)
    return eventcap.prepare(file, features=toy / "features.h5", out=folder / "shards", feature_space="toy")


@pytest.fixture(scope="module")
def untimed(toy, tmp_path_factory):
    return retimed(toy, tmp_path_factory.mktemp("untimed"), lambda times: None)


@pytest.fixture(scope="module")
def trained(toy, untimed, tmp_path_factory):
    run = tmp_path_factory.mktemp("weakly") / "run"
    flags = ["--preset", "tiny", "--steps", "60", "--induced-set-size", "5", "--best-by", "r1_tiou_0.5"]
    run_command(["weakly", "--train", str(untimed), "--val", str(toy / "val"), "--out", str(run), *flags])
    return run


def test_untimed_captions_are_aligned_and_then_train_uedvc(toy, untimed, trained, tmp_path):
    file = tmp_path / "aligned.json"
    run_command(["align", str(trained), str(untimed), "--out", str(file)])
    report = eventcap.evaluate(file, references=toy / "train.json", localisation=True)
    assert report.scores["r1_tiou_0.5"] > report.baseline["r1_tiou_0.5"] + 30

    truth, aligned = (json.loads(path.read_text()) for path in (toy / "train.json", file))
    for name, video in aligned.items():
        assert (video["duration"], video["sentences"]) == (truth[name]["duration"], truth[name]["sentences"])
        assert len(video["confidences"]) == len(video["sentences"])
    shards = eventcap.prepare(file, features=toy / "features.h5", out=tmp_path / "shards")
    eventcap.run_finetuning(tiny(shards, 1), tmp_path / "run")
    assert "loss_detection" in records(tmp_path / "run")[0]


def test_a_caption_of_another_video_gets_less_confidence(toy, untimed, trained, tmp_path):
    videos = json.loads((toy / "train.json").read_text())
    sentences = [video["sentences"] for video in videos.values()]
    swapped = {name: {"duration": 9, "sentences": sentences[n - 1]} for n, name in enumerate(videos)}
    file = write_json(tmp_path / "swapped.json", swapped)
    shards = eventcap.prepare(file, features=toy / "features.h5", out=tmp_path / "s", feature_space="toy")
    right, wrong = (
        np.mean([event.confidence for events in eventcap.align(trained, each).values() for event in events])
        for each in (untimed, shards)
    )
    assert right > 1.2 * wrong


def test_alignment_ignores_the_timestamps_that_shards_have(toy, untimed, trained):
    assert eventcap.align(trained, toy / "train") == eventcap.align(trained, untimed)


def test_each_annotation_files_sentences_are_placed_apart(toy, trained, tmp_path):
    files = [
        toy / "val.json",
        write_json(tmp_path / "again.json", json.loads((toy / "val.json").read_text())),
    ]
    twice = eventcap.prepare(files, features=toy / "features.h5", out=tmp_path / "s", feature_space="toy")
    once, found = (
        {
            name: [(event.start, event.end) for event in events]
            for name, events in eventcap.align(trained, shards).items()
        }
        for shards in (toy / "val", twice)
    )
    assert found == {name: 2 * times for name, times in once.items()}


def test_the_model_detects_and_describes_events_in_untimed_videos(toy, untimed, trained, tmp_path):
    eventcap.predict(trained, untimed, out=tmp_path / "p.json")
    report = eventcap.evaluate(tmp_path / "p.json", references=toy / "train.json", meteor=False)
    assert report.scores["cider"] > 2 * report.baseline["cider"]
    # Blind windows that ignore the duration get F1 43.8 on these videos, and the model must lead them by 15.
    assert report.scores["f1"] > max(58.9, report.baseline["f1"])


def test_a_captioner_describes_and_finds_as_the_commands_do(untimed, trained):
    shards, captioner = Shards([untimed]), Captioner.load(trained)
    name, features, duration = (
        shards.entries[0].id,
        shards.features(0),
        shards.references(0)[0].video.duration,
    )
    described, aligned = eventcap.predict(trained, untimed)[name], eventcap.align(trained, untimed)[name][0]
    assert [each.sentence for each in captioner(features, duration=duration)] == [
        e.sentence for e in described
    ]
    assert vars(captioner.find(features, aligned.sentence, duration=duration)) == pytest.approx(
        vars(aligned), abs=1e-4
    )

    long = np.concatenate([shards.features(video) for video in (1, 2, 3, 4, 0)])  # a row is a second
    answers = {
        first: captioner.find(long[first:last], aligned.sentence, duration=last - first)
        for first, last in plan_windows(len(long), len(long), eventcap.inspect(trained)["training_duration"])
    }
    offset = max(answers, key=lambda first: answers[first].confidence)
    found = captioner.find(long, aligned.sentence, duration=len(long))
    assert len(answers) > 1 and found.start == pytest.approx(offset + answers[offset].start)
    with pytest.raises(EventcapError, match="knows no word"):
        captioner.find(features, "quokkas", duration=duration)


def test_each_loss_and_the_proposals_are_logged(trained):
    first, last = records(trained)[0], records(trained)[-1]
    parts = [last[f"loss_{name}"] for name in ("captioning", "localisation", "contrastive", "mil")]
    assert last["loss"] == pytest.approx(sum(parts) + 9 * parts[-1]) and min(parts) > 0  # Eq. 19
    assert (first["proposal_length"], first["proposal_whole"], first["loss_localisation"]) == (1, 1, 0)
    assert last["proposal_length"] < 0.6 and last["frame_spread"] < first["frame_spread"]
    [run] = mlflow_runs(trained)
    assert {"loss_mil", "frame_spread", "val_r1_tiou_0.5", "val_cider"} <= run.data.metrics.keys()
    facts = eventcap.inspect(trained)
    assert (facts["method"], facts["networks"]["ecsl"]["settings"]["induced_set_size"]) == ("ecsl", 5)


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_scrambled_or_absent_timestamps_give_the_same_weights(toy, untimed, tmp_path, preset):
    chance = random.Random(0)
    scrambled = retimed(
        toy, tmp_path, lambda times: [sorted([chance.random(), 9 * chance.random()]) for _ in times]
    )
    assert list(Shards([scrambled]).captions()) != list(Shards([toy / "train"]).captions())
    models = [
        eventcap.run_weakly(weak(shards, 6, preset), tmp_path / str(number))
        for number, shards in enumerate((toy / "train", scrambled, untimed))
    ]
    assert len({(model / "ecsl.safetensors").read_bytes() for model in models}) == 1


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_a_resume_across_an_epochs_end_is_exact(untimed, tmp_path, monkeypatch, preset):
    rows = eventcap.inspect(untimed)["captions" if preset == "paper" else "videos"]
    config = weak(untimed, 6, preset, batch_size=rows // 3 + 1, checkpoint_every=2, network__dropout=0.1)
    eventcap.run_weakly(config, tmp_path / "whole")
    interrupted(eventcap.run_weakly, config, tmp_path / "broken", 3, monkeypatch)
    midway = last_checkpoint(tmp_path / "broken")["proposals.spans"]
    eventcap.run_weakly(config, tmp_path / "broken")

    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    resumed = last_checkpoint(tmp_path / "broken")
    torch.testing.assert_close(resumed, last_checkpoint(tmp_path / "whole"), rtol=0, atol=0)
    assert not torch.equal(resumed["proposals.spans"], midway)


def assert_same_training(first, second):
    for one, two in zip(records(first), records(second), strict=True):
        keys = [key for key in one if "second" not in key]
        assert {key: two[key] for key in keys} == pytest.approx({key: one[key] for key in keys}, abs=1e-3)
    one, two = last_checkpoint(first), last_checkpoint(second)
    assert torch.equal(one["proposals.spans"], two["proposals.spans"])
    # Adam turns the rounding of a gradient that should be 0 into a whole step, so a few weights may differ.
    gaps = torch.cat([(one[name] - two[name]).float().abs().flatten() for name in one])
    assert (gaps < 1e-4).float().mean() > 0.99


@pytest.mark.slow
def test_two_ranks_at_zero_3_match_one(toy, untimed, tmp_path):
    """One rank takes the batch in one pass, and two ranks take it in four.

    Step 4 straddles an epoch's end, and the validation batches do not divide between the ranks.
    """
    eventcap.run_weakly(weak(untimed, 6, val=toy / "val", batch_size=12), tmp_path / "one")
    flags = ("--config", tmp_path / "one/config.yaml", "--workers", 1, "--zero-stage", 3)
    two_ranks("weakly.py", *flags, "--micro-batch-size", 3, "--out", tmp_path / "two")
    assert_same_training(tmp_path / "one", tmp_path / "two")


@pytest.mark.parametrize(("preset", "size", "stage"), [("tiny", 1, 0), ("paper", 2, 2)])
def test_the_micro_batch_size_does_not_change_what_is_learned(untimed, tmp_path, preset, size, stage):
    config = partial(weak, untimed, 3, preset, batch_size=4, network__dropout=0)
    eventcap.run_weakly(config(), tmp_path / "whole")
    eventcap.run_weakly(config(micro_batch_size=size, zero_stage=stage), tmp_path / "cut")
    assert_same_training(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_micro_batches_agree_on_each_others_embeddings_under_dropout(untimed, tmp_path, monkeypatch, preset):
    real_others, seen = GlobalBatch.others, []

    def watched(self, own):
        seen.append((own, real_others(self, own)))
        return seen[-1][1]

    monkeypatch.setattr(GlobalBatch, "others", watched)
    eventcap.run_weakly(weak(untimed, 1, preset, micro_batch_size=4, network__dropout=0.5), tmp_path)
    (first, [rehearsed_second]), (second, [kept_first]) = seen
    torch.testing.assert_close((rehearsed_second[1:], kept_first[1:]), (second[1:], first[1:]))


def test_the_paper_starts_from_windows_and_renews_them_after_the_step(untimed):
    task = task_for(weak(untimed, preset="paper"))
    inputs = task.batch(0, range(8)).inputs
    first = [[list(span) for span in windows(12, (4, 3, 2))]] * 8
    task.loss(inputs)
    assert task.proposals.look_up(inputs.keys).tolist() == first
    task.finish_step(ALONE)
    renewed = (task.proposals.spans != torch.tensor(first[0])).flatten(1).any(dim=1)
    assert renewed.nonzero()[:, 0].tolist() == sorted(inputs.keys.tolist())


def test_change_points_give_the_proposals_and_a_given_penalty_is_kept(untimed):
    def proposals(**settings):
        task = task_for(weak(untimed, network__frames=96, **settings))
        inputs = task.batch(1, range(4)).inputs
        task.loss(inputs)
        task.finish_step(ALONE)
        found = task.proposals.look_up(inputs.keys)[:, 0].tolist()
        for span, row in zip(found, inputs.sentences.rows, strict=True):
            segments = inputs.segments[row]
            assert set(span) <= {edge for each in segments.spans for edge in segments.in_frames(each, 96)}
        return set(map(tuple, found))

    assert len(proposals()) > 4
    assert proposals(network__change_penalty=1000, network__principal_components=0) == {(0, 96)}


def test_each_source_has_its_own_proposals(toy, untimed):
    task = task_for(weak([untimed, toy / "val"], 12, batch_size=40).model_copy(update={"weights": [1, 1]}))
    keys = {}
    for step in range(12):
        batch = task.batch(step, range(40))
        keys.setdefault(batch.source, set()).update(batch.inputs.keys.tolist())
    assert sorted([*keys["shards"], *keys["val"]]) == list(range(len(task.proposals.spans)))


@cache
def first_loss(shards, **settings):
    task = task_for(weak(shards, **settings))
    return task.total(task.loss(task.batch(1, range(4)).inputs)).item()


@pytest.mark.parametrize(
    "switch",
    [
        {"mil_weight": 0},
        {"word_weight": 0},
        {"contrast": "hinge"},
        {"fresh_proposals": False},
        {"network__principal_components": 0},
        {"network__induced_set": False},
        {"network__gating": False},
        {"network__induced_set_size": 2},
        {"network__inducing_points": "random"},
        {"network__word_features": "hidden"},
        {"network__word_features": "logits"},
    ],
    ids=str,
)
def test_each_switch_changes_the_loss(untimed, switch):
    assert first_loss(untimed, **switch) != first_loss(untimed)


@pytest.mark.parametrize(("preset", "precision", "stage"), [("tiny", "bf16", 2), ("paper", "fp16", 0)])
def test_every_weight_learns_in_half_precision(untimed, tmp_path, preset, precision, stage):
    steps = 8 if precision == "fp16" else 2  # its first steps may overflow
    eventcap.run_weakly(
        weak(untimed, steps, preset, batch_size=4, precision=precision, zero_stage=stage), tmp_path
    )
    moments = load_file(tmp_path / "checkpoints/last/optimizer.safetensors")
    assert [name for name, moment in moments.items() if not moment.any()] == []


def test_a_diverged_network_gets_as_far_as_its_loss(untimed):
    task = task_for(weak(untimed))
    task.model.module.projection.bias.data.fill_(math.nan)
    assert task.total(task.loss(task.batch(1, range(4)).inputs)).isnan()


def test_awkward_videos_train_and_align(tmp_path, capsys):
    videos = {
        "twice": {"duration": 10, "sentences": ["a dog runs", "a dog runs", "...", " "]},
        "long": {"duration": 0.5, "sentences": ["a man walks " * 30]},
        "silent": {"duration": 10},
    }
    shards = make_shards(tmp_path, videos)
    model = eventcap.run_weakly(weak(shards, val=shards, fewest_captions=1, batch_size=2), tmp_path / "run")
    assert math.isfinite(records(tmp_path / "run")[-1]["val_loss"])
    found = eventcap.align(model, shards, out=tmp_path / "aligned.json")
    assert [len(found[name]) for name in videos] == [3, 1, 0]
    assert "knows no word of 1 caption," in capsys.readouterr().err
    eventcap.prepare(tmp_path / "aligned.json", features=tmp_path / "features.h5", out=tmp_path / "again")


def test_hundreds_of_sentences_are_dealt_into_rows_and_all_aligned(tmp_path):
    sentences = [f"a dog runs {number}" for number in range(600)]
    shards = make_shards(tmp_path, {"v": {"duration": 10, "sentences": sentences}})
    config = weak(shards, 1, val=shards, batch_size=19)
    with pytest.raises(EventcapError, match="one captioned video"):
        task_for(config)
    with accepting("no-negatives"):
        task = task_for(config)
    rows = task.batch(0, range(19)).inputs
    assert sorted(rows.keys.tolist()) == list(range(600)) and rows.sentences.rows.bincount().max() == 32
    assert [[b.captions for b in task.validation_batches(ALONE, size)] for size in (2, 19)] == [[600]] * 2
    task.save_model(tmp_path / "model", torch.nn.Module.state_dict)
    assert [event.sentence for event in eventcap.align(tmp_path / "model", shards)["v"]] == sentences


def test_a_model_that_never_saw_a_duration_takes_videos_whole(tmp_path, capsys):
    shards = make_shards(tmp_path, {name: {"sentences": ["a dog runs", "a man sits"]} for name in "ab"})
    task_for(weak(shards, fewest_captions=1)).save_model(tmp_path / "model", torch.nn.Module.state_dict)
    eventcap.align(tmp_path / "model", shards)
    assert "times are shares of the length" in capsys.readouterr().err
    features = Shards([shards]).features(0)
    long, short = (Captioner.load(tmp_path / "model")(features, duration=each) for each in (1200, 12))
    assert [event.end for event in long] == pytest.approx([100 * event.end for event in short])


def test_captions_in_another_language_draw_a_warning(tmp_path, capsys):
    sentences = ["un homme joue", "la fille danse", "il y a un piano"]
    task_for(weak(make_shards(tmp_path, {n: {"sentences": sentences} for n in "ab"}), fewest_captions=1))
    assert "For another language" in capsys.readouterr().err


def test_mistakes_in_training_are_explained(toy, untimed, trained, tmp_path):
    other = make_shards(tmp_path / "other", {"v": entry()})
    mistakes = {
        "learned from timestamps": weak(untimed).model_copy(update={"concept_model": trained}),
        "Leave out --init and --stitch": weak(untimed).model_copy(update={"stitch": True}),
        "needs 2 rows or more": weak(untimed, batch_size=1),
        "needs validation data with timestamps": weak(untimed, val=untimed, best_by="cider"),
        "not among this run's validation scores": weak(untimed, val=toy / "val", best_by="luck"),
        "one kind of features": weak([untimed, other]),
        "lower weakly.fewest_captions": weak(other),
    }
    for message, config in mistakes.items():
        with pytest.raises(EventcapError, match=message):
            eventcap.run_weakly(config, tmp_path / "out")
    with pytest.raises(EventcapError, match="is an EC-SL model"):
        tiny(untimed, init=trained)
    assert not (tmp_path / "out").exists()


def test_mistakes_in_aligning_are_explained(toy, untimed, trained, tmp_path):
    uedvc = eventcap.run_finetuning(tiny(toy / "train", 1), tmp_path / "uedvc")
    other = make_shards(tmp_path / "other", {"v": entry()})
    bare = write_json(tmp_path / "bare.json", ["val_0000"])
    bare = eventcap.prepare(bare, features=toy / "features.h5", out=tmp_path / "bare", feature_space="toy")
    mistakes = {
        "cannot find a sentence": (uedvc, untimed, None),
        "same extractor": (trained, other, None),
        "no captions to align": (trained, bare, None),
        "is a folder": (trained, untimed, tmp_path),
    }
    for message, (model, shards, out) in mistakes.items():
        with pytest.raises(EventcapError, match=message):
            eventcap.align(model, shards, out=out)
