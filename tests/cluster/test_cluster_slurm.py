"""The job templates and `eventcap slurm`, and their jobs on a real Slurm."""

import sys
from pathlib import Path

import pytest
from cluster_jobs import EVENTCAP, alive, require, wait_until
from cluster_runs import config_file, loss_gap, mlflow_runs, small, steps_logged
from cluster_slurm import one_node_slurm
from helpers import ROOT, run

import eventcap
from eventcap.launch.cli import main

UNFINISHED = ("PENDING", "RUNNING", "COMPLETING")  # a job that requeues itself goes round these
AWKWARD = 'it\'s a "run" $HOME `id` $(id); * \\ # 猫'


def script(capsys, *words):
    main(["slurm", *map(str, words)])
    return capsys.readouterr().out


def test_the_templates_pass_shellcheck_as_they_are_and_filled_in(tmp_path, capsys):
    require("shellcheck")
    templates = sorted((ROOT / "launch/slurm").glob("*.sbatch"))
    assert [path.stem for path in templates] == ["finetune", "parts", "pretrain", "tune", "weakly"]
    for command in ("pretrain", "finetune", "train", "weakly", "tune lambda"):
        (tmp_path / command).write_text(script(capsys, "--", *command.split(), "--out", AWKWARD))
    run("shellcheck", *templates, *tmp_path.iterdir())


def test_the_training_templates_differ_only_in_their_command():
    """Each is a whole file, since sbatch runs a copy of the script, which cannot find its neighbours."""
    bodies = {
        (ROOT / f"launch/slurm/{name}.sbatch").read_text().replace(name, "COMMAND").split("\n", 2)[2]
        for name in ("pretrain", "finetune", "weakly")
    }
    assert len(bodies) == 1


def test_a_script_holds_the_resources_and_the_words_as_given(tmp_path, capsys, monkeypatch):
    (tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(tmp_path / AWKWARD)
    resources = "--nodes 8 --gpus 4 --partition a100 --time 1-12 --sbatch exclusive --sbatch"
    command = ["train", "--train", "", "two\nlines", "--out", AWKWARD]
    text = script(capsys, *resources.split(), "comment=my run", "--", "eventcap", *command)
    assert {line.removeprefix("#SBATCH --") for line in text.splitlines()} >= {
        "nodes=8",
        "ntasks-per-node=4",
        "gpus-per-node=4",
        "partition=a100",
        "time=1-12",
        "signal=USR1@300",
        "requeue",
        "exclusive",
        'comment="my run"',
    }
    before_srun = text.partition("\n# A rank")[0]
    words = run("bash", "-c", before_srun + '\nprintf "%s\\0" "$PWD" "${command[@]}"', cwd="/").stdout
    assert words.split("\0")[:-1] == [str(Path.cwd()), sys.executable, "-P", "-m", "eventcap", *command]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-- evaluate x", "one of concepts, pretrain"),
        ("--time soon -- pretrain --out x", "--time should be"),
        ("--time 5:59 -- pretrain --out x", "no time to train"),
        ("--nodes 0 -- pretrain --out x", "--nodes should be at least 1"),
        ("--gpus 4 --ranks 2 -- pretrain --out x", "one rank a GPU"),
        ("--sbatch signal=TERM -- pretrain --out x", "cannot set signal"),
        ("--partition a\nb -- pretrain --out x", "line break"),
        ("-- pretrain --out x --stpes 3", "--stpes"),
        ("--submit -- pretrain --out x", "Cannot run sbatch"),
        ("-- tune lambda --out x --seeds many", "--seeds"),
    ],
)
def test_a_mistake_is_found_before_the_queue(capsys, monkeypatch, tmp_path, words, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        main(["slurm", *words.split(" ")])
    printed = capsys.readouterr()
    assert stop.value.code != 0 and cause in printed.err and printed.out == ""


@pytest.fixture
def slurm():
    with one_node_slurm() as started:
        yield started


def submit(slurm, folder, *command):
    resources = [
        "--gpus=0",
        "--ranks=2",
        "--cpus=1",
        "--partition=trial",
        "--time=60",
        "--warning-seconds=1800",
    ]
    return slurm.run(*EVENTCAP, "slurm", *resources, "--submit", "--", *command, cwd=folder).stdout.strip()


def wait_for_steps(slurm, number, out):
    before = steps_logged(out)

    def training():
        assert slurm.job(number)["JobState"] in UNFINISHED, log_of(out.parent)
        return steps_logged(out) > before

    wait_until(training, pause=0.2)


def wait_for_end(slurm, number):
    wait_until(lambda: slurm.job(number)["JobState"] not in UNFINISHED, pause=0.5)
    return slurm.job(number)


def log_of(folder):
    return "".join(log.read_text() for log in folder.glob("eventcap-*.out"))


def warn_by_hand(slurm, number, out):
    """As soon as the job holds its folder, which leaves it one step to make."""
    wait_until(lambda: out.exists() or slurm.job(number)["JobState"] not in UNFINISHED, pause=0.2)
    slurm.run("scancel", "--signal=USR1", number)


def warn_by_time_limit(slurm, number, out):
    """Slurm looks at limits twice a minute, so the ranks are held until its warning wakes them."""
    wait_for_steps(slurm, number, out)
    ranks = slurm.ranks()
    assert len(ranks) == 2
    for rank in ranks:
        rank.suspend()
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=30")
    wait_until(lambda: not any(map(alive, ranks)), pause=0.2)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=60")


@pytest.mark.parametrize(
    ("warn", "times", "steps"),
    [(warn_by_hand, 1, 10), pytest.param(warn_by_time_limit, 2, 60, marks=pytest.mark.slow)],
)
def test_a_warned_job_requeues_itself_resumes_and_finishes(slurm, toy, tmp_path, warn, times, steps):
    config, out = small(toy, steps, micro_batch_size=4), tmp_path / AWKWARD.replace("\\", "")
    file = config_file(config, tmp_path / "config.yaml")
    number = submit(slurm, tmp_path, "pretrain", "--config", file, "--out", out)
    for _ in range(times):
        warn(slurm, number, out)

    job, log = wait_for_end(slurm, number), log_of(tmp_path)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", str(times)), log
    assert log.count("Stopped by SIGUSR1") == log.count("Resuming") == times
    eventcap.run_pretraining(config, tmp_path / "alone")
    gap = loss_gap(out, tmp_path / "alone")
    print(f"{log}\nThe losses differ from one process's by at most {gap:.1e}")
    assert gap < 1e-4 and len(mlflow_runs(out)) == 1


@pytest.mark.slow
def test_a_cancelled_job_saves_and_a_failed_one_stays_failed(slurm, toy, tmp_path):
    config, out = config_file(small(toy, 100_000), tmp_path / "c"), tmp_path / "run"
    number = submit(slurm, tmp_path, "finetune", "--config", config, "--out", out, "--workers", 1)
    wait_for_steps(slurm, number, out)
    slurm.run("scancel", number)
    job = wait_for_end(slurm, number)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")
    assert (out / "checkpoints/last").resolve().name == f"step-{steps_logged(out):08d}", log_of(tmp_path)
    assert not slurm.ranks()

    number = submit(slurm, tmp_path, "finetune", "--config", config, "--out", out, "--seed", 1)
    job = wait_for_end(slurm, number)
    assert (job["JobState"], job["Restarts"], job["ExitCode"]) == ("FAILED", "0", "1:0")
    assert "differs in seed" in log_of(tmp_path)

    with pytest.raises(AssertionError, match="Slurm refused the job: sbatch: error"):
        slurm.run(*EVENTCAP, "slurm", "--partition", "none", "--submit", "--", "pretrain", "--out", out)
