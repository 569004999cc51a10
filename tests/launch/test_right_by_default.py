"""Training refuses validation data that would mislead, fits its limits, and never makes a model worse."""

import os
import runpy
import signal
import sys

import pytest
import safetensors.torch
import torch
import yaml
from helpers import ROOT, entry, make_shards, records, run, tiny, write_json

import eventcap
from eventcap import EventcapError
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.task import Finetuning
from eventcap.finetune.validation import Validator
from eventcap.launch.cli import run_command
from eventcap.launch.cli.slurm import slurm
from eventcap.launch.exit_status import exit_status
from eventcap.launch.resolve import open_data
from eventcap.launch.schedule import fitted_settings
from eventcap.launch.stages import STAGES
from eventcap.training.run_folder import validations


def command(*words):
    run_command([str(word) for word in words])


def same_weights(*models):
    first, second = (safetensors.torch.load_file(model / "joint.safetensors") for model in models)
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("name", [*STAGES, "train", "tune lambda"])
def test_one_video_in_both_train_and_val_is_refused(name, tmp_path):
    train = make_shards(tmp_path / "train", {"v_abcdefghijk": entry(), "b": entry()})
    val = make_shards(tmp_path / "val", {"abcdefghijk": entry(), "c": entry()})
    with pytest.raises(EventcapError, match=r"shares 1 video with --train \(abcdefghijk\).*val-overlap"):
        preset = [] if name == "adapt" else ["--preset", "tiny"]
        command(*name.split(), "--train", train, "--val", val, *preset, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_accepted_case_is_stored_and_makes_no_other_run(toy, tmp_path, capsys):
    flags = ("--train", toy / "val", "--val", toy / "val", "--preset", "tiny", "--out", tmp_path / "run")
    command("pretrain", *flags, "--steps", 1, "--accept", "val-overlap")
    file = tmp_path / "run/config.yaml"
    assert yaml.safe_load(file.read_text())["accept"] == ["val-overlap"]
    # Without the setting, the run goes on only because it has begun. The file is now an edited one.
    file.write_text(edited := file.read_text().replace("accept:\n- val-overlap\n", "# mine\n"))
    command("pretrain", *flags, "--steps", 2)
    assert len(records(tmp_path / "run")) == 2 and capsys.readouterr().err.count("shares 9 videos") == 2
    assert (tmp_path / "run/config.yaml.edited-1").read_text() == edited

    with pytest.raises(EventcapError, match="was trained on --val"):
        eventcap.run_finetuning(
            tiny(toy / "train", val=toy / "val", init=tmp_path / "run"), tmp_path / "next"
        )


def test_drafts_in_val_are_refused(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(Shards, "drafts", 2)
    with pytest.raises(EventcapError, match=r"2 videos with a model's uncorrected drafts.*draft-references"):
        eventcap.run_finetuning(tiny(toy / "train", val=toy / "val"), tmp_path)


def test_a_model_that_uses_speech_is_not_validated_without_it(tmp_path):
    speech = write_json(tmp_path / "speech.json", {"a": [{"start": 0, "end": 2, "text": "Hello there."}]})
    train = make_shards(tmp_path / "train", {"a": entry()}, speech=speech)
    val = make_shards(tmp_path / "val", {"b": entry()})
    with pytest.raises(EventcapError, match="missing-speech"):
        eventcap.run_pretraining(tiny(train, 1, val=val), tmp_path / "run")
    assert eventcap.run_pretraining(tiny(train, 1, val=val, use_speech=False), tmp_path / "run").is_dir()


@pytest.mark.parametrize(("caption", "score"), [("un café très chaud", "cider"), ("一个男人在跑步", "loss")])
def test_a_score_that_cannot_read_the_captions_does_not_pick_the_model(tmp_path, caption, score):
    val = Shards([make_shards(tmp_path, {"a": entry(events=[(0, 5, caption)])})])
    assert Validator(val, "captioning", meteor=False, best_by=None).best_by == score


def test_the_limit_on_words_fits_the_captions_and_the_cut_ones_are_counted(tmp_path, capsys):
    def captions(*lengths):
        videos = {f"v{n}": entry(events=[(0, 5, "a man " * (size // 2))]) for n, size in enumerate(lengths)}
        return make_shards(tmp_path / str(lengths), videos)

    def limits(shards, stage, **settings):
        config = eventcap.load_config(train=shards, preset="small", settings=settings)
        fitted = fitted_settings(config, {stage: open_data(config).train})
        return {name: value for name, value in fitted.items() if name.endswith("max_words")}

    long = captions(4, 6, 26)
    assert limits(long, "finetune") == {"model.max_words": 26}
    assert limits(long, "weakly") == {"weakly.network.max_words": 26}
    assert limits(captions(4, 6, 3000), "pretrain") == {"model.max_words": 64}
    assert limits(captions(4, 6), "finetune") == limits(long, "finetune", **{"model.max_words": 20}) == {}
    config = tiny(long, model__max_words=5)
    STAGES["finetune"].factory(config).make_task(open_data(config))
    assert "model.max_words=5 cuts 2 of 3 training captions" in capsys.readouterr().err


def test_a_run_that_only_gets_worse_gives_back_its_start(toy, tmp_path, capsys):
    start = eventcap.run_finetuning(tiny(toy / "train", 10), tmp_path / "start")

    def ruin(**settings):
        settings |= {"finetune__learning_rate": 0.5, "finetune__best_by": "loss"}
        config = tiny(toy / "train", 3, val=toy / "val", init=start, **settings)
        return eventcap.run_finetuning(config, tmp_path / "ruined")

    with pytest.raises(eventcap.RunStopped):
        ruin(finetune__stop_after_minutes=1e-9)
    assert not same_weights(start, tmp_path / "ruined/model")  # nothing has been compared yet
    model = ruin()
    assert same_weights(start, model)
    assert "step 0: the model that it started from" in capsys.readouterr().err
    first, last = validations(tmp_path / "ruined/metrics.jsonl")
    assert (first["step"], last["step"]) == (0, 3) and first["val_loss"] < last["val_loss"]
    (model / "config.json").unlink()
    assert same_weights(start, ruin())


def test_patience_counts_from_the_start_and_an_untrained_result_is_named(toy, tmp_path, monkeypatch, capsys):
    scores = iter([3, 2, 1])
    monkeypatch.setattr(Finetuning, "validation_scores", lambda *_: {"f1": next(scores)})
    settings = {"finetune__validate_every": 1, "finetune__patience": 2, "finetune__best_by": "f1"}
    eventcap.run_finetuning(tiny(toy / "train", 9, val=toy / "val", **settings), tmp_path)
    assert len(records(tmp_path)) == 2 and "step 0: an untrained network" in capsys.readouterr().err


def test_skipped_pretraining_takes_no_step(toy, tmp_path):
    config = eventcap.load_config(train=toy / "train", preset="tiny", settings={"finetune.steps": 2})
    whole = eventcap.run_recipe(config, tmp_path / "train")
    assert not (tmp_path / "train/pretrain").exists()
    assert same_weights(whole, eventcap.run_finetuning(config, tmp_path / "finetune"))
    with pytest.raises(EventcapError, match=r"pretrain\.steps is 0"):
        command("pretrain", "--config", tmp_path / "train/config.yaml", "--out", tmp_path / "pretrain")


def test_a_slurm_job_gets_its_urls_secrets_from_its_environment(tmp_path, monkeypatch, capsys):
    words = [
        "pretrain",
        "--train",
        "https://me:p'w $x@host/a",
        "--val=https://host/b?sig=s%2Fg",
        "--out",
        "r",
    ]
    programs = {
        "python": 'printf "%s\\n" "${@:4}"',
        "srun": f'echo "$@" >{tmp_path}/srun.txt; exec "${{@:4}}"',
        "sbatch": "SLURM_CPUS_PER_TASK=1 bash",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    slurm(words, submit=True)
    assert capsys.readouterr().out.splitlines() == words

    slurm(words)
    script, said = capsys.readouterr()
    assert "https://host/b. Export the whole URL as EVENTCAP_URL_2" in said
    for secret in ("me:", "$x", "s%2Fg"):
        assert secret not in script + said + (tmp_path / "srun.txt").read_text()
    assert "EVENTCAP_URL_1: export it" in run("sbatch", input=script, check=False).stderr


def test_a_traceback_holds_no_password(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(ValueError) as raised, exit_status(["inspect"]):
        raise ValueError("https://me:secret@host/x")
    sys.excepthook(raised.type, raised.value, raised.tb)
    said = capsys.readouterr().err
    assert "ValueError: https://host/x" in said and "secret" not in said


def test_stopping_works_with_the_signals_of_windows(monkeypatch):
    for name in ("SIGUSR1", "SIGKILL", "pthread_sigmask"):
        monkeypatch.delattr(signal, name)
    stopping = runpy.run_path(ROOT / "core/distributed/stopping.py")
    with stopping["stop_requests"].heeded(), stopping["shielding_children"]():
        signal.raise_signal(signal.SIGTERM)
        assert stopping["stop_requests"].cause(None) == "SIGTERM"
