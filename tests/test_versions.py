"""The two ends of pyproject.toml's ranges, each in an environment of its own. `make versions` runs this."""

import json
import shutil
import tomllib

import pytest
from helpers import BIN, ROOT, records, run, two_ranks
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.launch.cli import main
from eventcap.launch.demo.videos import render_videos

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["s3"]]
TESTS_IN_EACH = [
    "video/test_video_io.py",
    "video/test_backbone.py",
    "test_versions.py::test_from_videos_to_captions",
]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_every_python_has_one_pin_within_each_range(python):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate({"python_version": python})]
    for required in REQUIRED:
        [[pinned]] = [pin.specifier for pin in pins if pin.name.lower() == required.name]
        assert pinned.version in required.specifier, required


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python", "resolution"), [("3.11", "lowest-direct"), ("3.14", "highest")], ids=["oldest", "newest"]
)
def test_an_environment_at_the_end_of_the_ranges(tmp_path, python, resolution):
    uv, environment = shutil.which("uv", path=BIN) or "uv", tmp_path / "environment"
    run(uv, "venv", "--python", python, environment)
    install = (uv, "pip", "install", "--python", environment)
    run(*install, "--resolution", resolution, "--editable", f"{ROOT}[s3]")
    run(*install, "pytest", "hypothesis")

    listed = json.loads(run(uv, "pip", "list", "--python", environment, "--format", "json").stdout)
    versions = {canonicalize_name(package["name"]): Version(package["version"]) for package in listed}
    tried = {required.name: versions[canonicalize_name(required.name)] for required in REQUIRED}
    print(f"Python {python}:", ", ".join(f"{name} {version}" for name, version in tried.items()))
    if resolution == "lowest-direct":  # a bound that another package overrules would never be tried
        assert tried == {
            required.name: Version(bound.version)
            for required in REQUIRED
            for bound in required.specifier
            if bound.operator == ">="
        }

    tests = [ROOT / "tests" / name for name in TESTS_IN_EACH]
    print(run(environment / "bin/pytest", "-q", "-m", "slow or not slow", *tests).stdout)


@pytest.mark.slow
def test_from_videos_to_captions(tmp_path, monkeypatch):
    """Two ranks at ZeRO 2 with a loader worker each use the parts of Python and torch that change most."""
    monkeypatch.chdir(tmp_path)
    render_videos(tmp_path, {"train": 4})
    main(["extract", "videos", "--backbone", "builtin", "--out", "features.h5"])
    main(["prepare", "train.json", "--features", "features.h5", "--out", "shards"])

    flags = ("--preset", "tiny", "--steps", 4, "--batch-size", 4, "--workers", 1, "--zero-stage", 2)
    flags += ("--accept", "val-overlap")
    training = two_ranks("finetune.py", "--train", "shards", "--val", "shards", *flags, "--out", "run")
    assert {record["step"] for record in records(tmp_path / "run")} == {1, 2, 3, 4}
    assert "is deprecated" not in training.stderr

    main(["caption", "run", "videos", "--out", "report"])
    assert len(read_predictions(tmp_path / "report/captions.json")) == 4
    main(["evaluate", "report/captions.json", "--references", "train.json"])
