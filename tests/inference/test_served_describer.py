"""`caption` through a chat server, with the user's prompt and language, and on given events."""

import json
import threading
from functools import partial

import numpy as np
import pytest
from chat_server import chat_server, completion
from test_drafts import BLUE, GREEN, RED, film, outline, scenes

import eventcap
from eventcap import Captioner, EventcapError
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.launch.cli import main
from eventcap.models.describer.question import Question

KEY = "sk-very-secret"
WALLS = [(0, 12, "A red wall."), (12, 24, "A green wall."), (24, 36, "A blue wall.")]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    film(folder / "red.mp4", RED)
    film(folder / "walls.mp4", RED, GREEN, BLUE)
    return folder


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)
    with chat_server() as server:
        yield server


@pytest.fixture
def caption(server, tmp_path):
    return partial(eventcap.caption, out=tmp_path / "out", server=server.url, describer="big")


def stored(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).decode()


def on_blue(reply):
    return lambda request: reply if "blue" in request["colours"] else None


def test_the_command_shows_a_server_several_pictures_of_each_event(server, videos, tmp_path, capsys):
    main(["caption", str(videos), "--server", server.url, "--describer", "big", "--out", str(tmp_path)])
    assert outline(read_predictions(tmp_path / "captions.json")["walls"]) == WALLS
    assert sorted(each["colours"] for each in server.requests) == [
        [colour] * 3 for colour in ("blue", "green", "red", "red")
    ]
    assert {(each["model"], each["key"]) for each in server.requests} == {("big", f"Bearer {KEY}")}
    assert KEY not in stored(tmp_path) + str(capsys.readouterr()) and not list(tmp_path.glob(".answers/*"))


def test_requests_are_under_way_together_within_and_across_videos(server, caption, videos):
    all_four = threading.Barrier(4, timeout=30)
    server.reply = lambda _: all_four.wait() and None
    assert outline(caption(videos, concurrency=4)["walls"]) == WALLS and len(server.requests) == 4


def test_passing_faults_are_retried(server, caption, videos):
    no_temperature = 400, {"error": {"param": "temperature"}}
    replies = iter([(429, {}), (500, {}), "drop", no_temperature, completion("")])
    server.reply = lambda _: next(replies, None)
    assert outline(caption(videos / "walls.mp4", concurrency=1)["walls"]) == WALLS
    assert len(server.requests) == 5 + 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((401, {"error": {"message": f"Bad key {KEY[:9]}***"}}), "error 401. Set OPENAI_API_KEY"),
        ((429, {}), "Lower --concurrency"),
        ((500, {"error": {"message": f"No memory for {KEY}"}}), "error 500: No memory"),
        ((307, {}), "error 307"),
        ("drop", "does not answer"),
        ((200, {}), "no chat completion"),
        (completion(None), "empty answer"),
        (completion("A blue", "length"), "did not finish"),
        (completion("A blue", "content_filter"), "refused"),
        (completion("A blue", refusal="No."), "refused"),
        (completion("I'm sorry, but I can't help with that."), "refused"),
        (completion("Unfortunately, I don't see any image."), "refused"),
    ],
)
def test_a_lasting_fault_stores_no_caption_and_loses_no_answer(
    server, caption, videos, tmp_path, reply, cause
):
    server.reply = on_blue(reply)
    with pytest.raises(EventcapError, match=f"walls: .*{cause}") as error:
        caption(videos, concurrency=1)
    written = stored(tmp_path)
    assert KEY[:9] not in str(error.value) + written and "A blue" not in written and "sorry" not in written
    with chat_server() as another:
        assert outline(caption(videos, server=another.url)["walls"]) == WALLS
    assert [each["colours"][0] for each in another.requests] == ["blue"]


def test_neither_a_proxy_gets_the_pictures_nor_a_caption_the_reasoning(server, caption, videos, monkeypatch):
    server.reply = lambda _: completion("<think>It is red.</think> I cannot see a title.")
    with chat_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert caption(videos / "red.mp4")["red"][0].sentence == "I cannot see a title."
    assert not proxy.requests


def test_long_videos_are_stored_before_more_are_decoded(server, caption, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("eventcap.inference.caption._MOST_SECONDS_HELD", 1)
    stored_before = []
    server.reply = lambda _: stored_before.append(any((tmp_path / "out").glob(".pending/*")))
    caption(videos)
    assert stored_before == [False, True, True, True]


@pytest.mark.parametrize("reply", [completion(""), (400, {})])
def test_a_refused_video_does_not_hold_up_the_others_even_in_parts(server, caption, videos, tmp_path, reply):
    server.reply = on_blue(reply)
    caption(videos, part="1/2")
    with pytest.raises(EventcapError, match="1 video is left out: walls"):
        caption(videos, part="2/2")
    assert [*read_predictions(tmp_path / "out/captions.json")] == ["red"]
    server.reply = on_blue(None)
    assert outline(caption(videos)["walls"]) == WALLS


def test_the_prompt_and_the_language_are_asked_and_decide_a_resume(server, caption, videos):
    answer = "iPhone 2.5: eine rote Wand. Davor steht niemand"
    server.reply = lambda _: completion(f" {answer}\n")
    for options in (
        {},
        {"prompt": "Title?"},
        {"prompt": "Title?", "language": "de"},
        {"describer": "bigger"},
    ):
        for _ in range(2):
            assert caption(videos / "red.mp4", **options)["red"][0].sentence == answer
    assert len(server.requests) == 4 and server.requests[2]["text"].endswith("\nTitle?\nAnswer in German.")


def test_a_model_that_does_not_write_the_language_is_named(server):
    captioner = Captioner.load(server=server.url, describer="big", language="Japanese")
    with pytest.raises(
        EventcapError, match=r"big does not write Japanese: it answered 'A red wall\.' in English"
    ):
        captioner(np.stack(scenes(RED)), duration=12)


@pytest.mark.parametrize(
    ("language", "answer", "is_fine"),
    [
        ("de-AT", "Ein Screenshot von Minecraft.", True),
        ("de", "Bowling", True),
        ("ru", "Слайд «Introduction to Machine Learning with Python».", True),
        ("zh-TW", "一個男人在做飯。", True),
        ("nb", "En mann lager mat på kjøkkenet.", True),
        ("ms", "Seorang pria sedang memasak di dapur.", True),
        ("nb", "A man is standing in front of a building.", False),
        ("de", "一个男人在做饭。", False),
    ],
)
def test_only_a_clearly_other_language_is_a_fault(language, answer, is_fine):
    assert (Question.parse(None, language).fault(answer, is_cut_off=False) is None) == is_fine


def test_given_events_are_described_as_they_are(server, caption, videos, tmp_path):
    def described(*files, video="walls.mp4"):
        paths = [tmp_path / f"{number}.json" for number in range(len(files))]
        for path, spans in zip(paths, files, strict=True):
            entry = {"duration": 60, "timestamps": spans, "sentences": ["A wall."] * len(spans)}
            path.write_text(json.dumps({"v_walls": entry}))
        return outline(caption(videos / video, references=paths, given_events=True)["walls"])

    expected = [(0, 36.4, "A red wall."), (1.25, 5, "A red wall."), (13, 13.1, "A green wall.")]
    assert described([[13, 13.1], [0, 36.4]], [[1.25, 5], [13, 13.1]]) == expected
    assert ["red", "green", "blue"] in [each["colours"] for each in server.requests]
    assert described([[25, 30]]) == [(25, 30, "A blue wall.")]
    with pytest.raises(EventcapError, match="an event at 50 seconds"):
        described([[50, 55]])
    with pytest.raises(EventcapError, match="no timed events for red"):
        described([[25, 30]], video=".")
