"""A sweep's points, checks and results. Nothing here starts Ray: cluster/test_cluster_sweeps.py does."""

import csv
import io
import json
import shutil

import pytest
from helpers import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import eventcap
from eventcap import EventcapError, load_sweep
from eventcap.core.refusals import accepting
from eventcap.launch import run_sweep as launching
from eventcap.launch.cli import main
from eventcap.training.run_folder import RunFolder
from eventcap.tune import supervisor
from eventcap.tune.plot import as_png
from eventcap.tune.results import as_csv, best_first
from eventcap.tune.trial import Resources, Trial, trial_name


def test_the_papers_sweeps_have_the_papers_values():
    assert [p["pretrain.lambda"] for p in load_sweep("lambda").points(0)] == [
        0,
        1 / 4,
        1 / 3,
        1 / 2,
        3 / 4,
        1,
    ]
    sizes = load_sweep("induced-set").points(0)
    assert [point["weakly.network.induced_set_size"] for point in sizes] == [8, 16, 32, 64]
    assert load_sweep("lambda", values=["1/3", 1]).space == {"pretrain.lambda": [1 / 3, 1]}


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 130), st.integers(0, 9))
def test_part_of_a_grid_is_so_many_different_points_of_it(sizes, trials, seed):
    space = {f"setting{number}": list(range(size)) for number, size in enumerate(sizes)}
    whole = load_sweep({"space": space}).points(seed)
    part = load_sweep({"space": space}, trials=trials).points(seed)
    assert len({json.dumps(point) for point in part}) == len(part) == min(trials, len(whole))
    more = load_sweep({"space": space}, trials=trials + 1).points(seed)
    assert all(point in whole and point in more for point in part)


@given(st.integers(1, 50), st.integers(1, 1000), st.booleans(), st.booleans(), st.integers(0, 9))
def test_random_points_stay_in_range_and_more_trials_keep_the_first(low, span, log, integer, seed):
    values = {"low": low, "high": low + span, "log": log, "integer": integer}
    few, more = (
        load_sweep({"search": "random", "space": {"a": values, "b": ["x", "y"]}}, trials=count).points(seed)
        for count in (3, 8)
    )
    assert more[:3] == few
    assert all(low <= point["a"] <= low + span and isinstance(point["a"], int) == integer for point in more)


@pytest.fixture
def planned(monkeypatch):
    """The trials that would have gone to Ray."""
    trials = []
    monkeypatch.setattr(launching, "conduct", lambda run, given, *_, **__: trials.extend(given))
    return trials


def tune(toy, *words):
    main(["tune", *map(str, words), "--train", str(toy / "train"), "--preset", "tiny", "--out", "sweep"])


def test_a_file_gives_a_trial_for_each_point_and_seed(toy, tmp_path, monkeypatch, planned):
    monkeypatch.chdir(tmp_path)
    space = "{finetune: {learning_rate: [1e-3, 0.001, 2e-3]}, model.dropout: [0, 1/4]}"
    (tmp_path / "s.yaml").write_text(f"command: finetune\nspace: {space}\nseeds: 2\nbest_by: f1")
    tune(toy, "s.yaml", "--val", toy / "val", "--seed", 5, "--steps", 7)
    found = [(t.config["seed"], t.judged["learning_rate"], t.config["model"]["dropout"]) for t in planned]
    assert found == [(seed, rate, drop) for seed in (5, 6) for rate in (1e-3, 2e-3) for drop in (0, 0.25)]
    assert {(trial.judged["steps"], trial.judged["best_by"]) for trial in planned} == {(7, "f1")}


def test_under_paper_the_swept_lambda_decides_detection_too(toy, tmp_path, planned):
    config = tiny(toy / "train", preset="paper", val=toy / "val")
    eventcap.run_sweep(config, load_sweep("lambda", best_by="f1"), tmp_path / "sweep")
    assert {trial.config["pretrain"]["detector_lambda"] for trial in planned} == {None}


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("space: {model.dropuot: [0.1]}", "", "model.dropuot is not a known setting"),
        ("space: {modle.dropout: [0.1]}", "", "modle is not a known setting"),
        ("space: {model.dropout: [0.1, 2]}", "", "model.dropout=2"),
        ("space: {weakly.steps: [1]}", "", "has no effect"),
        ("space: {seed: [1, 2]}", "", "--seeds"),
        ("space: {model.dropout: []}", "", "at least 1"),
        ("space: {model.dropout: {low: 0, high: 0.5}}", "", "a grid cannot cover"),
        ("space: {model.dropout: {low: 0, high: 0.5}}\nsearch: random", "", "number of trials"),
        ("space: {model.dropout: {low: 0, high: 0.5, log: true}}", "", "start above 0"),
        ("space: {finetune.batch_size: [8, 9]}", "--ranks 2", "multiple of the 2 ranks"),
        ("space: {finetune.steps: [8, 9]}", "--steps 3", "which the sweep varies"),
        ("space: {model.dropout: [0.1]}\nahsa: true", "", "ahsa is not a known setting"),
        ("space: {model.dropout: [0.1]}", "--asha --steps 3", "--validate-every"),
        ("space: {model.dropout: [0.1]}", "--best-by loss_mlm", "not among"),
        ("space: {model.dropout: [0.1]}", "--ranks 0", "ranks"),
        ("space: {model.dropout: [0.1]}\nformat_version: 2", "", "Upgrade"),
        ("space: {model.dropout: [0.1]}\nspace: {model.width: [8]}", "", "space is given twice"),
        ("space: [", "", "not valid YAML"),
    ],
)
def test_a_mistake_is_found_before_any_trial(
    toy, tmp_path, monkeypatch, capsys, planned, content, flags, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.yaml").write_text(content)
    with pytest.raises(SystemExit):
        tune(toy, "s.yaml", "--val", toy / "val", *flags.split())
    assert cause in capsys.readouterr().err and not planned and not (tmp_path / "sweep").exists()


def ended(folder, value, seed, state, scores, best_by="cider"):
    """A trial with a validation for each score. Pretraining's figures say the opposite."""
    config = {"seed": seed, "pretrain": {"steps": 1}, "finetune": {"steps": 2, "best_by": best_by}}
    point = {"pretrain.lambda": value}
    trial = Trial(
        folder=folder / trial_name(point, seed),
        command="train",
        point=point,
        config=config,
        public_config=config,
        stages=["pretrain", "finetune"],
    )
    trial.note(state, "It broke." if state == "failed" else None)
    for stage, sign in (("pretrain", -1), ("finetune", 1)):
        lines = [
            {"step": n, "val_loss": sign * score, "val_cider": sign * score}
            for n, score in enumerate(scores, start=1)
        ]
        (trial.folder / stage).mkdir()
        (trial.folder / stage / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    return trial


def test_points_are_ranked_by_their_mean_and_unfinished_ones_come_last(tmp_path):
    runs = {
        0.0: [("finished", [1, 9]), ("finished", [1, 1])],
        0.25: [("finished", [6, 2]), ("finished", [5, 6])],
        0.5: [("finished", [1, 50]), ("failed", [])],
        0.75: [("stopped", [70]), ("stopped", [80])],
        1.0: [("failed", [90]), ("failed", [])],
    }
    trials = [ended(tmp_path, v, seed, *run) for v, each in runs.items() for seed, run in enumerate(each)]
    standings = best_first(trials)
    assert [standing.point["pretrain.lambda"] for standing in standings] == [0.25, 0, 0.5, 0.75, 1]

    rows = list(csv.DictReader(io.StringIO(as_csv(standings).decode())))
    assert [(row["rank"], row["step"], row["cider"]) for row in rows[:2]] == [
        ("1", "1", "6"),
        ("1", "2", "6"),
    ]
    assert (rows[-1]["state"], rows[-1]["error"], rows[-1]["cider"]) == ("failed", "It broke.", "")
    assert Image.open(io.BytesIO(as_png(standings))).format == "PNG"


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    return eventcap.run_finetuning(tiny(toy / "val", 1), tmp_path_factory.mktemp("trained") / "run").parent


def sum_up(folder, trained, *states):
    """Conduct a sweep whose trials end in these states, without Ray."""
    shutil.rmtree(folder / "trials", ignore_errors=True)
    trials = [ended(folder / "trials", n, 0, state, [1, 2]) for n, state in enumerate(states)]
    shutil.copytree(trained / "model", trials[0].folder / "model")
    shutil.copy(trained / "config.yaml", trials[0].folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "_queue", lambda *_: None)
        patch.setattr(supervisor, "_drive", lambda *_: None)
        run = RunFolder(folder, "tune train", {}, {})
        supervisor.conduct(run, trials, Resources(), False, "", None)


def test_a_sweeps_edited_summaries_are_never_lost(tmp_path, trained):
    sum_up(tmp_path, trained, "finished")
    for name in ("results.csv", "results.png", "scores.json", "config.yaml"):
        ours = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(ours + b"mine")
        with pytest.raises(EventcapError, match=f"{name}.* has been edited"):
            sum_up(tmp_path, trained, "finished")
        assert (tmp_path / name).read_bytes() == ours + b"mine"
        (tmp_path / name).write_bytes(ours)


def test_a_sweep_with_a_failed_trial_keeps_its_results_and_fails(tmp_path, trained):
    with pytest.raises(EventcapError, match=r"1 failed trial: .* It broke.* --accept failed-trials"):
        sum_up(tmp_path, trained, "finished", "failed")
    assert "It broke." in (tmp_path / "results.csv").read_text() and (tmp_path / "model/config.json").exists()
    with accepting(["failed-trials"]):
        sum_up(tmp_path, trained, "finished", "failed")


def test_by_loss_the_lowest_wins(tmp_path):
    trials = [ended(tmp_path, value, 0, "finished", [value + 3, value + 2], "loss") for value in (1, 0)]
    assert [standing.score("loss") for standing in best_first(trials)] == [[2], [3]]


def test_more_pretraining_voids_a_trials_scores_and_less_is_refused(tmp_path):
    trial = ended(tmp_path, 0, 0, "finished", [1, 2])
    shorter, longer = (
        trial.model_copy(update={"config": trial.config | {"pretrain": {"steps": n}}}) for n in (0, 5)
    )
    with pytest.raises(EventcapError, match="cannot go back to 0"):
        shorter.require_enough_steps()
    longer.require_enough_steps()
    assert (trial.outcome().state, longer.outcome().state) == ("finished", "waiting")
    longer.queue()
    assert longer.validations() == [] and (trial.folder / "finetune.earlier-1/metrics.jsonl").exists()


def test_finished_trials_keep_other_settings_out_of_their_folder(toy, tmp_path, planned):
    """Even once their checkpoints have been deleted."""
    eventcap.run_sweep(tiny(toy / "train", val=toy / "val"), load_sweep("lambda"), tmp_path)
    (planned[0].folder / "model").mkdir(parents=True)
    with pytest.raises(EventcapError, match="differs in train"):
        eventcap.run_sweep(tiny(toy / "val", val=toy / "val"), load_sweep("lambda"), tmp_path)


def test_a_newer_trial_record_is_refused(tmp_path):
    trial = ended(tmp_path, 0, 0, "finished", [1])
    (trial.folder / "trial.json").write_text('{"format_version": 2}')
    with pytest.raises(EventcapError, match="format version 2"):
        trial.outcome()
