"""A command resolves its settings once, and so reads its data and its starting model once."""

import pytest
from helpers import entry, make_shards, random_features, tiny

import eventcap
from eventcap.launch import resolve
from eventcap.launch.cli import run_command
from eventcap.models.uedvc.model import UedvcModel


@pytest.fixture(scope="module")
def init(toy, tmp_path_factory):
    return eventcap.run_pretraining(tiny(toy / "train", 1), tmp_path_factory.mktemp("init"))


def calls_of(monkeypatch, owner, name):
    """The first argument of each later call of a function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda first, *more: calls.append(first) or function(first, *more))
    return calls


@pytest.mark.parametrize(
    "words",
    [
        ["pretrain"],
        ["finetune"],
        ["train", "--set", "pretrain.detector_lambda=0.5"],  # two pretrainings start from the one model
    ],
    ids=lambda words: words[0],
)
def test_a_command_loads_init_and_opens_the_data_once(toy, init, tmp_path, monkeypatch, words):
    loads, openings = calls_of(monkeypatch, UedvcModel, "load"), calls_of(monkeypatch, resolve, "open_data")
    flags = ("--train", toy / "train", "--init", init, "--steps", 1, "--out", tmp_path)
    run_command([*words, *map(str, flags)])
    assert (tmp_path / "model/config.json").exists()
    assert (loads.count(init), len(openings)) == (1, 1)


def test_features_far_from_those_of_init_are_refused(toy, init, tmp_path):
    [features] = random_features(["a"], width=eventcap.inspect(toy / "train")["feature_width"]).values()
    far = make_shards(tmp_path, {"a": entry()}, {"a": features + 50}, feature_space="toy")
    with pytest.raises(eventcap.EventcapError, match="unfamiliar-features"):
        eventcap.run_finetuning(tiny(far, 1, init=init), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("command", "own"), [("train", "--workers"), ("tune", "--ranks")])
def test_help_lists_the_cluster_flags_apart(command, own, capsys):
    with pytest.raises(SystemExit):
        run_command([command, "--help"])
    everyday, _, cluster = capsys.readouterr().out.partition("cluster options")
    assert "--epochs FLOAT" in everyday
    for flag in ("--zero-stage", "--deepspeed-config", "--checkpoint-minutes", own):
        assert flag in cluster and flag not in everyday
