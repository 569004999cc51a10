"""Schedules in users' terms, and what a run shows of itself."""

import json

import mlflow
import pytest
import yaml
from helpers import records, tiny

import eventcap
from eventcap import EventcapError
from eventcap.finetune.task import Finetuning
from eventcap.launch.cli import run_command
from eventcap.launch.run_sweep import _for_sweeping, _trials
from eventcap.launch.training import open_data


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
    trials = _trials(_for_sweeping(config, sweep, open_data(config)), sweep, tmp_path, 1)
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
