"""Write the files that the tests in this folder compare with.

    python tests/promises/record_release.py stored

writes the archive of the latest release from generated videos. It takes that release from git, so the archive
never depends on the working tree's code. It starts Ray, and needs espeak-ng, Chromium and a small Whisper.

    python tests/promises/record_release.py curves

records the loss curves again with the working tree's code, after a change that was meant to move them.
"""

import contextlib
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
from pathlib import Path
from tempfile import TemporaryDirectory

import released
from released import DATA, SMALL, SMALL_CONCEPTS, SMALL_WEAKLY, TINY, command

STOPPED_AND_SAVED = 75  # the exit status


def record_stored(folder):
    with TemporaryDirectory() as scratch:
        write_data()
        write_speech()
        # The models' runs go to a store that is thrown away, since their logs would swell the archive.
        use_store(Path(scratch))
        write_models(Path(scratch))
        write_configs(Path(scratch))
    for file in folder.rglob("*"):
        os.utime(file, (0, 0))  # as the archive will have it, since unfinished parts note their inputs' times
    use_store(folder)
    for name, line in (released.OUTPUTS | released.LATER_OUTPUTS).items():
        command(f"{line} --out outputs/{name}")
    for name, line in released.UNFINISHED.items():
        command(f"{line} --part 2/2 --out parts/{name}")
    write_corrections()
    for name, line in (released.STOPPED_RUNS | {"language": released.STOPPED_LANGUAGE_RUN}).items():
        stage = "finetune" if name in ("train", "language") else name
        budget = f"--set {stage}.stop_after_minutes=0.000000001"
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


def write_speech():
    from test_from_mp4 import write_mp4

    write_mp4(Path("talk.mp4"), ["Fry the onions!"], said=["Fry the onions!"])
    command("extract talk.mp4 --backbone builtin --transcriber openai/whisper-tiny --out talk.h5")
    speech = {
        name: [
            {"start": start, "end": end, "text": f"Now look, {sentence[::-1]}"}
            for (start, end), sentence in zip(video["timestamps"], video["sentences"], strict=True)
        ]
        for name, video in released.read_json("train.json").items()
    }
    Path("speech.json").write_text(json.dumps(speech))
    command("prepare train.json --features features.h5 --speech speech.json --out shards/spoken")


def write_corrections():
    """Correct a draft in the report, and keep both what the browser stores and what it downloads."""
    from browser import chromium

    with chromium() as browser:
        browser.open(Path("outputs/drafts/report.html"))
        browser.fill("#events .event textarea", released.CORRECTION)
        browser.click("[data-action=files]")
        browser.download("[data-action=downloadAll]", Path("annotations.json").resolve())
        Path("local-storage.json").write_text(browser.value("JSON.stringify({...localStorage})"), "utf-8")


def write_models(scratch):
    from describer_cases import save_describer
    from speech_cases import write_t5

    save_describer(Path("describer"))
    write_t5(Path("t5"), width=8, layers=1, d_kv=4, d_ff=8)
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
        "with-speech": f"finetune {released.SPOKEN} --steps 40",
        "language": f"finetune {released.WITH_T5} --steps 10",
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
    with tarfile.open(released.archive_of(released.LATEST), "w:xz", preset=9) as archive:
        for file in files:
            content = b"" if file.is_symlink() else file.read_bytes()
            found = [text for text in private if str(text).encode() in content]
            assert not found, f"{file} holds {found}"
            archive.add(file, file.relative_to(folder), filter=without_owner)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record_curves(folder):
    lines = []
    for release in released.RELEASES:
        released.unpack(release, folder / release)
        use_store(folder / release)
        runs = {
            name: (line, f"curve-{number}") for number, (name, line) in enumerate(released.CURVES.items())
        }
        stopped = released.STOPPED_RUNS | {"language": released.STOPPED_LANGUAGE_RUN}
        with contextlib.chdir(folder / release):
            for run in sorted(Path("stopped").iterdir()):
                runs[f"{run.name}, resumed"] = stopped[run.name], run
            for name, (line, run) in runs.items():
                command(f"{line} --out {run}")
                curve = {key: float(f"{loss:.8g}") for key, loss in released.losses(run).items()}
                lines.append(f' "{release}: {name}": {json.dumps(curve)}')
    released.CURVES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def use_store(folder):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder / released.STORE}"


def use_the_release(folder):
    """Make `import eventcap` find the release, here and in the processes of a sweep."""
    git = ["git", "-C", released.HERE.parent.parent, "archive", "--prefix=eventcap/", released.LATEST]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(git))) as source:
        source.extractall(folder, filter="data")
    tests = folder / "eventcap/tests"  # the release's own helpers make the small models and drive the browser
    sys.path[:0] = map(str, (folder, tests, tests / "speech"))
    os.environ["PYTHONPATH"] = str(folder)


def main(part=None):
    recorders = {"stored": record_stored, "curves": record_curves}
    if part not in recorders:
        sys.exit(__doc__)
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with TemporaryDirectory() as scratch:
        if part == "stored":
            use_the_release(Path(scratch, "release"))
        folder = Path(scratch, part).resolve()
        folder.mkdir()
        use_store(folder)
        with contextlib.chdir(folder):
            recorders[part](folder)


if __name__ == "__main__":
    main(*sys.argv[1:2])
