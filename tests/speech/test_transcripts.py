"""Transcripts as the tools that people use write them, and name them."""

import json
import re
from contextlib import ExitStack
from fractions import Fraction

import av
import pytest
from helpers import write_json
from hypothesis import given
from hypothesis import strategies as st

from eventcap.core.errors import EventcapError
from eventcap.core.refusals import accepting
from eventcap.datasets.annotations.cues import read_cues
from eventcap.datasets.speech.cleaning import cleaned
from eventcap.datasets.speech.phrases import as_stored
from eventcap.datasets.speech.read import Transcripts

SPOKEN = [(1.0, 2.5, "Add the crème."), (4.0, 6.0, "Then stir.")]
PHRASES = [{"start": start, "end": end, "text": f" {text}"} for start, end, text in SPOKEN]
SRT = "1\r\n00:00:01,000 --> 00:00:02,500\r\nAdd the\r\n<i>crème.</i>\r\n\r\n"
SRT += "2\r\n00:00:04,000 --> 00:00:06,000\r\nThen stir.\r\n"
VTT = "WEBVTT\n\n00:01.000 --> 00:02.500\nAdd the crème.\n\n00:04.000 --> 00:06.000 align:start\nThen stir.\n"
ASS = """[Script Info]
[Events]
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,Check this
Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9
Dialogue: 0,0:00:01.00,0:00:02.50,Default,Ann,0,0,0,,Add {\\i1}the{\\i0}\\Ncrème.
Dialogue: 0,0:00:04.00,0:00:06.00,Default,,0,0,0,,{\\bord4}Then stir.
Dialogue: 1,0:00:04.00,0:00:06.00,Default,,0,0,0,,Then stir.
"""
JSON3 = [
    {"tStartMs": 0, "dDurationMs": 9000, "id": 1},
    {
        "tStartMs": 1000,
        "dDurationMs": 1500,
        "segs": [{"utf8": "Add the"}, {"utf8": " crème.", "tOffsetMs": 9}],
    },
    {"tStartMs": 3990, "aAppend": 1, "segs": [{"utf8": "\n"}]},
    {"tStartMs": 4000, "dDurationMs": 2000, "segs": [{"utf8": "Then\nstir."}]},
]
CLOCKS = [("00:00:01,000", "00:00:02,500"), ("00:00:04,000", "00:00:06,000")]


def read(path, videos=()):
    with ExitStack() as files:
        transcripts = Transcripts([path], files)
        transcripts.name_after(videos)
        return {name: as_stored(transcripts.read(name)) for name in transcripts.ids}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("all.json", {"a": [*PHRASES[::-1], {"start": 7, "end": 8, "text": " "}]}),
        ("all.json", {"a": {"text": "", "segments": PHRASES}}),
        ("a.json", {"text": "", "segments": [each | {"tokens": [1]} for each in PHRASES], "language": "en"}),
        ("a.json", {"text": "", "chunks": [{"timestamp": each[:2], "text": each[2]} for each in SPOKEN]}),
        (
            "a.wav.json",
            {
                "transcription": [
                    {"timestamps": {"from": a, "to": b}, "text": each[2]}
                    for (a, b), each in zip(CLOCKS, SPOKEN, strict=True)
                ]
            },
        ),
        ("a.json", PHRASES),
        ("a.json", [{"start": start, "duration": end - start, "text": text} for start, end, text in SPOKEN]),
        ("a.json", {"segments": dict(enumerate(SPOKEN))}),
        ("all.json", {"a": dict(zip(("start", "end", "text"), zip(*SPOKEN, strict=True), strict=True))}),
        ("a.en.json3", {"wireMagic": "pb3", "events": JSON3}),
        ("a.tsv", "start\tend\ttext\n1000\t2500\tAdd the crème.\n2500\t2600\t\n4000\t6000\tThen stir.\n"),
        ("a.tsv", "start\tend\ttext\n1\t2.5\tAdd the crème.\n4\t6\tThen stir.\n"),
        ("a.sbv", "0:00:01.000,0:00:02.500\nAdd the\ncrème.\n\n0:00:04.000,0:00:06.000\n>> Then stir.\n"),
        ("a.eng.ass", ASS),
        ("a.json", "\n".join(map(json.dumps, PHRASES))),
        ("a.srt", SRT),
        ("a.en-US.vtt", VTT),
        ("a.es-419.vtt", VTT.replace("è", "e\N{COMBINING GRAVE ACCENT}")),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_layout_gives_the_same_speech(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(
        (content if isinstance(content, str) else json.dumps(content)).encode(encoding)
    )
    assert read(tmp_path / name) == read(tmp_path) == {"a": SPOKEN}


@pytest.mark.parametrize("name", ["a.en.vtt", "a.en.srt"])
def test_youtubes_rolling_subtitles_give_each_spoken_word_once(tmp_path, name):
    cues = [
        ("01.000", "02.490", " \nAdd<00:00:01.400><c> the</c><00:00:01.800><c> crème.</c>"),
        ("02.490", "02.500", "Add the crème.\n "),
        ("02.500", "03.990", "Add the crème.\n[Music]"),
        ("03.990", "04.000", "[Music]\n "),
        ("04.000", "06.000", "[Music]\n&gt;&gt; Then<00:00:05.000><c> stir.</c>"),
    ]
    blocks = [f"00:00:{start} --> 00:00:{end}\n{lines}\n\n" for start, end, lines in cues]
    srt = "".join(f"{n}\n{re.sub('<.*?>', '', block)}" for n, block in enumerate(blocks, 1))
    text = "WEBVTT\n\n" + "".join(blocks) if name.endswith("vtt") else srt.replace("&gt;", ">")
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read(tmp_path) == {"a": [(1, 2.49, "Add the crème."), SPOKEN[1]]}


@pytest.mark.parametrize("text", ["", '// a comment\n{"a": []}'])
def test_an_empty_or_broken_json_is_not_taken_for_silence(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(EventcapError, match=r"a\.json is not valid JSON: .* line 1"):
        read(tmp_path)


def said(*texts):
    return [phrase.sentence for phrase in cleaned((n, n + 1, text) for n, text in enumerate(texts))[0]]


@pytest.mark.parametrize(
    "texts",
    [
        ["Ann Lee: Step 1: stir.", "Bo Chen (he/him): Why?", "iPad: It burns."],
        ["ann: Step 1: stir.", "Why?", "ann: It burns."],
        ["[SPEAKER_00]: Step 1: stir.", "(speaker ?) Why?", "Speaker 2: It burns."],
    ],
)
def test_speakers_labels_are_no_speech(texts):
    assert said(*texts) == ["Step 1: stir.", "Why?", "It burns."]


@pytest.mark.parametrize(
    "texts",
    [
        ["Step 1: stir.", "Step 2: wait."],
        ["Tip: stir.", "Wait.", "Tip: taste.", "Eat."],
        ["Push!", "Push!", "Push!", "Good."],
    ],
)
def test_what_people_do_say_is_kept(texts):
    assert said(*texts) == texts


def test_a_phrase_without_a_name_keeps_its_own_colon():
    assert said("Ann: Hi.", "Ann: Look.", "Ann: So.", "Hm.", "The trick: wait.")[-2:] == [
        "Hm.",
        "The trick: wait.",
    ]


def test_a_loop_is_heard_once_and_is_counted(tmp_path, capsys):
    phrases = [[start, start + 2, "Let it rest."] for start in (*range(0, 60, 2), 90)]
    assert read(write_json(tmp_path / "a.json", phrases)) == {"a": [tuple(phrases[0]), tuple(phrases[-1])]}
    assert "Left out 29 phrases" in capsys.readouterr().err


@given(
    st.lists(st.lists(st.sampled_from(["a", "bb", "c."]), min_size=1, max_size=4), max_size=4), st.booleans()
)
def test_highlighting_words_changes_no_cue(sentences, with_pauses):
    """In a pause between two words, Whisper shows the cue without any underlining."""
    blocks, expected = [], []
    for minute, words in enumerate(sentences):
        shown = []
        for place, word in enumerate(words):
            shown += [words] * (with_pauses and place > 0)
            shown.append([*words[:place], f"<u>{word}</u>", *words[place + 1 :]])
        blocks += [
            f"{minute}:0{n}.0 --> {minute}:0{n + 1}.0\n{' '.join(each)}" for n, each in enumerate(shown)
        ]
        expected.append((60 * minute, 60 * minute + len(shown), " ".join(words)))
    assert [(cue.start, cue.end, *cue.captions) for cue in read_cues("\n\n".join(blocks))] == expected


@pytest.mark.parametrize(
    ("names", "videos", "expected"),
    [
        (["tour.uk.srt"], ["tour", "tour.uk"], {"tour.uk": "tour.uk.srt"}),
        (["tour.uk.srt", "tour.srt"], ["tour", "tour.uk"], {"tour": "tour.srt", "tour.uk": "tour.uk.srt"}),
        (["tour.uk.srt"], ["tour"], {"tour": "tour.uk.srt"}),
        (["Node.js.vtt", "Part.one.srt"], [], {"Node.js": "Node.js.vtt", "Part.one": "Part.one.srt"}),
        (["a.ger.srt", "b.transcript.vtt"], [], {"a": "a.ger.srt", "b": "b.transcript.vtt"}),
        (["a.de.vtt", "a.en-US.vtt", "a.enm.vtt"], [], {"a": "a.en-US.vtt", "a.enm": "a.enm.vtt"}),
        (["a.de.vtt", "a.fr-orig.vtt", "a.fr.vtt"], [], {"a": "a.fr-orig.vtt"}),
        (["Tea [hot] [x1].en.vtt", "Tea [hot] [x1].de.vtt"], ["v_x1"], {"x1": "Tea [hot] [x1].en.vtt"}),
        (["Tea [x1].en.vtt"], ["Tea [x1]", "x1"], {"Tea [x1]": "Tea [x1].en.vtt"}),
    ],
)
def test_a_files_name_tells_its_video_and_language(tmp_path, names, videos, expected):
    for number, name in enumerate(names):
        (tmp_path / name).write_text(f"00:00:01,000 --> 00:00:02,000\n{number}")
    assert {video: names[int(text)] for video, [(*_, text)] in read(tmp_path, videos).items()} == expected


def test_a_doubt_between_transcripts_is_refused(tmp_path):
    for name in ("a.de.vtt", "a.fr.vtt"):
        (tmp_path / name).write_text(VTT)
    with pytest.raises(EventcapError, match="Video a has subtitles in de, fr"):
        read(tmp_path)
    with accepting("several-languages"):
        assert read(tmp_path) == {"a": SPOKEN}
    write_json(tmp_path / "a.json", PHRASES), write_json(tmp_path / "all.json", {"a": PHRASES})
    with pytest.raises(EventcapError, match=r"a\.json and .*all\.json both hold the speech of a"):
        read(tmp_path)


def test_a_folder_may_hold_all_that_whisper_and_yt_dlp_write(tmp_path):
    write_json(tmp_path / "a.json", {"segments": PHRASES})
    write_json(tmp_path / "a.info.json", {"title": "Soup"})
    others = {
        "a.srt": SRT,
        "a.txt": "Add",
        "a.mp4": "",
        "a.live_chat.json": "{}\n{}",
        "labels.tsv": "a\tSoup",
    }
    for name, text in (others | {"b.srt": "", "c.tsv": "start\tend\ttext\n"}).items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path) == {"a": SPOKEN, "b": [], "c": []}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.ttml", '<tt><p begin="1s" end="2s">Stir.</p></tt>', "is XML"),
        ("a.lrc", "[00:01.00]Stir.", "a subtitle format that is not read"),
        ("a.live_chat.json", '{"action": {"text": "Hi"}}\n' * 2, "a live stream's chat"),
        ("a.mkv", "", "cannot be read as a video"),
        ("a.csv", "start,text\n1,Stir.", "each row should have a start, an end and a text"),
        ("a.json", '{"a": {"start": [1, 2], "end": [2, 3], "text": ["Stir."]}}', "phrase 2 of video a"),
        ("a.ass", ASS.replace("0:00:04.00", "soon"), "damaged ASS file.*soon"),
        ("a.ass", ASS.replace(",0,0,0,", ""), "lacks some of ASS's ten fields"),
    ],
)
def test_a_file_that_gives_no_speech_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(EventcapError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_a_videos_english_subtitle_track_is_read_unless_it_is_forced(tmp_path):
    tracks = [("ger", 0, [(1, 2, "Umrühren.")]), ("eng", 64, [(1, 2, "A sign")]), ("eng", 0, SPOKEN)]
    with av.open(path := tmp_path / "a.mkv", "w") as video:
        picture = video.add_stream("mpeg4", 1, width=16, height=16)
        streams = [video.add_mux_stream("subrip") for _ in tracks]
        for stream, (language, disposition, _) in zip(streams, tracks, strict=True):
            stream.metadata["language"], stream.disposition = language, disposition
        video.mux(picture.encode(av.VideoFrame(16, 16, "yuv420p")) + picture.encode())
        for stream, (*_, cues) in zip(streams, tracks, strict=True):
            for start, end, text in cues:
                packet = av.Packet(text.encode())
                packet.stream, packet.time_base, packet.duration = (
                    stream,
                    Fraction(1, 2),
                    int(2 * (end - start)),
                )
                packet.pts = packet.dts = int(2 * start)
                video.mux(packet)
    assert read(path) == {"a": SPOKEN}
