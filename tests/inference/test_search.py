"""`search`, on a folder that `caption` wrote, with real architectures at a toy size."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
import transformers
from describer_cases import save_describer
from PIL import Image
from video_cases import save_backbone, write_video

import eventcap
from eventcap import EventcapError, Prediction
from eventcap.datasets.annotations.predictions import write_predictions
from eventcap.inference import search as module
from eventcap.inference.subtitles import to_vtt
from eventcap.launch.cli import main
from eventcap.models.sentence_embedder import SentenceEmbedder
from eventcap.video.pretrained import ImageTextBackbone

COLOURS = {"a": [(250, 0, 0), (0, 250, 0)], "day 1/-b;": [(0, 0, 250), (250, 250, 250)]}
A, B = COLOURS
SENTENCES = {A: ["word1 word2", "word3 word4"], B: ["word5 word6", "word7 word8"]}


def write_scenes(file, colours):
    write_video(file, [np.full((32, 32, 3), each, np.uint8) for each in colours for _ in range(10)], sound=2)


def set_sentences(folder, sentences):
    events = {
        name: [Prediction(n, n + 1, text) for n, text in enumerate(texts)]
        for name, texts in sentences.items()
    }
    write_predictions(events, folder / "captions.json", overwrite=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_describer(folder / "describer"))
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.SiglipConfig(
        text_config=text, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    transformers.SiglipModel(config).save_pretrained(save_backbone(folder / "backbone"))
    transformers.BertModel(transformers.BertConfig(**text)).save_pretrained(folder / "embedder")
    for name in ("backbone", "embedder"):
        tokenizer.save_pretrained(folder / name)
    for name, colours in COLOURS.items():
        write_scenes(folder / f"library/videos/{name}.mp4", colours)
    eventcap.caption(
        folder / "library/videos", out=folder / "library/out", describer=folder / "describer", clip=True
    )
    return folder


@pytest.fixture
def out(models, tmp_path):
    shutil.copytree(models / "library", tmp_path, dirs_exist_ok=True)
    set_sentences(tmp_path / "out", SENTENCES)
    return tmp_path / "out"


@pytest.fixture
def find(models, out):
    def find(text, **options):
        options = {"backbone": models / "backbone", "embedder": models / "embedder"} | options
        return eventcap.search(out, text, **options)

    return find


@pytest.fixture
def embedded(monkeypatch):
    """The texts and the pictures that the models are given."""
    seen = []
    for model in (SentenceEmbedder, ImageTextBackbone):

        def embed(self, items, real=model.embed):
            seen.extend(items := list(items))
            return real(self, items)

        monkeypatch.setattr(model, "embed", embed)
    return seen


@pytest.fixture
def texts_decide(monkeypatch):
    """The toy backbone's random opinion would outweigh the toy embedder's."""
    monkeypatch.setattr(module, "PICTURE_WEIGHT", 0.01)


def places(hits):
    return [(hit.video, hit.start) for hit in hits]


def test_events_with_one_caption_are_ranked_by_their_pictures(models, out, find):
    set_sentences(out, {name: ["word1"] * 2 for name in COLOURS})
    pictures = [Image.new("RGB", (32, 32), colour) for each in COLOURS.values() for colour in each]
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(models / "backbone")(
        pictures, return_tensors="pt"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "describer")
    ids = tokenizer("word9", padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        outputs = transformers.SiglipModel.from_pretrained(models / "backbone")(ids, **pixels)
    cosines = (outputs.image_embeds @ outputs.text_embeds[0]).numpy()
    scores = [hit.score for hit in sorted(find("word9"), key=lambda hit: (hit.video, hit.start))]
    assert cosines.std() > 0.03
    assert np.divide(scores, module.PICTURE_WEIGHT) == pytest.approx(cosines - cosines.mean(), abs=0.01)


def test_a_caption_or_a_passage_of_speech_finds_its_event(out, find, texts_decide):
    assert places(find("word5 word6", top=1)) == [(B, 0)]
    speech = [Prediction(1, 1.5, "word20 " * 400), Prediction(1.5, 2, "word30 " * 100)]
    (out / f"{B}.transcript.vtt").write_text(to_vtt(speech))
    assert places(find("word30 " * 28, top=1)) == [(B, 1)]
    (out / f"{B}.transcript.vtt").write_text(to_vtt([Prediction(0, 1, "word30 " * 28)]))
    assert places(find("word30 " * 28, top=1)) == [(B, 0)]


def test_speech_outranks_a_picture_that_matches_by_chance(out, find, monkeypatch):
    """The cosines, less their means, are typical of the default models."""
    cosines = np.array([[0.2, 0, 0, -0.2], [0.075, 0, -0.075, 0], [0, 0, 0, 0.55]])
    monkeypatch.setattr(module.Index, "similarities", lambda *_: cosines)
    assert places(find("word9", top=2)) == [(B, 1), (A, 0)]


def test_only_a_close_draft_outranks_the_pictures(find, monkeypatch):
    cosines = np.array([[0, 0.35, 0, 0.7], [0.05, 0, 0, -0.02], [0, 0, 0, 0]])
    monkeypatch.setattr(module.Index, "similarities", lambda *_: cosines)
    assert places(find("word9", top=3)) == [(B, 1), (A, 0), (A, 1)]


@pytest.mark.parametrize(
    ("text", "is_said"), [("ZÜRICH office", True), ("熊猫", True), ("off", False), ("?", False)]
)
def test_the_very_words_of_the_speech_are_found(out, find, monkeypatch, text, is_said):
    monkeypatch.setattr(module.Index, "similarities", lambda *_: np.zeros((3, 4)))
    (out / f"{B}.transcript.vtt").write_text(
        to_vtt([Prediction(1, 2, "In Zürich, office 大熊猫。")]), "utf-8"
    )
    assert places(find(text, top=1)) == [(B, 1) if is_said else (A, 0)]


def test_a_persons_caption_counts_as_speech_and_a_draft_does_not(models, out, find):
    draft = json.loads((out / ".report.json").read_text())["videos"][A]["events"][0]["sentence"]
    set_sentences(out, {A: [draft, "word10 word11"]})
    index = module.open_index(out, models / "backbone", models / "embedder")
    assert index.similarities(draft)[2].tolist() == [0, 0]
    caption, _, speech = index.similarities("word10 word11")
    assert speech.tolist() == [0, caption[1]] and caption[1] > 0


def test_only_what_is_new_is_embedded(models, out, find, embedded):
    def work():
        embedded.clear()
        find("word9")
        texts = [each for each in embedded if isinstance(each, str) and each != "word9"]
        return texts, sum(isinstance(each, Image.Image) for each in embedded)

    assert work() == ([*SENTENCES[A], *SENTENCES[B]], 12)
    module._index.cache_clear()  # as in a new process
    assert work() == ([], 0)
    set_sentences(out, SENTENCES | {A: ["word1 word2", "word10"]})
    assert work() == (["word10"], 0)
    assert "word10" in [hit.sentence for hit in find("word9")]

    write_scenes(new := out.parent / "videos/c.mp4", COLOURS[A])
    [event] = eventcap.caption(new, out=out, describer=models / "describer", clip=True)["c"]
    assert work() == ([event.sentence], 3)


def test_an_unchanged_folder_is_read_once(find, monkeypatch):
    first = find("word9")
    monkeypatch.delattr(module, "read_predictions")
    assert find("word9") == first


def test_a_damaged_deleted_or_unwritable_index_changes_no_result(out, find, capsys):
    first = find("word9")
    module.cache_file(out, A).write_bytes(b"\x80\x04damaged")
    module._index.cache_clear()
    assert find("word9") == first
    shutil.rmtree(out / ".search")
    (out / ".search").touch()
    assert find("word9") == first
    assert capsys.readouterr().err.count("The index is not kept") == 1


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_video_that_is_gone_is_named_and_found_by_its_text(out, find, capsys, texts_decide, is_replaced):
    (video := out.parent / "videos/a.mp4").unlink()
    if is_replaced:
        write_scenes(video, COLOURS[B])
    assert places(find("word3 word4", top=1)) == [(A, 1)]
    assert str(video) in (message := capsys.readouterr().err) and "moved" in message
    find("word3 word4", cut=out / "clips")
    assert len(list((out / "clips").glob("*.mp4"))) == 2
    assert "Cut 2 of 4 hits" in capsys.readouterr().err


def test_the_command_prints_and_cuts_and_keeps_a_users_file(models, out, find, capsys, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    (clips / "a_0.00-1.00.mp4").write_text("mine")
    command = ["search", out, "word9", "--backbone", models / "backbone", "--embedder", models / "embedder"]
    main([*map(str, command), "--json", "--cut", str(clips)])
    assert json.loads(capsys.readouterr().out) == [vars(hit) for hit in find("word9")]
    assert (clips / "a_0.00-1.00.mp4").read_text() == "mine"
    [clip] = clips.glob("day_1_-b__??????_0.00-1.00.mp4")
    with av.open(str(clip)) as container:
        assert container.streams.audio
        colours = [frame.to_ndarray(format="rgb24")[0, 0] for frame in container.decode(video=0)]
    assert np.array(colours) == pytest.approx(np.array([COLOURS[B][0]] * 10), abs=8)
    main(list(map(str, command)))
    assert "a  0:01.0-0:02.0  word3 word4" in capsys.readouterr().out.splitlines()


def test_a_folder_without_events_has_no_hits(out, find):
    set_sentences(out, {A: [], B: []})
    assert find("word9") == []


def test_bad_input_is_named(models, out, find):
    for text, options, message in [
        (" ", {}, "text to search for is empty"),
        ("word9", {"top": 0}, "--top 0"),
        ("word9", {"cut": out / "captions.json"}, "--cut .* is a file"),
        ("word9", {"backbone": save_backbone(out / "vit", "classifier")}, "Give --backbone a SigLIP"),
    ]:
        with pytest.raises(EventcapError, match=message):
            find(text, **options)
    with pytest.raises(EventcapError, match=r"has no captions\.json"):
        eventcap.search(models, "word9")
