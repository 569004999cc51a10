"""References whose scores would mean nothing are refused, and no URL's secret is shown."""

import pytest
from helpers import entry, make_shards, random_features, write_hdf5, write_json
from servers import serve

import eventcap
from eventcap import EventcapError, Prediction
from eventcap.datasets.annotations.predictions import write_predictions
from eventcap.inference.subtitles import to_srt, to_vtt
from eventcap.launch.cli import run_command


@pytest.fixture
def drafts(tmp_path):
    events = {name: [Prediction(0, 4, ""), Prediction(5, 10, "")] for name in "ab"}
    write_predictions(events, file := tmp_path / "drafts.json", durations=dict.fromkeys(events, 10))
    return file


def test_a_models_own_output_is_no_reference(drafts, tmp_path):
    features = write_hdf5(tmp_path / "features.h5", random_features("ab"))
    shards = eventcap.prepare(drafts, features=features, out=tmp_path / "shards")
    aligned = write_json(tmp_path / "aligned.json", dict.fromkeys("ab", entry() | {"confidences": [1, 1]}))
    for references in (drafts, shards, aligned):
        with pytest.raises(EventcapError, match=r"drafts of 2 videos.* --accept draft-references"):
            eventcap.evaluate(drafts, references=references)
        report = eventcap.evaluate(drafts, references=references, accept=["draft-references"])
        assert report.scores["f1"] == pytest.approx(100)


@pytest.mark.parametrize(("suffix", "write"), [("vtt", to_vtt), ("srt", to_srt)])
def test_its_own_subtitles_are_no_reference_until_they_are_corrected(tmp_path, no_java, suffix, write):
    events = [Prediction(0.12345, 4, "A <b> & c."), Prediction(5, 10, "A dog barks.")]
    write_predictions({"a": events}, file := tmp_path / "captions.json")
    (folder := tmp_path / "subtitles").mkdir()
    (subtitles := folder / f"a.{suffix}").write_text(write(events))
    for references in (folder, subtitles):
        with pytest.raises(EventcapError, match=r"drafts of 1 video.* --accept draft-references"):
            eventcap.evaluate(file, references=references)
    subtitles.write_text(write(events).replace("dog", "fox"))
    assert eventcap.evaluate(file, references=folder).scores["f1"] == pytest.approx(100)


def test_rivals_may_be_fitted_on_drafts(drafts, tmp_path):
    references = write_json(tmp_path / "val.json", {"a": entry()})
    assert eventcap.evaluate(drafts, references=references, train=drafts).baseline


def test_captions_that_the_protocol_would_blank_are_refused(tmp_path):
    references = write_json(tmp_path / "val.json", {"a": entry(10, [(0, 4, "一个男人在跑步 2 km")])})
    with pytest.raises(EventcapError, match="--accept non-ascii-references"):
        eventcap.evaluate(references, references=references)


@pytest.mark.parametrize(
    "flags",
    [
        "{drafts} --references {url}/shards?sig=hunter2 --train {url}/shards --json",
        "{drafts} --references {url}/missing",
        "{drafts} --references {url}/shards --split val",
        "{drafts} --references {url}/shards --compare {url}/other.json?sig=hunter2",
        "{drafts} --references {url}/shards --layout {url}/layout.yaml",
        "{url}/drafts.json --references {url}/shards",
    ],
)
def test_a_urls_secrets_appear_nowhere(drafts, tmp_path, capsys, flags):
    make_shards(tmp_path, dict.fromkeys("ab", entry()))
    with serve(tmp_path) as server:
        url = server.url.replace("://", "://me:hunter2@")
        try:
            run_command(["evaluate", *flags.format(drafts=drafts, url=url).split()])
        except EventcapError as error:
            shown = str(error)
            assert "127.0.0.1" in shown and "--json" not in flags
        else:
            shown = "".join(capsys.readouterr())
            assert '"f1"' in shown
    assert "hunter2" not in shown + capsys.readouterr().err
