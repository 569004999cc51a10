"""The training loop, on a real DeepSpeed engine and a real MLflow store."""

import gc
import json
import math
import multiprocessing
import shutil
import weakref

import mlflow
import pytest
import torch
import yaml
from filelock import FileLock
from helpers import free_port, records, tiny, two_ranks
from safetensors.torch import load_file

import eventcap
from eventcap import EventcapError
from eventcap.datasets.shards.read import Shards
from eventcap.launch.resolve import open_data
from eventcap.models.start import starting_model
from eventcap.pretrain.task import Pretraining
from eventcap.training.checkpoints import RunState
from eventcap.training.engine import Engine, learning_rate
from eventcap.training.loader import load_steps
from eventcap.training.loop import _with_best
from eventcap.training.settings import LoopSettings


def losses(run):
    return [{key: value for key, value in record.items() if "loss" in key} for record in records(run)]


def weights(run):
    return load_file(next((run / "model").glob("*.safetensors")))


def mlflow_runs(run):
    name = "/".join(run.parts[-2:])
    return mlflow.search_runs(
        search_all_experiments=True, filter_string=f"run_name = '{name}'", output_format="list"
    )


def interrupted(train, config, out, step, monkeypatch):
    """Run until Ctrl-C comes, just before `step` (from 0)."""
    real_step = Engine.step

    def stopping(self, number, batches):
        if number == step:
            raise KeyboardInterrupt
        return real_step(self, number, batches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", stopping)
        train(config, out)


def test_warm_up_and_decay():
    def rates(decay):
        settings = LoopSettings(steps=6, warmup=1 / 3, learning_rate=4, decay=decay)
        return [learning_rate(step, settings) for step in range(6)]

    assert rates("linear") == [2, 4, 4, 3, 2, 1]
    short = LoopSettings(steps=2, least_warmup_steps=4, learning_rate=4)
    assert [learning_rate(step, short) for step in range(2)] == [1, 2]
    assert rates("none") == [2, 4, 4, 4, 4, 4]
    assert rates("trapezoid") == [2, 4, 4, 4, 4, 2.5]
    assert rates("cosine") == pytest.approx([2, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5])


@pytest.mark.parametrize("clip_norm", [0.5, 0])
def test_accumulated_steps_equal_plain_pytorch_on_the_whole_batch(toy, tmp_path, clip_norm):
    config = tiny(
        toy / "train",
        8,
        pretrain__micro_batch_size=2,
        pretrain__clip_norm=clip_norm,
        pretrain__weight_decay=0,
    )
    eventcap.run_pretraining(config, tmp_path)

    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, config.seed)
    peak = config.pretrain.learning_rate
    groups = [
        {"params": weights, "factor": (rate or peak) / peak} for weights, rate in task.parameter_groups()
    ]
    optimizer, expected = torch.optim.Adam(groups), []
    for step in range(8):
        batch = task.batch(step, range(8))
        sums = task.loss(batch.inputs)
        loss = sum(sums[name] / count for name, count in batch.targets.items())
        for weight in task.module.parameters():
            weight.grad = torch.zeros_like(weight)  # DeepSpeed gives idle weights zeros, not None
        loss.backward()
        torch.nn.utils.clip_grad_norm_(task.module.parameters(), clip_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = group["factor"] * learning_rate(step, config.pretrain)
        optimizer.step()
        expected.append(loss.item())
    assert [record["loss"] for record in records(tmp_path)] == pytest.approx(expected, abs=1e-4)
    assert {record["batch_type"] for record in records(tmp_path)} == {"two_modality", "three_modality"}


@pytest.mark.parametrize("stage", [pytest.param("pretrain", marks=pytest.mark.slow), "finetune"])
def test_two_ranks_log_what_one_does(toy, tmp_path, stage):
    """With dropout and accumulation, one shard for two ranks of two workers, and an odd validation set."""
    settings = {"model__dropout": 0.1, f"{stage}__micro_batch_size": 2, f"{stage}__validate_every": 6}
    train = eventcap.run_pretraining if stage == "pretrain" else eventcap.run_finetuning
    train(tiny(toy / "train", 12, val=toy / "val", **settings), tmp_path / "one")
    two_ranks(
        f"{stage}.py", "--config", tmp_path / "one/config.yaml", "--workers", 2, "--out", tmp_path / "two"
    )

    for one, two in zip(records(tmp_path / "one"), records(tmp_path / "two"), strict=True):
        untimed = [key for key in one if "second" not in key and key != "utilisation"]
        assert {key: two[key] for key in untimed} == pytest.approx(
            {key: one[key] for key in untimed}, abs=1e-4
        )
    assert records(tmp_path / "two")[-1]["val_videos"] == 9
    assert len(mlflow_runs(tmp_path / "two")) == 1


def test_a_resumed_run_equals_an_unbroken_one(toy, tmp_path, monkeypatch):
    config = tiny(toy / "train", 10, val=toy / "val", model__dropout=0.1, pretrain__checkpoint_every=3)
    eventcap.run_pretraining(config, tmp_path / "whole")
    interrupted(eventcap.run_pretraining, config, tmp_path / "broken", 8, monkeypatch)
    assert [run.info.status for run in mlflow_runs(tmp_path / "broken")] == ["KILLED"]
    with (tmp_path / "broken/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')  # as a kill would leave it
    eventcap.run_pretraining(config, tmp_path / "broken")

    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    [run] = mlflow_runs(tmp_path / "broken")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert [(m.step, m.value) for m in history] == [
        (r["step"], r["loss"]) for r in records(tmp_path / "whole")
    ]
    assert run.info.status == "FINISHED"
    assert run.data.params["pretrain.lambda"] == "0.5"
    assert {"loss_mlm", "loss_mvfr", "loss_mefm", "rows_per_second", "val_loss"} <= run.data.metrics.keys()


def test_two_ranks_resume_one_ranks_run_in_the_same_mlflow_run(toy, tmp_path, monkeypatch):
    config = tiny(toy / "train", 8, pretrain__micro_batch_size=4, pretrain__checkpoint_every=4)
    eventcap.run_pretraining(config, tmp_path / "whole")
    interrupted(eventcap.run_pretraining, config, tmp_path / "broken", 5, monkeypatch)
    done = two_ranks("pretrain.py", "--config", tmp_path / "whole/config.yaml", "--out", tmp_path / "broken")
    assert done.stderr.count("Resuming") == 1
    assert losses(tmp_path / "broken") == [
        pytest.approx(each, abs=1e-4) for each in losses(tmp_path / "whole")
    ]
    assert len(mlflow_runs(tmp_path / "broken")) == 1


def test_a_finished_run_can_be_lengthened_and_a_damaged_checkpoint_is_passed_over(toy, tmp_path, capsys):
    eventcap.run_pretraining(tiny(toy / "train", 4, pretrain__checkpoint_every=2), tmp_path)
    file = tmp_path / "checkpoints/last/optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    eventcap.run_pretraining(tiny(toy / "train", 6, pretrain__checkpoint_every=6), tmp_path)
    messages = capsys.readouterr().err
    assert "step-00000004 is damaged, so step-00000002 is used" in messages and "at step 2 of 6" in messages
    assert sorted(path.name for path in (tmp_path / "checkpoints").glob("step-*")) == [
        "step-00000002",  # the damaged one doesn't count among the two to keep
        "step-00000004.damaged-1",
        "step-00000006",
    ]
    assert [record["step"] for record in records(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert len(mlflow_runs(tmp_path)) == 1


def test_the_model_is_the_best_by_validation_and_its_checkpoint_is_kept(toy, tmp_path, monkeypatch):
    scripted = iter([9.0, 5.0, 3.0, 4.0, 6.0, 7.0])
    monkeypatch.setattr("eventcap.training.loop._validate", lambda *_: {"loss": next(scripted)})
    config = tiny(toy / "train", 5, val=toy / "val", pretrain__validate_every=1, pretrain__checkpoint_every=1)
    eventcap.run_pretraining(config, tmp_path)

    checkpoints = tmp_path / "checkpoints"
    assert sorted(path.name[-1] for path in checkpoints.glob("step-*")) == ["2", "4", "5"]
    assert [(checkpoints / name).resolve().name[-1] for name in ("best", "last")] == ["2", "5"]
    best = load_file(checkpoints / "best/weights.safetensors")
    torch.testing.assert_close(weights(tmp_path), best, rtol=0, atol=0)

    shutil.rmtree(tmp_path / "model")
    eventcap.run_pretraining(config, tmp_path)
    torch.testing.assert_close(weights(tmp_path), best, rtol=0, atol=0)


def test_a_run_is_not_resumed_as_another(toy, tmp_path):
    eventcap.run_pretraining(tiny(toy / "train"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for other, cause in (
        (tiny(toy / "train", seed=1), r"seed \(0, now 1\)"),
        (tiny(toy / "val"), "differs in train"),
        (tiny(toy / "train", pretrain__batch_size=4), "batch_size"),
        (tiny(toy / "train", model__width=32), "model.width"),
        (tiny(toy / "train", pretrain__precision="bf16"), "precision"),
        (tiny(toy / "train", steps=2), "at step 4 already"),
    ):
        with pytest.raises(EventcapError, match=cause):
            eventcap.run_pretraining(other, tmp_path)
    with pytest.raises(EventcapError, match="stage"):
        eventcap.run_finetuning(tiny(toy / "train"), tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(EventcapError, match="Another job"):
        eventcap.run_pretraining(tiny(toy / "train"), tmp_path)
    assert {path: path.read_bytes() for path in before} == before


def test_a_run_does_not_overwrite_a_users_files(toy, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(EventcapError, match="overwrite"):
        eventcap.run_pretraining(tiny(toy / "train"), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_loss_that_is_not_finite_stops_the_run(toy, tmp_path):
    with pytest.raises(EventcapError, match=r"not finite at step \d+, on the videos train_"):
        eventcap.run_pretraining(tiny(toy / "train", 20, pretrain__learning_rate=1e30), tmp_path)
    assert all(math.isfinite(record["loss"]) for record in records(tmp_path))


def test_loading_does_not_keep_an_earlier_stages_garbage_alive(toy):
    config = tiny(toy / "train")
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    earlier = torch.nn.Module()
    earlier.cycle, alive = [earlier], weakref.ref(earlier)
    gc.collect()  # which makes it old, so that only another full collection frees it
    del earlier
    steps = load_steps(task, range(1), [range(2)], 0, torch.device("cpu"))
    next(steps)
    gc.collect()
    assert alive() is None
    steps.close()


def test_a_worker_reports_a_damaged_shard_in_one_line(toy, tmp_path):
    shards = shutil.copytree(toy / "train", tmp_path / "shards")
    config = tiny(shards, 10, pretrain__workers=1, model__standardize_features=False)
    content = bytearray((shards / "shard-000000.tar").read_bytes())
    content[Shards([shards]).entries[3].features.offset + 200] ^= 1
    (shards / "shard-000000.tar").write_bytes(content)
    with pytest.raises(EventcapError, match=r"^The shard .* is damaged: video train_0003") as error:
        eventcap.run_pretraining(config, tmp_path / "run")
    assert error.traceback and not multiprocessing.active_children()  # though the traceback holds the loader


def test_the_default_store_is_sqlite_in_the_current_folder(toy, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    eventcap.run_pretraining(tiny(toy / "train"), "run")
    run_id = json.loads((tmp_path / "run/mlflow.json").read_text())["run_id"]
    run = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").get_run(run_id)
    assert run.data.metrics["loss"] == records(tmp_path / "run")[-1]["loss"]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["pretrain"]["steps"] == 4


def test_training_outlives_an_unreachable_store_and_catches_it_up_later(toy, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        eventcap.run_pretraining(tiny(toy / "train"), tmp_path)
    assert "MLflow failed" in capsys.readouterr().err
    eventcap.run_pretraining(tiny(toy / "train"), tmp_path)
    [run] = mlflow_runs(tmp_path)
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == 4


def test_a_tie_in_the_score_goes_to_the_lower_loss():
    state, best_steps = RunState(), []
    for step, (cider, loss) in enumerate([(0, 5), (0, 318), (0, math.nan), (0, 4), (0, 4), (1, 9), (0, 1)]):
        state = _with_best(state.model_copy(update={"step": step}), "cider", {"cider": cider, "loss": loss})
        best_steps.append(state.best_step)
    assert best_steps == [None, 0, 0, 3, 4, 5, 5]
