"""The commands that work in parts, under real launchers and as a job array on a real Slurm."""

import h5py
import numpy as np
import pytest
from cluster_jobs import EVENTCAP, Job, alive, deepspeed, torchrun, wait_until
from cluster_slurm import one_node_slurm
from helpers import ROOT, records, run
from video_cases import ramp, write_video
from webdataset import TarWriter

import eventcap
from eventcap.datasets.shards.read import Shards
from eventcap.launch.cli import main

UNFINISHED = ("PENDING", "RUNNING", "COMPLETING")


@pytest.fixture
def tars(tmp_path):
    """A brace pattern for three tars of two captioned videos each, laid out as video2dataset's are."""
    for tar in range(3):
        with (tmp_path / f"{tar:05d}.tar").open("wb") as file, TarWriter(file) as writer:
            for key in (2 * tar, 2 * tar + 1):
                video = write_video(tmp_path / "video.mp4", ramp(10 + key)).read_bytes()
                caption = f"the screen brightens {key} times"
                writer.write({"__key__": f"{key:08d}", "mp4": video, "txt": caption, "json": {"key": key}})
    return f"{tmp_path}/{{00000..00002}}.tar"


def assert_as_one_process(features, tars):
    alone = eventcap.extract(tars, out=features.with_name("alone.h5"), backbone="builtin")
    with h5py.File(features) as found, h5py.File(alone) as expected:
        assert list(found) == list(expected) and len(found) == 6
        for name in expected:
            np.testing.assert_array_equal(found[name], expected[name])


def test_an_array_gives_each_task_its_part(capsys):
    main(["slurm", "--parts", "8", "--", "prepare", "a.json", "--features", "f.h5", "--out", "shards"])
    script = capsys.readouterr().out
    assert "#SBATCH --array=1-8" in script and "gpus-per-node" not in script
    # Task 3 is submitted again by itself, so Slurm counts one task.
    task = "SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=9 SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_COUNT=1\n"
    words = run("bash", "-c", task + script.partition("\n# A part")[0] + '\necho "${command[@]}"').stdout
    assert words.endswith("prepare a.json --features f.h5 --out shards --part 3/8\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--parts 2 -- pretrain --out x", "--parts is for extract"),
        ("--parts 0 -- extract v --out x", "at least 1"),
        ("--parts 2 -- extract v --out x --part 1/2", "gives each task its own"),
        ("-- predict model shards --out x --beem-size 2", "--beem-size"),
    ],
)
def test_a_mistake_in_an_array_is_found_before_the_queue(capsys, words, cause):
    with pytest.raises(SystemExit):
        main(["slurm", *words.split()])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_go_from_tars_of_videos_to_a_pretrained_model(tars, tmp_path, offline):
    features, shards, out = tmp_path / "features.h5", tmp_path / "shards", tmp_path / "run"
    training = ("--train", shards, "--preset", "tiny", "--steps", 2, "--batch-size", 6, "--out", out)
    for command in (
        (*torchrun(), "-m", "eventcap", "extract", tars, "--backbone", "builtin", "--out", features),
        (*deepspeed(), "--module", "eventcap", "prepare", "--features", features, "--out", shards),
        (*torchrun(), ROOT / "launch/pretrain.py", *training),
    ):
        with Job(*offline, *command, log=tmp_path / "log") as job:
            assert job.status() == 0, job.output
            assert "pretrain" in job.output or "/2 is done" in job.output

    assert_as_one_process(features, tars)
    assert sorted(Shards([shards]).captions()) == [f"the screen brightens {key} times" for key in range(6)]
    assert records(out)[-1]["step"] == 2 and eventcap.inspect(out)["kind"] == "model"


@pytest.mark.slow
def test_a_job_array_finishes_though_a_task_is_warned_of_its_limit(tars, tmp_path):
    features = tmp_path / "features.h5"
    with one_node_slurm() as slurm:
        resources = ("--parts", 3, "--gpus", 0, "--cpus", 1, "--time", 60, "--warning-seconds", 1800)
        command = ("extract", tars, "--backbone", "builtin", "--out", features)
        array = slurm.run(
            *EVENTCAP, "slurm", *resources, "--submit", "--", *command, cwd=tmp_path
        ).stdout.strip()

        def states():
            return [slurm.job(f"{array}_{task}")["JobState"] for task in (1, 2, 3)]

        def first_task():
            return [rank for rank in slurm.ranks() if rank.environ()["SLURM_ARRAY_TASK_ID"] == "1"]

        [rank] = wait_until(first_task, pause=0.1)
        rank.suspend()  # so that it cannot finish before the warning
        warned = rank.environ()["SLURM_JOB_ID"]
        slurm.run("scontrol", "update", f"JobId={warned}", "TimeLimit=30")
        wait_until(lambda: not alive(rank), pause=0.2)
        slurm.run("scontrol", "update", f"JobId={warned}", "TimeLimit=60")
        wait_until(lambda: not set(states()) & set(UNFINISHED), pause=1)
        logs = "".join(log.read_text() for log in tmp_path.glob("eventcap-*.out"))
        assert (states(), slurm.job(warned)["Restarts"]) == (["COMPLETED"] * 3, "1"), logs
    assert_as_one_process(features, tars)
