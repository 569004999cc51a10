"""Corrections that come back to a caption folder. The report's side is in test_report.py."""

import json
from functools import partial

import pytest
from helpers import random_features, write_hdf5, write_json
from test_drafts import asked, describer, videos  # noqa: F401 - fixtures

import eventcap
from eventcap import EventcapError
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.datasets.annotations.read import read_whole
from eventcap.datasets.identity import Identity
from eventcap.datasets.shards.read import Shards
from eventcap.inference.caption_folder import CaptionFolder
from eventcap.inference.html_report import Section

DRAFTS = ("a man runs", "a dog sits")
MINE = ("a woman runs", "a dog sits")


def draft(out, ids="abc", sentences=DRAFTS, duration=60, **options):
    """Do to the folder what a run of `caption` does."""
    folder = CaptionFolder(out, ids, [], **{"overwrite": False} | options)
    folder.take_corrections()
    events = [Prediction(0, 61 / 3, sentences[0], 0.5), Prediction(61 / 3, duration, sentences[1], 0.5)]
    for name in ids:
        source = Identity(fingerprint=f"{name} {sentences} {duration}")
        folder.add(Section(name, duration, events, []), None, "a model", str(sentences), source)
    folder.publish({"used": False})
    return out


@pytest.fixture
def out(tmp_path):
    return draft(tmp_path / "out")


def entry(sentences=MINE, **fields):
    return {"duration": 60, "timestamps": [[0, 20.333], [20.333, 60]], "sentences": sentences} | fields


def correct(out, **entries):
    return eventcap.caption(out=out, corrections=write_json(out.parent / "corrected.json", entries))


def edit(out, change, section="results"):
    content = json.loads((out / "captions.json").read_text())
    change(content[section])
    (out / "captions.json").write_text(json.dumps(content, indent=4), "utf-8-sig")


def peoples(out):
    """The sentences of the videos that count as people's work. The subtitles must have them too."""
    mine = [video for video in read_whole(out / "captions.json") if not video.model_labelled]
    found = {video.id: tuple(event.captions[0] for event in video.events) for video in mine}
    for name, sentences in found.items():
        assert tuple((out / f"{name}.srt").read_text().splitlines()[2::4]) == sentences
    return found


def test_corrected_and_checked_videos_are_peoples_work_and_drafts_are_not(out, tmp_path, capsys):
    correct(out, a=entry(checked=False), b=entry(DRAFTS), c=entry(model_labelled=True), d=entry())
    assert peoples(out) == {"a": MINE, "b": DRAFTS}
    messages = " ".join(capsys.readouterr().err.split())
    assert "other captions for c, but marks them" in messages and "also has d" in messages

    features = write_hdf5(tmp_path / "features.h5", random_features("abc"))
    assert (
        Shards([eventcap.prepare(out / "captions.json", features=features, out=tmp_path / "s")]).drafts == 1
    )
    score = {"predictions": draft(tmp_path / "other") / "captions.json", "references": out / "captions.json"}
    with pytest.raises(EventcapError, match="drafts of 1 video,"):
        eventcap.evaluate(**score, meteor=False)


@pytest.mark.parametrize("overwrite", [False, True])
def test_no_later_run_replaces_a_correction(out, overwrite):
    correct(out, a=entry())
    edit(out, lambda results: results["b"].pop())
    draft(out, sentences=("new", "drafts"), overwrite=overwrite)
    assert read_predictions(out / "captions.json")["c"][0].sentence == "new"
    (out / "captions.json").unlink()
    draft(out, "c", overwrite=overwrite)
    correct(out, a=entry(DRAFTS, model_labelled=True))
    assert peoples(out) == {"a": MINE, "b": DRAFTS[:1]}


def test_an_edit_counts_for_its_own_video_and_outranks_a_file_that_was_taken_before(out):
    correct(out, a=entry())

    def change(results):
        results["a"][1:] = [{"sentence": "a cat", "timestamp": [30, 40]}]
        results["b"].clear()

    edit(out, change)
    correct(out, a=entry())
    assert peoples(out) == {"a": ("a woman runs", "a cat"), "b": ()}
    correct(out, a=entry(["later", " "]))
    assert peoples(out)["a"] == ("later",) and "a cat" in (out / "captions.json.bak1").read_text()


def test_the_describer_is_not_asked_about_a_corrected_video(describer, asked, videos, tmp_path):  # noqa: F811
    caption = partial(eventcap.caption, videos, out=tmp_path / "out", describer=describer)
    caption()
    mine = write_json(tmp_path / "mine.json", {"a": {"timestamps": [[0, 1]], "sentences": ["mine"]}})
    assert caption(corrections=mine)["a"] == [Prediction(0, 1, "mine")] and len(asked) == 3
    assert caption(clip=True, overwrite=True)["a"] == [Prediction(0, 1, "mine")] and len(asked) == 3 + 2


def test_corrections_wait_for_videos_that_the_same_run_drafts(tmp_path):
    out = draft(tmp_path / "out", corrections=write_json(tmp_path / "mine.json", {"b": entry()}))
    assert peoples(out) == {"b": MINE}


def test_subtitles_are_a_correction_only_once_they_are_edited(out):
    eventcap.caption(out=out, corrections=(file := out / "a.srt"))
    assert peoples(out) == {}
    file.write_text(file.read_text().replace("a man", "a woman"))
    eventcap.caption(out=out, corrections=file)
    assert peoples(out) == {"a": MINE} and "A woman runs" in (out / "chapters/a.txt").read_text()


def test_imported_subtitles_get_later_corrections(out):
    (file := out / "a.srt").write_bytes(
        mine := file.read_bytes().replace(b"man", b"boy").replace(b"\n", b"\r\n")
    )
    eventcap.caption(out=out, corrections=file)
    correct(out, a=entry())
    assert peoples(out) == {"a": MINE} and (out / "a.srt.bak").read_bytes() == mine


def test_subtitles_correct_the_video_of_their_own_folder(tmp_path):
    out = draft(tmp_path / "day1", ["a", "day1/a"])
    for name, expected in [("day1/a", {"day1/a": MINE}), ("a", {"a": MINE, "day1/a": MINE})]:
        (file := out / f"{name}.srt").write_text(file.read_text().replace("a man", "a woman"))
        eventcap.caption(out=out, corrections=file)
        assert peoples(out) == expected


def test_an_older_download_leaves_later_work_until_the_drafts_are_restored(out, capsys):
    correct(out, a=entry(["v1", "x"]))
    correct(out, a=entry(["v2", "x"]))
    edit(out, lambda results: results["c"][0].update(sentence=MINE[0]))
    correct(out, a=entry(["v1", "x"]), b=entry(), c=entry(DRAFTS, checked=True))
    assert peoples(out) == {"a": ("v2", "x"), "b": MINE, "c": MINE}
    messages = " ".join(capsys.readouterr().err.split())
    assert "Replaced the earlier correction of a" in messages and "earlier version of a, c," in messages

    edit(out, lambda marks: marks.update(a=True, b=True), "model_labelled")
    correct(out, a=entry(["v1", "x"]))
    assert peoples(out) == {"a": ("v1", "x"), "c": MINE}
    assert DRAFTS[0] in (out / "b.srt").read_text() and MINE[0] in (out / "captions.json.bak2").read_text()
    assert read_predictions(out / "captions.json")["b"][0] == Prediction(0, 61 / 3, DRAFTS[0], 0.5)


def test_a_sentence_can_be_edited_back_to_its_draft(out):
    for sentences in (MINE, DRAFTS):
        edit(out, lambda results, first=sentences[0]: results["a"][0].update(sentence=first))
        eventcap.caption(out=out)
        assert peoples(out) == {"a": sentences}


def test_an_editor_that_saves_an_older_captions_file_loses_no_correction(out):
    correct(out, c=entry())
    edit(out, lambda results: results["a"][0].update(sentence=MINE[0]))
    in_editor = (file := out / "captions.json").read_bytes()
    correct(out, b=entry())
    file.write_bytes(in_editor)
    eventcap.caption(out=out)
    assert peoples(out) == dict.fromkeys("abc", MINE)


def test_a_video_that_is_deleted_from_the_results_keeps_its_drafts(out):
    edit(out, lambda results: results.pop("b"))
    eventcap.caption(out=out)
    assert (
        list(read_predictions(out / "captions.json")) == ["a", "c"]
        and DRAFTS[0] in (out / "b.srt").read_text()
    )
    assert peoples(draft(out)) == {} and len(read_predictions(out / "captions.json")["b"]) == 2


def test_a_table_is_read_as_for_training_and_replaces_whole_videos(tmp_path, capsys):
    out, table = draft(tmp_path / "out", ["a", "cafe\u0301", "c"]), tmp_path / "table.csv"
    table.write_text("wer,von,bis,was,split\na.mp4,0,9,x,val\ncaf\u00e9,0,9,y,val\nc,0,9,z,test\n", "utf-8")
    (layout := tmp_path / "layout.yaml").write_text("id: wer\nstart: von\nend: bis\ncaption: was\n")
    eventcap.caption(out=out, corrections=table, layout=layout, split="val")
    assert peoples(out) == {"a": ("x",), "cafe\u0301": ("y",)}
    assert "drafts of a, from 2 events to 1" in capsys.readouterr().err


@pytest.mark.parametrize("table", ["video,start,end\na,0,9", "video,start,end,caption\na,0,9,", "video\na"])
def test_a_table_without_captions_is_refused(out, tmp_path, table):
    (file := tmp_path / "table.csv").write_text(table)
    with pytest.raises(EventcapError, match="video a has no sentence"):
        eventcap.caption(out=out, corrections=file)


def test_chapters_are_refused_and_a_copy_of_the_captions_gets_advice(out, tmp_path, capsys):
    with pytest.raises(EventcapError, match="holds chapters"):
        eventcap.caption(out=out, corrections=out / "chapters/a.vtt")
    (copy := tmp_path / "copy.json").write_text((out / "captions.json").read_text().replace("a man", "a boy"))
    assert eventcap.caption(out=out, corrections=copy) == {}
    assert "put it in place of captions.json" in " ".join(capsys.readouterr().err.split())


def test_the_captions_file_lists_the_drafts_that_nobody_has_checked(out):
    def drafts():
        return {video.id: video.drafts for video in read_whole(out / "captions.json")}

    edit(out, lambda results: results["a"][0].update(sentence="mine"))
    correct(out, b=entry(["mine", "an older draft"], checked=False, drafts=["an older draft"]), c=entry())
    assert drafts() == {"a": DRAFTS[1:], "b": ("an older draft",), "c": DRAFTS[1:]}
    correct(out, c=entry(checked=True))
    correct(out, c=entry(checked=False, drafts=DRAFTS[1:]))
    assert drafts()["c"] == ()


def test_a_video_of_another_length_does_not_inherit_a_correction(out):
    correct(out, a=entry())
    assert peoples(draft(out, "a", duration=90)) == {} and MINE[0] in (out / "captions.json.bak").read_text()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": entry()}, "No video of .*corrected.json"),
        ({"a": entry(), "b": entry(duration=90)}, "video b lasts 90 seconds"),
        ({"a": entry(timestamps=[[0, 5], [50, 40]])}, "from 50 to 40"),
        ({"a": entry(timestamps=[[0, 5], [50, 400]])}, "from 50 to 400"),
        ({"a": entry(["", " "])}, "video a has no sentence"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(out, entries, message):
    before = {file: file.read_bytes() for file in out.rglob("*.*") if file.is_file()}
    with pytest.raises(EventcapError, match=message):
        correct(out, **entries)
    assert before == {file: file.read_bytes() for file in out.rglob("*.*") if file.is_file()}


def test_a_broken_edit_is_refused_and_overwrite_restores_the_corrections(out):
    correct(out, a=entry())
    (file := out / "captions.json").write_text(broken := file.read_text().replace("a dog", 'a "dog"'))
    with pytest.raises(EventcapError, match=r"captions\.json.*line \d+"):
        eventcap.caption(out=out)
    draft(out, "c", overwrite=True)
    assert peoples(out) == {"a": MINE} and (out / "captions.json.bak").read_text() == broken


def test_corrections_are_not_scored_as_the_models_work(out):
    correct(out, a=entry())
    score = partial(eventcap.evaluate, out / "captions.json", references=out.parent / "corrected.json")
    with pytest.raises(EventcapError, match=r"people's corrections of 1 video .* corrected-predictions"):
        score(meteor=False)
    assert score(meteor=False, accept=["corrected-predictions"]).scores["f1"] == pytest.approx(100)
