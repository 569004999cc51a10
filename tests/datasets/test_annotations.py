"""Every annotation format, as its makers publish it and as people save it."""

import csv
import gzip
import io
import json
import os

import pytest
from helpers import entry, make_shards, msrvtt, write_json
from hypothesis import given
from hypothesis import strategies as st

from eventcap import EventcapError
from eventcap.core.files import MOST_BYTES, MOST_NESTING
from eventcap.core.refusals import accepting
from eventcap.core.types import Event, Video
from eventcap.datasets.annotations.read import Request, read_annotations, read_videos
from eventcap.datasets.annotations.record import MOST_EVENTS, RawVideo
from eventcap.datasets.annotations.times import read_seconds

TABLE = (
    "video,caption,start,end,duration\n007,a man runs,0.5,62.5,1250\n007,un café,70,80,1250\nNA,猫,1,2,3\n"
)
VIDEOS = {
    "007": Video("007", 1250, (Event(0.5, 62.5, ("a man runs",)), Event(70, 80, ("un café",)))),
    "NA": Video("NA", 3, (Event(1, 2, ("猫",)),)),
}
RECORDS = list(csv.DictReader(io.StringIO(TABLE)))
GIFS = [f"https://example.org/{name}/tumblr_{name}_400.gif" for name in "abc"]
TGIF = f'{GIFS[0]}\t"stop, he says\n{GIFS[1]}\ta cat is 5"\n{GIFS[0]}\ta man waves\n{GIFS[2]}\ta dog\n'
VATEX = [{"videoID": "a_b-c_000005_000015", "enCap": ["one", "two"], "chCap": ["一", "二"]}]
PROSE = st.lists(st.sampled_from(["a", " ", ", ", "; ", '"', "\n", "猫"]), max_size=4).map("".join)


@pytest.fixture
def save(tmp_path):
    """The file's name says nothing of its format."""

    def write(content, encoding="utf-8", name="annotations"):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return tmp_path / name

    return write


def videos_in(path, **options):
    return list(read_videos(path, Request(**options)))


def captions(path, **options):
    return {video.id: video.captions for video in videos_in(path, **options)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        "sep=;\n" + TABLE.replace(",", ";").replace(".", ",").replace("1250", "1.250,0"),
        TABLE.replace("0.5,62.5", '"00:00:00,500",1:02.5').replace("70", "70 s"),
        TABLE.replace("video,caption,start,end", " Video ID ,SENTENCE,Start (s),end_time"),
        "[Draft] Video captions,,,,\n,,,,\n\n" + TABLE.replace("\n", "\n,,,,\n\n"),
        "".join(f",{line},,\n" for line in TABLE.splitlines()),
        "".join(f"{number or 'id'},{line}\n" for number, line in enumerate(TABLE.splitlines())),
        TABLE.replace("NA", "video,caption,start,end,duration\nNA").replace("80,1250", "80"),
        "\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS, indent=1),
    ],
)
def test_a_table_as_people_save_it(save, text, encoding):
    assert read_annotations(save(text, encoding)) == VIDEOS


@given(
    st.lists(PROSE.map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_quoted_captions_survive(tmp_path_factory, sentences, delimiter, quoting):
    path = tmp_path_factory.mktemp("table") / "table"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [("video", "start", "end", "caption"), *(("v", 1, 2, text) for text in sentences)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert [event.captions[0] for event in videos_in(path)[0].events] == sentences


@given(st.integers(0, 10**8), st.sampled_from(".,"))
def test_every_spelling_of_a_time_is_the_same_float(milliseconds, mark):
    whole, fraction = milliseconds // 1000, f"{mark}{milliseconds % 1000:03}"
    grouped = f"{whole:,}".replace(",", "," if mark == "." else ".")
    minutes, seconds = divmod(whole, 60)
    for text in (
        whole,
        grouped,
        f"{minutes}:{seconds:02}",
        f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
    ):
        assert read_seconds(f"{text}{fraction}", "it", mark) == milliseconds / 1000


@pytest.mark.parametrize(
    "text", ["1:60", "1:61:00", "0:01:02:12", "1_0", "nan", "1e999", "5 ms", "1.2.3", ""]
)
def test_what_is_no_time(text):
    with pytest.raises(EventcapError, match="should be"):
        read_seconds(text, "it")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("a man runs", "he runs, 2"), "line 2 has more cells"),
        (TABLE.replace("a man runs", '"stop" he says'), "line 2 has a quote"),
        ('video,caption\na,"stop\nb,it is 5"\n', "line 2 has a quote"),
        (TABLE.replace("70,80", "70,"), r"line 3 \(video 007\) has a start but no end"),
        (TABLE.replace("70,80", ","), r"line 3 \(video 007\) has no times"),
        (TABLE.replace("70", "soon"), "start in line 3.*soon"),
        (TABLE.replace("80,1250", "80,90"), "line 3.*duration 90.0, and an earlier row 1250"),
        (TABLE.replace("NA", ""), "line 4 names no video"),
        (TABLE.replace("1250", '"1,250"'), "decimals or thousands. Write 1250 or 1,2500"),
        (TABLE.replace(",", ";").replace(".", ",").replace("1250", "1.250"), "decimals or thousands"),
        (TABLE.replace("start,end", "from,to"), "from, to, which could hold times"),
        (TABLE.replace("end", "finish"), "finish, which could hold the events' ends"),
        (TABLE.replace("caption", "words"), "words, which could hold captions"),
        (TABLE.replace("video", "film"), "no column 'video'"),
        (TABLE.replace("duration", "Start"), "two columns named start"),
        (TABLE + "Total: 3 rows\n", "line 5 ends before"),
        (TABLE + "Total,,71.5,144.5,2503\n", "line 5 is a row of totals"),
        ("// exported\n" + json.dumps(RECORDS, indent=1), "not valid JSON.*line 1"),
        ("a,b,1,2,3\n" + TABLE, "above the header"),
        (TABLE.partition("\n")[2], "not a known annotation layout"),
        ("video,caption,start,end,duration\na,x,1,6,5\n", "each event's length"),
        ("video,caption\n", "lists no videos"),
        ('{"video": "a", "caption": "x"}\n{"video": "b",\n', "Line 2 of .* is not valid JSON"),
        ('{"video": "a", "caption": [1]}', "row 1.*should be text"),
        (TABLE.replace("猫", "x").encode("cp1252"), "not text in UTF-8 or UTF-16, from line 3"),
        (gzip.compress(TABLE.encode()), "not text but binary data"),
        (TGIF + "tumblr_d\ta bird\n", "line 5 does not have the form"),
        ([*VATEX, *VATEX], "more than once"),
        ([*VATEX, {"videoID": "b"}], "video b has no 'enCap'"),
        (
            {"database": {"a": {"annotations": [{"segment": [0, 1], "words": "x"}]}}},
            "words, which could hold captions",
        ),
        ({"a": entry(), "b": {"duration": 1, "sentences": ["x"]}}, "video b has 0 timestamps but 1"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(save, text, cause):
    with pytest.raises(EventcapError, match=cause) as caught:
        videos_in(path := save(text))
    assert str(path) in str(caught.value)


def test_captions_without_times_are_a_clips_unless_the_layout_has_room_for_times(save):
    assert videos_in(save("video,caption\na,x\na,y\n")) == [RawVideo("a", captions=("x", "y"))]
    untimed = [RawVideo("a", 9, captions=("x", "y"), untimed=True)]
    assert videos_in(save("video,caption,start,end,duration\na,x,,,9\na,y,,,9\n")) == untimed
    assert videos_in(save({"a": {"duration": 9, "sentences": ["x", "y"]}})) == untimed
    assert videos_in(save({"a": {"duration": 9, "sentences": ["x", "y"], "timestamps": []}})) == untimed


@pytest.mark.parametrize(
    "content", [["a", "b"], {"a": {}, "b": {}}, "a\nb\n", "video\na\nb", "video,caption\na,\nb,"]
)
def test_a_test_set_of_ids(save, content):
    assert videos_in(save(content)) == [RawVideo("a"), RawVideo("b")]


def test_youcook2(save):
    database = {
        "a": {"duration": 9, "subset": "training", "annotations": [{"segment": [1, 2], "sentence": "stir"}]},
        "b": {"duration": 8, "subset": "testing", "annotations": [{"segment": [3, 4], "id": 0}]},
    }
    path = save({"database": database})
    assert read_annotations(path, "training") == {"a": Video("a", 9, (Event(1, 2, ("stir",)),))}
    assert read_annotations(path, "testing") == {"b": Video("b", 8, (Event(3, 4, ()),))}


def test_vatex(save):
    [name] = captions(save(VATEX))
    assert read_annotations(save(VATEX)) == {
        name: Video(name, 10, (Event(0, 10, ("one", "two")),), clip=True)
    }
    assert captions(save(VATEX), language="zh") == {name: ("一", "二")}
    assert captions(save([{"videoID": name}])) == {name: ()}
    chinese = save([{"videoID": name, "chCap": ["一"]}])
    assert captions(chinese) == {name: ("一",)}
    with pytest.raises(EventcapError, match="no captions in 'en'"):
        captions(chinese, language="en")
    with pytest.raises(EventcapError, match="Leave out --language"):
        captions(save(TABLE), language="zh")


def test_tgif_and_its_split_lists(save, capsys):
    expected = {
        "tumblr_a_400": ('"stop, he says', "a man waves"),
        "tumblr_b_400": ('a cat is 5"',),
        "tumblr_c_400": ("a dog",),
    }
    assert captions(save("url\tdescription\n" + TGIF)) == expected
    path = save(TGIF)
    save(f"{GIFS[2]}\r\n{GIFS[0]}\r\nhttps://example.org/gone.gif\r\n", name="splits/train.txt")
    test = save(GIFS[1], name="splits/test.txt")
    with pytest.raises(EventcapError, match="holds the splits train, test"):
        captions(path)
    assert list(captions(path, split="train")) == ["tumblr_a_400", "tumblr_c_400"]
    assert "lacks 1 video that" in capsys.readouterr().err
    assert list(captions(path, split=str(test))) == ["tumblr_b_400"]
    assert captions(test) == {"tumblr_b_400": ()}
    with pytest.raises(EventcapError, match=r"no split 'val'.*one of train, test"):
        captions(path, split="val")


def test_a_split_by_column_or_by_any_list_of_ids(save):
    table = save("video,caption,split\na,x,train\nb,y,val\na,z,\nc,w,Train.")
    assert captions(table, split="train") == {"a": ("x", "z"), "c": ("w",)}
    path = save({"v_a": entry(), "v_b": entry()})
    assert list(read_annotations(path, str(save(["b"], name="ids.json")))) == ["v_b"]
    with pytest.raises(EventcapError, match="None of the videos"):
        read_annotations(path, str(save(["c"], name="ids.json")))


def test_splits_are_mixed_only_for_a_user_who_accepts_it(save):
    table = save("video,caption,split\na,x,train\nb,y,val\nc,z,test")
    with pytest.raises(EventcapError, match=r"splits test, train, val.*with --split.*--accept merged-splits"):
        captions(table)
    with accepting("merged-splits"):
        assert list(captions(table)) == ["a", "b", "c"]
    with pytest.raises(EventcapError, match="Choose one with --train-split"):
        read_annotations(save(msrvtt({"a": ["x"], "b": ["y"]}, {"b": "test"})), split_flag="--train-split")


def test_a_split_never_takes_only_part_of_a_streamed_video():
    rows = [("a", "train"), *((f"other{n}", "val") for n in range(2_001)), ("a", None)]
    with pytest.raises(EventcapError, match="no split in some rows of a"):
        videos_in([{"video": name, "caption": "x", "split": split} for name, split in rows], split="train")


def test_lists_beside_a_file_of_one_split_are_no_reason_to_refuse_it(save):
    save("a\ta cat\n", name="train.txt"), save("b\n", name="val.txt"), save("My notes.", name="test.txt")
    assert captions(save("video,caption\na,x\n")) == {"a": ("x",)}


def test_references_need_a_duration_only_if_their_last_event_has_no_end(save):
    assert read_annotations(save("video,start,end,caption\na,1,2,x\n"))["a"].events[0].end == 2
    assert read_annotations(save("video,start,video_duration,caption\na,1,9,x\n"))["a"].events[0].end == 9
    with pytest.raises(EventcapError, match=r"neither ends nor a duration for a.*missing-durations"):
        read_annotations(save("video,start,caption\na,1,x\n"))


def test_a_forced_format_wins_or_says_what_is_missing(save):
    path = save([{"videoID": "a"}])
    assert (captions(path), captions(path, format="table")) == ({"a": ()}, {"a": None})
    for forced in ("activitynet", "youcook2", "msrvtt", "vatex", "tgif", "xml"):
        for content in (TABLE, RECORDS):
            with pytest.raises(EventcapError):
                videos_in(save(content), format=forced)


JSON_WORDS = st.sampled_from(
    [
        "duration",
        "timestamps",
        "sentences",
        "database",
        "annotations",
        "segment",
        "sentence",
        "videos",
        "video_id",
        "videoID",
        "enCap",
        "video",
        "caption",
        "start",
        "end",
        "1",
    ]
)


@given(
    st.recursive(
        st.none() | st.booleans() | st.floats() | JSON_WORDS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(JSON_WORDS, inner, max_size=3),
    ).map(json.dumps)
    | st.lists(JSON_WORDS | st.sampled_from([*',,;\t"\n\n{[', GIFS[0]])).map("".join)
)
def test_any_file_is_read_or_refused_without_a_traceback(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("any") / "file"
    path.write_text(text)
    try:
        assert read_annotations(path)
    except EventcapError as error:
        assert str(path) in str(error)


def test_limits(save, tmp_path):
    def nested(levels):
        return '{"a": {"duration": 1, "notes": ' + '{"x":' * (levels - 2) + "0" + "}" * levels

    assert read_annotations(save(nested(MOST_NESTING)))
    for levels in (MOST_NESTING + 1, 100_000):
        with pytest.raises(EventcapError, match="nested too deeply: the limit is 32"):
            read_annotations(save(nested(levels)))

    assert read_annotations(save({"a": entry(events=[(0, 1, "x")] * MOST_EVENTS)}))
    for content, cause in (
        ({"a": entry(events=[(0, 1, "x")] * (MOST_EVENTS + 1))}, "10,001 events"),
        ("video,caption\n" + "a,x\n" * 10_001, "10,001 captions"),
        ({"a": entry(events=[(0, 1, "x" * 10_001)])}, "10,001 characters"),
    ):
        with pytest.raises(EventcapError, match=f"video a has {cause}.*the limit is"):
            read_annotations(save(content))

    os.truncate(sparse := write_json(tmp_path / "large.json", {}), MOST_BYTES + 1)
    with pytest.raises(EventcapError, match="larger than the limit of 1 GB"):
        read_annotations(sparse)


@pytest.mark.parametrize(("duration", "start", "end"), [(2.5, 0, 150), (0.02, 0, 1.2), (100, -30, 50)])
def test_a_cut_that_is_no_rounding_is_refused(tmp_path, duration, start, end):
    with pytest.raises(EventcapError, match=r"annotations\.json: video a .*more than rounding.*in seconds"):
        make_shards(tmp_path, {"a": entry(duration, [(start, end, "a man runs")])})
    assert not (tmp_path / "shards").exists()
