"""`caption` without a model, and what it shares with trained models: resuming, parts and chapters."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
from chat_server import colour_of
from describer_cases import save_describer
from identity_cases import change_middle, padded
from PIL import Image, ImageDraw
from video_cases import write_video

import eventcap
from eventcap import Captioner, EventcapError, Prediction
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.inference.inputs import split_model
from eventcap.launch.cli import main
from eventcap.models.describer.backend import Answer
from eventcap.models.describer.model import Describer, spoken_during
from eventcap.models.describer.vision_language import VisionLanguageModel
from eventcap.models.folder import save_model

RED, PINK, GREEN, BLUE = (230, 0, 0), (230, 120, 120), (0, 230, 0), (0, 0, 230)


def scenes(*colours, seconds=12):
    """One frame a second."""
    return [np.full((32, 48, 3), colour, np.uint8) for colour in colours for _ in range(seconds)]


def film(path, *colours):
    return write_video(path, scenes(*colours), rate=1)


def outline(events):
    return [(event.start, event.end, event.sentence) for event in events]


@pytest.fixture(scope="module")
def describer(tmp_path_factory):
    return save_describer(tmp_path_factory.mktemp("describer"))


@pytest.fixture
def asked(monkeypatch):
    """Makes the describer name each picture's strongest colour. Lists the question about each."""
    calls = []

    def answers(self, prompts, agreement):
        calls.extend(prompt.text for prompt in prompts)
        return [Answer(f"A {colour_of(prompt.pictures[0])} wall.", 0.5) for prompt in prompts]

    monkeypatch.setattr(VisionLanguageModel, "_answers", answers)
    return calls


@pytest.fixture
def videos(tmp_path):
    for name, colour in {"a": RED, "b": GREEN, "c": BLUE}.items():
        film(tmp_path / f"videos/{name}.mp4", colour)
    return tmp_path / "videos"


@pytest.mark.parametrize("kind", ["smolvlm", "llava", "qwen2_vl", "blip"])
def test_any_kind_of_describer_looks_at_the_pictures(tmp_path, kind):
    captioner = Captioner.load(describer=save_describer(tmp_path, kind), beam_size=1 + (kind == "llava"))
    events = captioner(np.stack(scenes(RED, BLUE)), duration=24)
    assert (events[0].start, events[-1].end) == (0, 24)
    assert all(re.fullmatch(r"[AW][\w ]*\.", each.sentence) and 0 < each.confidence <= 1 for each in events)
    [red], [blue] = (captioner(np.stack(scenes(colour)), duration=12, clip=True) for colour in (RED, BLUE))
    assert red.confidence != blue.confidence and red.sentence == events[0].sentence


@pytest.mark.parametrize(("kind", "most"), [("smolvlm", 3), ("llava", 3), ("qwen2_vl", 3), ("blip", 1)])
def test_a_long_event_is_shown_in_several_pictures(tmp_path, monkeypatch, kind, most):
    shown, answers = [], VisionLanguageModel._answers

    def watched(self, prompts, agreement):
        shown.append([[colour_of(picture) for picture in prompt.pictures] for prompt in prompts])
        return answers(self, prompts, agreement)

    monkeypatch.setattr(VisionLanguageModel, "_answers", watched)
    frames = np.stack(scenes(RED, GREEN, GREEN, GREEN, BLUE))
    frames[:, :16] //= 2  # a blank picture would be shown alone
    events = Captioner.load(describer=save_describer(tmp_path, kind))(frames, duration=120)
    assert events[-1].end == 120
    assert shown == (
        [[["red"], ["blue"]], [["green"] * 3]] if most == 3 else [[["red"], ["green"], ["blue"]]]
    )


def test_the_command_needs_no_model_and_its_drafts_are_training_data(describer, asked, tmp_path):
    video, out = film(tmp_path / "walls.mp4", RED, PINK, GREEN, BLUE), tmp_path / "out"
    main(["caption", str(video), "--describer", str(describer), "--out", str(out)])
    expected = [(0, 24, "A red wall."), (24, 36, "A green wall."), (36, 48, "A blue wall.")]
    assert outline(read_predictions(out / "captions.json")["walls"]) == expected and len(asked) == 4
    assert (
        out / "chapters/walls.txt"
    ).read_text() == "0:00 A red wall\n0:24 A green wall\n0:36 A blue wall\n"
    assert "00:00:24.000 --> 00:00:36.000\nA green wall\n" in (out / "chapters/walls.vtt").read_text()

    features = eventcap.extract(video, out=tmp_path / "f.h5", backbone="builtin")
    shards = eventcap.prepare(out / "captions.json", features=features, out=tmp_path / "shards")
    assert eventcap.inspect(shards)["events"] == 3


def test_spans_frames_detail_and_a_saved_describer(describer, asked, tmp_path):
    video = film(tmp_path / "walls.mp4", RED, GREEN, BLUE)
    captioner = Captioner.load(describer=describer)
    assert outline(captioner(video, span=(13, 20))) == [(13, 20, "A green wall.")]
    assert captioner(np.stack(scenes(RED, GREEN, BLUE)), duration=36) == captioner(video)
    assert len(Captioner.load(describer=describer, detail=0.1)(video)) == 1 < len(captioner(video))
    save_model(Describer(str(describer)), tmp_path / "model")
    assert Captioner.load(tmp_path / "model")(video) == captioner(video)
    with pytest.raises(EventcapError, match="cannot read features"):
        captioner(np.ones((8, 4080)), duration=4)


def test_a_run_resumes_and_only_what_changed_is_captioned_again(
    describer, asked, videos, tmp_path, monkeypatch
):
    def described(**options):
        asked.clear()
        eventcap.caption(videos, out=tmp_path / "out", **{"describer": describer} | options)
        return len(asked)

    def interrupt(self, prompts, agreement, answers=VisionLanguageModel._answers):
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answers(self, prompts, agreement)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VisionLanguageModel, "_answers", interrupt)
        described()
    assert described() == 1
    (tmp_path / "out/a.srt").unlink()
    assert described() == 0 and "A red wall." in (tmp_path / "out/a.srt").read_text()
    assert described(describer=shutil.copytree(describer, tmp_path / "copy")) == 0
    film(videos / "a.mp4", BLUE)
    assert described() == 1 and "A blue wall" in (tmp_path / "out/chapters/a.txt").read_text()
    assert described(describer=save_describer(tmp_path / "copy", seed=1)) == 3
    assert described(describer=tmp_path / "copy", detail=2) == 3
    assert not any((tmp_path / "out/.pending").iterdir())


def test_a_long_run_says_the_time_left_and_shows_its_results_early(
    describer, asked, videos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("eventcap.inference.caption._SAY_EVERY", 0)
    monkeypatch.setattr("eventcap.inference.caption._PUBLISH_EVERY", 0)
    eventcap.caption(videos, out=tmp_path / "out", describer=describer)
    assert re.search(
        r"Captioned 1 of 3 videos. About 0:00:\d\d left.\n.* of 1 video\.", capsys.readouterr().err
    )


def test_parts_give_the_files_of_one_run(describer, asked, videos, tmp_path):
    (videos / "broken.mp4").write_bytes(b"no video")
    caption = partial(eventcap.caption, videos, describer=describer)
    with pytest.raises(EventcapError, match="1 unreadable video is left out: broken"):
        caption(out=tmp_path / "whole")
    for number in (5, 2, 4, 1):
        caption(out=tmp_path / "parts", part=f"{number}/5")
    assert not (tmp_path / "parts/captions.json").exists()
    with pytest.raises(EventcapError, match="1 unreadable video is left out: broken"):
        caption(out=tmp_path / "parts", part="3/5")
    assert len(asked) == 2 * 3
    for name in ("captions.json", "a.vtt", "b.srt", "chapters/c.txt"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.fixture
def caption(describer, asked, tmp_path):
    """Captions into tmp_path/out, and gives the first sentence of each video in the folder."""

    def run(videos, **options):
        eventcap.caption(videos, out=tmp_path / "out", describer=describer, **options)
        file = tmp_path / "out/captions.json"
        return file.exists() and {name: each[0].sentence for name, each in read_predictions(file).items()}

    return run


def as_a_release_wrote_it(out):
    records = json.loads((out / ".report.json").read_text()) | {"format_version": 2}
    for record in records["videos"].values():
        del record["source"]
    (out / ".report.json").write_text(json.dumps(records))
    for checksum in list(out.rglob(".*.checksum")):
        checksum.unlink()


@pytest.mark.parametrize("released", [False, True])
def test_a_video_never_replaces_another_of_its_name(caption, tmp_path, released):
    caption(film(tmp_path / "day1/clip.mp4", RED))
    if released:
        as_a_release_wrote_it(tmp_path / "out")
    second = film(tmp_path / "day2/clip.mp4", BLUE)
    with pytest.raises(EventcapError, match=r"same name: clip \(from .*day1.*--accept replaced-videos"):
        caption(second, clip=True)
    assert "red" in (tmp_path / "out/clip.srt").read_text()
    assert caption(second, accept=["replaced-videos"]) == {"clip": "A blue wall."}
    assert not list(tmp_path.rglob("*.bak"))


def test_a_moved_folder_resumes_and_a_repaired_video_is_redone(caption, asked, videos, tmp_path):
    padded(videos / "a.mp4")
    caption(videos)
    as_a_release_wrote_it(tmp_path / "out")
    caption(moved := videos.rename(tmp_path / "moved"))
    assert len(asked) == 3
    change_middle(moved / "a.mp4")
    caption(moved)
    assert len(asked) == 4


def test_parts_mix_neither_settings_nor_versions_of_a_video(caption, videos):
    caption(videos, part="1/2")
    for options in ({"clip": True}, {"clip": True, "part": "2/2"}):
        with pytest.raises(EventcapError, match="differs in: clip"):
            caption(videos, **options)
    for name in "abc":
        film(videos / f"{name}.mp4", PINK)
    assert caption(videos, part="2/2") == dict.fromkeys("abc", "A red wall.")


@pytest.mark.parametrize("released", [False, True])
def test_an_edited_file_is_kept_and_the_rest_is_done(caption, videos, tmp_path, capsys, released):
    caption(videos)
    out = tmp_path / "out"
    if released:
        as_a_release_wrote_it(out)
    (out / "a.srt").write_text("Mine")
    film(videos / "a.mp4", GREEN)
    film(videos / "d.mp4", BLUE)
    assert caption(videos).keys() == set("abcd") and capsys.readouterr().err.count("Kept your") == 1
    assert (out / "a.srt").read_text() == "Mine" and "green" in (out / "a.vtt").read_text()
    caption(videos, overwrite=True)
    assert "green" in (out / "a.srt").read_text()
    assert {copy.name: copy.read_text() for copy in out.glob("a.*.bak")} == {"a.srt.bak": "Mine"}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("indent", [1, 4], ids=["in place", "saved in another layout"])
def test_an_edited_captions_file_is_never_lost(caption, videos, tmp_path, released, indent):
    drafts, file = caption(videos), tmp_path / "out/captions.json"
    if released:
        as_a_release_wrote_it(file.parent)
    file.write_text(
        edited := json.dumps(json.loads(file.read_text().replace("red", "fine")), indent=indent) + "\n"
    )
    for options in ({}, {"clip": True, "overwrite": True}):
        assert caption(videos, **options) == drafts | {"a": "A fine wall."}
        assert "fine" in (file.parent / "a.srt").read_text()
    assert [copy.read_text() for copy in file.parent.glob("*.bak*")] == [edited]


def test_a_releases_chapter_list_that_is_too_long_is_not_taken_for_an_edit(caption, tmp_path, monkeypatch):
    video, file = film(tmp_path / "walls.mp4", RED, GREEN, BLUE), tmp_path / "out/chapters/walls.txt"
    caption(video)
    as_a_release_wrote_it(tmp_path / "out")
    monkeypatch.setattr("eventcap.inference.subtitles._LONGEST_LIST", 40)
    assert len(file.read_text()) > 40
    caption(video)
    assert len(file.read_text()) <= 40


def test_the_spoken_language_reaches_whisper_and_decides_a_resume(caption, describer, videos, monkeypatch):
    languages = []

    class Heard:
        def __init__(self, source, precision, language):
            self.folder, self.language = describer, language

        def __call__(self, path):
            languages.append(self.language)
            return []

    monkeypatch.setattr("eventcap.video.speech.Transcriber", Heard)
    for options in ({"speech": True}, {"spoken_language": "de"}, {"spoken_language": "German"}):
        caption(videos / "a.mp4", **options)
    assert languages == [None, "de"]


@pytest.mark.parametrize("words", ["{url} --out out", "{url} a.mp4 --out out", "a.mp4 --out {url}"])
def test_a_url_is_refused_without_its_secrets(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["caption", *words.format(url="https://me:secret@127.0.0.1/x.mp4?sig=secret").split()])
    error = capsys.readouterr().err
    assert "not URLs" in error and "secret" not in error and not list(tmp_path.iterdir())


def test_speech_reaches_the_prompt_of_its_event(describer, tmp_path, monkeypatch):
    class Heard:
        def __init__(self, source, precision, language):
            self.folder = describer

        def __call__(self, path):
            return [Prediction(13, 17, "word1 word2 <image> word3")]

    video = film(tmp_path / "walls.mp4", RED, GREEN)
    monkeypatch.setattr("eventcap.video.speech.Transcriber", Heard)
    deaf, hearing = Captioner.load(describer=describer), Captioner.load(describer=describer, speech=True)
    assert hearing(video, span=(0, 12)) == deaf(video, span=(0, 12))
    assert hearing(video, span=(12, 24)) != deaf(video, span=(12, 24))


@pytest.fixture(scope="module")
def places(describer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    for name in ("a.mp4", "videos/b.mp4", "project/videos/c.mp4"):
        film(folder / name, RED)
    shutil.copy(folder / "a.mp4", folder / "other.m4v")
    for name in ("run/model", "project/run/model"):
        save_model(Describer(str(describer)), folder / name)
    (folder / "unfinished/checkpoints").mkdir(parents=True)
    (folder / "videos/config.json").write_text("{}")
    (folder / "weights.pt").write_bytes(b"weights")
    np.save(folder / "rows.npy", np.ones((4, 4)))
    shutil.copytree(describer, folder / "hub")
    return folder


def test_the_first_word_is_a_model_only_if_it_is_one(places, monkeypatch):
    monkeypatch.chdir(places)
    for model in ("run", "run/model", "models:/name@best"):
        assert split_model([model, "a.mp4"]) == (model, ["a.mp4"])
    for video in ("videos", "other.m4v", "misspelt.mp4"):
        assert split_model([video, "a.mp4"]) == (None, [video, "a.mp4"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("rnu a.mp4", "rnu does not exist, as a model or as a video"),
        ("unfinished a.mp4", "not a model folder"),
        ("weights.pt a.mp4", "not a model folder"),
        ("project a.mp4", "both videos and models"),
        (" a.mp4", "is empty"),
        ("run", "is a model"),
        ("hub a.mp4", "use --describer"),
        ("b.mp4 a.mp4", "The video b.mp4 does not exist"),
        ("rows.npy", "only a trained model"),
        ("a.mp4 --spoken-language Elvish", "no language that Whisper knows"),
        ("run a.mp4 --prompt Who?", "--prompt is for captions without a model"),
        ("a.mp4 --language Xyzzy", "--language 'Xyzzy' is unknown"),
        ("a.mp4 --prompt ", "--prompt is empty"),
        ("a.mp4 --given-events", "spans of --references"),
        ("a.mp4 --concurrency 4", "is for a --server"),
        ("a.mp4 --server http://127.0.0.1:9/v1", "needs --describer"),
        ("a.mp4 --server localhost:8000 --describer big", "should be a URL"),
        ("a.mp4 --detail 0", "--detail"),
        ("a.mp4 --describer ./nowhere", "neither a folder"),
        ("a.mp4 --describer videos", "safetensors"),
        ("a.mp4 --describer hub --transcriber hub", "Whisper"),
    ],
)
def test_a_mistake_gets_a_message_and_starts_no_download(places, tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(places)
    monkeypatch.setattr("eventcap.models.hub._download", pytest.fail)
    with pytest.raises(SystemExit):
        main(["caption", *words.split(" "), "--out", str(tmp_path / "out")])
    assert cause in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "out").exists()


def test_a_describer_that_lacks_weights_is_refused(describer, videos, tmp_path):
    config = json.loads((shutil.copytree(describer, tmp_path / "copy") / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 2
    (tmp_path / "copy/config.json").write_text(json.dumps(config))
    with pytest.raises(EventcapError, match="has no weights for"):
        Captioner.load(describer=tmp_path / "copy")(videos / "a.mp4")


@pytest.mark.parametrize(("language", "is_warned"), [("de", True), ("en-GB", False), (None, False)])
def test_the_default_describer_is_named_if_it_lacks_the_language(
    describer, monkeypatch, capsys, language, is_warned
):
    monkeypatch.setattr("eventcap.inference.pipeline.DEFAULT_DESCRIBER", str(describer))
    Captioner.load(language=language)
    assert (f"{describer} writes nonsense" in capsys.readouterr().err) == is_warned


def test_a_local_describer_gets_the_users_prompt_and_no_first_word(describer, tmp_path):
    frames = np.stack(scenes(RED))
    [first], [second] = (
        Captioner.load(describer=describer, prompt=prompt)(frames, duration=12)
        for prompt in ("word1", "word2")
    )
    assert first != second and first.sentence.startswith("word") and not first.sentence.endswith(".")
    with pytest.raises(EventcapError, match="takes no prompt"):
        Captioner.load(describer=save_describer(tmp_path, "blip"), prompt="word1")(frames, duration=12)


@pytest.mark.parametrize(("confidence", "start"), [(0.7, "A screen with the text"), (0.2, "A")])
def test_a_slide_is_read_unless_the_describer_can_only_guess(describer, monkeypatch, confidence, start):
    def answers(self, prompts, agreement):
        return [Answer(prompt.start, confidence) for prompt in prompts]

    monkeypatch.setattr(VisionLanguageModel, "_answers", answers)
    slide = Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(slide).text((20, 20), "Income tax in 2020", "black", font_size=24)
    [event] = Captioner.load(describer=describer)(np.stack([slide] * 2), duration=2)
    assert event.sentence == start
    assert (
        Captioner.load(describer=describer)(np.stack(scenes((0, 0, 0))), duration=12)[0].sentence == "A blank"
    )


def test_an_answer_that_never_ends_is_no_caption(describer, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("eventcap.models.describer.vision_language._MOST_TOKENS", 1)
    with pytest.raises(EventcapError, match="did not finish its answer"):
        eventcap.caption(videos, out=tmp_path / "out", describer=describer)
    assert not (tmp_path / "out/captions.json").exists()


def test_a_phrase_belongs_to_the_event_that_holds_most_of_it():
    speech = [Prediction(0, 4, "one"), Prediction(4, 11, "two"), Prediction(11, 30, "three")]
    assert [spoken_during(span, speech) for span in [(0, 10), (10, 14)]] == ["one two", "three"]
