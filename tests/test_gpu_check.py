"""`make gpu-check`, as far as a CPU can try it, and that the other benchmarks start."""

import json
import math
import os
import runpy
import shutil
import sys
from contextlib import closing, suppress
from functools import partial
from importlib import import_module

import pytest
from helpers import ROOT, run

ABSENT = ["pytest", "ray", "av", "nltk", "mlflow", "pycocoevalcap"]  # a GPU machine may lack these


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("gpu_check")


@pytest.mark.slow
def test_the_miniature_passes_in_a_bare_checkout_and_wrong_results_would_not(gpu_check, tmp_path):
    checkout = shutil.copytree(
        ROOT, tmp_path / "any name", ignore=shutil.ignore_patterns(".*", "tests", "runs")
    )
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    flags = "FLAGS=--cpu --skip compile"
    run("make", "gpu-check", f"PYTHON={sys.executable}", flags, cwd=checkout, env=environment)

    report = json.loads((checkout / "runs/gpu-check.json").read_text())
    assert report["status"] == "passed" and report["mode"].startswith("cpu")
    assert report["machine"]["gpu"] is None and report["machine"]["source"] == str(checkout.resolve())
    parts = report["parts"]
    assert [name for name in parts if parts[name]["status"] != "passed"] == ["compile-train", "compile-speed"]
    assert parts["speed-finetune"]["base"]["utilisation"]["median"] > 0

    for trainer in gpu_check.TRAINERS:
        found, expected = (parts[f"train-{trainer}"][key] for key in ("losses", "cpu_losses"))
        one_wrong = [
            found | {"step 3 loss": factor * found["step 3 loss"]} for factor in (1.1, 0.9, math.nan)
        ]
        for wrong in (*one_wrong, dict(list(found.items())[:-1]), expected):
            assert gpu_check.compare_losses(wrong, expected, trainer)["status"] == "failed"

    found, expected = (parts["predict-finetune"][key] for key in ("events", "cpu_events"))
    for change in ({"sentence": "wrong"}, {"end": 1000}, {"confidence": math.nan}):
        wrong = {video: [event | change for event in events] for video, events in found.items()}
        assert gpu_check.compare_predictions(wrong, expected)["status"] == "failed"
    assert gpu_check.compare_predictions({video: [] for video in found}, expected)["status"] == "failed"


@pytest.mark.parametrize("script", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda path: path.stem)
def test_every_benchmark_imports_and_describes_its_flags(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with suppress(SystemExit):
        runpy.run_path(str(script), run_name="__main__")
    assert ("usage:" in capsys.readouterr().out) == ('__name__ == "__main__"' in script.read_text())


def test_a_part_that_raises_or_dies_fails_the_check_and_loses_no_other(gpu_check, tmp_path):
    with closing(gpu_check.Worker(hide_gpus=True, seconds=120)) as worker:
        parts = {
            "raises": partial(worker.run, "math:sqrt", -1),
            "dies": partial(worker.run, "os:_exit", 7),
            "passes": partial(worker.run, "builtins:dict", {"status": "passed", "summary": "fine"}),
        }
        assert gpu_check.run_parts(parts, {}, tmp_path / "report.json") == 1
    report = json.loads((tmp_path / "report.json").read_text())
    raises, dies, passes = (part["summary"] for part in report["parts"].values())
    assert report["status"] == "failed"
    assert raises.startswith("ValueError") and "status 7" in dies and passes == "fine"


def test_a_job_that_hangs_is_ended_at_the_time_limit(gpu_check):
    with pytest.raises(gpu_check.JobError, match="Raise --minutes"):
        gpu_check.Worker(hide_gpus=True, seconds=0.5).run("time:sleep", 60)
