"""Other tools' layouts, a user's own, and the refusals that ask for one."""

import datetime
import decimal
import gzip
import json
import pickle
import tracemalloc
from itertools import pairwise
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventcap
from eventcap.core.errors import EventcapError
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.predictions import is_own_predictions, read_predictions, write_predictions
from eventcap.datasets.annotations.read import Request, read_annotations, read_videos, read_whole
from eventcap.datasets.annotations.record import merge_pieces
from eventcap.inference.subtitles import to_srt, to_vtt

# Every sample describes the video "tea", which lasts 60 seconds.
ROWS = [(5, 20, "Boil the water"), (20, 60, "Pour it")]
TEA = {"tea": ROWS}


def each(make):
    return [make(*row) for row in ROWS]


def lines(template):
    return "".join(each(template.format))


@pytest.fixture
def save(tmp_path):
    def write(content, name="tea.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


def events(source, **options):
    return {
        raw.id: [(event.start, event.end, *event.captions) for event in raw.video(60).events]
        for raw in read_videos(source, Request(**options))
    }


def label_studio(results, video="/data/upload/1/0a1b2c3d-tea.mp4"):
    annotations = [
        {"result": results},
        {"was_cancelled": True, "result": [{"value": {"start": 0, "end": 1}}]},
    ]
    return [{"id": 7, "data": {"video": video}, "annotations": annotations}]


CAPTIONS = [caption for *_, caption in ROWS]
SAMPLES = {
    "tacos": {
        "tea": {"timestamps": [[50, 200], [200, 600]], "sentences": CAPTIONS, "fps": 10, "num_frames": 600}
    },
    "seconds beside a frame rate": {
        "tea": {"timestamps": [[5, 20], [20, 60]], "sentences": CAPTIONS, "fps": 10, "duration": 60}
    },
    "charades-sta": lines("tea {} {}##{}\n"),
    "qvhighlights": each(lambda s, e, c: {"qid": s, "vid": "tea", "query": c, "relevant_windows": [[s, e]]}),
    "tvc": each(lambda s, e, c: {"vid_name": "tea", "clip_id": s, "ts": [s, e], "descs": [{"desc": c}]}),
    "didemo": each(
        lambda s, e, c: {
            "video": "tea",
            "description": c,
            "num_segments": 12,
            "times": [[0, 0], *[[s // 5, e // 5 - 1]] * 2],
        }
    ),
    "epic": "narration_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,narration\n"
    + lines("n,tea,,00:00:{0:02}.00,{1},9,{2}\n"),
    "milliseconds by name": "video,start_ms,end_ms,text\n" + lines("tea,{}000,{}000,{}\n"),
    "frames by name": "video,start_frame,end_frame,fps,text\n" + lines("tea,{}0,{}0,10,{}\n"),
    "spans in one cell": "video,time,caption\n" + lines("tea,{} - {},{}\n"),
    "coin": {
        "database": {"tea": {"end": 9, "annotation": each(lambda s, e, c: {"segment": [s, e], "label": c})}}
    },
    "youmakeup": [
        {
            "video_id": "tea",
            "step": dict(each(lambda s, e, c: (s, {"startime": s, "endtime": e, "caption": c}))),
        }
    ],
    "hirest": {
        "Make tea": {
            "tea": {
                "clip": True,
                "v_duration": 60,
                "steps": each(lambda s, e, c: {"heading": c, "absolute_bounds": [s, e]}),
            }
        }
    },
    "vitt": {"id": "tea", "annotations": each(lambda s, e, c: {"timestamp": s * 1000, "tag": c})},
    "coco": {
        "annotations": each(lambda s, e, c: {"image_id": "tea", "id": s, "caption": c, "timestamp": [s, e]})
    },
    "wrapped": {"videos": [{"id": "tea", "events": each(lambda s, e, c: {"start": s, "end": e, "text": c})}]},
    "parallel lists": {"tea": {"start": [5, 20], "end": [20, 60], "text": CAPTIONS}},
    "chapters": {"tea": {"title": "Tea", "chapters": each(lambda s, e, c: {"time": s, "label": c})}},
    "chapters by time": {
        "tea": {"duration": 60, "chapters": {"00:00:05": CAPTIONS[0], "00:00:20": CAPTIONS[1]}}
    },
    "chapters with titles": {
        "tea": {"duration": 60, "chapters": each(lambda s, e, c: {"start": s, "title": c})}
    },
    "typed chapters": "How I make tea\n\n" + lines("0:{0:02} - {2}\n") + "Thanks for watching!",
    "typed chapters, time last": lines("{2} (0:{0:02})\n"),
    "starts": "video,start,title\n" + lines("tea,{0},{2}\n"),
    "yt-dlp": {
        "id": "tea",
        "description": "My tea",
        "timestamp": 1_700_000_000,
        "extractor": "youtube",
        "subtitles": {},
        "chapters": each(lambda s, e, c: {"start_time": s, "end_time": e, "title": c}),
    },
    "whisper": {"text": "all", "segments": each(lambda s, e, c: {"id": s, "start": s, "end": e, "text": c})},
    "starts and lengths": {"tea": each(lambda s, e, c: {"start": s, "duration": e - s, "text": c})},
    "label studio": label_studio(
        each(lambda s, e, c: {"id": c, "value": {"start": s, "end": e, "labels": ["Step"]}})
        + each(lambda s, e, c: {"id": c, "value": {"start": s, "end": e, "text": [c]}})
        + [{"value": {"choices": ["Good"]}}]
    ),
    "label studio, minimal": [
        {
            "video_url": "https://example.org/tea.mp4?key=1",
            "annotation_id": 1,
            "lead_time": 3.5,
            "steps": each(lambda s, e, c: {"start": s, "end": e, "labels": [c]}),
        }
    ],
    "elan": "Begin Time - msec\tEnd Time - msec\tDuration - msec\tactions\n" + lines("{}000\t{}000\t1\t{}\n"),
    "elan without a header": "default\t\t00:00:05.000\t5.0\t00:00:20.000\t20.0\t15.0\tBoil the water\n"
    "default\tAnn\t20.0\t60.0\t40.0\tPour it\n",
    "audacity": lines("{}.000000\t{}.000000\t{}\n"),
    "via": "# CSV_HEADER = metadata_id,file_list,temporal_coordinates,metadata\n"
    + lines('a,"[""tea""]","[{},{}]","{{""1"":""{}""}}"\n'),
    "panda-70m": "videoID,url,timestamp,caption,matching_score\n"
    f"""tea,https://example.org/tea,"[['0:00:05.000', '0:00:20.000'], ['0:00:20.000', '0:01:00.000']]","""
    f'"{CAPTIONS}","[0.4, 0.5]"\n',
    "numpy's lists in cells": "video\ttimestamps\tsentences\n"
    "tea\t[(5, 20), (20, 60)]\t['Boil the water' 'Pour it']",
    "sbv": "0:00:05.000,0:00:20.000\nBoil the\nwater\n\n0:00:20.000,0:01:00.000\nPour it\n",
    "srt": to_srt(each(Prediction)),
    "srt without blank lines": to_srt(each(Prediction)).replace("\n\n", "\n"),
    "vtt": to_vtt(each(Prediction)),
    "vtt with names, notes and markup": "WEBVTT - Tea\n\nfirst\n00:05.000 --> 00:20.000 align:start\n"
    "<v Ann>Boil the\n<i>water</i>\n\nNOTE check\nthis\n\nsecond\n00:20.000 --> 01:00.000\nPour it\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_annotations_and_predictions_share_every_layout(save, name):
    path = save(SAMPLES[name])
    assert events(path) == TEA
    assert read_predictions(path, durations={"tea": 60}) == {"tea": each(Prediction)}


def test_each_annotators_starts_end_at_that_annotators_next_start():
    records = [
        {"id": "v", "annotations": [{"timestamp": 1000 * start, "tag": "x"} for start in starts]}
        for starts in ([0, 30], [10, 40])
    ]
    assert [event[:2] for event in events(records)["v"]] == [(0, 30), (30, 60), (10, 40), (40, 60)]


def test_several_spans_share_a_query_but_not_a_paragraph():
    spans = [[1, 2], [3, 4]]
    assert events([{"vid": "v", "query": "A. B.", "relevant_windows": spans}])["v"][1] == (3, 4, "A. B.")
    assert events([{"vid": "v", "caption": "A. B.", "segments": spans}])["v"][1] == (3, 4, "B.")
    with pytest.raises(EventcapError, match="2 timestamps but 1 sentence"):
        events([{"vid": "v", "caption": "A and B.", "segments": spans}])


def test_evaluate_takes_a_layout_and_ends_the_last_chapter_with_the_references(save):
    references = save({"tea": {"duration": 60, "timestamps": [[5, 20], [20, 60]]}}, "references.json")
    layout = save("start: at\nunit: milliseconds", "layout.yaml")
    report = eventcap.evaluate(
        save("video,at\n" + lines("tea,{}000\n")), references=references, layout=layout
    )
    assert report.scores["recall"] == report.scores["precision"] == 100


def test_msvd_gives_english_clips_named_by_their_times(save):
    rows = "a,3,9,1,English,A cat.\na,3,9,2,German,Eine Katze.\na,3,9,3,Ｅｎｇｌｉｓｈ,A pet.\n"
    [clip] = read_whole(save("videoid,start,end,WorkerID,Language,Description\n" + rows))
    assert (clip.id, clip.duration, clip.captions) == ("a_3_9", 6, ("A cat.", "A pet."))


@pytest.mark.parametrize(
    ("content", "keys", "layout"),
    [
        ("video,caption,s,e\n" + lines("tea,{2},{0},{1}\n"), "video, caption, s, e", "{start: s, end: e}"),
        (
            "Film name,Début (s),Fin (s),caption\n" + lines("tea,{},{},{}\n"),
            "Film name, Début (s), Fin (s), caption",
            "{id: Film name, start: Début (s), end: Fin (s)}",
        ),
        (
            "video,start,duration,caption\ntea,5,15,Boil the water\ntea,20,40,Pour it\n",
            "video, start, duration, caption",
            "length: duration",
        ),
        (
            each(lambda s, e, c: {"video": "tea", "caption": c, "windows": [[s, e]]}),
            "video, caption, windows[][]",
            "times: windows",
        ),
        (
            each(lambda s, e, c: {"video": "tea", "ts": [s, e], "notes": [{"en": c}]}),
            "video, ts[], notes[].en",
            "caption: notes[].en",
        ),
        (
            {"tea": {"duration": 60, "moments": each(lambda s, e, c: {"a": s, "b": e, "what": c})}},
            "tea.duration, tea.moments[].a, tea.moments[].b, tea.moments[].what",
            "{events: moments, start: a, end: b, caption: what}",
        ),
        (
            {"tea": {"duration": 60, "parts": {"0:05": CAPTIONS[0], "0:20": CAPTIONS[1]}}},
            "tea.duration, tea.parts.*",
            "{events: parts, start: _key}",
        ),
        (
            {"films": {"tea": {"timestamps": [[5, 20], [20, 60]], "sentences": CAPTIONS}}},
            "films.tea.timestamps[][], films.tea.sentences[]",
            "videos: films",
        ),
        (
            "video,start,end,fps,caption\n" + lines("tea,{}0,{}0,10,{}\n"),
            "video, start, end, fps, caption",
            "unit: frames",
        ),
    ],
)
def test_a_refusal_shows_the_keys_from_which_a_layout_is_written(save, content, keys, layout):
    with pytest.raises(EventcapError) as caught:
        events(path := save(content))
    assert f"Its keys are {keys}. Say what they hold with --layout" in str(caught.value)
    assert events(path, layout=save(layout, "layout.yaml")) == TEA


def test_label_studios_timeline_needs_only_its_frame_rate(save):
    def region(start, end, caption):
        return {
            "value": {"ranges": [{"start": 30 * start + 1, "end": 30 * end}], "timelinelabels": [caption]}
        }

    with pytest.raises(EventcapError, match=r"no frame rate\. Give it as `fps` with --layout"):
        events(path := save(label_studio(each(region))))
    assert events(path, layout=save("fps: 30", "layout.yaml")) == TEA


@pytest.mark.parametrize("time", [float, decimal.Decimal, lambda value: datetime.timedelta(seconds=value)])
def test_parquet(tmp_path, time):
    rows = each(lambda s, e, c: {"video": "tea", "start": time(s), "end": time(e), "caption": c})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "train.parquet")
    assert events(path) == events(tmp_path) == TEA
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(EventcapError, match=r"Cannot read .*train\.parquet as Parquet"):
        events(path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.json.gz", gzip.compress(b"{}"), "is compressed"),
        ("a.pkl", pickle.dumps(TEA), "is a pickle"),
        ("a.h5", b"\x89HDF\r\n", "is an HDF5 file"),
        ("a.rtf", b"{\\rtf1 Boil the water}", "is a document"),
        ("a.eaf", b'<?xml version="1.0"?>\n<ANNOTATION_DOCUMENT/>', "is XML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused_as_that_kind(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EventcapError, match=kind):
        events(tmp_path / name)


def test_a_url_is_refused_as_one_without_its_password():
    with pytest.raises(EventcapError, match=r"Cannot read https:/+example.org/a.json: it is a URL"):
        read_annotations(Path("https://me:secret@example.org/a.json"))


def test_subtitles_describe_the_video_that_has_their_exact_name(save):
    path = save(SAMPLES["srt"], "tour.uk.srt")
    assert list(events(path)) == list(events(path, known_ids=lambda: ["tour"])) == ["tour"]
    assert list(events(path, known_ids=lambda: ["tour", "tour.uk"])) == ["tour.uk"]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("caption: word", "nothing at `caption: word`"),
        ("captoin: words", "captoin is not a known setting"),
        ("caption: abs(words)", r"expression `abs\(words\)` fails"),
        ("caption: words\nunit: frames", "no frame rate"),
    ],
)
def test_a_wrong_layout_is_named(save, layout, cause):
    with pytest.raises(EventcapError, match=cause):
        events(save("video,start,end,words\ntea,1,2,x\n"), layout=save(layout, "layout.yaml"))


def test_scoring_uses_a_layout_only_for_the_files_that_it_fits(save):
    layout = save(r"pattern: '(?P<caption>.+) @ (?P<start>\d+)/(?P<end>\d+)'" + "\nunit: 0.1", "layout.yaml")
    assert read_predictions(save(lines("{2} @ {0}0/{1}0\n")), layout=layout) == {"tea": each(Prediction)}
    references = save(SAMPLES["charades-sta"])
    assert read_annotations(references, layout=layout) == read_annotations(references)


@given(st.integers(0, 10**7), st.sampled_from([10, 25, 29.97]))
def test_every_unit_gives_the_same_seconds(count, fps):
    def start(**fields):
        [video] = read_videos([{"video": "v", "caption": "x", **fields}])
        return video.events[0].start

    assert start(start_ms=count, end_ms=count) == start(start=count / 1000, end=count / 1000)
    assert start(start_frame=count, end_frame=count, fps=fps) == pytest.approx(count / fps, abs=1e-6)


@given(st.lists(st.integers(0, 59), min_size=1, max_size=8))
def test_events_with_only_starts_reach_the_next_start_or_the_end(starts):
    found = events([{"video": "v", "start": start, "caption": "x"} for start in starts])["v"]
    assert [start for start, *_ in found] == starts
    assert sorted({event[:2] for event in found}) == list(pairwise([*sorted(set(starts)), 60]))


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    sheet.append(["Video", "Start", "End", "Caption"])
    sheet.append(["tea", datetime.time(0, 5), datetime.time(0, 0, 20), CAPTIONS[0]])
    sheet.append(["tea", 20.0, "1:00", CAPTIONS[1]])
    sheet["B2"].number_format = "h:mm"  # what a spreadsheet makes of a typed 0:05
    book.save(tmp_path / "labels.xlsx")
    assert events(tmp_path / "labels.xlsx") == TEA


def test_a_folder_has_a_label_file_for_each_video(save, tmp_path):
    save(SAMPLES["vtt"], "labels/a.en.vtt")
    save("id,start,end,text\n" + lines("{0},{0},{1},{2}\n"), "labels/b.csv")
    save("", "labels/c.srt")
    save("not read", "labels/a.mp4")
    assert events(tmp_path / "labels") == {"a": ROWS, "b": ROWS, "c": []}
    save(SAMPLES["srt"], "labels/a.srt")
    with pytest.raises(EventcapError, match="both describe a"):
        events(tmp_path / "labels")


def test_a_models_captions_are_annotations_and_are_marked(save, tmp_path):
    write_predictions(iter([("tea", each(Prediction))]), path := tmp_path / "p.json", durations={"tea": 61})
    [video] = read_whole(path)
    assert (video.duration, video.model_labelled, events(path)) == (61, True, TEA)
    assert is_own_predictions(path)
    entry = SAMPLES["seconds beside a frame rate"]["tea"]
    drafts = save({"a": entry | {"model_labelled": True}, "b": entry, "c": entry | {"confidences": [1, 1]}})
    assert [video.model_labelled for video in read_whole(drafts)] == [True, False, True]


def test_json_lines_are_streamed_and_far_rows_come_as_pieces(save):
    row = '{{"video": "{}", "start": {}, "end": 9, "caption": "' + "word " * 400 + '"}}\n'
    path = save(
        "".join(
            row.format(name, start) for name, start in [("a", 1), *((n, 0) for n in range(12_000)), ("a", 2)]
        )
    )
    tracemalloc.start()
    try:
        pieces = [video for video in read_videos(path) if video.id == "a"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.8 * path.stat().st_size
    assert [event.start for event in merge_pieces(pieces).events] == [1, 2]
