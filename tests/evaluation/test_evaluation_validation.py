"""What validation scores, and what it finds out before the first step."""

import pytest
from helpers import entry, make_shards, random_features, records, tiny, write_hdf5, write_json

import eventcap
from eventcap.core.errors import EventcapError
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.settings import FinetuneSettings
from eventcap.finetune.validation import make_validator
from eventcap.weakly.settings import WeaklySettings
from eventcap.weakly.validation import make_weak_validator

IDS = ["a", "b", "c"]
ONLY_TOKENIZES = (
    "if '-jar' in sys.argv: sys.exit('Could not reserve enough space')\nprint(sys.stdin.read(), end='')"
)


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("captioned"), dict.fromkeys(IDS, entry()))


@pytest.fixture(scope="module")
def times(tmp_path_factory):
    folder = tmp_path_factory.mktemp("times")
    rows = [{"video": name, "start": 0, "end": 4, "duration": 10} for name in IDS]
    features = write_hdf5(folder / "features.h5", random_features(IDS))
    return eventcap.prepare(write_json(folder / "times.json", rows), features=features, out=folder / "shards")


def last_validation(train, val, out, **settings):
    eventcap.run_finetuning(tiny(train, 1, val=val, **settings), out)
    return {name.removeprefix("val_") for name in records(out)[-1] if name.startswith("val_")}


def test_given_spans_log_no_detection_score_unless_it_picks_the_model(captioned, tmp_path, capsys):
    names = last_validation(captioned, captioned, tmp_path / "new", finetune__task="captioning")
    assert {"cider", "corpus_cider"} <= names and not {"f1", "recall", "self_tiou"} & names
    by_f1 = last_validation(
        captioned,
        captioned,
        tmp_path / "old",
        finetune__task="captioning",
        finetune__best_by="f1",
        accept=["val-overlap", "constant-score"],
    )
    assert by_f1 == names | {"f1"} and "the same at every step" in capsys.readouterr().err


def test_times_alone_validate_detection(captioned, times, tmp_path, capsys):
    names = last_validation(captioned, times, tmp_path / "run", accept=["val-overlap"])
    assert "f1" in names and "cider" not in names and "only detection" in capsys.readouterr().err
    with pytest.raises(EventcapError, match="has no captions"):
        make_validator(Shards([times]), "captioning", FinetuneSettings())
    with pytest.raises(EventcapError, match="Pass --best-by f1"):
        make_weak_validator(Shards([times]), WeaklySettings())
    assert make_weak_validator(Shards([times]), WeaklySettings(best_by="f1"))


@pytest.mark.parametrize(
    ("code", "message"), [("sys.exit('no runtime')", "no runtime"), (ONLY_TOKENIZES, "enough space")]
)
def test_a_broken_java_is_found_before_training(captioned, fake_java, tmp_path, code, message):
    fake_java(code)
    with pytest.raises(EventcapError, match=message):
        eventcap.run_recipe(tiny(captioned, val=captioned, finetune__meteor=True), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(EventcapError, match=message):
        make_weak_validator(Shards([captioned]), WeaklySettings())
    assert make_validator(Shards([captioned]), "detection", FinetuneSettings()).best_by == "f1"


def test_java_is_tried_once_and_only_for_what_is_needed(captioned, fake_java, tmp_path):
    fake_java(f"open({str(tmp_path / 'starts')!r}, 'a').write('x')\n{ONLY_TOKENIZES}")
    for job in ("both", "captioning"):
        make_validator(Shards([captioned]), job, FinetuneSettings(meteor=False))
    assert (tmp_path / "starts").read_text() == "x"
