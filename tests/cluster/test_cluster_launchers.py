"""Jobs under real launchers, and what becomes of them when they are signalled or lose a rank."""

import os
import signal
import time

import pytest
from cluster_jobs import EVENTCAP, PRETRAIN, Job, alive, deepspeed, torchrun, two_nodes, wait_until
from cluster_runs import config_file, loss_gap, mlflow_runs, small, steps_logged

import eventcap
from eventcap.core.distributed.environment import Place, find_place, master_address
from eventcap.core.errors import EventcapError

SRUN = {
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NODELIST": "rack[2-3]gpu[07-09,12],big1",
    "SLURM_STEP_NUM_TASKS": "13",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3,1(x2)",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def endless(toy, tmp_path):
    """The flags of a run that only a stop can end."""
    return ("--config", config_file(small(toy, 100_000), tmp_path / "config.yaml"), "--out", tmp_path / "run")


def test_a_rank_finds_its_place_from_srun_unless_a_launcher_is_in_between(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SRUN))
    assert (find_place(), master_address()) == (Place(9, 13, 1, 3), ("rack2gpu07", "24562"))
    os.environ.update(RANK="5", WORLD_SIZE="8", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4", MASTER_ADDR="head")
    assert (find_place(), master_address()[0]) == (Place(5, 8, 1, 4), "head")

    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"})  # a batch script
    assert find_place() == Place()
    with pytest.raises(EventcapError, match="MASTER_ADDR"):
        master_address()


def test_two_nodes_log_what_one_process_does(toy, tmp_path):
    config = small(toy, 10, validate_every=5, zero_stage=2)
    flags = ("--config", config_file(config, tmp_path / "config.yaml"), "--out", tmp_path / "two")
    with two_nodes(tmp_path, *flags) as nodes:
        for node in nodes:
            assert node.status() == 0, node.output
    eventcap.run_pretraining(small(toy, 10, validate_every=5), tmp_path / "one")
    gap = loss_gap(tmp_path / "two", tmp_path / "one")
    print(f"The losses differ by at most {gap:.1e}")
    assert gap < 1e-4 and len(mlflow_runs(tmp_path / "two")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "fate"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGSTOP)])
def test_both_nodes_fail_within_the_time_out_when_a_rank_is_lost(endless, tmp_path, victim, fate):
    with two_nodes(tmp_path, *endless, "--timeout-minutes", 1, "--workers", 1) as nodes:
        nodes[0].wait_until(lambda: steps_logged(tmp_path / "run") > 5)
        ranks = [node.rank(number) for number, node in enumerate(nodes)]
        ranks[victim].send_signal(fate)
        since = time.monotonic()
        wait_until(lambda: not any(map(alive, ranks)))
        seconds = time.monotonic() - since
        statuses = [node.status() for node in nodes]
    print(f"{fate.name} to rank {victim}: all ranks ended in {seconds:.1f} s, with the statuses {statuses}")
    assert seconds < 60 + 2  # a busy machine may be late to run the watchdog, or this test
    assert not {0, 75} & set(statuses)
    assert f"error on rank {1 - victim}: Another rank" in nodes[1 - victim].output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "target", "which"),
    [
        (deepspeed, "rank", signal.SIGUSR1),
        (deepspeed, "launcher", signal.SIGTERM),  # which passes nothing on
        (deepspeed, "group", signal.SIGINT),
        (torchrun, "launcher", signal.SIGTERM),
    ],
)
def test_a_signalled_job_saves_and_leaves_no_process(endless, offline, tmp_path, launcher, target, which):
    with Job(*offline, *launcher(), PRETRAIN, *endless, "--workers", 1, log=tmp_path / "log") as job:
        job.wait_until(lambda: steps_logged(tmp_path / "run") > 5)
        ids = {"rank": job.rank(1).pid, "launcher": job.process.pid, "group": -job.process.pid}
        os.kill(ids[target], which)
        status = job.status()
    assert status == 75 if target == "rank" else status != 0, job.output  # a launcher has its own statuses
    step = steps_logged(tmp_path / "run")
    assert f"at step {step} of 100000, and saved" in job.output and "error on rank" not in job.output
    assert (tmp_path / "run/checkpoints/last").resolve().name == f"step-{step:08d}"


@pytest.mark.slow
def test_a_signal_while_the_command_loads_is_not_lost(endless, tmp_path):
    with Job(*EVENTCAP, "pretrain", *endless, log=tmp_path / "log") as job:
        job.wait_until(lambda: any("libtorch" in part.path for part in job.process.memory_maps()))
        job.process.send_signal(signal.SIGUSR1)
        assert job.status() == 75, job.output
    assert steps_logged(tmp_path / "run") == 1
