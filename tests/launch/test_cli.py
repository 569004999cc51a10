import inspect
import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from helpers import BIN, run, tiny

import eventcap
from eventcap.launch.cli import main
from eventcap.launch.config import PRESETS
from eventcap.launch.demo.videos import render_videos


def command(*words):
    main([str(word) for word in words])


@pytest.fixture(scope="module")
def pretrained(toy, tmp_path_factory):
    return eventcap.run_pretraining(
        tiny(toy / "train", 2, model__width=32), tmp_path_factory.mktemp("pretrained")
    )


def test_the_demo_learns_its_videos(tmp_path):
    demo = tmp_path / "demo"
    done = run(BIN / "eventcap", "demo", "--out", demo, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["demo"]
    report = eventcap.evaluate(
        demo / "predictions.json",
        references=demo / "data/test.json",
        train=demo / "data/train.json",
        meteor=False,
    )
    assert report.scores["f1"] > max(75, report.baseline["f1"] + 25)
    assert report.scores["bleu_4"] > 50
    assert (
        f"{report.scores['recall']:.2f}" in done.stdout and f"{report.baseline['recall']:.2f}" in done.stdout
    )
    first = json.loads((demo / "data/test.json").read_text())["test_0000"]["sentences"][0]
    assert (
        re.search(f"{first} .* {first}", done.stdout) and first in (demo / "report/report.html").read_text()
    )

    assert len((done.stdout + done.stderr).splitlines()) <= 35
    assert done.stderr.endswith("eventcap caption YOUR_VIDEO.mp4 --out captions\n")
    assert re.search(r"\$ eventcap finetune .*validation", (demo / "demo.log").read_text(), re.DOTALL)

    # The demo's is the one model in the tests that is good enough to judge the windows by.
    render_videos(tmp_path, {"long": 1}, seed=1, events=range(50, 51))
    command("caption", demo / "finetune", tmp_path / "videos", "--out", tmp_path / "long")
    long = eventcap.evaluate(tmp_path / "long/captions.json", references=tmp_path / "long.json", meteor=False)
    assert long.scores["f1"] > 65 and long.scores["bleu_4"] > 50


def test_help_imports_nothing_heavy():
    imports = run(sys.executable, "-X", "importtime", "-m", "eventcap", "--help")
    assert all(name in imports.stdout for name in ("prepare", "pretrain", "finetune", "predict", "evaluate"))
    assert not re.search(r"\| +(torch|mlflow|deepspeed|h5py)$", imports.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    "words",
    ["extract a.mp4", "prepare a.json", "predict model shards", "align model shards", "caption a.mp4"],
)
def test_a_command_passes_its_flags_and_its_functions_own_defaults(words, monkeypatch, capsys):
    name, calls = words.split()[0], []
    signature = inspect.signature(getattr(eventcap, name))
    monkeypatch.setattr(eventcap, name, lambda *args, **flags: calls.append(signature.bind(*args, **flags)))
    monkeypatch.setenv("GOMP_SPINCOUNT", "1000")  # so that what `extract` sets is undone
    windows = {"windows": False} if "windows" in signature.parameters else {}
    command(*words.split(), "--out", "out", "--part", "2/3", *["--windows", "off"] * len(windows))
    [passed] = (call.arguments for call in calls)
    assert passed.keys() == signature.parameters.keys()
    changed = {
        flag: passed[flag]
        for flag, parameter in signature.parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY and passed[flag] != parameter.default
    }
    assert changed == {"out": Path("out"), "part": "2/3", **windows}

    with pytest.raises(SystemExit):
        command(name, "--help")
    assert "--part I/N" in capsys.readouterr().out.partition("cluster options")[2]


@pytest.mark.parametrize(
    "words",
    [
        "evaluate p.json --references a.json --trian {url}",
        "train --train shards --vall {url} --out run",
        "train --train shards --val={url} --steps {url} --out run",
        "{url}",
    ],
)
def test_a_usage_error_shows_no_secret_of_a_url(words, capsys):
    with pytest.raises(SystemExit) as stop:
        command(*words.format(url=f"http://me:hunter2@127.0.0.1:1/x?sig={'hunter2' * 40}").split())
    printed = "".join(capsys.readouterr())
    assert stop.value.code == 2 and "127.0.0.1" in printed and "hunter" not in printed


def test_flags_override_the_file_which_overrides_the_preset(toy, tmp_path):
    (tmp_path / "c.yaml").write_text("preset: tiny\nseed: 3\npretrain: {steps: 9, learning_rate: 1e-3}")
    flags = (
        "--steps",
        2,
        "--lambda",
        "1/4",
        "--set",
        "model.dropout=0.2",
        "pretrain.decay=linear",
        "--set",
        "model.heads=2",
    )
    command(
        "pretrain",
        "--local_rank=0",
        "--train",
        toy / "train",
        "--config",
        tmp_path / "c.yaml",
        *flags,
        "--out",
        tmp_path / "run",
    )
    config = eventcap.load_config(file=tmp_path / "run/config.yaml")
    assert (config.seed, config.model.width, config.model.dropout, config.model.heads) == (3, 64, 0.2, 2)
    assert (config.pretrain.steps, config.pretrain.lambda_, config.pretrain.learning_rate) == (2, 0.25, 1e-3)
    assert config.model_dump(mode="json") == yaml.safe_load((tmp_path / "run/config.yaml").read_text())


@pytest.mark.parametrize("preset", [None, "tiny"])
def test_init_brings_its_own_preset_and_sizes(pretrained, preset):
    config = eventcap.load_config(train="any", init=pretrained, preset=preset)
    assert (config.preset, config.model.width) == ("tiny", 32)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_loads(preset):
    assert eventcap.load_config(train="any", preset=preset).preset == preset


def test_inspect_prints_json_alone(toy, pretrained, capsys):
    command("inspect", toy / "val", "--json")
    facts = json.loads(capsys.readouterr().out)
    events = sum(len(video["sentences"]) for video in json.loads((toy / "val.json").read_text()).values())
    assert [facts[key] for key in ("videos", "events", "captions", "feature_width")] == [
        9,
        events,
        events,
        32,
    ]
    command("inspect", pretrained, "--json")
    assert json.loads(capsys.readouterr().out)["networks"]["pretrained"]["settings"]["width"] == 32


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("prepare nowhere.json --features {toy}/features.h5", "nowhere.json"),
        ("prepare {toy}/val.json --features nowhere.h5", "nowhere.h5"),
        ("prepare {toy}/val.json --features {toy}/val.json", "as HDF5"),
        ("prepare {toy}/features.h5 --features {toy}/features.h5", "is an HDF5 file"),
        ("prepare {toy}/val.json --features {toy}/features.h5 --split val", "no splits"),
        ("pretrain", "--train"),
        ("pretrain --train nowhere", "do not exist"),
        ("pretrain --train {toy}", "no manifest.json"),
        ("pretrain --train {toy}/train --lambda 1.5", "lambda"),
        ("pretrain --train {toy}/train --lambda half", "--lambda"),
        ("pretrain --train {toy}/train --steps 0", "steps"),
        ("pretrain --train {toy}/train --seed -1", "seed"),
        ("pretrain --train {toy}/train --set model.widht=8", "model.widht is not a known setting"),
        ("pretrain --train {toy}/train --set model.width=100", "model.heads"),
        ("pretrain --train {toy}/train --set width", "NAME=VALUE"),
        ("pretrain --train {toy}/train --config nowhere.yaml", "nowhere.yaml"),
        (
            "pretrain --train {toy}/train --preset tiny --batch-size 8 --micro-batch-size 3",
            "--micro-batch-size 3",
        ),
        ("finetune --train {toy}/train --init {toy}", "not a model folder"),
        ("finetune --train {toy}/train --init {model} --preset small", "model.width (32, now 128)"),
        ("finetune --train {toy}/train --preset tiny --best-by f1", "--val"),
        ("train --train {toy}/train --val {toy}/val --preset tiny --best-by f2", "Choose from loss"),
        ("predict nowhere {toy}/val", "does not exist"),
        ("predict {model} {toy}/val", "only pretrained"),
        ("predict {model} {toy}/val --beam-size 0", "beam_size"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(toy, pretrained, tmp_path, capsys, words, cause):
    with pytest.raises(SystemExit) as stop:
        command(*words.format(toy=toy, model=pretrained).split(), "--out", tmp_path / "out")
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert stop.value.code == 1 and line.startswith("error: ") and cause in line
    assert printed.out == "" and list(tmp_path.iterdir()) == []
