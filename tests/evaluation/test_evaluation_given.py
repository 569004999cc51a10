"""Captions of given events: each reference file on its own spans."""

import json
import math
import random
from statistics import fmean

import pytest
from evaluation_cases import annotation_file, predictions_file, random_videos, sentence, video_ids
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event, Prediction, Video
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.metrics.tokenizer import tokenize
from eventcap.evaluation.protocols.given import answers_for
from eventcap.launch.cli import run_command

IDS = video_ids(24)
FILES = [random_videos(0, IDS[:20]), random_videos(1, IDS[3:])]  # some spans are shared, and some repeated
STORY = [(0, 40.26, "A man opens the red door."), (40.26, 100, "Two dogs run into a garden.")]


def described(*files):
    """As `predict` orders them: the first file's spans, then the new ones. A span decides its sentence."""
    videos = {}
    for file in files:
        for name, events in file.items():
            known = [event[:2] for event in videos.setdefault(name, [])]
            new = [event[:2] for event in events if event[:2] not in known]
            videos[name] += [(*span, sentence(random.Random(f"{name} {span}"))) for span in new]
    return videos


@pytest.fixture
def run(write):
    def run(predicted, files=FILES, given_events=True, **options):
        references = [write(f"{number}.json", annotation_file(file)) for number, file in enumerate(files)]
        guesses = write("p.json", predictions_file(predicted))
        return evaluate(guesses, references=references, given_events=given_events, **options)

    return run


def test_the_score_is_the_mean_of_each_file_alone(meteor, run):
    report = run(described(*FILES))
    alone = [run(described(file), [file], given_events=False) for file in FILES]
    for name in ("bleu_1", "bleu_4", "meteor", "rouge_l", "cider"):
        assert report.scores[name] == pytest.approx(fmean(each.by_tiou["0.9"][name] for each in alone))
        assert report.by_tiou["0.3"][name] == pytest.approx(fmean(e.by_tiou["0.3"][name] for e in alone))
    for name in ("soda_c", "soda_c_old"):
        assert report.scores[name] == pytest.approx(fmean(each.scores[name] for each in alone))
    assert report.scores["soda_c_mr"] > report.scores["soda_c"]
    assert not {"recall", "precision", "f1", "self_tiou"} & report.to_json().keys()
    assert all(low < report.scores[name] < high for name, (low, high) in report.intervals.items())


def test_corpus_scores_are_pycocoevalcaps(meteor, official_meteor, run):
    truth, guesses = FILES[0], described(FILES[0])
    texts = [[text for events in side.values() for *_, text in events] for side in (truth, guesses)]
    words = tokenize(texts[0] + texts[1], "ptb")
    sides = [{number: [words[text]] for number, text in enumerate(side)} for side in texts]
    official = {
        "corpus_bleu_4": 100 * Bleu(4).compute_score(*sides, verbose=0)[0][3],
        "corpus_meteor": 100 * official_meteor.compute_score(*sides)[0],
        "corpus_rouge_l": 100 * Rouge().compute_score(*sides)[0],
        "corpus_cider": 100 * Cider().compute_score(*sides)[0],
    }
    scores = run(guesses, [truth]).scores
    assert {name: scores[name] for name in official} == pytest.approx(official)


def test_the_blind_baseline_gets_the_same_spans(no_java, run, write, capsys):
    train = write("train.json", annotation_file({"t": STORY[:1]}))
    blind = {name: [(*e[:2], STORY[0][2]) for e in events] for name, events in described(*FILES).items()}
    report = run(described(*FILES), train=train, compare=write("blind.json", predictions_file(blind)))
    assert report.baseline == report.comparison.scores == run(blind).scores
    assert report.baseline["rouge_l"] > 0
    report.show(all=True)
    shown = capsys.readouterr().out
    assert "Scores are times 100" in shown and "the annotated spans, each captioned" in shown


def test_the_command_in_either_order_of_files(no_java, write, capsys):
    files = [str(write(f"{number}.json", annotation_file(file))) for number, file in enumerate(FILES)]
    guesses, outputs = str(write("p.json", predictions_file(described(*FILES)))), []
    for order in (files, files[::-1]):
        run_command(["evaluate", guesses, "--references", *order, "--given-events", "--json"])
        outputs.append(json.loads(capsys.readouterr().out))
    assert outputs[0] == outputs[1]
    assert outputs[0]["task"] == "given_events" and outputs[0]["corpus_cider"] > 0


def test_a_file_with_no_covered_video_is_not_averaged_into_the_covered_scores(no_java, run):
    report = run({"a": STORY}, [{"a": STORY, "b": STORY}, {"c": STORY}])
    for name in ("rouge_l", "corpus_rouge_l"):
        assert (report.scores[name], report.covered.scores[name]) == pytest.approx((25, 100))


def test_a_repeated_span_takes_its_predictions_in_turn(no_java, run):
    twice = [(0, 50, "A man runs."), (0, 50, "Dogs bark")]
    assert run({"a": twice}, [{"a": twice}, {"a": twice[:1]}]).scores["corpus_rouge_l"] == pytest.approx(100)
    assert run({"a": twice[:1]}, [{"a": twice}]).scores["corpus_rouge_l"] == pytest.approx(50)


@given(
    st.lists(st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)), min_size=1, max_size=5),
    st.sampled_from([float, round, math.floor, math.ceil, lambda t: round(t, 1), lambda t: min(t, 12.5)]),
)
def test_rounded_or_cut_spans_are_found(offsets, change):
    events = [Event(3 * n + round(a, 2), 3 * n + 9 + round(b, 2), ("x",)) for n, (a, b) in enumerate(offsets)]
    events = [event for event in events if event.start < 12]
    guesses = [Prediction(change(event.start), change(event.end), "x") for event in events]
    assert answers_for(Video("a", 12.5, tuple(events)), guesses[::-1]) == guesses


def test_rounding_costs_a_short_event_nothing(no_java, run):
    report = run({"a": [(1, 3, "A man runs.")]}, [{"a": [(1.4, 2.6, "A man runs.")]}])
    assert report.scores["rouge_l"] == pytest.approx(100)


def test_missing_and_surplus_spans_are_told(no_java, run):
    missing, surplus = (run({"a": e}, [{"a": STORY}]) for e in (STORY[:1], [*STORY, (5, 9, "Cats.")]))
    assert missing.scores["rouge_l"] == missing.scores["corpus_rouge_l"] == pytest.approx(50)
    assert "1 of the 2 annotated spans" in missing.warnings[0]
    assert surplus.scores["rouge_l"] == pytest.approx(100) and "1 of its 3 events" in surplus.warnings[0]


def test_detected_events_are_refused_and_pooled_spans_are_noticed(no_java, run):
    with pytest.raises(EventcapError, match=r"p\.json does not describe the references' spans"):
        run({"a": [(0, 40.6, "A man."), (40.6, 100, "Dogs.")]}, [{"a": STORY}])
    assert "pass --given-events" in run(described(*FILES), given_events=False).warnings[0]
    with pytest.raises(EventcapError, match="--given-events and --adverse"):
        run(described(*FILES), adverse=True)


def test_clips_score_the_same_with_the_flag(no_java, write):
    clips = write("clips.json", [{"video": name, "caption": f"a {name} runs"} for name in ("dog", "man")])
    guesses = write("p.json", {"dog": "a dog runs", "man": "a cat"})
    assert evaluate(guesses, references=clips, given_events=True) == evaluate(guesses, references=clips)
