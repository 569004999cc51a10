"""Chapters from captions, slides and speech, and the transcripts that users bring."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from chat_server import chat_server
from helpers import write_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from test_drafts import BLUE, GREEN, RED, asked, describer, film  # noqa: F401 - fixtures
from video_cases import noise, write_video

import eventcap
from eventcap import EventcapError, Prediction
from eventcap.datasets.speech.words import key_phrases
from eventcap.inference.chapters import chapters_of, groups_at, merged, most_chapters, shortened
from eventcap.inference.subtitles import to_srt
from eventcap.inference.titles import Titler
from eventcap.models.describer import topics
from eventcap.models.describer.backend import Answer
from eventcap.models.describer.model import Describer
from eventcap.models.describer.topics import sentences_of, topic_changes, topic_names
from eventcap.models.folder import save_model
from eventcap.models.protocol import VideoInput
from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER

TALK = [
    "We begin with volcanoes. Magma rises through the crust. A volcano erupts with lava and ash.",
    "Next comes the game of chess. Each player has sixteen pieces. You win at chess by a checkmate.",
    "At last we bake bread. Mix flour, water and yeast into a dough. The bread bakes in a hot oven.",
]
SPEECH = [Prediction(20 * number, 20 * number + 20, text) for number, text in enumerate(TALK)]
TITLES = ["Volcanoes", "Chess", "Bake bread"]


def events_of(sentences, seconds=20):
    return [Prediction(n * seconds, (n + 1) * seconds, text) for n, text in enumerate(sentences)]


def titles(out):
    return [line.partition(" ")[2] for line in (out / "chapters/talk.txt").read_text().splitlines()]


@pytest.fixture
def caption(describer, asked, tmp_path):  # noqa: F811
    video = write_video(tmp_path / "talk.mp4", [np.full((32, 48, 3), RED, np.uint8)] * 60, rate=1)
    (subtitles := tmp_path / "talk.en.srt").write_text(to_srt(SPEECH))
    options = {"transcripts": subtitles, "describer": describer, "embedder": DEFAULT_EMBEDDER}
    return partial(eventcap.caption, video, out=tmp_path / "out", **options)


def test_a_talk_over_a_still_picture_gets_its_topics_as_chapters(caption, asked, tmp_path, capsys):  # noqa: F811
    assert [event.start for event in caption()["talk"]] == [0, 20, 40]
    out = tmp_path / "out"
    assert titles(out) == TITLES and "YouTube" not in capsys.readouterr().err
    assert "Magma" in asked[0] and "Magma" in (out / "talk.transcript.vtt").read_text()

    (out / "chapters/talk.txt").unlink()
    caption(transcripts=out / "talk.transcript.vtt")
    assert titles(out) == TITLES and len(asked) == 3
    (tmp_path / "talk.en.srt").write_text(to_srt(SPEECH[:1]))
    caption()
    assert titles(out) == TITLES[:1]
    assert "YouTube would not accept the chapters of talk" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("title", "sentence", "stays"),
    [
        ("A man holds a gun.", "A man holds a drill.", False),
        ("A man holds a gun.", "A man holds no gun.", False),
        ("A gun in the kitchen", "A man holds a drill.", False),
        ("In the kitchen", "A man holds a drill.", True),
    ],
)
def test_a_title_goes_with_the_false_caption_that_it_repeats(title, sentence, stays):
    drafts = events_of(["A man holds a gun.", "A kitchen.", "A table."])
    events = [replace(drafts[0], sentence=sentence), *drafts[1:]]
    chapters = chapters_of(events, drafts, [Prediction(0, 60, title)])
    assert (chapters[0].sentence == title) == stays


def test_a_correction_retitles_only_its_own_chapter(caption, tmp_path):
    caption()
    times, sentences = [[0, 22], [22, 40], [40, 60]], ["A red wall.", "How to win with white", "A red wall."]
    corrected = {"talk": {"duration": 60, "timestamps": times, "sentences": sentences}}
    eventcap.caption(out=tmp_path / "out", corrections=write_json(tmp_path / "corrected.json", corrected))
    expected = "0:00 Volcanoes\n0:22 How to win with white\n0:40 Bake bread\n"
    assert (tmp_path / "out/chapters/talk.txt").read_text() == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda text: f'"{re.findall("lava|checkmate|dough", text)[0]}."', ["Lava", "Checkmate", "Dough"]),
        (lambda text: "**Title:** The same", ["The same", *TITLES[1:]]),
        (lambda text: "", TITLES),
    ],
)
def test_a_server_writes_the_titles_unless_it_repeats_itself_or_fails(caption, tmp_path, answer, expected):
    with chat_server(title=lambda request: answer(request["text"])) as server:
        caption(server=server.url, describer="big")
    assert titles(tmp_path / "out") == expected


def test_wrong_transcripts_are_refused_and_an_input_is_never_replaced(caption, tmp_path):
    late = [{"start": 1000 * each.end, "end": 1000 * each.end, "text": each.sentence} for each in SPEECH]
    (tmp_path / "talk.vtt").write_text("WEBVTT\n\n00:01.000 --> 00:02.000\nHello\n")
    for options, message in [
        (
            {"transcripts": write_json(tmp_path / "other.json", late)},
            "--transcripts has no transcript of talk",
        ),
        (
            {"transcripts": write_json(tmp_path / "talk.json", late)},
            "Give --transcripts its times in seconds",
        ),
        ({"transcripts": tmp_path / "talk.vtt", "out": tmp_path, "overwrite": True}, "this command reads"),
    ]:
        with pytest.raises(EventcapError, match=message):
            caption(**options)


def test_a_folder_of_transcripts_may_hold_the_captions_or_be_them(caption, asked, tmp_path):  # noqa: F811
    for folder in tmp_path, tmp_path, tmp_path / "out":
        caption(transcripts=folder)
        assert titles(tmp_path / "out") == TITLES and len(asked) == 3


def test_a_replaced_video_loses_the_transcript_of_the_earlier_one(caption, tmp_path):
    caption()
    film(tmp_path / "talk.mp4", GREEN, BLUE)
    caption(transcripts=())
    assert not (tmp_path / "out/talk.transcript.vtt").exists()


def test_a_stored_describer_takes_a_detail(describer, asked, tmp_path):  # noqa: F811
    save_model(Describer(str(describer), detail=0.1), model := tmp_path / "model")
    caption = partial(
        eventcap.caption, model, film(tmp_path / "a.mp4", RED, GREEN, BLUE), out=tmp_path / "out"
    )
    assert [len(caption(detail=detail)["a"]) for detail in (None, 1)] == [1, 3]


def slide(text, speaker=None):
    picture = Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(picture).text((9, 9), text, "black", font_size=30)
    if speaker is not None:
        picture.paste((40 * speaker, 0, 0), (260, 140, 320, 180))
    picture.info["title"] = text
    return picture


def titles_over(pictures, speech=SPEECH, **options):
    """Each of three events shows two of the pictures. The describer doubts the title "Three"."""

    def ask(prompts, question):
        read = [prompt.pictures[0].info.get("title", "Invented") for prompt in prompts]
        return [Answer(f"{title}.", 0.6 if title == "Three" else 0.9) for title in read]

    video = VideoInput(np.zeros((6, 1)), 60, pictures=lambda rows: [pictures[n] for n in rows], speech=speech)
    chapters = Titler(video, events_of("aaa"), DEFAULT_EMBEDDER, ask=ask, **options).chapters()
    return [each.sentence.capitalize() for each in chapters]


DECK = ["One", "One", "Two", "Two", "Three", "Three"]


def test_a_local_describer_reads_slides_unless_it_doubts_them():
    assert titles_over(list(map(slide, DECK))) == ["One", "Two", TITLES[2]]
    assert titles_over(list(map(slide, DECK)), speech=()) == ["One", "Two", "Three"]
    assert titles_over([slide(text, speaker=n) for n, text in enumerate(DECK)]) == ["One", "Two", TITLES[2]]


def test_only_a_picture_that_stays_is_a_slide_when_it_is_not_plain():
    photos = list(map(Image.fromarray, noise(6)))
    assert titles_over(photos) == TITLES
    assert titles_over([photos[n // 2] for n in range(6)], speech=()) == ["Invented"] * 3


@pytest.mark.parametrize("speakers", [[None] * 6, range(6)])
def test_a_title_card_names_no_chapter(speakers):
    assert titles_over([slide("Welcome", speaker=each) for each in speakers]) == TITLES


def test_names_are_translated_only_from_another_language(monkeypatch):
    monkeypatch.setattr(topics, "topic_words", lambda _: ["tiger", "lava", "chess", "bread"])
    topics._dictionary.cache_clear()
    assert titles_over([slide("Welcome")] * 6, language="en-GB") == TITLES
    assert titles_over([slide("Welcome")] * 6, language="de") == ["Lava", "Chess", "Bread"]
    topics._dictionary.cache_clear()


def test_a_change_of_topic_outlasts_changes_of_slide():
    groups = groups_at([10, 20, 60], [*events_of("ab", 10), Prediction(20, 60, "c"), Prediction(60, 99, "d")])
    assert [each.start for each in merged(groups, 2)] == [0, 60]
    assert [each.start for each in merged(groups, 2, firm=[10])] == [0, 10]


def test_topics_do_not_depend_on_how_a_transcript_is_divided():
    words = [
        Prediction(phrase.start + 20 * n / len(split), phrase.start + 20 * (n + 1) / len(split), word)
        for phrase in SPEECH
        for split in [phrase.sentence.split()]
        for n, word in enumerate(split)
    ]
    assert [each.sentence for each in sentences_of(words)] == [each.sentence for each in sentences_of(SPEECH)]
    assert topic_changes(words, 60, 1, DEFAULT_EMBEDDER) == topic_changes(SPEECH, 60, 1, DEFAULT_EMBEDDER)
    bare = [replace(word, sentence=word.sentence.strip(".,").lower()) for word in words]
    assert topic_changes(bare, 60, 1, DEFAULT_EMBEDDER) == pytest.approx([20, 40], abs=7)  # a piece
    assert topic_changes(events_of(["Go on."] * 30, 2), 60, 1, DEFAULT_EMBEDDER) == []
    assert topic_changes(SPEECH[:1], 60, 1, "no model is needed") == []


def test_a_long_topic_is_named_by_several_phrases_and_never_by_small_talk():
    talk = ["Hey guys.", "Okay guys, the volcano erupts.", "So there is lava, guys.", "It is magma."]
    [short], [long] = (topic_names([texts], DEFAULT_EMBEDDER) for texts in (talk, 20 * talk))
    assert "," not in short and "," in long and "volcano" in short and "guys" not in long


@pytest.mark.slow
def test_the_default_embedder_finds_and_names_german_topics():
    talk = [
        "Wir beginnen mit dem Schach. Jeder Spieler hat sechzehn Figuren. Am Ende ist der König matt.",
        "Nun backen wir Brot. Man mischt Mehl, Wasser und Hefe. Das Brot backt im heißen Ofen.",
    ]
    assert topic_changes(events_of(talk), 40) == [20]
    assert topic_names([text.split(". ") for text in talk]) == ["Schach", "Brot"]


def test_a_long_caption_gives_a_phrase_of_it():
    assert shortened("A man in a white shirt is walking on a dirt path.") == "walking on a dirt path"
    assert shortened("A red wall.") == "A red wall."
    assert "火山" in next(iter(key_phrases(["今天我们来讲火山。火山是怎么形成的？"], "zh")))
    assert list(key_phrases(["we 're not, do n't uh sushi"], "en")) == ["sushi"]
    assert list(key_phrases(["the fucking sushi"], "en")) == ["sushi"]


def test_similar_captions_share_a_chapter_and_their_number_suits_the_length():
    sports = ["A man is bowling.", "A woman bowls.", "A surfer falls.", "People surf.", "A surfer waves."]
    events = events_of([*sports, "A chef cooks."], 10)
    assert [each.start for each in chapters_of(events, events, [])] == [0, 20, 50]
    events = events_of([f"Scene {number}" for number in range(300)], 12)
    assert len(chapters_of(events, events, [])) == 24


@given(st.lists(st.tuples(st.floats(0, 300), st.floats(0, 50), st.sampled_from(TITLES)), min_size=1))
def test_any_events_give_chapters_in_order_that_are_long_enough(drawn):
    events = [Prediction(start, start + length, title) for start, length, title in drawn]
    chapters, end = chapters_of(events, events, []), max(event.end for event in events)
    assert (chapters[0].start, chapters[-1].end) == (0, end) and len(chapters) <= most_chapters(end)
    for one, other in pairwise(chapters):
        assert one.end == other.start and min(one.end - one.start, other.end - other.start) >= 10
