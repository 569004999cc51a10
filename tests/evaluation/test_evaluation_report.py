"""`evaluate`, as a user meets it."""

import json
import random
import re

import numpy as np
import pytest
from evaluation_cases import annotation_file, predictions, predictions_file, random_videos, video_ids

from eventcap import prepare
from eventcap.core.errors import EventcapError
from eventcap.evaluation.adverse import OPERATIONS
from eventcap.evaluation.bootstrap import estimate
from eventcap.evaluation.cautions import about_non_ascii
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.metrics.tally import mean_tally
from eventcap.launch.cli import run_command

IDS = video_ids(40)
TRUTH = random_videos(0, IDS)
HALVES = [(0, 50, "A man walks to a door."), (50, 100, "A man walks to a car.")]


@pytest.fixture
def run(write):
    def run(predicted, truth=TRUTH, train=None, **options):
        if train is not None:
            options["train"] = write("train.json", annotation_file(train))
        references = write("truth.json", annotation_file(truth))
        return evaluate(
            write("predictions.json", predictions_file(predicted)), references=references, **options
        )

    return run


def shown(report, capsys, **options):
    capsys.readouterr()
    report.show(**options)
    return capsys.readouterr().out


def test_the_command_prints_json_alone_and_the_same_twice(meteor, write, capsys):
    files = [write(f"{seed}.json", annotation_file(random_videos(seed, IDS))) for seed in (0, 1)]
    guesses = write("p.json", predictions_file(random_videos(2, IDS)))
    outputs = []
    for references in (files, files[::-1]):
        run_command(["evaluate", str(guesses), "--references", *map(str, references), "--json"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    content = json.loads(outputs[0])
    assert content["meteor"] == pytest.approx(np.mean([at["meteor"] for at in content["by_tiou"].values()]))
    assert list(content["by_tiou"]) == ["0.3", "0.5", "0.7", "0.9"]
    assert (content["protocol"], content["tokenizer"], content["covered_videos"]) == (2018, "ptb", 40)
    for name, (low, high) in content["intervals"].items():
        assert low < content[name] < high and name in content["baseline"]


def rows(text):
    """The names and first cells of the tables' rows."""
    return re.findall(r"^([a-z][\w.]+) +(\d+\.\d\d) ", text, re.MULTILINE)


def test_the_papers_scores_are_printed_and_the_rest_on_request(meteor, write, capsys):
    truth = write("truth.json", annotation_file(TRUTH))
    guesses = write("p.json", predictions_file(random_videos(2, IDS)))
    report = evaluate(guesses, references=truth)
    short, full = shown(report, capsys), shown(report, capsys, all=True)
    names = ("recall", "precision", "f1", "bleu_4", "meteor", "cider", "soda_c", "distinct_captions")
    assert rows(short) == [(name, f"{report.scores[name]:.2f}") for name in names]
    assert len(short.splitlines()) <= 16 and "--all" in short and "--all" not in full
    assert dict(rows(full)).keys() == report.scores.keys() - {"soda_c_all"}
    assert report.baseline_fits[0].caption in full

    for flags in ([], ["--all"]):
        run_command(["evaluate", str(guesses), "--references", str(truth), "--no-meteor", *flags])
        printed = capsys.readouterr().out
        assert ("rouge_l" in printed) == ("by tIoU" in printed) == bool(flags)


def test_partial_coverage_is_loud_and_scored_both_ways(meteor, run, capsys):
    some = {name: TRUTH[name] for name in IDS[:10]}
    report, alone = run(some, train={"t": HALVES}), run(some, truth=some, train={"t": HALVES})
    assert "only 10 of the 40 reference videos" in capsys.readouterr().err
    assert (report.scores["recall"], report.covered.scores["recall"]) == (25, 100)
    assert report.covered.scores == pytest.approx(alone.scores)
    assert report.covered.baseline == pytest.approx(alone.baseline)
    everything, covered = shown(report, capsys, all=True).split("Only the 10 covered videos")
    assert "INCOMPLETE COVERAGE" in everything and "All 40 videos" in everything
    assert "soda_c_all" in everything and "soda_c_old" in covered and "soda_c_old" not in everything
    assert [name for name, _ in rows(shown(report, capsys)) if "soda" in name] == ["soda_c_all", "soda_c"]
    assert alone.covered is None


def test_ids_may_differ_by_extension_and_prefix(run, no_java):
    report = run({f"{name[2:]}.mp4": events for name, events in TRUTH.items()} | {"stranger": HALVES})
    assert report.scores["recall"] == 100
    assert "no reference: 1 of its 41 videos" in report.warnings[0] and "'v_'" in report.warnings[1]


def test_ids_that_match_nothing_are_an_error(run):
    with pytest.raises(EventcapError, match=r"predictions\.json \(stranger\) is in the references \(v_000"):
        run({"stranger": HALVES})


@pytest.mark.parametrize(
    ("events", "warning"),
    [
        ([(0, 50, "一个男人")], "blanks non-ASCII characters, which are in 1 of the predicted"),
        ([(0, 50, "ABC123!@#")], "2018 protocol rewards"),
        ([(50, 0, "A man.")], "end before they start"),
        ([(0, 50, "A man.")] * 1001, "first 1,000 predictions"),
        ([], "listed with no events"),
    ],
)
def test_warnings(run, no_java, capsys, events, warning):
    run({"a": events}, truth={"a": HALVES})
    assert warning in capsys.readouterr().err


def test_references_that_are_all_blanked_still_score(meteor, run):
    report = run({"a": [(0, 50, "猫")]}, truth={"a": [(0, 50, "狗")]}, accept=["non-ascii-references"])
    assert report.scores["meteor"] == report.scores["cider"] == 0
    assert "in 1 of the reference sentences" in report.warnings[-1]


def test_without_java_the_table_says_so(run, no_java, capsys):
    report = run(TRUTH)
    assert "Install Java" in capsys.readouterr().err
    assert "NLTK's tokenizer" in shown(report, capsys) and "meteor" not in report.to_json()


def test_blank_sentences_are_scored_as_detection(run, capsys):
    report = run({"a": [(0, 50, ""), (50, 100, "")]}, truth={"a": HALVES})
    assert report.scores["f1"] == 100 and "cider" not in report.scores
    assert report.baseline is None and "No blind baseline" in shown(report, capsys)


def test_the_baseline_learns_from_training_annotations_alone(run, no_java, capsys):
    odd = [(5, 20, "The credits."), (80, 95, "The credits.")]
    train = dict.fromkeys("abcd", HALVES) | {"e": odd, "f": [*odd, (30, 40, "The credits.")], "g": []}
    report = run(TRUTH, train=train)
    [fit] = report.baseline_fits
    assert np.allclose(fit.windows, [(0, 0.5), (0.5, 1)], atol=0.051)  # a step off still passes tIoU 0.9
    assert fit.caption.startswith("A man walks")  # central, though the credits are more frequent
    same = run(
        {name: [(100 * start, 100 * end, fit.caption) for start, end in fit.windows] for name in IDS},
        train=train,
    )
    assert report.baseline == same.scores
    assert "fitted on the training annotations" in shown(report, capsys)
    assert " yes" in shown(report, capsys) and " yes" not in shown(same, capsys)


def test_a_baseline_that_saw_the_references_is_not_passed_off(run, no_java, capsys):
    report = run(TRUTH, train=TRUTH)
    assert report.baseline_source == "train_and_references" and "flatters" in shown(report, capsys)


def test_without_training_annotations_no_video_is_scored_by_its_own_fit(run, no_java, capsys):
    truth = {"a": [(0, 30, "Cats sleep.")], "b": [(60, 100, "Dogs bark.")]}
    report = run(truth, truth=truth)
    assert report.baseline["recall"] == report.baseline["rouge_l"] == 0
    assert report.baseline_source == "held_out_references" and "no --train" in shown(report, capsys)


def test_the_bootstrap_interval_of_a_mean_is_the_textbook_one():
    values = np.random.default_rng(0).normal(50, 10, 400)
    low, high = estimate({"mean": mean_tally(values)}, np.ones(400), seed=0).intervals()["mean"]
    margin = 1.96 * values.std() / 20
    assert (low, high) == pytest.approx((values.mean() - margin, values.mean() + margin), abs=0.1)


def test_a_paired_comparison_sees_a_small_steady_gain(run, write, no_java, capsys):
    guesses = random_videos(5, IDS)
    guesses |= {name: TRUTH[name] for name in IDS[::2]}
    padded = {name: [*events, *[(200, 300, "x")] * (len(events) == 4)] for name, events in guesses.items()}
    report = run(guesses, compare=write("other.json", predictions_file(padded)))
    gain, tie = (report.comparison.differences[name] for name in ("precision", "recall"))
    assert report.comparison.scores == run(padded).scores
    assert report.intervals["precision"][0] < report.comparison.scores["precision"]  # unpaired, it is lost
    assert 0 < gain.interval[0] < gain.difference < gain.interval[1] and gain.p_value < 0.05
    assert (tie.difference, tie.interval, tie.p_value) == (0, (0, 0), 1)
    assert "Paired comparison with" in shown(report, capsys)


@pytest.mark.parametrize(
    ("name", "firsts", "others"),
    [("increase", 1.4, 1), ("reduce", 1, 0.85), ("exchange", 1.4, 0.85), ("extreme", 1, 0)],
)
def test_adverse_operations_have_the_papers_rates(name, firsts, others):
    original = predictions(**dict.fromkeys(video_ids(3000), ((50, 100, "later"), (0, 50, "first"))))
    changed = OPERATIONS[name].apply(original, random.Random(0))
    sentences = [event.sentence for events in changed.values() for event in events]
    assert (sentences.count("first") / 3000, sentences.count("later") / 3000) == pytest.approx(
        (firsts, others), abs=0.03
    )


def test_adverse_operations_fool_the_challenge_and_not_soda(meteor, run, capsys):
    guesses = dict.fromkeys(IDS, (HALVES[0], (50, 100, "A car.")))
    report = run(guesses, truth=dict.fromkeys(IDS, HALVES), adverse=True)
    assert list(report.adverse) == ["increase", "reduce", "exchange", "extreme"]
    assert all(scores["meteor"] > report.scores["meteor"] for scores in report.adverse.values())
    assert report.adverse["increase"]["soda_c"] < report.scores["soda_c"]
    assert report.adverse["extreme"]["recall"] == 50
    assert "exchange" in shown(report, capsys)


def test_localisation(run, capsys):
    truth = {"a": [(0, 20, "He jumps."), (40, 60, "He sits."), (80, 100, " He jumps.")], "b": HALVES}
    answers = [(0, 20, "he jumps."), (80, 88, "He jumps."), (40, 44, "He sits."), (0, 50, "Not asked.")]
    report = run({"a": answers, "b": []}, truth=truth, train={"t": [(0, 50, "x")]}, localisation=True)
    assert report.scores == {"r1_tiou_0.1": 60, "r1_tiou_0.3": 40, "r1_tiou_0.5": 20}
    assert "3 of the 5 reference sentences" in report.warnings[-1]
    assert report.baseline["r1_tiou_0.5"] > 0 and "Sentence localisation" in shown(report, capsys)


def test_localisation_takes_only_the_most_confident_answer(write):
    truth = write("truth.json", annotation_file({"a": [(0, 20, "x")]}))
    for confidence, expected in ((0.1, 0), (0.9, 100)):
        answers = [([50, 70], 0.5), ([0, 20], confidence)]
        path = write("p.json", {"a": [{"sentence": "x", "timestamp": t, "score": c} for t, c in answers]})
        assert evaluate(path, references=truth, localisation=True).scores["r1_tiou_0.5"] == expected


def test_clips_with_splits(write, no_java, capsys):
    captions = {
        "a": ["a dog runs", "a cat sits"],
        "b": ["a dog runs"],
        "c": ["a dog runs"],
        "d": ["men cook"],
    }
    splits = {"a": "train", "b": "train", "c": "validate", "d": "validate"}
    content = {
        "videos": [{"video_id": v, "split": splits[v], "start time": 0, "end time": 9} for v in captions],
        "sentences": [{"video_id": v, "caption": text} for v in captions for text in captions[v]],
    }
    file, guesses = write("clips.json", content), write("p.json", {"c": "A dog runs.", "d": "Men cook."})
    report = evaluate(guesses, references=file, split="validate", train=file, train_split="train")
    assert (report.scores["rouge_l"], report.baseline["rouge_l"], report.baseline_source) == (
        100,
        50,
        "train",
    )
    assert "recall" not in report.scores and "Clip captioning" in shown(report, capsys)
    with pytest.raises(EventcapError, match="Give --train-split one of"):
        evaluate(guesses, references=file, split="validate", train=file, train_split="training")
    with pytest.raises(EventcapError, match="--adverse needs untrimmed videos"):
        evaluate(guesses, references=file, split="validate", adverse=True)


def test_shards_score_as_the_unrepaired_files_they_came_from(write, tmp_path, no_java):
    versions = [{"a": [(90, 108, "Past the end."), *HALVES]}, {"a": HALVES[:1]}]
    files = [write(f"{number}.json", annotation_file(videos)) for number, videos in enumerate(versions)]
    (tmp_path / "features").mkdir()
    np.save(tmp_path / "features" / "a.npy", np.ones((4, 2)))
    shards = prepare(files, features=tmp_path / "features", out=tmp_path / "shards")
    guesses = write("p.json", predictions_file({"a": [(90, 100, "Past the end.")]}))
    assert evaluate(guesses, references=shards) == evaluate(guesses, references=files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "--seed"),
        ({"train_split": "train"}, "needs --train"),
        ({"train": {"t": []}}, "no captions or times to fit the rivals on"),
        ({"truth": {"v_000": []}}, r"no captions or times to score against in .*truth\.json"),
        ({"localisation": True, "adverse": True}, "Leave out either"),
        ({"localisation": True}, "repeats no sentence"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(EventcapError, match=message):
        run({"v_000": HALVES}, **options)


@pytest.mark.parametrize(("accented", "warns"), [(1, False), (5, True)])
def test_only_a_share_of_non_ascii_sentences_draws_a_warning(accented, warns):
    sentences = ["a café"] * accented + ["a dog"] * (100 - accented)
    assert bool(list(about_non_ascii(sentences, "reference"))) == warns
