"""Training goes on while a checkpoint is written or MLflow answers, and its pace counts every wait."""

import threading
import time

import mlflow
import pytest
import torch
from helpers import records, tiny
from safetensors.torch import load_file
from test_loop import mlflow_runs, weights

import eventcap
from eventcap import EventcapError
from eventcap.training.checkpoints import Checkpoints
from eventcap.training.engine import Engine
from eventcap.training.reporter import Pace
from eventcap.training.run_folder import RunFolder
from eventcap.training.saving import Saver
from eventcap.training.settings import LoopSettings


def hold_until_step(monkeypatch, number, owner, method):
    """Make a method wait until step `number` (from 1) is done. It fails if training is waiting for it."""
    done, real_step, real_method = threading.Event(), Engine.step, getattr(owner, method)

    def step(self, step, batches):
        losses = real_step(self, step, batches)
        if step + 1 == number:
            done.set()
        return losses

    def held(*arguments, **options):
        assert "params" in options or done.wait(20)  # MLflow gets the settings before the first step
        return real_method(*arguments, **options)

    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(owner, method, held)


def test_a_late_write_holds_the_step_that_was_saved(toy, tmp_path, monkeypatch):
    """Step 2 is the best, and step 4 has changed the network by the time that it is written."""
    config = tiny(toy / "train", 4, val=toy / "val", pretrain__validate_every=2)
    scripted = iter([3.0, 1.0, 2.0] * 2)
    monkeypatch.setattr("eventcap.training.loop._validate", lambda *_: {"loss": next(scripted)})
    with monkeypatch.context() as patch:
        start = Saver.start
        patch.setattr(Saver, "start", lambda self, *given: (start(self, *given), self.wait()))
        eventcap.run_pretraining(config, tmp_path / "prompt")
    hold_until_step(monkeypatch, 4, RunFolder, "flush_log")
    eventcap.run_pretraining(config, tmp_path / "late")

    for file in ("best/weights", "best/optimizer", "last/weights"):
        prompt, late = (tmp_path / run / f"checkpoints/{file}.safetensors" for run in ("prompt", "late"))
        assert late.read_bytes() == prompt.read_bytes()
    assert late.stat().st_mode == late.with_name("state.json").stat().st_mode
    best = load_file(tmp_path / "late/checkpoints/best/weights.safetensors")
    torch.testing.assert_close(weights(tmp_path / "late"), best, rtol=0, atol=0)


def test_a_failed_write_ends_the_job_before_the_next_save(toy, tmp_path, monkeypatch):
    def full(*_):
        raise EventcapError("No space left on device")

    monkeypatch.setattr(Checkpoints, "save", full)
    with pytest.raises(EventcapError, match="No space left"):
        eventcap.run_pretraining(tiny(toy / "train", 40, pretrain__checkpoint_every=20), tmp_path)
    assert 20 <= len(records(tmp_path)) < 39


def test_a_slow_mlflow_store_holds_nothing_up_and_gets_every_step(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("eventcap.training.tracking._SECONDS_BETWEEN_SENDS", -1)
    hold_until_step(monkeypatch, 4, mlflow.MlflowClient, "log_batch")
    eventcap.run_pretraining(tiny(toy / "train", 4), tmp_path)
    [run] = mlflow_runs(tmp_path)
    assert [m.step for m in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")] == [1, 2, 3, 4]
    assert run.info.status == "FINISHED"


def test_logged_times_count_validation_and_saves(toy, tmp_path, monkeypatch):
    copy = Engine.optimizer_state
    monkeypatch.setattr(Engine, "optimizer_state", lambda self: time.sleep(0.2) or copy(self))
    monkeypatch.setattr("eventcap.training.loop._validate", lambda *_: time.sleep(0.2) or {"loss": 1.0})
    eventcap.run_pretraining(tiny(toy / "train", 2, val=toy / "val", pretrain__checkpoint_every=1), tmp_path)
    last = records(tmp_path)[-1]
    assert last["seconds"] - 0.2 > last["validation_seconds"] >= 0.2
    assert last["rows_per_second"] == pytest.approx(8 / last["seconds"])


def test_the_time_left_counts_the_validations_to_come():
    settings = LoopSettings(steps=10, batch_size=6, validate_every=3)
    pace = Pace(settings, [])
    for times in ({"seconds": 60}, {"seconds": 1}, {"seconds": 11, "validation_seconds": 10}):
        pace.add({"captions_per_second": 0, **times})
    assert (pace.per_second("rows"), pace.seconds_left(3), pace.seconds_left(10)) == pytest.approx((1, 37, 0))

    resumed = Pace(settings, [{"validation_seconds": 10}])
    resumed.add({"captions_per_second": 0, "seconds": 1})
    assert resumed.seconds_left(9) == pytest.approx(11)
