"""Two ranks under torchrun against one process, at every ZeRO stage."""

import json
import os
from pathlib import Path

import cluster_ranks
import pytest
import torch
from cluster_jobs import Job, torchrun
from cluster_ranks import STAGES, TIMEOUT_SECONDS
from cluster_runs import Uneven, fit_uneven, loss_gap, mlflow_runs, signalled_in_step, small, weights
from filelock import FileLock
from helpers import records

import eventcap
from eventcap.core.errors import RunStopped


@pytest.fixture(scope="module")
def runs(toy, offline, tmp_path_factory, worker_id):
    """The folder of all that the two ranks did, and of the same runs in one process. It is made once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            train_all(toy, offline, folder)
    return folder


def train_all(toy, offline, folder):
    eventcap.run_pretraining(small(toy), folder / "alone")
    fit_uneven(folder / "uneven-alone")
    fit_uneven(folder / "fp16-alone", Uneven(loss_factor=20), precision="fp16")
    for stage in STAGES:
        with signalled_in_step(4), pytest.raises(RunStopped):
            eventcap.run_pretraining(small(toy, zero_stage=stage), folder / f"one-two-{stage}")

    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = (*offline, *torchrun(), cluster_ranks.__file__, toy, folder)
    with Job(*command, log=folder / "log", env={"PYTHONPATH": os.pathsep.join(paths)}) as job:
        job.status()
    assert (folder / "rank0.json").exists() and "stopped" in outcomes(folder, 0), job.output
    for stage in STAGES:
        eventcap.run_pretraining(small(toy, zero_stage=stage), folder / f"two-one-{stage}")


def outcomes(runs, rank):
    return json.loads((runs / f"rank{rank}.json").read_text())


def outcome(runs, name):
    assert outcomes(runs, 0)[name] == outcomes(runs, 1)[name]
    return outcomes(runs, 0)[name]


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_moves_from_one_rank_to_two_and_back(runs, stage):
    """The signal that stops the two ranks goes to the second alone."""
    assert outcome(runs, f"two-one-{stage}").startswith("RunStopped: Stopped by SIGUSR1 at step 4 of 8")
    for run in (runs / f"one-two-{stage}", runs / f"two-one-{stage}"):
        gap = loss_gap(run, runs / "alone")
        print(f"{run.name}: the losses differ by at most {gap:.1e}")
        assert gap < 1e-4
        assert [found.info.status for found in mlflow_runs(run)] == ["FINISHED"]


@pytest.mark.parametrize("name", [*(f"uneven-{stage}" for stage in STAGES), "offloaded"])
def test_ranks_may_use_different_weights_and_validate_unequally(runs, name):
    assert outcome(runs, name) == "done"
    assert loss_gap(runs / name, runs / "uneven-alone") < 1e-5
    torch.testing.assert_close(weights(runs / name), weights(runs / "uneven-alone"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_loss_that_is_not_finite_on_one_rank_stops_both(runs, stage):
    assert "fit loss is not finite at step 3, on the videos row6, row7." in outcome(runs, f"nan-{stage}")
    assert len(records(runs / f"nan-{stage}")) == 2


@pytest.mark.parametrize("stage", STAGES)
def test_both_ranks_skip_the_steps_in_which_fp16_overflows(runs, stage):
    skipped = [record["fp16_skipped"] for record in records(runs / f"fp16-{stage}")]
    assert skipped == [record["fp16_skipped"] for record in records(runs / "fp16-alone")]
    assert 0 < sum(skipped) < len(skipped)
    torch.testing.assert_close(
        weights(runs / f"fp16-{stage}"), weights(runs / "fp16-alone"), atol=1e-3, rtol=0
    )


def test_the_recipe_under_zero_3_validates_each_video_once(runs, toy, tmp_path):
    eventcap.run_recipe(small(toy, 3), tmp_path)
    ours, theirs = (records(run / "finetune")[-1] for run in (runs / "recipe", tmp_path))
    figures = [key for key in theirs if key.startswith("val_")]
    assert [ours[key] for key in figures] == pytest.approx([theirs[key] for key in figures], abs=1e-4)
    assert ours["val_videos"] == 9
    assert len(json.loads((runs / "recipe/predictions.json").read_text())["results"]) == 9


def test_two_ranks_predict_the_same_file_as_one(runs, toy, tmp_path):
    eventcap.predict(runs / "recipe", toy / "val", out=tmp_path / "alone.json", batch_size=2)
    ours, theirs = (
        json.loads(file.read_text()) for file in (runs / "predicted.json", tmp_path / "alone.json")
    )
    assert list(ours["results"]) == list(theirs["results"])
    for video_id, events in theirs["results"].items():  # another number of threads may round otherwise
        expected = [event | {"confidence": pytest.approx(event["confidence"], abs=1e-5)} for event in events]
        assert ours["results"][video_id] == expected
    assert [outcomes(runs, rank)["videos predicted"] for rank in (0, 1)] == [4, 5]


def test_ranks_that_were_given_different_runs_are_refused(runs):
    assert "From rank 0 to rank 1, the run differs in seed (0, now 1)" in outcome(runs, "disagreeing")
    assert not (runs / "disagreeing").exists()


def test_a_stopped_rank_is_given_up_on_and_killed(runs):
    assert "Another rank did not answer in time" in outcomes(runs, 0)["stopped"]
    assert f"error on rank 1: No progress for {TIMEOUT_SECONDS} s" in (runs / "log").read_text()
    assert [found.info.status for found in mlflow_runs(runs / "stopped")] == ["FAILED"]
