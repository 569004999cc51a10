"""Write the files that the tests in this folder compare with, by running the release, commit 313ae75.

    python tests/promises/record_release.py curves

records the loss curves again. `surface` records the public names and flags, and `stored` writes the archive
from generated videos, which starts Ray. The other two read the archive, so give all three after `stored`.
The script takes the release from git, so what it writes never depends on the working tree's code.
"""

import contextlib
import dataclasses
import getpass
import io
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import released
from released import DATA, SMALL, SMALL_CONCEPTS, SMALL_WEAKLY, TINY, command

STOPPED_AND_SAVED = 75  # the exit status
METHODS = ("Captioner.load", "Captioner.__call__", "Captioner.find", "Config.resumed_in", "Sweep.points")


def record_stored(folder):
    with TemporaryDirectory() as scratch:
        write_data()
        # The models' runs go to a store that is thrown away, since their logs would swell the archive.
        use_store(Path(scratch))
        write_models(Path(scratch))
        write_configs(Path(scratch))
    use_store(folder)
    for name, line in released.OUTPUTS.items():
        command(f"{line} --out outputs/{name}")
    for name, line in released.STOPPED_RUNS.items():
        budget = f"--set {'finetune' if name == 'train' else name}.stop_after_minutes=0.000000001"
        for _ in range(released.STOPPED_AT):  # so short a budget allows one step
            command(f"{line} {budget} --out stopped/{name}", status=STOPPED_AND_SAVED)
    command("register models/joint --name released --alias champion")
    command(f"{released.SWEEP} {released.SWEPT_VALUES} --out sweep")
    pack(folder)


def write_data():
    from eventcap.launch.demo.videos import render_videos

    render_videos(Path(), {"train": 12, "val": 4}, events=range(1, 4))
    command("extract videos --backbone builtin --frame-rate 1 --out features.h5")
    clips = {name: video["sentences"] for name, video in released.read_json("train.json").items()}
    in_msrvtt_layout = {
        "videos": [{"video_id": name, "start time": 0, "end time": 5, "split": "train"} for name in clips],
        "sentences": [{"video_id": name, "caption": text} for name in clips for text in clips[name]],
    }
    Path("clips.json").write_text(json.dumps(in_msrvtt_layout))
    for split in ("train", "val", "clips"):
        command(f"prepare {split}.json --features features.h5 --videos-per-shard 8 --out shards/{split}")
    for video in sorted(Path("videos").iterdir())[:-2]:
        video.unlink()


def write_models(scratch):
    # Without validation data the last step gives the model, whose captions then differ between videos.
    flags = TINY.replace(DATA, "--train shards/train")
    flags += " --learning-rate 0.02 --batch-size 8 --set finetune.best_by=null"
    for name, line in {
        "tagger": f"concepts {flags} --steps 40",
        "pretrained": f"pretrain {flags} --steps 40",
        "joint": f"finetune {flags} --steps 200 --init models/pretrained",
        "with-concepts": f"finetune {flags} --steps 200 --concept-model models/tagger",
        "separate": f"train {flags} --preset paper --set pretrain.steps=10 finetune.steps=250",
        "ecsl": f"weakly {flags} --steps 100",
    }.items():
        command(f"{line} --out {scratch / name}")
        shutil.copytree(scratch / name / "model", f"models/{name}")


def write_configs(scratch):
    """Each is a run's config.yaml, with settings under which every stage learns visibly in a few steps."""
    Path("configs").mkdir()
    for name, preset in (("default", "base"), ("paper", "paper")):
        stages = ("concepts", "pretrain", "finetune", "weakly")
        loop = ("steps=8", "batch_size=4", "learning_rate=0.01", "validate_every=4", "least_warmup_steps=2")
        settings = " ".join(f"{stage}.{setting}" for stage in stages for setting in loop)
        noise = "model.feature_noise=0.1" if name == "default" else ""
        small = f"{SMALL} {SMALL_CONCEPTS} {SMALL_WEAKLY} --set {settings} {noise}"
        command(f"pretrain {DATA} --preset {preset} --seed 7 {small} --out {scratch / name}")
        shutil.copy(scratch / name / "config.yaml", f"configs/{name}.yaml")


def pack(folder):
    """Write the archive, with nothing in it that tells of the machine or the user."""
    with contextlib.closing(sqlite3.connect(released.STORE)) as store:
        Path(released.STORE_AS_TEXT).write_text("\n".join(store.iterdump()), "utf-8")
    Path(released.STORE).unlink()
    for log in (*folder.glob("sweep/**/*.log"), *folder.glob("sweep/**/*.txt")):
        log.write_text("")
    released.replace_in_text_files(folder, bytes(folder), released.PLACEHOLDER)
    # MLflow notes the scratch folders that a registered model was put together in.
    for file in folder.rglob("MLmodel"):
        file.write_text(re.sub(r"(?m)(?<=: )/\S*/(?=[^/\s]+$)", "/scratch/", file.read_text()))

    private = (folder.parent, sys.prefix, released.HERE, f"{Path.home()}/")
    private += tuple(f"'{name}'" for name in (getpass.getuser(), socket.gethostname()))  # as SQL has them
    files = sorted(path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    with tarfile.open(released.ARCHIVE, "w:xz", preset=9) as archive:
        for file in files:
            content = b"" if file.is_symlink() else file.read_bytes()
            found = [text for text in private if str(text).encode() in content]
            assert not found, f"{file} holds {found}"
            archive.add(file, file.relative_to(folder), filter=without_owner)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record_curves(folder):
    released.unpack(folder)
    curves = {}
    for number, (name, line) in enumerate(released.CURVES.items()):
        command(f"{line} --out curve-{number}")
        curves[name] = released.losses(f"curve-{number}")
    for name, line in released.STOPPED_RUNS.items():
        command(f"{line} --out stopped/{name}")
        curves[f"{name}, resumed"] = released.losses(f"stopped/{name}")
    write_json(
        released.CURVES_FILE,
        {name: {key: float(f"{loss:.8g}") for key, loss in curve.items()} for name, curve in curves.items()},
    )


def record_surface(folder):
    import eventcap
    from eventcap.launch.cli import COMMANDS

    released.unpack(folder)
    functions = [name for name in eventcap.__all__ if name.islower()]
    report = released.scored()
    things = [*Path("models").iterdir(), Path("shards/train"), "models:/released/1"]
    surface = {
        "names": eventcap.__all__,
        "parameters": {
            name: released.parameters_of(attrgetter(name)(eventcap))
            for name in (*functions, *METHODS, "Prediction")
        },
        "flags": {name: released.flags_of(name) for name in COMMANDS},
        "config": attributes_of(eventcap.Config(preset="base", train=["shards"])),
        "sweep": attributes_of(eventcap.Sweep(space={"pretrain.lambda": [0, 1]})),
        "report_attributes": [*(field.name for field in dataclasses.fields(report)), "show", "to_json"],
        "report_keys": sorted(released.keys_in(report.to_json())),
        "inspect_keys": {
            str(thing): sorted(released.keys_in(eventcap.inspect(thing))) for thing in sorted(things, key=str)
        },
    }
    write_json(released.SURFACE_FILE, surface)


def attributes_of(settings, prefix=""):
    """The values of nested settings, by dotted attribute name."""
    found = {}
    for name, value in settings:
        nested = hasattr(value, "model_dump")
        found |= attributes_of(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return found


def write_json(path, content):
    """Each entry of a section takes one line, which keeps the file short and its changes readable."""

    def section(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items())
        return "{\n" + ",\n".join(lines) + "\n }"

    sections = (f" {json.dumps(name)}: {section(value)}" for name, value in content.items())
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def use_store(folder):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder / released.STORE}"


def use_the_release(folder):
    """Make `import eventcap` find the release, here and in the processes of a sweep."""
    git = ["git", "-C", released.HERE.parent.parent, "archive", "--prefix=eventcap/", released.RELEASE]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(git))) as source:
        source.extractall(folder, filter="data")
    sys.path.insert(0, str(folder))
    os.environ.update(PYTHONPATH=str(folder), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


def main(parts):
    recorders = {"stored": record_stored, "curves": record_curves, "surface": record_surface}
    if not parts or not set(parts) <= set(recorders):
        sys.exit(__doc__)
    with TemporaryDirectory() as scratch:
        use_the_release(Path(scratch, "release"))
        for part in filter(parts.__contains__, recorders):
            folder = Path(scratch, part).resolve()
            folder.mkdir()
            use_store(folder)
            with contextlib.chdir(folder):
                recorders[part](folder)


if __name__ == "__main__":
    main(sys.argv[1:])
