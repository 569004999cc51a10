"""The report, in a real browser."""

import io
import shutil

import numpy as np
import pytest
from browser import chromium
from PIL import Image
from video_cases import write_video

from eventcap.core.types import Event, Prediction
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.html_report import Section

MARKUP = '"><img src=x onerror="document.title=1"></button><script>document.title=1</script> &amp; {{ 7 }}'
NAME = "<b>a#1?%20 \"猫'"
EVENTS = [Prediction(0, 25, "a red screen", 0.875), Prediction(20, 60, MARKUP, 0.5)]
VIDEO = "document.querySelector('video')"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def report(folder, extension="mp4"):
    """Of a video that is red for 20 seconds, and then green for 40."""
    frames = [np.full((32, 48, 3), colour, np.uint8) for colour in [(255, 0, 0)] * 20 + [(0, 255, 0)] * 40]
    video = write_video(folder / "videos" / f"{NAME}.{extension}", frames, rate=1)
    section = Section(NAME, 60, EVENTS, [[Event(40, 50, (MARKUP,))]])
    CaptionFolder(folder / "out", [NAME], [], overwrite=False).add([section], {NAME: video}, MARKUP, {})
    return folder / "out/report.html"


def texts(browser, selector):
    return browser.value(f"[...document.querySelectorAll('{selector}')].map(node => node.textContent.trim())")


@pytest.mark.parametrize("extension", ["mp4", "avi"])
def test_a_click_on_an_event_plays_it(browser, tmp_path, extension):
    report(tmp_path / "first", extension)
    browser.open(shutil.move(tmp_path / "first", tmp_path / "moved") / "out/report.html")
    browser.wait_for(f"{VIDEO}.readyState > 0")
    browser.click(".track.predicted button:nth-child(2)")
    browser.wait_for(f"{VIDEO}.currentTime > 20.2")
    assert browser.value(f"{VIDEO}.played.start(0)") == pytest.approx(20, abs=0.1)
    assert MARKUP in texts(browser, ".predicted .now .sentence") and not texts(browser, ".reference .now")

    box = browser.value(f"{VIDEO}.getBoundingClientRect()")
    picture = Image.open(io.BytesIO(browser.screenshot())).convert("RGB")
    red, green, _ = picture.getpixel((box["x"] + box["width"] / 2, box["y"] + box["height"] / 5))
    assert green > red + 100

    browser.click(".axis")  # in its middle
    browser.wait_for(f"{VIDEO}.currentTime > 29.5 && {VIDEO}.played.length == 2")


def test_captions_and_names_stay_text(browser, tmp_path):
    browser.open(report(tmp_path))
    assert texts(browser, "h2") == [NAME] and texts(browser, ".sentence") == ["a red screen", MARKUP, MARKUP]
    assert browser.value("document.title") == f"Captions by {MARKUP}"
    assert browser.value("document.querySelectorAll('img, b, script').length") == 1
    assert texts(browser, ".facts span") == ["confidence 0.88", "confidence 0.50"]


def test_events_lie_at_their_times_and_hide_no_other(browser, tmp_path):
    browser.open(report(tmp_path))
    line, first, second, reference = browser.value(
        "[...document.querySelectorAll('.timeline, .track button')].map(node => node.getBoundingClientRect())"
    )
    sides = [box[side] for box in (first, second, reference) for side in ("left", "right")]
    seconds = [60 * (side - line["left"]) / line["width"] for side in sides]
    assert seconds == pytest.approx([0, 25, 20, 60, 40, 50], abs=0.1) and first["bottom"] <= second["top"]


def test_a_missing_video_is_said_to_be(browser, tmp_path):
    page = report(tmp_path)
    shutil.rmtree(tmp_path / "videos")
    browser.open(page)
    browser.wait_for("document.body.innerText.includes('The video cannot be played')")
