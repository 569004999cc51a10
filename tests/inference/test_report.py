"""The report, in a real browser."""

import io
import json
import shutil
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from browser import ALT, CONTROL, DELETE, DOWN, ENTER, RIGHT, SHIFT, TAB, UP, chromium
from helpers import random_features, write_hdf5, write_json
from PIL import Image
from video_cases import write_video

import eventcap
from eventcap.core.types import Event, Prediction
from eventcap.datasets.identity import Identity
from eventcap.datasets.shards.read import Shards
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.html_report import Section, is_own_report, render_report
from eventcap.launch.cli import main

MARKUP = '"><img src=x onerror="document.title=1"></textarea></noscript></script><!--<script> &amp; {{ 7 }}'
NAME = "<b>a#1?%20 \"猫'"
EVENTS = [Prediction(0, 25, "a red screen", 0.875), Prediction(20, 60, MARKUP, 0.5)]
VIDEO = "document.querySelector('video')"
DRAFTS = [[0, 20, "a man runs"], [20, 40, "a dog sits"]]
FIRST, SECOND = "#events .event:nth-child(1)", "#events .event:nth-child(2)"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def report(folder, extension="mp4"):
    """Write the report of a video that is red for 20 seconds, and then green for 40."""
    frames = [np.full((32, 48, 3), colour, np.uint8) for colour in [(255, 0, 0)] * 20 + [(0, 255, 0)] * 40]
    video = write_video(folder / "videos" / f"{NAME}.{extension}", frames, rate=1)
    section = Section(NAME, 60, EVENTS, [[Event(40, 50, (MARKUP,))]])
    out = CaptionFolder(folder / "out", [NAME], [], overwrite=False)
    out.add(section, video, MARKUP, "key", Identity())
    out.publish({})
    return folder / "out/report.html"


def drafted(video_id="a", events=DRAFTS):
    return Section(video_id, 60, [Prediction(*event) for event in events], [])


def page(folder, *sections, project=""):
    """Write a report whose videos have no player."""
    folder.mkdir(exist_ok=True)
    (folder / "report.html").write_text(
        render_report("a model", sections or [drafted()], {}, project), "utf-8"
    )
    return folder / "report.html"


def texts(browser, selector):
    nodes = f"[...document.querySelectorAll('{selector}')]"
    return browser.value(f"{nodes}.map(node => node.matches('textarea') ? node.value : node.textContent)")


def events(browser):
    return browser.value(
        "[...document.querySelectorAll('#events .event')]"
        ".map(row => [+row.dataset.start, +row.dataset.end, row.querySelector('textarea').value])"
    )


def visible_text(browser):
    return browser.value("document.body.innerText")


def download(browser, file):
    browser.click("[data-action=files]")
    action = {"annotations.json": "downloadAll", "corrected.json": "downloadDone"}[file.name]
    return json.loads(browser.download(f"[data-action={action}]", file).read_text("utf-8"))


@pytest.mark.parametrize("extension", ["mp4", "avi"])
def test_a_click_on_an_event_plays_it(browser, tmp_path, extension):
    report(tmp_path / "first", extension)
    browser.open(shutil.move(tmp_path / "first", tmp_path / "moved") / "out/report.html")
    browser.wait_for(f"{VIDEO}.readyState > 0")
    browser.click(".track.predicted .bar:nth-child(2)")
    browser.wait_for(f"{VIDEO}.currentTime > 20.2")
    assert browser.value(f"{VIDEO}.played.start(0)") == pytest.approx(20, abs=0.1)
    assert MARKUP in texts(browser, ".predicted .now .sentence") and not texts(browser, ".reference .now")

    box = browser.value(f"{VIDEO}.getBoundingClientRect()")
    picture = Image.open(io.BytesIO(browser.screenshot())).convert("RGB")
    red, green, _ = picture.getpixel((box["x"] + box["width"] / 2, box["y"] + box["height"] / 5))
    assert green > red + 100

    browser.click(".axis")  # in its middle
    browser.wait_for(f"{VIDEO}.currentTime > 29.5 && {VIDEO}.played.length == 2")

    browser.fill(f"{SECOND} [name=end]", f"20.3{ENTER}r")  # an event that is played stops at its end
    browser.wait_for(f"{VIDEO}.paused && Math.abs({VIDEO}.currentTime - 20.3) < 0.001")


def test_text_stays_text_and_events_lie_at_their_times(browser, tmp_path):
    path = report(tmp_path)
    shutil.rmtree(tmp_path / "videos")
    browser.open(path)
    browser.wait_for("document.body.innerText.includes('The video cannot be played')")
    assert texts(browser, "h2") == [NAME] and texts(browser, ".sentence") == ["a red screen", MARKUP, MARKUP]
    assert texts(browser, ".confidence") == ["0.88", "0.50"]
    browser.press("/<img")
    browser.wait_for("document.querySelector('mark')?.textContent == '<img'")
    assert browser.value("document.title") == f"Captions by {MARKUP}" and not texts(browser, "img, b")

    line, first, second, reference = browser.value(
        "[...document.querySelectorAll('.timeline, .bar')].map(node => node.getBoundingClientRect())"
    )
    sides = [box[side] for box in (first, second, reference) for side in ("left", "right")]
    seconds = [60 * (side - line["left"]) / line["width"] for side in sides]
    assert seconds == pytest.approx([0, 25, 20, 60, 40, 50], abs=0.1) and first["bottom"] <= second["top"]


def test_a_correction_survives_a_reload_and_reaches_the_shards(browser, tmp_path):
    ids = ["__proto__", "</script>", "constructor"]
    browser.open(page(tmp_path, *map(drafted, ids)))
    browser.fill(f"{SECOND} textarea", 'a "café" </script>')
    browser.fill(f"{SECOND} [name=end]", f"0:45,5{ENTER}nc")
    browser.reload()
    assert texts(browser, "h2, #status") == ["</script>", "Checked"]

    everything = download(browser, tmp_path / "annotations.json")
    assert [everything[name].get("model_labelled") for name in ids] == [None, None, True]
    assert download(browser, tmp_path / "corrected.json") == {name: everything[name] for name in ids[:2]}

    features = write_hdf5(tmp_path / "features.h5", random_features(ids))
    shards = eventcap.prepare(tmp_path / "annotations.json", features=features, out=tmp_path / "shards")
    [stored] = Shards([shards]).annotations()
    assert stored["__proto__"].events == (
        Event(0, 20, ("a man runs",)),
        Event(20, 45.5, ('a "café" </script>',)),
    )
    assert stored["</script>"].events[1] == Event(20, 40, ("a dog sits",))


def test_every_edit_works_by_keyboard_and_can_be_undone(browser, tmp_path):
    browser.open(page(tmp_path))
    states = [DRAFTS]
    for keys, expected in [
        (f"{ENTER} off{ENTER}", [[0, 20, "a man runs off"], [20, 40, "a dog sits"]]),
        (f"{RIGHT * 2}i", [[2, 20, "a man runs off"], [20, 40, "a dog sits"]]),
        (
            f"{RIGHT * 3}s{ENTER}",
            [[2, 5, "a man runs off"], [5, 20, "a man runs off"], [20, 40, "a dog sits"]],
        ),
        (DELETE, [[2, 5, "a man runs off"], [20, 40, "a dog sits"]]),
        (f"{TAB * 3}{UP * 2}{ENTER}", [[2, 5, "a man runs off"], [20, 40.2, "a dog sits"]]),
        (f"a{ENTER}", [[2, 5, "a man runs off"], [20, 40.2, "a dog sits"], [40.2, 45.2, ""]]),
        (f"{UP * 2}{DOWN}{RIGHT}o", [[2, 5, "a man runs off"], [20, 21, "a dog sits"], [40.2, 45.2, ""]]),
    ]:
        browser.press(keys)
        assert events(browser) == expected
        states.append(expected)
    for expected in reversed(states[:-1]):
        browser.press("z", holding=CONTROL)
        assert events(browser) == expected
    assert texts(browser, "#status") == ["Draft"]
    browser.press("zz", holding=CONTROL + SHIFT)
    assert events(browser) == states[2]


def test_an_impossible_time_is_refused_and_a_later_start_reorders_the_events(browser, tmp_path):
    browser.open(page(tmp_path))
    for side, typed, message in [
        ("start", "soon", "is not a time"),
        ("start", "20", "must start before"),
        ("end", "1:01", "The video ends at 1:00.00"),
    ]:
        browser.fill(f"{FIRST} [name={side}]", typed + ENTER)
        assert message in visible_text(browser) and events(browser) == DRAFTS
    browser.fill(f"{FIRST} [name=end]", "50" + ENTER)
    browser.fill(f"{FIRST} [name=start]", f"41{TAB}55{ENTER}")
    assert events(browser) == [DRAFTS[1], [41, 55, "a man runs"]]


@pytest.mark.parametrize("pointer", ["mouse", "touch"])
def test_dragging_a_shared_boundary_moves_both_events(browser, tmp_path, pointer):
    browser.open(page(tmp_path))
    second = browser.value("document.querySelector('.timeline').clientWidth") / 60
    browser.drag(".handle.end", 10 * second, pointer)
    browser.wait_for("document.querySelector('.bar').dataset.end > 29")
    first, other = events(browser)
    assert first[1] == other[0] == pytest.approx(30, abs=0.1) and (first[0], other[1]) == (0, 40)
    browser.drag(".handle.end", 20 * second, pointer)  # it stops short of the other event's end
    browser.wait_for("document.querySelector('.bar').dataset.end == 39.95")
    browser.press("zz", holding=CONTROL)
    assert events(browser) == DRAFTS
    if pointer == "mouse":
        browser.drag(".handle.end", -10 * second, holding=ALT)
        assert events(browser) == [[0, pytest.approx(10, abs=0.1), "a man runs"], DRAFTS[1]]


def test_corrections_outlast_later_batches_and_stay_in_their_folder(browser, tmp_path):
    mine, redrafted = [DRAFTS[1]], [[5, 9, "a cat"]]
    browser.open(page(tmp_path / "one"))
    browser.press(DELETE)
    browser.open(page(tmp_path / "two"))
    assert events(browser) == DRAFTS

    browser.open(page(tmp_path / "one", drafted(), drafted("b")))
    assert events(browser) == mine and "new captions" not in visible_text(browser)

    page(tmp_path / "one", drafted(events=redrafted))
    browser.reload()
    assert events(browser) == mine and texts(browser, ".redrafted .sentence") == ["a cat"]
    browser.click("#choice [data-action=revert]")
    browser.answer(yes=True)
    assert events(browser) == redrafted
    browser.press("z", holding=CONTROL)
    browser.click("[data-action=keep]")
    assert events(browser) == mine and texts(browser, "#status") == ["Edited"]

    page(tmp_path / "one", replace(drafted(), duration=90))  # another video under the same id
    browser.reload()
    assert events(browser) == DRAFTS
    rescued = browser.download("[data-action=downloadOrphans]", tmp_path / "earlier-corrections.json")

    browser.open(tmp_path / "two/report.html")
    browser.upload("#file", write_json(tmp_path / "wrong.json", {"a": {"duration": 60}}))
    browser.wait_for("document.body.innerText.includes('Nothing was loaded from wrong.json')")
    browser.upload("#file", rescued)
    browser.wait_for("document.body.innerText.includes('Loaded the corrections of 1 video.')")
    assert events(browser) == mine


def test_the_page_says_when_the_browser_cannot_store_a_correction(browser, tmp_path):
    browser.open(page(tmp_path))
    assert "cannot store" not in visible_text(browser)
    browser.value(
        "[22, 20, 18, 16, 14, 12, 10, 8, 6].forEach(power => { try {"
        "for (let i = 0; ; i++) localStorage.setItem(`${power} ${i}`, 'x'.repeat(2 ** power)) } catch {} })"
    )
    try:
        browser.press(DELETE)
        assert "cannot store" in visible_text(browser)
        assert download(browser, tmp_path / "corrected.json")["a"]["sentences"] == ["a dog sits"]
    finally:
        browser.value("localStorage.clear()")
    browser.press("z", holding=CONTROL)
    assert "cannot store" not in visible_text(browser)


def test_a_thousand_videos_are_searched_and_fit_a_phone(browser, tmp_path):
    sections = [drafted(f"video {number}") for number in range(1000)]
    sections[700] = drafted("x" * 200, [DRAFTS[0], [30, 40, "A Zebra (young) grazes"]])
    browser.open(page(tmp_path, *sections))
    browser.press(f"/(you zebra{ENTER}")
    assert texts(browser, "#found, h2, .selected textarea") == [
        "1 of 1,000 videos",
        "x" * 200,
        "A Zebra (young) grazes",
    ]
    browser.press(f"{ENTER} okapi{ENTER}/okapi")  # the search sees corrections
    browser.wait_for("document.querySelector('mark')?.textContent == 'okapi'")

    browser.devtools(
        "Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=True
    )
    width = browser.value("document.documentElement.scrollWidth")
    browser.devtools("Emulation.clearDeviceMetricsOverride")
    assert width == 360


@pytest.fixture(params=["mouse", "touch"], ids=["desktop", "phone"])
def pointer(request, browser):
    if request.param == "touch":
        size = {"width": 360, "height": 700, "deviceScaleFactor": 1}
        browser.devtools("Emulation.setDeviceMetricsOverride", **size, mobile=True)
    yield request.param
    browser.devtools("Emulation.clearDeviceMetricsOverride")


def play_on(browser, seconds):
    browser.value(f"{VIDEO}.play() && 0")
    browser.wait_for(f"{VIDEO}.currentTime > {seconds}")
    browser.value(f"{VIDEO}.pause()")


def playable(folder, duration, drafts):
    frames = [np.zeros((16, 16, 3), np.uint8)] * 60
    write_video(folder / "a.mp4", frames, rate=Fraction(60, duration))
    section = Section("a", duration, [Prediction(*event) for event in drafts], [])
    (folder / "report.html").write_text(render_report("a model", [section], {"a": "a.mp4"}), "utf-8")
    return folder / "report.html"


def test_buttons_and_keys_act_on_the_event_that_the_video_has_reached(browser, tmp_path, pointer):
    browser.open(playable(tmp_path, 60, [[0, 0.1, "first"], [0.1, 30, "second"], [30, 60, "third"]]))
    browser.tap(f"{FIRST} .confidence", pointer=pointer)
    play_on(browser, 0.2)
    assert texts(browser, ".event.now textarea") == texts(browser, ".event.selected textarea") == ["second"]
    browser.press(f"{ENTER}!{ENTER}")
    browser.tap("[data-action=endHere]", pointer=pointer)
    first, second, third = events(browser)
    assert first == [0, 0.1, "first"] and 0.2 < second[1] < 29 and second[2] == "second!"
    browser.press(DELETE)
    assert events(browser) == [first, third]


def test_a_slow_click_acts_on_the_event_that_is_being_typed_in(browser, tmp_path):
    browser.open(playable(tmp_path, 60, [[0, 0.1, "first"], [1, 30, "second"]]))
    browser.tap(f"{FIRST} textarea")
    browser.value(f"{VIDEO}.play() && 0")
    browser.wait_for(f"{VIDEO}.currentTime > 1.2")
    browser.tap("[data-action=endHere]", milliseconds=120)
    first, second = events(browser)
    assert first[1] > 1.2 and second[1] == 30


def test_a_download_lists_the_drafts_that_nobody_has_changed(browser, tmp_path):
    def unread():
        return download(browser, tmp_path / "corrected.json")[NAME].get("drafts")

    out = report(tmp_path).parent
    browser.open(out / "report.html")
    browser.fill(f"{SECOND} textarea", "mine")
    assert unread() == [first := events(browser)[0][2]]
    eventcap.caption(out=out, corrections=tmp_path / "corrected.json")
    browser.reload()
    assert unread() == [first]
    browser.click("[data-action=check]")
    assert unread() is None


def test_a_double_click_deletes_one_event(browser, tmp_path, pointer):
    browser.open(page(tmp_path, drafted(events=[*DRAFTS, [40, 60, "the end"]])))
    browser.tap(f"{FIRST} [data-action=remove]", times=2, pointer=pointer)
    assert events(browser) == [DRAFTS[1], [40, 60, "the end"]]


def test_edited_and_checked_differ_also_after_a_download(browser, tmp_path, pointer):
    def listed(label):
        browser.value(
            f"[...filter.options].find(option => option.text == '{label}').selected = true,"
            "filter.dispatchEvent(new Event('input'))"
        )
        return browser.value("[...document.querySelectorAll('.video')].map(node => node.video.id).join('')")

    sections = [drafted(name) for name in "abcd"]
    browser.open(page(tmp_path / "one", *sections))
    browser.press(f"{ENTER}x{ENTER}ncn{ENTER}y{ENTER}c")
    assert texts(browser, "#progress span") == ["2 of 4 videos checked, 1 edited"]
    content = download(browser, tmp_path / "annotations.json")
    released = {name: {key: each[key] for key in each if key != "checked"} for name, each in content.items()}
    for name, file, expected in [("two", content, ["ad", "a", "bc"]), ("old", released, ["acd", "ac", "b"])]:
        browser.open(page(tmp_path / name, *sections))
        browser.upload("#file", write_json(tmp_path / f"{name}.json", file))
        browser.wait_for("document.body.innerText.includes('Loaded the corrections of 3 videos')")
        assert [listed(label) for label in ("Unchecked", "Edited", "Checked")] == expected


def test_the_list_follows_a_long_video_and_its_narrow_events_play(browser, tmp_path, pointer):
    drafts = [[start, start + 60, f"minute {start // 60}"] for start in range(0, 7200, 60)]
    browser.open(playable(tmp_path, 7200, drafts))
    in_sight = (
        "(row => [window.events, columns].map(box => box.getBoundingClientRect())"
        ".every(box => box.top <= row.top && row.bottom <= box.bottom))"
        "(document.querySelector('.event.selected').getBoundingClientRect()) && columns.offsetHeight < 900"
    )
    browser.tap(".bar:nth-child(81)", pointer=pointer)
    browser.wait_for(f"!{VIDEO}.paused && {VIDEO}.currentTime > 4700")
    [sentence] = texts(browser, ".event.selected textarea")  # a finger may hit a neighbour
    assert sentence == f"minute {browser.value(f'{VIDEO}.currentTime') // 60:.0f}"
    browser.wait_for(in_sight)
    browser.value(f"{VIDEO}.pause()")
    browser.tap(".bar.selected .handle.start", pointer=pointer)
    browser.wait_for(f"!{VIDEO}.paused")
    browser.value(f"{VIDEO}.currentTime = 1230")
    browser.wait_for("document.querySelector('.event.selected textarea').value == 'minute 20'")
    browser.wait_for(in_sight)
    assert events(browser) == drafts
    assert browser.value(f"{VIDEO}.getBoundingClientRect().top") >= 0


def test_every_match_can_be_reached_with_or_without_accents(browser, tmp_path, pointer):
    words = ["Café", "cafe", "CAFE\u0301", "tea", "café", "cafè in Łódź"]
    browser.open(page(tmp_path, drafted(events=[[i, i + 1, word] for i, word in enumerate(words)])))
    for query, marks in [("lodz", ["Łódź"]), ("café", ["Café", "cafe", "CAFÉ"])]:
        browser.fill("#search", query)
        browser.wait_for(f"document.querySelector('mark')?.textContent == '{marks[0]}'")
        assert texts(browser, "mark") == marks
    browser.tap(".more", pointer=pointer)
    assert len(texts(browser, ".hit")) == 5
    browser.click(".hit:last-child")
    assert texts(browser, ".selected textarea") == words[-1:]


def test_a_key_press_redraws_only_its_own_event(browser, tmp_path, pointer):
    drafts = [Prediction(i / 2, i / 2 + 0.5, "a man runs") for i in range(100)]
    browser.open(page(tmp_path, Section("a", 60, drafts, [[Event(i, i + 1, ("a dog",)) for i in range(50)]])))
    browser.press(ENTER)
    browser.value(
        "new MutationObserver(found => window.changes = [...window.changes ?? [], ...found]).observe("
        "document.querySelector('main'), {subtree: true, childList: true, attributes: true})"
    )
    browser.press("x")
    assert events(browser)[0][2] == "a man runsx" and browser.value("changes.length") < 40


def test_projects_at_one_address_keep_their_own_corrections(browser, tmp_path, pointer):
    def show(project, drafts=DRAFTS):
        browser.open(page(tmp_path, drafted(events=drafts), project=project))
        browser.reload()
        return events(browser)

    show("first")
    browser.press(DELETE)
    assert show("second") == DRAFTS and "Your corrections" not in visible_text(browser)
    assert show("first") == DRAFTS[1:]

    browser.value(  # as a release stored it
        "Object.keys(localStorage).filter(key => key.includes(location.pathname)).forEach(key => {"
        "localStorage[key.replace(' 2 ', ' 1 ').replace(' first ', ' ')] = localStorage[key];"
        "delete localStorage[key] })"
    )
    assert show("redrafted", DRAFTS[:1]) == DRAFTS[1:]
    browser.click("#choice [data-action=revert]")
    browser.answer(yes=True)
    assert show("redrafted", DRAFTS[:1]) == DRAFTS[:1]
    assert show("first") == DRAFTS[1:] and show("second") == DRAFTS and show("first") == DRAFTS[1:]


def test_revert_and_discard_ask_first(browser, tmp_path, pointer):
    browser.open(page(tmp_path))
    browser.press(DELETE)
    for yes, expected in [(False, DRAFTS[1:]), (True, DRAFTS)]:
        browser.click("[data-action=revert]")
        assert browser.answer(yes) == "Discard your edits to a?" and events(browser) == expected
    browser.press("z", holding=CONTROL)
    page(tmp_path, drafted("b"))
    browser.reload()
    for yes in (False, True):
        browser.click("[data-action=discardOrphans]")
        browser.answer(yes)
        assert ("set aside" in visible_text(browser)) != yes


def test_a_correction_reaches_the_subtitles_and_the_chapters(browser, tmp_path, pointer):
    out = report(tmp_path).parent
    browser.open(out / "report.html")
    browser.fill(f"{SECOND} textarea", "a green café ")
    download(browser, file := tmp_path / "corrected.json")
    main(["caption", "--out", str(out), "--corrections", str(file)])
    assert "00:00:20,000 --> 00:01:00,000\na green café\n" in (out / f"{NAME}.srt").read_text("utf-8")
    assert (out / f"chapters/{NAME}.txt").read_text("utf-8") == "0:00 A red screen\n0:20 A green café\n"

    browser.reload()
    captions = out / "captions.json"
    captions.write_text(captions.read_text("utf-8").replace("green", "lime"), "utf-8")
    eventcap.caption(out=out)
    browser.reload()
    assert texts(browser, f"#status, {SECOND} textarea") == ["Edited", "a lime café"]


def test_only_our_pages_are_ours_whichever_version_wrote_them(tmp_path):
    assert is_own_report(page(tmp_path))
    for title, expected in [("Captions by run", True), ("My holiday", False)]:
        (tmp_path / "old.html").write_text(f'\n<!doctype html>\n<html lang="en">\n<title>{title}</title>')
        assert is_own_report(tmp_path / "old.html") == expected
