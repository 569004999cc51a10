"""SIGKILL at any moment, and then the same command."""

import random
import signal
import time
from contextlib import ExitStack
from functools import partial

import pytest
from cluster_jobs import EVENTCAP, Job, wait_until
from cluster_runs import config_file, loss_gap, mlflow_runs, mlflow_store, model_bytes, small, steps_logged
from helpers import free_port, records

import eventcap

TEN_MOMENTS = "store step checkpoint start model step checkpoint step checkpoint step"


class _Ranks:
    """One command, started again and again as some ranks, with a new MLflow store of its own."""

    def __init__(self, folder, count, *command):
        self._folder, self._count, self._command = folder, count, command

    def start(self, stack):
        env = {"WORLD_SIZE": self._count, "LOCAL_SIZE": self._count, "MASTER_PORT": free_port()}
        env |= {"MASTER_ADDR": "127.0.0.1", "MLFLOW_TRACKING_URI": ""}
        return [
            stack.enter_context(
                Job(
                    *self._command,
                    log=self._folder / f"rank{rank}.log",
                    env={name: str(value) for name, value in (env | {"RANK": rank}).items()},
                    cwd=self._folder,
                )
            )
            for rank in range(self._count)
        ]

    def finish(self):
        with ExitStack() as stack:
            for job in self.start(stack):
                assert job.status() == 0, job.output

    def kill(self, wait):
        with ExitStack() as stack:
            leader = self.start(stack)[0]
            wait(leader)
            assert leader.kill() == -signal.SIGKILL


def frozen_while_there_is(folder, pattern, job):
    """Stop the job's process at a moment when a new file fits the pattern."""
    earlier = set(folder.glob(pattern))

    def caught():
        if set(folder.glob(pattern)) <= earlier:
            return False
        job.process.suspend()
        wait_until(lambda: job.process.status() == "stopped", pause=0.001)
        return set(folder.glob(pattern)) - earlier or job.process.resume()

    job.wait_until(caught, pause=0.0005)


@pytest.mark.parametrize(
    ("ranks", "stage", "moments"),
    [
        (1, 0, "checkpoint"),
        pytest.param(1, 0, TEN_MOMENTS, marks=pytest.mark.slow),
        pytest.param(2, 2, TEN_MOMENTS, marks=pytest.mark.slow),
    ],
)
def test_sigkill_at_random_moments_changes_nothing(toy, offline, tmp_path, ranks, stage, moments):
    moments, out, rng = moments.split(), tmp_path / "killed", random.Random(ranks)
    steps = 10 * len(moments) + 15
    config = small(toy, steps, checkpoint_every=3, validate_every=7, zero_stage=stage)
    command = (*offline, *EVENTCAP, "pretrain", "--config", config_file(config, tmp_path / "config.yaml"))
    killed = _Ranks(tmp_path, ranks, *command, "--out", out)

    def wait(job, moment, step):
        if moment == "start":
            return time.sleep(rng.uniform(0, 5))
        if moment == "store":
            return frozen_while_there_is(tmp_path, "mlflow.db*-journal", job)
        job.wait_until(lambda: steps_logged(out) >= step and "MLflow run" in job.output)
        if moment == "step":
            return time.sleep(rng.uniform(0, 0.1))
        unfinished = {"checkpoint": "checkpoints/.step-*.partial", "model": ".model.*.partial"}[moment]
        return frozen_while_there_is(out, unfinished, job)

    for number, moment in enumerate(moments):
        killed.kill(partial(wait, moment=moment, step=10 * number + rng.randint(4, 10)))
        print(f"Killed in {moment}, with {steps_logged(out)} of {steps} steps logged")
    killed.finish()

    if ranks == 1:
        eventcap.run_pretraining(config, tmp_path / "whole")
    else:
        _Ranks(tmp_path, ranks, *command, "--out", tmp_path / "whole").finish()
    assert model_bytes(out) == model_bytes(tmp_path / "whole")
    last = [run / "checkpoints/last/weights.safetensors" for run in (out, tmp_path / "whole")]
    assert last[0].read_bytes() == last[1].read_bytes()
    assert loss_gap(out, tmp_path / "whole") == 0
    assert not list(tmp_path.rglob("*.partial"))

    [found] = mlflow_runs(out)
    history = mlflow_store(out).get_metric_history(found.info.run_id, "loss")
    assert sorted((m.step, m.value) for m in history) == [(r["step"], r["loss"]) for r in records(out)]
