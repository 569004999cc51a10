"""What `--precision auto` chooses, and that a run keeps the choice."""

import pytest
import torch
import yaml
from helpers import tiny

import eventcap
from eventcap.core.distributed.world import World
from eventcap.launch.resolve import precisions
from eventcap.launch.stages import STAGES
from eventcap.training.run_folder import stored_run

FLOAT32, BF16 = ["float32"] * 5, ["bf16"] * 5
WIDE_ALONE = ["float32", "bf16", "bf16", "float32", "bf16"]  # concepts, pretrain, finetune, weakly and adapt


def has_bf16(monkeypatch, answer):
    for module in ("launch.resolve", "training.loop"):
        monkeypatch.setattr(f"eventcap.{module}.has_fast_bf16", lambda _: answer)


def chosen(preset, device="cpu", settings=None, **options):
    config = eventcap.load_config(train="any", preset=preset, settings=settings)
    found = precisions(config, list(STAGES), World(0, 1, torch.device(device)), **options)
    return [found.get(f"{stage}.precision", getattr(config, stage).precision) for stage in STAGES]


def test_bf16_is_chosen_where_it_is_faster(monkeypatch):
    has_bf16(monkeypatch, True)
    assert chosen("base") == chosen("paper") == chosen("small") == WIDE_ALONE
    assert chosen("tiny", settings={"language_model": "google/flan-t5-small"}) == WIDE_ALONE
    assert chosen("tiny") == [*FLOAT32[:4], "bf16"]  # the describer's size is not the preset's
    assert chosen("base", network=torch.nn.Linear(900, 8)) == FLOAT32
    assert chosen("tiny", "cuda") == chosen("tiny", network=torch.nn.Linear(512, 512)) == BF16
    assert chosen("base", "cuda", remote=True) == FLOAT32
    own = {"pretrain.deepspeed": {"bf16": {"enabled": False}}, "finetune.precision": "fp16"}
    assert chosen("base", "cuda", own) == ["bf16", "float32", "fp16", "bf16", "bf16"]


def test_one_rank_without_bf16_decides_for_all(monkeypatch):
    has_bf16(monkeypatch, True)
    monkeypatch.setattr(World, "gather", lambda _, ours: [ours, False])
    assert chosen("base") == chosen("base", "cuda") == FLOAT32


@pytest.mark.parametrize("asked", [{}, {"pretrain__precision": "auto"}])
def test_a_run_records_its_choice_and_keeps_it_on_another_machine(toy, tmp_path, monkeypatch, capsys, asked):
    monkeypatch.setattr("eventcap.pretrain.stage._LEAST_BF16_WIDTH", 1)
    for steps in (1, 2):
        has_bf16(monkeypatch, steps == 1)
        eventcap.run_pretraining(tiny(toy / "train", steps, **asked), tmp_path)
        assert yaml.safe_load((tmp_path / "config.yaml").read_text())["pretrain"]["precision"] == "bf16"
    said = capsys.readouterr().err
    assert said.count("The precision is bf16, since it is faster") == said.count("very slow without") == 1


def test_overwrite_resumes_on_other_hardware_and_chooses_afresh_for_another_network(
    toy, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("eventcap.pretrain.stage._LEAST_BF16_WIDTH", 1)
    for steps in (1, 2):
        has_bf16(monkeypatch, steps == 2)
        eventcap.run_pretraining(tiny(toy / "train", steps), tmp_path, overwrite=True)
    assert "Resuming" in capsys.readouterr().err
    other = tiny(toy / "train", model__width=32)
    world = World(0, 1, torch.device("cpu"))
    assert precisions(other, ["pretrain"], world, stored_run(tmp_path)) == {"pretrain.precision": "bf16"}
