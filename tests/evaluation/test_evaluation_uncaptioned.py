"""References that have times, and captions for none or only some of their events."""

import pytest
from evaluation_cases import predictions_file, random_videos, video_ids
from helpers import random_features, write_hdf5

from eventcap import prepare
from eventcap.core.errors import EventcapError
from eventcap.evaluation.evaluate import evaluate

IDS = video_ids(12)
TRUTH, GUESSES = random_videos(0, IDS[:8]), random_videos(2, IDS)
OTHER = random_videos(1, IDS[4:])


@pytest.fixture
def table(write):
    def table(name, videos, caption=lambda text: {"caption": text}):
        rows = [
            {"video": video, "start": start, "end": end, "duration": 100} | caption(text)
            for video, events in videos.items()
            for start, end, text in events
        ]
        return write(name, rows)

    return table


@pytest.fixture
def guesses(write):
    return write("p.json", predictions_file(GUESSES))


@pytest.mark.parametrize("nothing", [{}, {"caption": " "}])
def test_times_alone_give_detection_scores_and_a_baseline(no_java, table, guesses, tmp_path, nothing):
    times = table("times.json", TRUTH, lambda _: nothing)
    features = write_hdf5(tmp_path / "features.h5", random_features(TRUTH))
    captioned = evaluate(guesses, references=table("full.json", TRUTH))
    for references in (times, prepare(times, features=features, out=tmp_path / "shards")):
        report = evaluate(guesses, references=references)
        assert report.task == "detection" and "only detection" in report.warnings[-1]
        assert "f1" in report.scores and report.scores.items() < captioned.scores.items()
        assert "f1" in report.baseline and report.baseline.items() < captioned.baseline.items()
    for mode in ("given_events", "localisation"):
        with pytest.raises(EventcapError, match="needs captions"):
            evaluate(guesses, references=times, **{mode: True})


def test_a_file_of_times_counts_for_detection_alone(meteor, table, guesses):
    full, times = table("full.json", TRUTH), table("times.json", OTHER, lambda _: {})
    mixed, alone = evaluate(guesses, references=[full, times]), evaluate(guesses, references=full)
    both = evaluate(guesses, references=[full, table("other.json", OTHER)], meteor=False)
    for name in ("meteor", "cider", "soda_c", "soda_c_all"):
        assert mixed.scores[name] == pytest.approx(alone.scores[name])
    assert mixed.scores["f1"] == both.scores["f1"] != alone.scores["f1"]
    assert any("1 reference file with no captions" in warning for warning in mixed.warnings)


def test_events_without_a_caption_among_others(meteor, table, write):
    events = [(0, 50, "A man runs."), (50, 100, "")]
    truth = table("some.json", {"a": events}, lambda text: {"caption": text} if text else {})
    guesses = write("p.json", predictions_file({"a": [events[0], (50, 100, "A dog.")]}))
    report = evaluate(guesses, references=truth)
    assert (report.scores["f1"], report.scores["rouge_l"]) == pytest.approx((100, 50))
    assert "No caption for 1 reference event." in report.warnings[0]
    assert evaluate(guesses, references=truth, localisation=True).scores["r1_tiou_0.5"] == 100


def test_a_baseline_fitted_on_times_alone_says_so(no_java, table, guesses):
    times = table("times.json", OTHER, lambda _: {})
    report = evaluate(guesses, references=table("full.json", TRUTH), train=times)
    assert report.baseline["recall"] > 0 and "no captions to fit on" in report.warnings[-1]
