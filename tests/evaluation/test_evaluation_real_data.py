"""The official tools' numbers, and the blind baselines, on public data."""

import pytest

from eventcap.core.files import read_json
from eventcap.datasets.annotations.read import read_annotations
from eventcap.evaluation.baseline import fit_baseline
from eventcap.evaluation.evaluate import evaluate
from eventcap.evaluation.scorer import Scorer

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("case", "references"),
    [
        ("two_references", [f"scoring/two_references/references_{number}.json" for number in (1, 2)]),
        pytest.param("mdvc", ["activitynet/val_1.json"], marks=pytest.mark.slow),
    ],
)
def test_every_official_value(real_data, meteor, case, references):
    folder = real_data / "scoring" / case
    ours = evaluate(
        folder / "predictions.json", references=[real_data / name for name in references]
    ).to_json()
    expected = read_json(folder / "expected.json")
    for threshold, scores in expected.pop("by_tiou").items():
        assert ours["by_tiou"][threshold] == pytest.approx(scores, abs=0.001)
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=0.001)


def test_the_windows_fitted_on_activitynet(real_data):
    train, *files = (
        read_annotations(real_data / f"activitynet/{name}.json") for name in ("train", "val_1", "val_2")
    )
    blind = fit_baseline(list(train.values()))
    predictions = {video.id: blind.predict(video) for file in files for video in file.values()}
    scores = Scorer(files, captions=False).score(predictions)
    assert [len(group.windows) for group in blind.groups] == [3] * 7 + [4]
    assert (scores["recall"], scores["precision"]) == pytest.approx((59.44, 58.88), abs=0.005)


def test_the_best_window_for_localisation_on_activitynet(real_data):
    truth, train = real_data / "activitynet/val_1.json", real_data / "activitynet/train.json"
    report = evaluate(truth, references=truth, train=train, localisation=True)
    assert report.scores["r1_tiou_0.5"] == 100
    assert report.baseline["r1_tiou_0.5"] == pytest.approx(27.4, abs=0.05)


def test_the_blind_caption_on_msrvtt(real_data, java, write):
    file, guess = real_data / "msrvtt/videodatainfo.json", write("p.json", {"video999": "a man"})
    report = evaluate(guess, references=file, split="validate", train=file, train_split="train", meteor=False)
    assert report.baseline["cider"] == pytest.approx(11.96, abs=0.05)
