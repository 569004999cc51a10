"""Stopping, saving and resuming, in one process."""

import json
import os
import shutil
import signal
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import mlflow
import psutil
import pytest
from cluster_jobs import require, wait_until
from cluster_runs import (
    Uneven,
    config_file,
    during_step,
    fit_uneven,
    loss_gap,
    mlflow_runs,
    model_bytes,
    signalled_in_step,
    small,
)
from helpers import records, run
from safetensors.torch import load_file

import eventcap
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, RunStopped
from eventcap.launch.cli import main
from eventcap.training.loader import BatchPlan
from eventcap.training.settings import LoopSettings

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit_uneven(folder)
    return folder


def saved_steps(run):
    return [int(path.name[5:]) for path in sorted(run.glob("checkpoints/step-" + "[0-9]" * 8))]


def test_each_signal_stops_the_run_at_a_saved_step(unbroken, tmp_path):
    handlers = list(map(signal.getsignal, SIGNALS))
    for step, which, name in zip((2, 3, 5), SIGNALS, ("SIGTERM", "SIGUSR1", "Ctrl-C"), strict=True):
        with signalled_in_step(step, which), pytest.raises(RunStopped, match=f"{name} at step {step} of 8"):
            fit_uneven(tmp_path)
        assert saved_steps(tmp_path)[-1] == len(records(tmp_path)) == step
        assert [found.info.status for found in mlflow_runs(tmp_path)] == ["KILLED"]
    fit_uneven(tmp_path)
    assert loss_gap(tmp_path, unbroken) == 0 and model_bytes(tmp_path) == model_bytes(unbroken)
    assert list(map(signal.getsignal, SIGNALS)) == handlers


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with during_step(3, twice), pytest.raises(KeyboardInterrupt):
        fit_uneven(tmp_path)
    assert len(records(tmp_path)) == 2 and not saved_steps(tmp_path)


def test_loader_processes_outlast_a_signal_to_the_whole_job(tmp_path):
    before, workers = set(psutil.Process().children()), []

    def signal_all():
        workers.extend(set(psutil.Process().children()) - before)
        for process in (*workers, psutil.Process()):
            process.terminate()
        time.sleep(0.3)

    with during_step(2, signal_all), pytest.raises(RunStopped):
        fit_uneven(tmp_path, workers=2)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


def test_the_exit_status_tells_resume_me_from_done(toy, tmp_path, capsys):
    """However small its time budget, a job makes progress."""
    file = config_file(small(toy, 2, val=False), tmp_path / "config.yaml")
    command = ["pretrain", f"--config={file}", f"--out={tmp_path}/run", "--stop-after-minutes", "1e-9"]
    with pytest.raises(SystemExit) as stop:
        main(command)
    assert stop.value.code == 75
    assert "Stopped by --stop-after-minutes 1e-09 at step 1 of 2" in capsys.readouterr().err
    main(command)
    assert len(records(tmp_path / "run")) == 2


def test_a_signal_in_the_last_step_of_one_stage_stops_the_next(toy, tmp_path):
    with signalled_in_step(3), pytest.raises(RunStopped, match=r"step 1 of 3, and saved in .*finetune"):
        eventcap.run_recipe(small(toy, 3, val=False), tmp_path)
    assert eventcap.run_recipe(small(toy, 3, val=False), tmp_path).is_dir()


def test_the_stages_of_a_recipe_share_one_time_budget(toy, tmp_path, monkeypatch):
    """Each stage takes 40 minutes of the 60."""
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr("eventcap.core.distributed.stopping.time", clock)
    with (
        during_step(2, lambda: setattr(clock, "now", clock.now + 40 * 60)),
        pytest.raises(RunStopped, match=r"minutes 60 at step 2 of 3, and saved in .*finetune"),
    ):
        eventcap.run_recipe(small(toy, 3, val=False, stop_after_minutes=60), tmp_path)


def test_the_loop_runs_in_a_thread_as_in_a_sweep(unbroken, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit_uneven, tmp_path).result()
    assert loss_gap(tmp_path, unbroken) == 0


def test_checkpoints_come_by_the_clock_too_and_the_newest_are_kept(tmp_path):
    fit_uneven(tmp_path, checkpoint_minutes=1e-9, keep_checkpoints=3)
    assert saved_steps(tmp_path) == [6, 7, 8]


def test_a_resumed_run_reads_no_earlier_data(tmp_path):
    with signalled_in_step(5), pytest.raises(RunStopped):
        fit_uneven(tmp_path)
    task, asked = Uneven(), set()
    task.batch = lambda step, rows: asked.add(step) or Uneven.batch(task, step, rows)
    task.best_by = None
    fit_uneven(tmp_path, task)
    assert asked == {5, 6, 7}


def test_a_resumed_run_keeps_its_micro_batches_or_says_that_it_cannot(tmp_path, capsys):
    def size(ranks, earlier):
        return BatchPlan.make(LoopSettings(batch_size=48), World(0, ranks, "cpu"), earlier).micro_batch_size

    assert [size(1, None), size(1, 12), size(8, 12)] == [24, 12, 6]
    for step, asked in ((2, 2), (4, None)):
        with signalled_in_step(step), pytest.raises(RunStopped):
            fit_uneven(tmp_path, micro_batch_size=asked)
    assert "Micro-batches" not in capsys.readouterr().err
    fit_uneven(tmp_path, micro_batch_size=4)
    assert "Micro-batches had 2 rows and now have 4" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(unbroken, tmp_path, capsys, name):
    with signalled_in_step(6), pytest.raises(RunStopped):
        fit_uneven(tmp_path, checkpoint_every=3)
    file = tmp_path / "checkpoints/last" / name
    os.truncate(file, file.stat().st_size // 2)
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(b"\0" * 50 + b"\n")  # as the loss of a node can leave it
    fit_uneven(tmp_path)
    assert "step-00000006 is damaged, so step-00000003 is used" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [3, 8]
    assert loss_gap(tmp_path, unbroken) == 0 and model_bytes(tmp_path) == model_bytes(unbroken)


def test_a_checkpoint_has_the_layout_that_later_releases_must_read(unbroken):
    last = unbroken / "checkpoints/last"
    stored = json.loads((last / "state.json").read_text())
    assert stored == {
        "format_version": 3,
        "outdated_score": False,
        "state": {
            "step": 8,
            "micro_batch_size": 2,
            "best_step": 8,
            "best_value": records(unbroken)[-1]["val_loss"],
            "best_loss": records(unbroken)[-1]["val_loss"],
        },
        "updates": 8,
        "loss_scale": None,
        "crc32": {file.name: zlib.crc32(file.read_bytes()) for file in last.glob("*.safetensors")},
    }
    names = set(Uneven().module.state_dict())
    assert load_file(last / "weights.safetensors").keys() == names
    assert load_file(last / "optimizer.safetensors").keys() == {
        f"{moment}/{name}" for moment in ("exp_avg", "exp_avg_sq") for name in names - {"heads.0.bias"}
    }


def test_a_run_without_a_whole_checkpoint_is_left_as_it_is(unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy", symlinks=True)
    (copy / "checkpoints/last/weights.safetensors").unlink()
    with pytest.raises(EventcapError, match=r"No checkpoint in .* is whole"):
        fit_uneven(copy)
    assert saved_steps(copy) == [8] and records(copy) == records(unbroken)


@pytest.fixture
def small_disk(tmp_path):
    require("mount", root=True)
    run("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def test_a_full_disk_during_a_save_loses_no_checkpoint(toy, small_disk, tmp_path_factory, capsys):
    config, out = small(toy, checkpoint_every=3, keep_checkpoints=1), small_disk / "run"

    def fill():  # leaving room for the model, but not for a checkpoint, which is three times its size
        wait_until((out / "model").exists)  # the save of step 3 may still be under way
        room = 3 * len(model_bytes(out)) // 2
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))

    with during_step(5, fill), pytest.raises(EventcapError, match="step-00000006: No space left on device"):
        eventcap.run_pretraining(config, out)
    kept = sorted(path.name for path in (out / "checkpoints").iterdir())
    assert kept == ["last", "step-00000000", "step-00000003"]  # step 0 may yet be the best

    (small_disk / "ballast").unlink()
    eventcap.run_pretraining(config, out)
    assert "at step 3 of 8" in capsys.readouterr().err
    whole = eventcap.run_pretraining(config, tmp_path_factory.mktemp("whole")).parent
    assert loss_gap(out, whole) == 0 and model_bytes(out) == model_bytes(whole)


def test_losses_are_logged_by_source_too(unbroken):
    first, *_, last = records(unbroken)
    assert (first["source"], first["loss/even"], first["loss_fit/even"]) == ("even", *[first["loss"]] * 2)
    assert [key for key in last if "/" in key] == ["loss/odd@2", "loss_fit/odd@2"]
    [found] = mlflow_runs(unbroken)
    assert found.data.metrics["loss/odd_2"] == last["loss"]  # MLflow has no @ in its names


def test_a_job_that_dies_before_noting_its_mlflow_run_makes_no_second(tmp_path, monkeypatch):
    create_run = mlflow.MlflowClient.create_run

    def dying(*arguments, **options):
        create_run(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mlflow.MlflowClient, "create_run", dying)
        fit_uneven(tmp_path)
    fit_uneven(tmp_path)
    assert len(mlflow_runs(tmp_path)) == 1


def test_training_outlives_an_mlflow_server_that_never_answers(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        fit_uneven(tmp_path)
    assert "MLflow failed" in capsys.readouterr().err and len(records(tmp_path)) == 8
