"""The formats that the first release did not have: speech, language models, drafts, corrections and parts."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
from browser import chromium
from released import (
    CORRECTION,
    LATER_OUTPUTS,
    RELEASES,
    STOPPED_LANGUAGE_RUN,
    TRANSCRIBED,
    UNFINISHED,
    command,
    read_json,
    strays_from_curve,
)
from test_stored_by_release import assert_holds, copy_of, events_in, without_confidences

import eventcap
from eventcap.datasets.shards.read import Shards

pytestmark = pytest.mark.usefixtures("released_folder")


@pytest.fixture(scope="module", params=RELEASES[1:])
def release(request):
    return request.param


@pytest.mark.parametrize("name", ["with-speech.json", "language.json"])
def test_a_model_that_uses_speech_writes_what_it_wrote_before(name, tmp_path):
    command(f"{LATER_OUTPUTS[name]} --out {tmp_path / name}")
    assert_holds(events_in(tmp_path / name), events_in(f"outputs/{name}"))


def test_a_span_scorer_finds_the_events_that_it_found_before(tmp_path):
    command(f"{LATER_OUTPUTS['detected.json']} --out {tmp_path / 'found.json'}")
    found = events_in(tmp_path / "found.json")
    for name, events in events_in("outputs/detected.json").items():
        for event, stored in zip(found[name], events, strict=True):
            assert event["timestamp"] == pytest.approx(stored["timestamp"], abs=0.01)
            assert event["confidence"] == pytest.approx(stored["confidence"], abs=1e-3)


def test_a_stopped_language_model_resumes(release, tmp_path):
    run = copy_of("stopped/language", tmp_path)
    command(f"{STOPPED_LANGUAGE_RUN} --out {run}")
    assert strays_from_curve(run, release, "language, resumed") == {}


def test_the_transcript_that_extract_stored_reaches_the_shards(tmp_path):
    shards = eventcap.prepare(features="talk.h5", out=tmp_path / "shards")
    assert TRANSCRIBED.encode() in next(shards.glob("*.tar")).read_bytes()


@pytest.mark.parametrize("name", UNFINISHED)
def test_unfinished_parts_are_finished_by_the_missing_part_alone(name):
    out = Path("parts", name)
    command(f"{UNFINISHED[name]} --part 1/2 --out {out}")
    if name == "features.h5":
        with h5py.File(out) as file:
            assert {"val_0002", "val_0003"} <= set(file)
    elif name == "shards":
        assert Shards([out]).annotations() == Shards(["shards/val"]).annotations()
    elif name == "captions":
        assert_holds(*(without_confidences(each / "captions.json") for each in (out, Path("outputs", name))))
    else:
        assert_holds(events_in(out), events_in(f"outputs/{name}"))


def test_drafts_are_kept_when_a_video_is_added(tmp_path):
    another = shutil.copy("videos/val_0003.mp4", tmp_path / "another.mp4")
    out = copy_of("outputs/drafts", tmp_path)
    command(f"{LATER_OUTPUTS['drafts'].replace('videos', f'videos {another}')} --out {out}")
    found = events_in(out / "captions.json")
    assert found.pop("another")
    assert_holds(found, events_in("outputs/drafts/captions.json"))


def test_downloaded_corrections_reach_the_shards(tmp_path):
    shards = eventcap.prepare("annotations.json", features="features.h5", out=tmp_path / "shards")
    [videos] = Shards([shards]).annotations()
    assert videos["val_0002"].events[0].captions == (CORRECTION,)


def test_downloaded_corrections_reach_the_subtitles(tmp_path):
    out = copy_of("outputs/drafts", tmp_path)
    assert list(eventcap.caption(out=out, corrections="annotations.json")) == ["val_0002"]
    assert CORRECTION in (out / "val_0002.srt").read_text("utf-8") and not list(out.rglob("*.bak"))
    assert read_json(out / "captions.json")["external_data"]["used"]


def test_a_report_written_again_shows_the_corrections_that_the_browser_stored():
    report = Path("outputs/drafts/report.html")
    report.unlink()
    command(f"{LATER_OUTPUTS['drafts']} --out {report.parent}")
    with chromium() as browser:
        browser.open(report)
        browser.value(f"Object.assign(localStorage, {json.dumps(read_json('local-storage.json'))}) && 0")
        browser.reload()
        assert browser.value("document.querySelector('#events .event textarea').value") == CORRECTION
