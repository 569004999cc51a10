"""What the releases stored, the commands that stored it, and the means to run them again.

The tests in this folder use only eventcap's public names and its command line, so they hold however the
modules are arranged. `record_release.py` writes the files that they compare with.
"""

import contextlib
import io
import json
import math
import re
import runpy
import shlex
import sqlite3
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest

RELEASES = ("313ae75", "2139635")
LATEST = RELEASES[-1]
HERE = Path(__file__).resolve().parent
CURVES_FILE = HERE / "loss_curves.json"

# The archive's text files have this in place of the absolute path of the folder that they were written in.
PLACEHOLDER = b"/RELEASED_FOLDER"
# The archive holds the MLflow store as SQL text, so that the paths in it can be replaced as well.
STORE, STORE_AS_TEXT = "mlflow.db", "mlflow.sql"

DATA = "--train shards/train --val shards/val"
# These flags shrink a preset's networks, and leave its other settings to the preset.
SMALL = (
    "--batch-size 4 --keep-checkpoints 1 --set model.width=8 model.heads=2 model.feedforward=8 "
    "model.cross_layers=1 model.max_frames=12 model.max_words=8 model.dropout=0.1 "
    "finetune.meteor=false finetune.best_by=loss"
)
SMALL_CONCEPTS = "--set concepts.network.width=4 concepts.network.dropout=0.1 concepts.fewest_captions=2"
SMALL_WEAKLY = (
    "--set weakly.network.width=8 weakly.network.heads=2 weakly.network.frames=12 weakly.network.max_words=8 "
    "weakly.network.dropout=0.1 weakly.network.induced_set_size=4 weakly.fewest_captions=2 "
    "weakly.meteor=false"
)
TINY = f"{DATA} --preset tiny {SMALL} {SMALL_CONCEPTS} {SMALL_WEAKLY}"

# The release began each of these in stopped/NAME, and stopped it after STOPPED_AT steps of its last stage.
STOPPED_AT = 2
STOPPED_RUNS = {
    "concepts": f"concepts {TINY} --steps 6",
    "pretrain": f"pretrain {TINY} --steps 6",
    "finetune": f"finetune {TINY} --steps 6 --init models/pretrained",
    "weakly": f"weakly {TINY} --steps 6",
    "train": f"train {TINY} --steps 6 --set model.width=4",
}

SWEEP = f"tune lambda {DATA} --preset tiny {SMALL} --steps 2 --set model.width=4 --best-by loss --parallel 1"
SWEPT_VALUES = "--values 0 1"

# The stored configs hold every setting, so these curves do not depend on a preset's defaults.
CURVES = {
    **{
        f"{stage}, {design}": f"{stage} --config configs/{design}.yaml"
        for design in ("default", "paper")
        for stage in ("concepts", "pretrain", "finetune", "weakly")
    },
    "pretrain, with stitched clips": (
        "pretrain --config configs/default.yaml --train shards/train shards/clips --weights 1 1 --stitch"
    ),
    "finetune, from a pretrained model": (
        "finetune --config configs/default.yaml --init models/pretrained --set model.next_word=false"
    ),
    "finetune, with a tagger": "finetune --config configs/default.yaml --concept-model models/tagger",
    "finetune, a detector": "finetune --config configs/paper.yaml --init models/separate --task detection",
}
# A loss may differ from the recorded one by this share. Other vector instructions move it by under 1e-6.
TOLERANCE = 5e-5

# Each command wrote the file or folder of its name in outputs/. UEDVC is always given its events here,
# because its way of detecting them may improve for stored models too.
OUTPUTS = {
    "joint.json": "predict models/joint shards/val --given-events",
    "joint-beam.json": "predict models/joint shards/val --given-events --beam-size 3",
    "separate.json": "predict models/separate shards/val --given-events",
    "with-concepts.json": "predict models/with-concepts shards/val --given-events",
    "ecsl.json": "predict models/ecsl shards/val",
    "ecsl-given.json": "predict models/ecsl shards/val --given-events",
    "alignments.json": "align models/ecsl shards/val",
    "captions": "caption models/joint videos --span 1 4 --references val.json",
}

# The first release had no speech, describer or parts, so only the later archives hold the following.
SPOKEN = TINY.replace(DATA, "--train shards/spoken") + " --set finetune.best_by=null"
WITH_T5 = f"{SPOKEN} --language-model t5 --precision float32 --set language.max_tokens=12"
STOPPED_LANGUAGE_RUN = f"finetune {WITH_T5} --steps 6"
LATER_OUTPUTS = {
    "detected.json": "predict models/joint shards/val",
    "with-speech.json": "predict models/with-speech shards/spoken --given-events",
    "language.json": "predict models/language shards/spoken --given-events --precision float32",
    "drafts": "caption videos --describer describer --precision float32",
}
# The release did part 2/2 of each of these, into parts/NAME.
UNFINISHED = {
    "features.h5": "extract videos --backbone builtin --frame-rate 1",
    "shards": "prepare val.json --features features.h5",
    "joint.json": OUTPUTS["joint.json"],
    "alignments.json": OUTPUTS["alignments.json"],
    "captions": OUTPUTS["captions"],
}
TRANSCRIBED = "Now we fry"  # the start of the transcript in talk.h5
CORRECTION = "A corrected café."  # typed over the first draft in the report


# For a test that would check the same thing for each release. The oldest one's files take every migration.
oldest_release_only = pytest.mark.parametrize("release", RELEASES[:1], indirect=True, scope="module")


def command(line, status=0):
    """Run `eventcap LINE` in this process, check its exit status, and return its standard output."""
    output, ended = io.StringIO(), 0
    with patch.object(sys, "argv", ["eventcap", *shlex.split(line)]), contextlib.redirect_stdout(output):
        try:
            runpy.run_module("eventcap", run_name="__main__")
        except SystemExit as stop:
            ended = stop.code or 0
    assert ended == status, f"`eventcap {line}` ended with status {ended}"
    return output.getvalue()


def archive_of(release):
    return HERE / f"stored_by_{release}.tar.xz"


def unpack(release, folder):
    """Put the archive's files in `folder`, as if the release had written them there."""
    with tarfile.open(archive_of(release)) as archive:
        archive.extractall(folder, filter="data")
    replace_in_text_files(folder, PLACEHOLDER, bytes(folder))
    with contextlib.closing(sqlite3.connect(folder / STORE)) as store:
        store.executescript((folder / STORE_AS_TEXT).read_text("utf-8"))


def replace_in_text_files(folder, old, new):
    for file in folder.rglob("*"):
        if file.is_file() and old in (content := file.read_bytes()) and b"\0" not in content:
            file.write_bytes(content.replace(old, new))


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def losses(run):
    """Each training and validation loss of a run, by "NAME at STEP". For `train`, those of fine-tuning."""
    log = Path(run, "finetune" if Path(run, "finetune").exists() else "", "metrics.jsonl")
    return {
        f"{name} at {record['step']}": value
        for record in map(json.loads, log.read_text("utf-8").splitlines())
        for name, value in record.items()
        if re.fullmatch(r"(val_)?loss(_\w+)?", name)
    }


def flat(content, prefix=""):
    """The values in nested mappings and lists, by dotted name."""
    if not (isinstance(content, dict | list) and content):
        return {prefix.removesuffix("."): content}
    items = content.items() if isinstance(content, dict) else enumerate(content)
    return {name: value for key, inner in items for name, value in flat(inner, f"{prefix}{key}.").items()}


def strays_from_curve(run, release, name):
    """The recorded losses that the run does not repeat, each beside the run's own. It may log others too."""
    found = losses(run)
    return {
        key: (loss, found.get(key))
        for key, loss in read_json(CURVES_FILE)[f"{release}: {name}"].items()
        if not math.isclose(found.get(key, math.nan), loss, rel_tol=TOLERANCE, abs_tol=1e-6)
    }
