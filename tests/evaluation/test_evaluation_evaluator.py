"""The evaluator's rules at the edges, and its life as a training run uses it."""

import subprocess
import sys

import pytest
from evaluation_cases import annotations, clips, predictions, random_videos, video_ids

from eventcap.core.errors import EventcapError
from eventcap.evaluation import scorer as evaluator_module
from eventcap.evaluation.scorer import Scorer

STORY = [(0, 40, "A man opens the red door."), (40, 100, "Two dogs run into a garden.")]


def detect(references, **videos):
    return Scorer(references, captions=False).score(predictions(**videos))


def test_recall_and_precision_each_take_their_own_best_file():
    one = annotations(v=[(0, 10, "x")])
    many = annotations(v=[(0, 10, "x"), (20, 30, "x"), (40, 50, "x"), (60, 70, "x")])
    scores = detect([one, many], v=[(0, 10, ""), (20, 30, ""), (80, 90, ""), (90, 99, "")])
    assert (scores["recall"], scores["precision"]) == (100, 50)
    assert scores["f1"] == pytest.approx(200 / 3)


def test_the_challenge_stops_at_1000_predictions_and_soda_does_not(meteor):
    evaluator = Scorer([annotations(v=STORY[:1])])
    within, beyond = (
        evaluator.score(predictions(v=[(90, 99, "cats")] * misses + STORY[:1])) for misses in (999, 1000)
    )
    assert within["recall"] == 100 and within["rouge_l"] == pytest.approx(0.1)
    assert beyond["recall"] == beyond["rouge_l"] == beyond["meteor"] == 0
    assert beyond["soda_c"] == pytest.approx(200 / 1002)


def test_self_tiou_and_events_per_video():
    scores = detect(
        [annotations(a=STORY, b=STORY, c=STORY)],
        a=[(0, 10, ""), (0, 10, ""), (50, 60, "")],
        b=[(0, 10, ""), (0, 20, "")],
    )
    assert scores["self_tiou"] == pytest.approx(100 * (1 + 0 + 0 + 0.5) / 4)
    assert scores["events_per_video"] == pytest.approx(5 / 3)


def test_soda_skips_a_missing_video_but_not_one_listed_empty(meteor):
    evaluator = Scorer([annotations(a=STORY, b=STORY)])
    missing, empty = evaluator.score(predictions(a=STORY)), evaluator.score(predictions(a=STORY, b=[]))
    assert missing["meteor"] == empty["meteor"] == missing["recall"] == empty["recall"] == 50
    assert [missing[name] for name in ("soda_c", "soda_c_old", "soda_c_all")] == pytest.approx([100, 100, 50])
    assert [empty[name] for name in ("soda_c", "soda_c_old", "soda_c_all")] == pytest.approx(
        [50, 400 / 6, 50]
    )


def test_a_reference_video_with_no_events_scores_zero(meteor):
    scores = Scorer([annotations(a=STORY, b=[])]).score(predictions(a=STORY, b=[(0, 9, "abc123!@#")]))
    assert [scores[name] for name in ("precision", "rouge_l", "meteor", "soda_c")] == pytest.approx([50] * 4)


def test_finding_no_events_scores_zero(meteor):
    assert set(Scorer([annotations(a=STORY)] * 2).score(predictions(a=[])).values()) == {0}


def test_only_the_2018_protocol_rewards_its_placeholder(meteor):
    references, gamed = [annotations(a=STORY)], predictions(a=[(200, 300, "abc123!@#")])
    assert Scorer(references).score(gamed)["meteor"] == 100
    assert Scorer(references, protocol=2021).score(gamed)["meteor"] == 0


@pytest.mark.parametrize(
    "odd", ["", " ", "a\rb", "a\nb\r\n", "a ||| b", '<a b="|||">', "\ud800", "猫", "EVAL"]
)
def test_an_odd_sentence_moves_no_other_score(meteor, odd):
    truth = annotations(a=[(0, 50, odd), (50, 100, "A cat.")], b=STORY)
    guesses = predictions(a=[(0, 50, odd), (50, 100, odd)], b=STORY)
    [tallies] = Scorer([truth]).tally([guesses])
    for name in ("bleu_4", "meteor", "rouge_l", "soda_c"):
        assert tallies[name].score([0, 1]) == pytest.approx(100)


def test_the_order_of_files_and_videos_changes_nothing(meteor):
    ids = video_ids(20)
    files = [annotations(**random_videos(seed, ids[seed:])) for seed in range(3)]
    guesses = predictions(**random_videos(9, ids))
    scores = Scorer(files, protocol=2021).score(guesses)
    assert Scorer(files[::-1], protocol=2021).score(dict(reversed(guesses.items()))) == scores


def test_rounds_share_one_meteor_and_one_tokenisation_of_the_references(java, monkeypatch, capfd):
    # A comma-decimal locale, and one in which "I" is not the capital of "i".
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=tr -Duser.country=TR")
    started, tokenised = [], []
    popen, tokenize = subprocess.Popen, evaluator_module.tokenize

    def watch_popen(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    def watch_tokenize(sentences, tokenizer):
        tokenised.append(list(sentences))
        return tokenize(tokenised[-1], tokenizer)

    monkeypatch.setattr(subprocess, "Popen", watch_popen)
    monkeypatch.setattr(evaluator_module, "tokenize", watch_tokenize)
    with Scorer([annotations(a=[(0, 9, "IT IS RAINING")])]) as evaluator:
        assert "soda_c" in evaluator.score_names and not started
        assert evaluator.score(predictions(a=[(0, 9, "it is raining")]))["meteor"] == 100
        assert 0 < evaluator.score(predictions(a=[(0, 9, "it rains")]))["meteor"] < 100
    assert sum("-stdio" in process.args for process in started) == 1
    assert all(process.poll() is not None for process in started)
    assert tokenised[1] == ["it rains"]
    assert capfd.readouterr() == ("", "")


def test_without_java_the_other_scores_come(no_java):
    evaluator = Scorer([annotations(a=STORY)])
    scores = evaluator.score(predictions(a=STORY))
    assert evaluator.tokenizer == "nltk" and list(scores) == evaluator.score_names
    assert not any(name.startswith(("meteor", "soda")) for name in scores)
    assert scores["bleu_4"] == pytest.approx(100) and scores["cider"] == pytest.approx(1000)


def test_detection_alone_starts_nothing(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    scores = detect([annotations(a=STORY)], a=STORY)
    assert list(scores) == ["recall", "precision", "f1", "self_tiou", "events_per_video"]


@pytest.mark.parametrize(
    ("references", "options", "message"),
    [
        ([annotations(a=[])], {}, "no captions or times"),
        ([annotations(a=STORY), clips(b=["x"])], {}, r"both untrimmed videos and clips \(b\)"),
        ([clips(b=["x"])], {"captions": False}, "no events to detect"),
        ([annotations(a=STORY)], {"protocol": 2019}, "2018 or 2021"),
    ],
)
def test_refusals(references, options, message):
    with pytest.raises(EventcapError, match=message):
        Scorer(references, **options)


def test_evaluation_does_not_import_torch():
    code = "import sys, eventcap.evaluation.evaluate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
