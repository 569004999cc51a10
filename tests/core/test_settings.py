"""Settings as users write them, and as a resumed run keeps them."""

import json

import pytest
import yaml

from eventcap import EventcapError, load_config, load_sweep
from eventcap.launch.flags import parse_setting
from eventcap.training.run_folder import stored_run

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(15))
MERGE_BOMB = "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(9))


def written(folder, text):
    (folder / "file.yaml").write_text(text)
    return folder / "file.yaml"


@pytest.mark.parametrize(
    "text",
    [
        "pretrain.steps=yes",
        "pretrain.steps=true",
        "pretrain.steps=20.000",
        "pretrain.steps=20,000",
        "pretrain.steps=010",
        "pretrain.steps=1/3",
        "pretrain.lambda=on",
        "pretrain.lambda=1/0",
        "pretrain.stop_after_minutes=1:30",
        "pretrain.learning_rate=1e999",
        "seed=2024-13-45",
        "weights=[true]",
        "val=1.10",
    ],
)
def test_a_value_that_yaml_would_guess_at_is_refused_by_name(tmp_path, text):
    name, value = parse_setting(text)
    for given in ({"settings": {name: value}}, {"file": written(tmp_path, text.replace("=", ": "))}):
        with pytest.raises(EventcapError, match=f"{name} should be"):
            load_config(train="shards", **given)


def test_each_setting_reads_a_value_as_its_own_type(tmp_path):
    text = """
        train: [2024/1, no, 2024-13-45, 010, 1e3]
        weights: [1/4, 1, 2.000, 1e-3, 1.125]
        stitch: yes
        pretrain: &loop {steps: 2e4, learning_rate: 1e-3, deepspeed: {fp16.enabled: no, steps_per_print: 1e2}}
        pretrain.lambda: 1/3
        finetune: {<<: *loop, steps: 1_000}
        weakly: {network.gating: off}
    """
    config = load_config(file=written(tmp_path, text))
    assert [path.rpartition("/")[2] for path in config.train] == ["1", "no", "2024-13-45", "010", "1e3"]
    assert config.weights == [0.25, 1, 2, 0.001, 1.125]
    assert (config.pretrain.steps, config.pretrain.lambda_) == (20_000, 1 / 3)
    assert (config.finetune.steps, config.finetune.learning_rate) == (1000, 0.001)
    assert config.finetune.deepspeed == {"fp16": {"enabled": False}, "steps_per_print": 100}
    assert config.stitch and not config.weakly.network.gating
    assert load_config(file=written(tmp_path, yaml.safe_dump(config.model_dump(mode="json")))) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 5000 + "]" * 5000, "levels deep"),
        ("a: &a [*a]", "levels deep"),
        (ALIAS_BOMB, "too large"),
        (MERGE_BOMB, "too large"),
        ("a: !!timestamp 2024-13-45", "type timestamp"),
        ("a: !!int x", "is no int"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("[a]: 1", "name should be text"),
        ("space: {model.dropout: [0], model: {dropout: [1]}}", "model.dropout is given twice"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_file_is_named(tmp_path, text, cause):
    file = written(tmp_path, text)
    for load in (
        lambda: load_config(file=file),
        lambda: load_sweep(file),
        lambda: load_sweep(file, values=[1]),
    ):
        with pytest.raises(EventcapError, match=rf"file\.yaml.*{cause}"):
            load()


def test_a_sweep_keeps_paths_as_text_and_refuses_doubtful_ends(tmp_path):
    sweep = load_sweep(written(tmp_path, "space: {init: [2024/1], pretrain.lambda: [1/4]}"))
    assert sweep.space == {"init": ["2024/1"], "pretrain.lambda": [0.25]}
    text = "search: random\ntrials: 2\nspace: {finetune.steps: {low: 5, high: 20.000, integer: true}}"
    with pytest.raises(EventcapError, match="high should be a whole number"):
        load_sweep(written(tmp_path, text))


def write_run(out, settings, folder=".", **identity):
    """A run with a checkpoint, from a release whose `tiny` preset had `finetune.meteor` on."""
    content = load_config(train="shards", preset="tiny", settings=settings).model_dump(mode="json")
    content["finetune"]["meteor"] = True
    (out / folder / "checkpoints/step-00000001").mkdir(parents=True)
    (out / folder / "config.yaml").write_text(yaml.safe_dump(content))
    (out / "run.json").write_text(json.dumps({"format_version": 1, "identity": identity}))


@pytest.mark.parametrize("knows_out", [True, False])
def test_a_resumed_run_keeps_its_settings_but_not_its_jobs(tmp_path, knows_out):
    write_run(tmp_path, {"model.width": 48, "pretrain.workers": 3, "pretrain.steps": 5}, stage="pretrain")
    out = tmp_path if knows_out else None
    config = load_config(train="shards", preset="tiny", settings={"pretrain.steps": 300}, out=out)
    config = config.model_copy(update={"seed": 4}).resumed_in(tmp_path, stored_run(tmp_path))
    assert (config.model.width, config.finetune.meteor) == (48, True)
    assert (config.pretrain.steps, config.seed, config.pretrain.workers) == (300, 4, None)
    assert (
        load_config(train="shards", preset="small", out=out)
        .resumed_in(tmp_path, stored_run(tmp_path))
        .model.width
        == 128
    )


def test_a_stored_run_is_laid_over_the_settings_once(tmp_path, capsys):
    write_run(tmp_path, {"model.width": 48}, stage="pretrain")
    config = load_config(out=tmp_path)
    assert config.resumed_in(tmp_path, stored_run(tmp_path)) is config
    assert load_config(train="shards").resumed_in(tmp_path, stored_run(tmp_path)) == config
    assert capsys.readouterr().err.count("keeps its own") == 2


def test_a_resumed_sweep_keeps_what_its_trials_share(tmp_path):
    trial = {"seed": 2, "pretrain.lambda": 1, "pretrain.steps": 5}
    shared = {"seed": 1, "weights": None, "train": "checksum", "pretrain": {"lambda": 0.3}}
    write_run(tmp_path, trial, "trials/one", stage="tune train", **shared)
    config = load_config(train="shards").resumed_in(tmp_path, stored_run(tmp_path))
    assert (config.preset, config.seed, config.pretrain.lambda_, config.pretrain.steps) == ("tiny", 1, 0.3, 5)
