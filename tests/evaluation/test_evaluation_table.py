"""Several systems in one table, and the scores that generic captions can't earn."""

import json
import tracemalloc
import zlib

import numpy as np
import pytest
from evaluation_cases import annotation_file, annotations, predictions_file, random_videos, video_ids

from eventcap.core.errors import EventcapError
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.metrics.specificity import OwnVideo
from eventcap.evaluation.paper_table import render
from eventcap.evaluation.references import References
from eventcap.launch.cli import run_command

IDS = video_ids(12)
TRUTH = random_videos(0, IDS)


class Words:
    """An embedder in which sentences are near if they share words."""

    def __init__(self, source=None):
        self.identity = source

    def embed(self, texts):
        vectors = np.full((len(texts), 32), 1e-3, np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            np.add.at(vector, [zlib.crc32(word.encode()) % 32 for word in text.split()], 1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def files(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("truth.json", annotation_file(TRUTH))
    write("perfect.json", predictions_file(TRUTH))
    for seed in (1, 2):
        write(f"{seed}.json", predictions_file(random_videos(seed, IDS)))


def printed(words, capsys):
    run_command(["evaluate", *words.split(), "--references", "truth.json"])
    return capsys.readouterr().out


def test_a_system_is_the_mean_of_its_runs_and_its_interval_has_their_spread(files, no_java, capsys):
    alone = [evaluate(name, references="truth.json") for name in ("1.json", "perfect.json")]
    report = json.loads(printed("--system ours 1.json perfect.json --system other 1.json --json", capsys))
    ours, other = report["systems"].values()
    assert ours["runs"] == [each.scores for each in alone] and other["scores"] == alone[0].scores
    assert report["f1"] == pytest.approx((alone[0].scores["f1"] + 100) / 2)
    assert report["by_tiou"]["0.5"]["recall"] == pytest.approx((alone[0].by_tiou["0.5"]["recall"] + 100) / 2)
    assert ours["intervals"]["f1"][0] < alone[0].scores["f1"] and ours["intervals"]["f1"][1] == 100
    assert other["differences"]["f1"]["difference"] == pytest.approx(report["f1"] - other["scores"]["f1"])


def test_the_table_has_a_row_for_each_system_and_rival(files, no_java, capsys):
    lines = printed("perfect.json --system a_b 1.json 2.json --format markdown", capsys).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:5])
    assert [row[:2] for row in rows] == [["perfect.json", "1"], [r"a\_b", "2"], ["Blind baseline", "1"]]
    first, *others = (row[header.index("F1")] for row in rows)
    assert first == "100.00 ± 0.00" and all(cell.endswith("†") for cell in others)
    assert printed("1.json 2.json", capsys).startswith("System ")


def test_leaving_out_videos_gains_nothing_in_the_table(files, write, meteor):
    write("one.json", predictions_file({IDS[0]: TRUTH[IDS[0]]}))
    report = evaluate({"all": "perfect.json", "one": "one.json"}, references="truth.json")
    header, _, _, one, *_ = report.table().splitlines()
    assert "SODA_c" not in header and one[header.index("soda_c_all") :].startswith("8.33 ")


def test_names_stay_text():
    table = [["System", "F1"], ["[a]_b|50% & \\x\n<i>", "1 ± 2†"]]
    assert r"| \[a\]\_b\|50% \& \\x \<i\> | 1 ± 2† |" in render(table, [], "markdown")
    latex = render(table, ["a\nnote"], "latex")
    name = r"{[}a]\_b\textbar{}50\% \& \textbackslash{}x \textless{}i\textgreater{}"
    assert latex.startswith("% a note\n") and name + r" & 1 $\pm$ 2$^\dagger$ \\" in latex


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give a predictions file"),
        ("--system 1.json", "has no runs"),
        ("--system a 1.json ./1.json", "same run twice"),
        ("1.json 2.json --adverse", "--adverse is for one predictions file"),
        ("1.json 2.json --compare perfect.json", "--compare is for one predictions file"),
        ("1.json --json --format latex", "Leave out either"),
        ("1.json --embedder folder", "Add --own-video"),
        ("perfect.json --localisation --own-video", "only localisation is scored"),
    ],
)
def test_refusals(files, no_java, capsys, words, message):
    with pytest.raises(EventcapError, match=message):
        printed(words, capsys)


def test_specific_captions_beat_generic_and_swapped_ones(write, no_java, monkeypatch):
    monkeypatch.setattr("eventcap.models.sentence_embedder.SentenceEmbedder", Words)
    truth = {name: [(0, 50, name), (50, 100, name)] for name in ("cats", "dogs", "birds")}
    systems = {
        "right": truth,
        "generic": {name: [(0, 50, "cats"), (50, 100, "cats")] for name in truth},
        "swapped": truth | {"cats": truth["dogs"], "dogs": [(0, 50, "cats"), (50, 100, "Cats!")]},
        "missing": {"cats": truth["cats"]},
    }
    files = {name: write(f"{name}.json", predictions_file(each)) for name, each in systems.items()}
    references = write("truth.json", annotation_file(truth))
    report = evaluate(files, references=references, train=references, own_video=True)
    right, generic, swapped, missing = (each.scores for each in report.systems.values())
    assert (right["own_video"], generic["own_video"], report.baseline["own_video"]) == (100, 50, 50)
    assert swapped["own_video"] < 60 and missing["own_video"] == pytest.approx(100 / 3)
    distinct = [each["distinct_captions"] for each in (right, generic, swapped)]
    assert distinct == pytest.approx([50, 100 / 6, 50])


def test_the_own_video_score_is_its_definition_in_linear_memory():
    truth, said = (random_videos(seed, video_ids(2000)) for seed in (0, 1))
    sentences = [[text for *_, text in events] for events in said.values()]
    nearness = OwnVideo(References([annotations(**truth)]), Words())
    tracemalloc.start()
    tally = nearness.tally(sentences)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # the cosines of all captions and videos would take 40 MB

    means = np.array([Words().embed([text for *_, text in truth[name]]).mean(0) for name in sorted(truth)])
    for place in (0, 50):
        cosines = Words().embed(sentences[place]) @ means.T / np.linalg.norm(means, axis=1)
        farther = np.delete(cosines < cosines[:, [place]], place, axis=1)
        assert tally.score(np.arange(2000) == place) == pytest.approx(100 * farther.mean(), abs=0.5)
