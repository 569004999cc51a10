"""Schedules in users' terms, and what a run shows of itself."""

import json
from collections import Counter

import mlflow
import pytest
import torch
import yaml
from helpers import make_shards, msrvtt, random_features, records, tiny

import eventcap
from eventcap import EventcapError
from eventcap.finetune.task import Finetuning
from eventcap.launch.cli import run_command
from eventcap.launch.config import with_settings
from eventcap.launch.resolve import open_data, resolve, sources_by_stage
from eventcap.launch.run_sweep import _trials
from eventcap.launch.schedule import fitted_settings
from eventcap.models.start import load_start, starting_model
from eventcap.pretrain.task import Pretraining


def command(*words):
    run_command([str(word) for word in words])


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def mlflow_run(folder):
    return mlflow.get_run(json.loads((folder / "mlflow.json").read_text())["run_id"])


def test_epochs_become_steps_which_a_resumed_run_keeps(toy, tmp_path, capsys):
    flags = ("pretrain", "--train", toy / "train", "--preset", "tiny", "--batch-size", 20, "--out", tmp_path)
    for more, steps in ((("--epochs", 1), 2), ((), 2), (("--epochs", 1.5), 3), (("--steps", 4), 4)):
        command(*flags, *more)
        assert len(records(tmp_path)) == stored(tmp_path)["pretrain"]["steps"] == steps
    assert "3 steps of 20 rows make 1.5 passes over the 40 videos" in capsys.readouterr().err
    with pytest.raises(EventcapError, match="--steps and --epochs"):
        command(*flags, "--steps", 5, "--epochs", 5)


def test_steps_override_the_epochs_of_a_file(toy, tmp_path):
    (tmp_path / "mine.yaml").write_text("pretrain.epochs: 3\nfinetune.epochs: 2")
    config = eventcap.load_config(
        train=toy / "train", file=tmp_path / "mine.yaml", settings={"pretrain.steps": 7}
    )
    assert (config.pretrain.epochs, config.pretrain.steps, config.finetune.epochs) == (None, 7, 2)


def test_each_trial_turns_epochs_into_its_own_steps(toy, tmp_path):
    settings = {"finetune.epochs": 2, "finetune.meteor": False}
    config = eventcap.load_config(train=toy / "train", val=toy / "val", preset="tiny", settings=settings)
    (tmp_path / "sweep.yaml").write_text("command: finetune\nspace: {finetune.batch_size: [8, 20]}")
    sweep = eventcap.load_sweep(tmp_path / "sweep.yaml")
    with resolve("finetune", config, tmp_path, sweep=sweep) as setup:
        trials = _trials(setup.config, sweep, tmp_path, 1)
    assert [trial.judged["steps"] for trial in trials] == [10, 4]


def test_early_stopping_is_the_same_after_an_interruption(toy, tmp_path, monkeypatch, capsys):
    def train(name, **settings):
        options = {"finetune__validate_every": 2, "finetune__patience": 2, "finetune__best_by": "f1"}
        config = tiny(toy / "train", 12, val=toy / "val", **options | settings)
        eventcap.run_finetuning(config, tmp_path / name)
        return [record["loss"] for record in records(tmp_path / name)]

    def falling_after_step_4(task, world):
        step = 1 + len(records(tmp_path / name))
        return {"f1": -abs(step - 4)}

    monkeypatch.setattr(Finetuning, "validation_scores", falling_after_step_4)
    whole = train(name := "whole")
    assert len(whole) == 8 and "Stopped early at step 8 of 12" in capsys.readouterr().err
    assert train(name) == whole  # a run that has stopped early is finished

    name = "interrupted"
    assert len(train(name, finetune__patience=1)) == 6
    with pytest.raises(eventcap.RunStopped, match="step 7"):
        train(name, finetune__stop_after_minutes=1e-9)
    assert train(name) == whole and "from step 4" in capsys.readouterr().err


def test_patience_needs_validation_data(toy, tmp_path):
    with pytest.raises(EventcapError, match="Pass --val"):
        eventcap.run_recipe(tiny(toy / "train", finetune__patience=1), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_train_is_one_mlflow_run_with_its_stages_below_it(toy, tmp_path, capsys):
    eventcap.run_recipe(tiny(toy / "train", 2, "paper", val=toy / "val"), tmp_path)
    said, parent = capsys.readouterr().err, mlflow_run(tmp_path)
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["val_f1"] == json.loads((tmp_path / "scores.json").read_text())["f1"]
    for name in ("pretrain-detection", "finetune-detection", "pretrain-captioning", "finetune-captioning"):
        assert mlflow_run(tmp_path / name).data.tags["mlflow.parentRunId"] == parent.info.run_id
        [line] = [line for line in said.splitlines() if line.startswith(f"{name} 1/2  loss")]
        assert ("for all stages" in line) == (name != "finetune-captioning")


@pytest.fixture(scope="module")
def clips(toy, tmp_path_factory):
    """Extra data: 200 clips, with features like the toy videos'."""
    captions = {f"clip{number}": ["a red circle rises"] for number in range(200)}
    features = random_features(captions, width=eventcap.inspect(toy / "train")["feature_width"])
    return make_shards(tmp_path_factory.mktemp("clips"), msrvtt(captions), features, feature_space="toy")


def fitted(train, preset="small", swept=(), **settings):
    """The steps of `train`'s pretraining and fine-tuning, and the latter's learning rate."""
    named = {name.replace("__", "."): value for name, value in settings.items()}
    config = eventcap.load_config(train=train, preset=preset, settings=named)
    changes = fitted_settings(config, sources_by_stage("train", config, open_data(config))[1], swept)
    config = with_settings(config, changes, "The test")
    return config.pretrain.steps, config.finetune.steps, config.finetune.learning_rate


def test_the_recipe_follows_from_the_data(toy, clips):
    alone, both = toy / "train", [toy / "train", clips]
    assert fitted(alone) == (0, 50, 2e-3)
    assert fitted(alone, finetune__batch_size=4, pretrain__batch_size=4) == (0, 100, 2e-3)  # 10 passes
    assert fitted(alone, finetune__batch_size=4, finetune__task="detection") == (0, 400, 2e-3)  # 40 passes
    # That would be 1,600 steps, which is more than the preset's.
    assert fitted(alone, finetune__batch_size=1, finetune__task="detection") == (0, 1000, 2e-3)
    assert fitted(both) == (300, 20, 2e-4)
    assert fitted(both, pretrain__generative=0) == (300, 50, 2e-3)
    assert fitted(both, "paper") == fitted(alone, "paper") == (100_000, 30_000, 1e-5)


def test_a_captioners_limit_counts_passes_over_the_captions(clips, tmp_path):
    captions = {f"clip{number}": [f"a circle rises {n}" for n in range(12)] for number in range(200)}
    many = make_shards(tmp_path, msrvtt(captions), random_features(captions))
    assert fitted(clips, finetune__batch_size=20)[1] == 100
    assert fitted(many, finetune__batch_size=20)[1] == 300  # a row has 4 of a clip's 12 captions


def test_a_new_network_starts_with_the_frequencies_of_the_words(tmp_path):
    captions = {f"clip{number}": ["a circle" if number else "a square"] for number in range(100)}
    shards = make_shards(tmp_path, msrvtt(captions), random_features(captions))
    config = eventcap.load_config(train=shards, preset="small")
    network = starting_model(config, open_data(config).train, "pretrained").networks["pretrained"]
    chances = dict(zip(network.vocabulary.tokens, network.module.text.output_bias.softmax(0), strict=True))
    # Each count is one more than the true one, so that no token is impossible.
    assert (chances["circle"] / chances["square"]).item() == pytest.approx(100 / 2)


def test_what_the_user_chooses_or_sweeps_is_not_fitted(toy, clips):
    alone, both = toy / "train", [toy / "train", clips]
    assert fitted(alone, pretrain__steps=800, finetune__steps=1000) == (800, 1000, 2e-3)
    assert fitted(alone, pretrain__epochs=4) == (5, 50, 2e-3)
    assert fitted(alone, pretrain__lambda=0.5) == fitted(alone, swept=["pretrain.lambda"]) == (100, 50, 2e-3)
    assert fitted(both, swept=["pretrain.lambda"]) == (300, 50, 2e-3)
    assert fitted(both, finetune__learning_rate=2e-3) == (300, 20, 2e-3)


def test_a_resumed_run_keeps_its_fitted_schedule(toy, tmp_path):
    for done in (1, 2):
        with pytest.raises(eventcap.RunStopped, match=f"step {done} of 250"):
            flags = ("--train", toy / "train", "--preset", "tiny", "--stop-after-minutes", 1e-9)
            command("finetune", *flags, "--out", tmp_path)


def test_generative_pretraining_keeps_lambda_and_leads_to_a_gentle_finetuning(toy, clips, tmp_path):
    settings = {"stitch": True, "pretrain__generative": 0.75, "pretrain__lambda": 0.75}
    config = tiny([toy / "train", clips], 400, **settings)
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    batches = [task.batch(step, range(1)) for step in range(400)]
    shares = Counter((batch.type, *batch.targets) for batch in batches)
    assert {kind: count / 400 for kind, count in shares.items()} == pytest.approx(
        {
            ("three_modality", "captioning", "detection"): 9 / 16,
            ("three_modality", "mlm", "mvfr"): 3 / 16,
            ("two_modality", "detection"): 3 / 16,
            ("two_modality", "mefm", "spans"): 1 / 16,
        },
        abs=0.05,
    )
    assert all(batch.targets.get("detection", 1) for batch in batches)  # stitched clips have events too

    task.save_model(tmp_path / "model", torch.nn.Module.state_dict)
    for train, gentle in ((toy / "train", True), (toy / "val", False)):  # the latter is new to the model
        config = eventcap.load_config(train=train, init=tmp_path / "model")
        config = config.model_copy(update={"preset": "small"})
        changes = fitted_settings(
            config, {"finetune": open_data(config).train}, start=load_start(config.init)
        )
        assert ("finetune.learning_rate" in changes) == gentle


def test_generative_pretraining_has_the_losses_of_finetuning(toy, tmp_path):
    config = tiny(toy / "train", 3, val=toy / "val", pretrain__generative=1, pretrain__lambda=1)
    eventcap.run_pretraining(config, tmp_path / "pretrain")
    eventcap.run_finetuning(config, tmp_path / "finetune")
    for ours, theirs in zip(records(tmp_path / "pretrain"), records(tmp_path / "finetune"), strict=True):
        assert (ours["loss"], ours.get("val_loss")) == (theirs["loss"], theirs.get("val_loss"))


def test_each_validation_shows_captions(toy, tmp_path, capsys):
    eventcap.run_finetuning(tiny(toy / "train", 2, val=toy / "val", finetune__validate_every=1), tmp_path)
    said, run_id = capsys.readouterr().err, mlflow_run(tmp_path).info.run_id
    table = mlflow.artifacts.load_dict(f"runs:/{run_id}/validation_captions.json")
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    truth = json.loads((toy / "val.json").read_text())
    assert {row["step"] for row in rows} == {1, 2} and len({row["video"] for row in rows}) == 8
    assert all(row["true_caption"] in truth[row["video"]]["sentences"] for row in rows)
    assert rows[0]["true_caption"] in said and said.count("  predicted  ") == 8
    assert "lacks 0.0% of the words in the training captions" in said


def test_a_setting_of_the_masked_tasks_is_not_silently_ignored(toy):
    config = tiny(toy / "train", pretrain__generative=1, pretrain__mvfr=False)
    data = open_data(config)
    with pytest.raises(EventcapError, match=r"pretrain\.mvfr is a setting of the masked tasks"):
        Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)


def test_the_mask_rate_is_refused_only_where_no_batch_uses_it(toy):
    def task(all_targets):
        config = tiny(
            toy / "train", pretrain__generative=1, pretrain__mask_rate=0.5, model__all_targets=all_targets
        )
        data = open_data(config)
        return Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)

    assert any(task(all_targets=False).batch(0, range(8)).targets.values())
    with pytest.raises(EventcapError, match=r"pretrain\.mask_rate is a setting of the masked tasks"):
        task(all_targets=True)


def test_a_large_validation_set_is_validated_on_less_often_unless_the_user_chooses(toy):
    def every(val, **settings):
        settings = {"batch_size": 1, "task": "detection"} | settings
        named = {f"finetune.{name}": value for name, value in settings.items()}
        config = eventcap.load_config(train=toy / "train", val=toy / val, preset="small", settings=named)
        data = open_data(config)
        changes = fitted_settings(config, {"finetune": data.train}, val=data.val)
        return with_settings(config, changes, "The test").finetune.validate_every

    assert every("val") == 250  # the preset's: four validations on 9 videos, in 1,000 rows of training
    assert every("train") == 1000  # on 40 videos, only one fits
    assert every("train", steps=3000) == 750
    assert every("train", validate_every=250) == every("train", patience=2) == 250
