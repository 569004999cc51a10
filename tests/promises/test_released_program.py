"""A program written against the release runs: it uses every public name, every command and every flag.

The demo and a sweep's trials take too long to run twice, so other tests run them.
"""

import json
import os
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from released import SURFACE_FILE, command, read_json

import eventcap

pytestmark = pytest.mark.usefixtures("released_folder")

TRAINING = (
    "--config configs/default.yaml --preset base --train shards/train shards/clips --weights 2 1 "
    "--val shards/val --steps 1 --seed 3 --batch-size 4 --micro-batch-size 2 --learning-rate 0.002 "
    "--validate-every 1 --checkpoint-every 1 --checkpoint-minutes 5 --keep-checkpoints 3 "
    "--stop-after-minutes 60 --timeout-minutes 10 --workers 0 --precision float32 --zero-stage 0 "
    "--deepspeed-config deepspeed.json --ignore-feature-space --set model.max_words=7"
)
FROM_A_MODEL = "--stitch --init models/pretrained --new-feature-space"

# Each command line, and a file that it has to write or a text that it has to print.
WRITING = {
    "extract videos --backbone builtin --frame-rate 1 --batch-size 4 --out new/features.h5": "",
    (
        "prepare vatex.json --features features.h5 --split chosen.txt --format vatex --language en "
        "--feature-space mine --skip-missing --videos-per-shard 1 --out new/shards"
    ): "manifest.json",
    (
        "predict models/joint shards/val --given-events --beam-size 2 --batch-size 2 --ignore-feature-space "
        "--out new/events.json"
    ): "",
    "predict models/joint shards/val --clip --samples 2 --out new/clips.json": "",
    "align models/ecsl shards/val --ignore-feature-space --out new/aligned.json": "",
    (
        "caption models/joint videos --references val.json --span 0 2 --backbone builtin --beam-size 2 "
        "--out new/spans"
    ): "report.html",
    "caption models/joint rows.npy --clip --duration 5 --ignore-feature-space --out new/rows": "rows.srt",
}
TRAINERS = {
    "concepts": f"concepts {TRAINING} --stitch --out new/concepts",
    "pretrain": f"pretrain {TRAINING} {FROM_A_MODEL} --lambda 1/3 --out new/pretrain",
    "finetune": f"finetune {TRAINING} {FROM_A_MODEL} --task captioning --best-by cider --out new/finetune",
    "train": (
        f"train {TRAINING} --stitch --concepts --lambda 1 --task both --best-by f1 --register trained "
        "--out new/train"
    ),
    "weakly": f"weakly {TRAINING} --induced-set-size 3 --best-by loss --out new/weakly",
}
PRINTING = {
    "inspect shards/val --verify --json": '"videos": 4',
    (
        "evaluate outputs/joint.json --references val.json --split ids/val.txt --train train.json "
        "--train-split ids/train.txt --protocol 2021 --no-meteor --compare outputs/separate.json --adverse "
        "--seed 1 --json"
    ): '"protocol": 2021',
    "evaluate outputs/alignments.json --references val.json --localisation": "R@1",
    "register models:/released/1 --name copied --alias best": "models:/copied/1",
}
SLURM = (
    "slurm --nodes 2 --gpus 0 --ranks 2 --cpus 1 --partition short --time 90 --warning-seconds 60 "
    "--sbatch account=vision"
)
SUBMITTING = f"{SLURM} --submit -- {TRAINERS['weakly']}"
# The remaining flags are slow, need a cluster, or exclude those above. They are given to `slurm`, which
# parses a job's flags and runs nothing.
OF_A_MODEL = f"{FROM_A_MODEL} --concept-model models/tagger --compile --register name"
PARSED = [
    f"{TRAINERS['concepts']} --register name",
    f"{TRAINERS['weakly']} --stitch --register name",
    *(f"{TRAINERS[name]} {OF_A_MODEL}" for name in ("pretrain", "finetune", "train")),
    (
        f"tune induced-set {TRAINING} {OF_A_MODEL} --concepts --lambda 1 --task both --best-by f1 "
        "--induced-set-size 3 --values 2 4 --trials 2 --seeds 2 --asha --ranks 1 --cpus 1 --gpus 0 "
        "--parallel 1 --address 127.0.0.1:6379 --out new/sweep"
    ),
]


@pytest.fixture(scope="module", autouse=True)
def inputs(released_folder):
    Path("deepspeed.json").write_text('{"steps_per_print": 100}')
    Path("ids").mkdir()
    for split in ("train", "val"):
        Path(f"ids/{split}.txt").write_text("\n".join(read_json(f"{split}.json")))
    clips = ["val_0000", "val_0001", "without_features"]
    Path("vatex.json").write_text(json.dumps([{"videoID": name, "enCap": ["a shape"]} for name in clips]))
    Path("chosen.txt").write_text("\n".join(clips[1:]))
    np.save("rows.npy", rows())


def rows():
    with h5py.File("features.h5") as file:
        return file["val_0003"][:]


def out_of(line):
    return Path(line.rpartition("--out ")[2])


def test_these_command_lines_use_every_released_flag():
    lines = [shlex.split(line) for line in (*WRITING, *TRAINERS.values(), *PRINTING, SUBMITTING, *PARSED)]
    for name, flags in read_json(SURFACE_FILE)["flags"].items():
        used = {word for words in lines if words[0] == name for word in words}
        assert name == "demo" or flags.keys() - used == set()


@pytest.mark.parametrize("line", WRITING, ids=lambda line: out_of(line).name)
def test_a_command_writes_its_file(line):
    command(line)
    assert (out_of(line) / WRITING[line]).stat().st_size


@pytest.mark.parametrize("line", PRINTING, ids=lambda line: line.split()[0])
def test_a_command_prints_its_answer(line):
    assert PRINTING[line] in command(line)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_heeds_its_flags(name):
    command(TRAINERS[name])
    run = out_of(TRAINERS[name])
    config = yaml.safe_load((run / "config.yaml").read_text("utf-8"))
    loop = config["finetune" if name == "train" else name]
    assert (config["seed"], config["weights"], config["model"]["max_words"]) == (3, [2, 1], 7)
    assert (loop["steps"], loop["micro_batch_size"], loop["learning_rate"]) == (1, 2, 0.002)
    assert eventcap.inspect("models:/trained/1" if name == "train" else run)["kind"] == "model"


@pytest.mark.parametrize("line", PARSED, ids=lambda line: line.split()[0])
def test_a_job_takes_every_flag(line):
    script = command(f"{SLURM} -- {line}")
    assert "#SBATCH --account=vision" in script and f"--out {out_of(line)}" in script


def test_a_job_is_submitted(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text("#!/bin/sh\ngrep -q partition=short && echo 4711\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert command(SUBMITTING).strip() == "4711"


def test_python_goes_from_videos_to_shards(tmp_path):
    features = eventcap.extract(
        ["videos"], out=tmp_path / "features.h5", backbone="builtin", frame_rate=1.0, batch_size=4
    )
    shards = eventcap.prepare(
        ["val.json"],
        features=[features],
        out=tmp_path / "shards",
        split="ids/val.txt",
        format="activitynet",
        language=None,
        feature_space="mine",
        skip_missing=True,
        videos_per_shard=1,
    )
    facts = eventcap.inspect(shards, verify=True)
    assert (facts["videos"], facts["shards"], facts["feature_space"]) == (2, 2, "mine")


@pytest.mark.parametrize(
    "trainer", ["run_concepts", "run_pretraining", "run_finetuning", "run_recipe", "run_weakly"]
)
def test_python_trains(trainer, tmp_path):
    config = eventcap.load_config(
        train=[Path("shards/train")],
        val="shards/val",
        init="models/pretrained" if trainer == "run_finetuning" else None,
        preset="base",
        file="configs/default.yaml",
        settings={f"{stage}.steps": 1 for stage in ("concepts", "pretrain", "finetune", "weakly")},
        out=tmp_path,
    )
    assert isinstance(config, eventcap.Config) and config.versions == {}
    assert getattr(eventcap, trainer)(config, tmp_path, register=None) == tmp_path / "model"
    assert eventcap.inspect(tmp_path / "model")["kind"] == "model"


def test_python_can_catch_a_stop_and_a_mistake(tmp_path):
    config = eventcap.load_config(file="configs/default.yaml", settings={"pretrain.stop_after_minutes": 1e-9})
    with pytest.raises(eventcap.RunStopped):
        eventcap.run_pretraining(config, tmp_path)
    with pytest.raises(eventcap.EventcapError):
        eventcap.inspect(tmp_path / "nothing")


def test_python_sums_up_a_sweep(tmp_path):
    folder = shutil.copytree("sweep", tmp_path / "sweep", symlinks=True)
    sweep = eventcap.load_sweep("lambda", values=[0, 1], trials=2, seeds=1, asha=False, best_by="loss")
    assert isinstance(sweep, eventcap.Sweep) and len(sweep.points(0)) == 2
    # The stored config is the best trial's, so its λ is put back to the one that the sweep was given.
    config = eventcap.load_config(file=folder / "config.yaml", settings={"pretrain.lambda": 0.5})
    best = eventcap.run_sweep(
        config, sweep, folder, address=None, ranks=1, cpus=1, gpus=0, parallel=1, register=None
    )
    assert best == folder / "model"


def test_python_predicts_aligns_scores_and_registers(tmp_path):
    out, common = tmp_path / "predictions.json", {"ignore_feature_space": True}
    given = eventcap.predict(
        "models/joint", "shards/val", out=out, given_events=True, beam_size=2, batch_size=2, **common
    )
    clips = eventcap.predict("models/joint", "shards/val", clip=True, samples=2)
    aligned = eventcap.align("models/ecsl", "shards/val", out=tmp_path / "aligned.json", **common)
    for name, video in read_json("val.json").items():
        assert len(given[name]) == len(video["sentences"]) and len(clips[name]) == 1
        assert [event.sentence for event in aligned[name]] == video["sentences"]

    report = eventcap.evaluate(
        out,
        references=["val.json"],
        train=["train.json"],
        split="ids/val.txt",
        train_split="ids/train.txt",
        protocol=2018,
        meteor=False,
        localisation=False,
        compare=out,
        adverse=False,
        seed=1,
    )
    report.show()
    assert report.comparison.scores == report.scores and report.to_json()["f1"] == report.scores["f1"]
    assert eventcap.register("models:/released/1", "again", alias="best") == "models:/again/1"


def test_python_captions(tmp_path):
    video = "videos/val_0003.mp4"
    written = eventcap.caption(
        "models/joint",
        [video],
        out=tmp_path,
        references=["val.json"],
        span=(1, 4),
        clip=False,
        duration=None,
        backbone="builtin",
        beam_size=2,
        ignore_feature_space=False,
    )
    captioner = eventcap.Captioner.load("models/joint", backbone="builtin", beam_size=2)
    [event] = captioner(video, span=(1, 4))
    assert [event] == written["val_0003"] == [eventcap.Prediction(1, 4, event.sentence, event.confidence)]
    [whole] = captioner(rows(), duration=5, clip=True)
    assert (whole.start, whole.end) == (0, 5)

    found = eventcap.Captioner.load("models/ecsl").find(rows(), "a red circle rises", duration=5)
    assert 0 <= found.start < found.end <= 5 and found.sentence == "a red circle rises"


@pytest.fixture(scope="module")
def release():
    return "313ae75"
