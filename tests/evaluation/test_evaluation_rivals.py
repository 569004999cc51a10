"""The blind baseline, and the rivals that read features: nearest neighbours and change points."""

import json

import numpy as np
import pytest
from helpers import entry, make_shards, msrvtt, write_json

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event, Video
from eventcap.datasets.shards.read import Shards
from eventcap.evaluation import inputs, retrieval
from eventcap.evaluation.baseline import fit_baseline
from eventcap.evaluation.candidates import score_candidates
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.metrics.ngrams import cider

CAPTIONS = ["a man opens the door", "two dogs run outside", "she cuts an onion slowly", "kids play with toys"]
pytestmark = pytest.mark.usefixtures("no_java")


def videos(prefix, count, shots=1):
    """Each event has its caption's look. It may be filmed in several shots, which differ a little."""
    random, annotations, features = np.random.default_rng(list(prefix.encode())), {}, {}
    for number in range(count):
        events, rows = [], []
        for kind in random.permutation(4)[:3]:
            start = len(rows)
            for shot in range(shots):
                rows += [np.eye(8)[kind] + 0.7 * np.eye(8)[4 + shot]] * int(random.integers(8, 20))
            events.append((2 * start, 2 * len(rows), CAPTIONS[kind]))
        annotations[f"{prefix}{number}"] = entry(2 * len(rows), events)
        features[f"{prefix}{number}"] = rows + 0.02 * random.normal(size=(len(rows), 8))
    return annotations, features


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    make_shards(folder / "train", *videos("train", 12), videos_per_shard=2)
    make_shards(folder / "val", *videos("val", 8))
    write_json(folder / "poor.json", {f"val{n}": [{"timestamp": [0, 9], "sentence": "a"}] for n in range(8)})
    return folder


def score(data, predictions="poor.json", references="val/shards", train=("train/shards",), **options):
    train = [data / each for each in train]
    return evaluate(data / predictions, references=data / references, train=train, **options)


def test_the_blind_baseline_gives_a_longer_video_more_events():
    def video(count):
        events = tuple(Event(10 * n, 10 * n + 10, ("a step",)) for n in range(count))
        return Video(str(count), 10 * count, events)

    found = fit_baseline([video(count) for count in range(2, 12)]).predict(video(40))
    assert np.allclose([(e.start, e.end) for e in found], [(e.start, e.end) for e in video(40).events])


def test_the_blind_baseline_has_windows_for_each_duration_and_pieces_beyond():
    def video(duration):
        windows = [(0, 0.2), (0.2, 1)] if duration < 200 else [(0, 0.7), (0.7, 0.85), (0.85, 1)]
        events = tuple(Event(start * duration, end * duration, ("a step",)) for start, end in windows)
        return Video(str(duration), duration, events)

    blind = fit_baseline([video(duration) for duration in range(100, 300)])
    for unseen in video(120.5), video(280.5):
        found, annotated = (
            [(e.start, e.end) for e in each] for each in (blind.predict(unseen), unseen.events)
        )
        assert np.allclose(found, annotated, atol=0.051 * unseen.duration)
    assert len(blind.predict(video(3000))) > 5


def test_a_candidate_earns_no_more_for_repeating_a_word_than_in_cider():
    texts = ["go go go on now", "go on now please", "dogs bark", "cats purr"]
    candidates = score_candidates([(text, Event(0, 1, (text,))) for text in texts], most=4, dense=False)
    # The candidates' document frequencies are smoothed, as if there were one more event.
    official = cider([(texts[0], (text,)) for text in (*texts, "")])[1] / 3
    assert 1000 * candidates.expected[candidates.captions.index(texts[0])] == pytest.approx(
        official, rel=1e-5
    )


def test_the_blind_caption_is_not_one_that_a_single_clip_repeats():
    captions = {"cartoon": ["a cartoon sponge sings under the sea"] * 20}
    captions |= {
        topic: [f"a man is talking about {topic}", f"some {topic}"] for topic in ("cars", "food", "art")
    }
    clips = [Video(name, 9, (Event(0, 9, tuple(texts)),), clip=True) for name, texts in captions.items()]
    assert fit_baseline(clips).caption.startswith("a man is talking")


@pytest.mark.parametrize("features_tell", [True, False])
def test_the_retrieval_trusts_features_as_far_as_they_tell(features_tell, monkeypatch):
    monkeypatch.setattr(retrieval, "_MOST_EVENTS", 400)
    random = np.random.default_rng(0)

    def endless_clips():
        for number in range(401):
            assert number < 400, "it reads past its limit"
            kind = int(random.integers(4)) * (random.random() < 0.4)
            looks = random.normal(size=(1, 8)) / 20 + features_tell * np.eye(8)[kind]
            yield Video(str(number), 9, (Event(0, 9, (CAPTIONS[kind],)),), clip=True), looks

    fit = retrieval.Retrieval.fit(endless_clips())
    asked = [retrieval.Query(np.float32([look, look]), (0, 0, 1)) for look in np.eye(8)[:4]]
    assert list(fit.captions_for(asked)) == (CAPTIONS if features_tell else CAPTIONS[:1] * 4)


def test_change_points_stand_beside_the_blind_baseline(data, capsys):
    report = score(data)
    rival = report.rivals["change_points"]
    assert rival.scores["f1"] == rival.scores["rouge_l"] == pytest.approx(100)
    assert rival.differences["f1"].difference == pytest.approx(report.scores["f1"] - 100)
    neighbours = report.rivals["nearest_neighbours"].scores
    assert neighbours["f1"] == report.baseline["f1"] and neighbours["cider"] > 2 * report.baseline["cider"]
    from_files = score(data, references="val/annotations.json", train=["train/annotations.json"])
    assert report.baseline == report.rivals["blind_baseline"].scores == from_files.baseline
    assert "Give --references as shards" in from_files.absent_rivals["change_points"]
    content = report.to_json()
    assert content["rivals"]["change_points"]["by_tiou"]["0.9"]["recall"] == 100
    assert content["rival_fits"]["change_points"]["source"] == "train" and not content["absent_rivals"]

    perfect = score(data, "val/annotations.json")
    capsys.readouterr()
    perfect.show()
    shown = capsys.readouterr().out
    [row] = [line.split() for line in shown.splitlines() if line.startswith("f1")]
    assert row[-3:] == ["yes", "100.00", "NO"] and "Change points, fitted on the training" in shown


def test_the_penalty_is_fitted_on_the_training_videos_alone(data, tmp_path):
    """Events of two shots need a penalty high enough to leave the cut between the shots alone."""
    references, train = (make_shards(tmp_path / name, *videos(name, 8, shots=2)) for name in ("val", "train"))
    unlike, alike = score(data, references=references), score(data, references=references, train=[train])
    penalties = [each.rival_fits["change_points"].fits[0]["penalty"] for each in (unlike, alike)]
    assert penalties[0] < penalties[1]
    assert unlike.rivals["change_points"].scores["f1"] < alike.rivals["change_points"].scores["f1"]


@pytest.mark.parametrize("train", ["none", "file", "references", "other features", "no captions"])
def test_unsuitable_training_data_gives_way_to_halves_of_the_references(data, tmp_path, capsys, train):
    annotations, features = videos("other", 3)
    paths = {"none": [], "file": ["train/annotations.json"], "references": ["val/shards"]}.get(train)
    if train == "other features":
        paths = [make_shards(tmp_path, annotations, features, feature_space="another")]
    elif train == "no captions":
        blank = {name: video | {"sentences": [""] * 3} for name, video in annotations.items()}
        paths = [make_shards(tmp_path, blank, features)]
    report = score(data, train=paths)
    fit = report.rival_fits["change_points"]
    assert fit.source == "held_out_references" and [each["videos"] for each in fit.fits] == [4, 4]
    report.show()
    assert "Change points, fitted on each half of the references" in capsys.readouterr().out


def test_given_events_get_their_neighbours_captions(data):
    report = score(data, "val/annotations.json", given_events=True)
    assert list(report.rivals) == ["blind_baseline", "nearest_neighbours"]
    assert report.rivals["nearest_neighbours"].scores == pytest.approx(report.scores)


def test_a_clip_gets_the_central_caption_and_not_the_nearest_one(tmp_path):
    captions = {"odd": ["zebra"]} | {f"dog{n}": [CAPTIONS[1]] for n in range(4)}
    captions |= {f"door{n}": [CAPTIONS[0]] for n in range(9)}
    looks = {"odd": [1, 0, 0], "dog": [1, 0.3, 0], "doo": [0, 0, 1]}
    features = {name: np.array([looks[name[:3]]] * 2, float) for name in captions}
    train = make_shards(tmp_path / "train", msrvtt(captions), features)
    references = make_shards(tmp_path / "val", msrvtt({"a": [CAPTIONS[1]]}), {"a": features["odd"]})
    report = evaluate(write_json(tmp_path / "p.json", {"a": "a dog"}), references=references, train=train)
    assert report.rivals["nearest_neighbours"].scores["rouge_l"] == 100 and report.baseline["rouge_l"] == 0


def test_a_large_training_set_is_sampled_from_few_shards(data, monkeypatch):
    read, features = set(), Shards.features

    def spy(shards, index):
        if len(shards) == 12 and index:  # opening the shards reads video 0
            read.add(shards.shard_of[index])
        return features(shards, index)

    monkeypatch.setattr(Shards, "features", spy)
    monkeypatch.setattr(inputs, "_MOST_TRAIN", 4)
    assert score(data).rival_fits["change_points"].fits[0]["videos"] == 4 and len(read) == 2


def test_damaged_features_cost_only_the_rival_that_reads_them(data, tmp_path):
    references = make_shards(tmp_path, *videos("val", 8))
    [shard] = references.glob("*.tar")
    content = bytearray(shard.read_bytes())
    content[700] ^= 1
    shard.write_bytes(content)
    report = score(data, references=references)
    assert "fails its checksum" in report.absent_rivals["change_points"]
    assert report.scores == score(data).scores and list(report.rivals) == ["blind_baseline"]


def test_a_run_folder_stands_for_its_predictions(data, tmp_path):
    write_json(tmp_path / "run.json", {})
    with pytest.raises(EventcapError, match=r"has no predictions\.json.*eventcap predict"):
        score(data, compare=tmp_path)
    write_json(tmp_path / "predictions.json", json.loads((data / "val/annotations.json").read_text()))
    report = score(data, tmp_path, compare=tmp_path)
    assert report.scores["f1"] == report.comparison.scores["f1"] == 100
