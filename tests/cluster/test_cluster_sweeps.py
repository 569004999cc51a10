"""Sweeps on real Ray, each in a network namespace that has loopback alone."""

import csv
import json
import re
import signal
from contextlib import suppress

import mlflow
import psutil
import pytest
import yaml
from cluster_jobs import EVENTCAP, Job, inside, network_namespace, require, wait_until
from cluster_runs import config_file, loss_gap, small, steps_logged
from cluster_slurm import one_node_slurm
from helpers import records, run
from PIL import Image
from test_cluster_slurm import log_of, submit, wait_for_end
from test_weakly import weak

import eventcap
from eventcap.core.store.contents import content_checksum


@pytest.fixture
def namespace():
    with network_namespace() as name:
        yield name


def flags(folder, config, **sweep):
    """With no `sweep`, the caller names one."""
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    words = ("--config", config_file(config, folder / "config.yaml"), "--out", folder / "sweep")
    return (folder / "sweep.yaml", *words) if sweep else words


def start(namespace, folder, *words, before=()):
    return Job(*inside(namespace), *before, *EVENTCAP, "tune", *words, log=folder / "log")


def finish(namespace, folder, *words, before=()):
    with start(namespace, folder, *words, before=before) as job:
        assert job.process.wait(600) == 0, job.output
        assert not processes_in(namespace)
        return job.output


def processes_in(namespace):
    return run("ip", "netns", "pids", namespace).stdout.split()


def results(folder):
    return list(csv.DictReader((folder / "sweep/results.csv").read_text().splitlines()))


def children(run_id):
    return mlflow.search_runs(
        experiment_names=["eventcap"],
        filter_string=f"tags.mlflow.parentRunId = '{run_id}'",
        output_format="list",
    )


def test_two_trials_give_every_output_and_keep_to_loopback(namespace, toy, tmp_path):
    require("strace")
    calls, out = "trace=connect,sendto,sendmsg,sendmmsg", tmp_path / "sweep"
    strace = ("strace", "--follow-forks", "--seccomp-bpf", "-e", calls, "--output", tmp_path / "trace")
    words = (
        "lambda",
        *flags(tmp_path, small(toy, 4)),
        "--trials",
        2,
        "--best-by",
        "f1",
        "--register",
        "best",
    )
    finish(namespace, tmp_path, *words, before=strace)

    named = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert {name.removeprefix("::ffff:") for name in named} - {"::1"} == {"127.0.0.1"}

    best, other = results(tmp_path)
    assert {best["pretrain.lambda"], other["pretrain.lambda"]} == {"0.25", "0.5"}
    log = records(out / "trials" / best["trial"] / "finetune")
    assert float(best["f1"]) == max(log[0]["start_val_f1"], log[-1]["val_f1"])
    assert float(best["f1"]) >= float(other["f1"]) and Image.open(out / "results.png").format == "PNG"
    again = eventcap.run_recipe(eventcap.load_config(file=out / "config.yaml"), tmp_path / "again")
    assert content_checksum(again) == content_checksum(out / "model")

    parent = json.loads((out / "mlflow.json").read_text())["run_id"]
    trials = children(parent)
    assert {trial.data.params["pretrain.lambda"] for trial in trials} == {"0.25", "0.5"}
    assert [(trial.info.status, len(children(trial.info.run_id))) for trial in trials] == [
        ("FINISHED", 2)
    ] * 2
    assert mlflow.MlflowClient().get_model_version("best", 1).tags["parent_run"] == parent


@pytest.mark.slow
def test_a_failed_trial_is_reported_and_spares_the_rest(namespace, toy, tmp_path):
    words = flags(tmp_path, small(toy, 6), command="finetune", space={"finetune.learning_rate": [1e30, 1e-3]})
    output = finish(namespace, tmp_path, *words, "--parallel", 1, "--accept", "failed-trials")
    good, bad = results(tmp_path)
    assert (good["state"], bad["state"]) == ("finished", "failed")
    assert "is not finite" in bad["error"] and bad["error"] in output


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_sweep_leaves_no_process_and_resumes_from_checkpoints(namespace, toy, tmp_path, how):
    config = small(toy, 150, checkpoint_every=10)
    words = flags(tmp_path, config, command="finetune", space={"finetune.learning_rate": [1e-3, 2e-3, 3e-3]})
    with start(namespace, tmp_path, *words, "--parallel", 2) as job:
        job.wait_until(lambda: any(steps_logged(trial) > 25 for trial in tmp_path.glob("sweep/trials/*")))
        job.process.send_signal(how)
        assert job.process.wait(600) == (75 if how == signal.SIGTERM else -how), job.output
        wait_until(lambda: not processes_in(namespace))

    finish(namespace, tmp_path, *words)
    logs = "".join(log.read_text() for log in tmp_path.glob("sweep/trials/*/log.txt"))
    assert "Resuming" in logs and [row["state"] for row in results(tmp_path)] == ["finished"] * 3
    resumed = next(
        log.parent for log in tmp_path.glob("sweep/trials/*/log.txt") if "Resuming" in log.read_text()
    )
    unbroken = eventcap.run_finetuning(eventcap.load_config(file=resumed / "config.yaml"), tmp_path / "again")
    assert content_checksum(unbroken) == content_checksum(resumed / "model")
    assert len(children(json.loads((tmp_path / "sweep/mlflow.json").read_text())["run_id"])) == 3
    assert "Running" not in finish(namespace, tmp_path, *words)


@pytest.mark.slow
def test_asha_stops_a_poor_trial_in_its_fine_tuning_and_across_a_resume(namespace, toy, tmp_path):
    words = flags(tmp_path, small(toy, 80, validate_every=10), space={"finetune.learning_rate": [1e-2]})
    finish(namespace, tmp_path, *words, "--best-by", "loss", "--asha")
    finish(namespace, tmp_path, *words, "--best-by", "loss", "--asha", "--values", 1e-2, 1e-7)
    good, poor = results(tmp_path)
    assert (good["state"], poor["state"], poor["finetune.learning_rate"]) == ("finished", "stopped", "1e-07")
    folder = tmp_path / "sweep/trials" / poor["trial"]
    assert steps_logged(folder / "finetune") < steps_logged(folder / "pretrain") == 80


@pytest.mark.slow
def test_a_trial_that_ray_loses_goes_on_from_its_checkpoint(namespace, toy, tmp_path):
    config = small(toy, 150, checkpoint_every=10)
    words = flags(tmp_path, config, command="finetune", space={"finetune.learning_rate": [1e-3]})
    with start(namespace, tmp_path, *words) as job:
        job.wait_until(lambda: any(steps_logged(trial) > 25 for trial in tmp_path.glob("sweep/trials/*")))
        job.rank(0).parent().kill()
        assert job.status() == 0, job.output
    assert "Resuming" in next(tmp_path.glob("sweep/trials/*/log.txt")).read_text()


@pytest.mark.slow
def test_trials_of_two_ranks_run_side_by_side(namespace, toy, tmp_path):
    words = flags(
        tmp_path, small(toy, 30), command="finetune", space={"finetune.learning_rate": [1e-3, 2e-3]}
    )
    four_cores = ("env", "RAY_OVERRIDE_RESOURCES=" + json.dumps({"CPU": 4}))
    output = finish(namespace, tmp_path, *words, "--ranks", 2, before=four_cores)
    assert output.rindex(": started") < output.index(": finished")
    assert [row["state"] for row in results(tmp_path)] == ["finished"] * 2


@pytest.mark.slow
def test_a_trial_of_two_ranks_equals_one_process(namespace, toy, tmp_path):
    config = weak(toy / "train", 4, val=toy / "val")
    words = ("induced-set", *flags(tmp_path, config), "--values", 2, 900, "--ranks", 2)
    with start(namespace, tmp_path, *words) as job:

        def has_second_rank():
            with suppress(StopIteration, psutil.Error):
                return job.rank(1)

        job.wait_until(has_second_rank, pause=0.2)
        assert job.status() == 0 and "The induced set has" in job.output, job.output
    for trial in (tmp_path / "sweep/trials" / row["trial"] for row in results(tmp_path)):
        alone = eventcap.run_weakly(eventcap.load_config(file=trial / "config.yaml"), tmp_path / trial.name)
        assert loss_gap(trial, alone.parent) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [("--ranks 4 --cpus 999", "Lower --ranks"), ("--address 127.0.0.1:1", "No Ray cluster")],
)
def test_resources_that_are_not_there_are_named(namespace, toy, tmp_path, words, cause):
    with start(namespace, tmp_path, "lambda", *flags(tmp_path, small(toy)), *words.split()) as job:
        assert job.status() == 1 and cause in job.output and "Traceback" not in job.output


@pytest.mark.slow
def test_a_slurm_job_sweeps_on_its_own_ray_cluster_and_requeues_itself(toy, tmp_path):
    """The template starts the cluster, so this is also the trial of a cluster that exists already."""
    space = {"finetune.learning_rate": [1e-3, 2e-3]}
    words = flags(tmp_path, small(toy, 150), command="finetune", space=space)
    with one_node_slurm() as slurm:
        number = submit(slurm, tmp_path, "tune", *words)

        def training():
            assert slurm.job(number)["JobState"] in ("PENDING", "RUNNING"), log_of(tmp_path)
            return any(map(steps_logged, tmp_path.glob("sweep/trials/*")))

        wait_until(training, pause=0.2)
        slurm.run("scancel", "--batch", "--signal=USR1", number)
        job = wait_for_end(slurm, number)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), log_of(tmp_path)
    assert "Connected to Ray cluster" in (tmp_path / "sweep/ray.log").read_text()
    assert [row["state"] for row in results(tmp_path)] == ["finished"] * 2
