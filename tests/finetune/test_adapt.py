"""`adapt`, with a toy describer that learns to name the colour of a video."""

import base64
import io
import json
import os
import random
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import mlflow
import numpy as np
import pytest
import requests
import safetensors.torch
import torch
from describer_cases import save_describer
from helpers import BIN, free_port, records, run, tiny, write_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from servers import mlflow_server
from video_cases import write_video

import eventcap
from eventcap import Captioner, EventcapError, RunStopped
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.adapt.detail import learn_detail
from eventcap.finetune.adapt.examples import held_out
from eventcap.finetune.adapt.settings import AdaptSettings
from eventcap.finetune.adapt.student import Rows, Student
from eventcap.finetune.adapt.verdict import Judge, objection, weakest_that_will_do
from eventcap.inference import serving
from eventcap.inference.serving import ServedModel, Video
from eventcap.launch.cli import run_command
from eventcap.models.describer.adapter import AdaptedDescriber
from eventcap.models.describer.vision_language import VisionLanguageModel, load_processor

COLOURS = [(220, 20, 20), (20, 220, 20), (20, 20, 220), (20, 20, 20)]
CLIPS = 32
SETTINGS = {"steps": 40, "learning_rate": 0.03, "batch_size": 8, "tailr_gamma": 0}
FLAGS = ["--set", *(f"adapt.{name}={value}" for name, value in SETTINGS.items())]


class Words:
    """Sentences are as near as the words that they share."""

    def __init__(self, *_):
        pass

    def embed(self, texts):
        vectors = np.full((len(texts), 97), 1e-3, np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            vector[[zlib.crc32(word.encode()) % 97 for word in text.split()]] = 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def frames(colour, count=10):
    return [np.full((32, 32, 3), COLOURS[colour % 4], np.uint8)] * count


def jpeg(colour, side):
    Image.new("RGB", (side, side), COLOURS[colour]).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def caption_of(colour):
    return f"word9 word{colour % 4} word{10 + colour % 4}"


def save_toy(folder):
    """With even attention and small layers, the toy's last token sees the picture's mean colour."""
    weights = safetensors.torch.load_file(file := save_describer(folder) / "model.safetensors")
    for name, weight in weights.items():
        weight *= 0.1 if "q_proj" in name or "down_proj" in name or "position" in name else 1
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return folder


def adapter(run):
    return safetensors.torch.load_file(run / "model/adapter_model.safetensors")


def assert_same_adapter(first, second, atol=0.0):
    torch.testing.assert_close(adapter(first), adapter(second), atol=atol, rtol=0)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt")
    for number in range(CLIPS):
        if number < 4:
            write_video(folder / f"videos/{number}.mp4", frames(number))
        else:
            shutil.copyfile(folder / f"videos/{number % 4}.mp4", folder / f"videos/{number}.mp4")
    rows = "".join(f"{number},{caption_of(number)}\n" for number in range(CLIPS))
    (folder / "labels.csv").write_text("video,caption\n" + rows)
    save_toy(folder / "describer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eventcap.finetune.adapt.task.SentenceEmbedder", Words)
        yield folder


def adapt(work, out, labels="labels.csv", **changes):
    options = {"videos": work / "videos", "describer": work / "describer"} | SETTINGS | changes
    return eventcap.adapt(work / labels, out=out, **options).parent


@pytest.fixture(scope="module")
def adapted(work):
    return adapt(work, work / "run")


def test_the_describer_learns_the_labels(work, adapted, tmp_path, capsys):
    found = eventcap.caption(adapted, [work / f"videos/{n}.mp4" for n in range(4)], out=tmp_path)
    assert [event.sentence for [event] in found.values()] == list(map(caption_of, range(4)))
    adapt(work, adapted)
    said = capsys.readouterr().err
    assert "8 held-out events" in said and "before   after" in said and "Adapting helped" in said
    checkpoint = safetensors.torch.load_file(adapted / "checkpoints/last/weights.safetensors")
    size = sum(each.numel() for name, each in checkpoint.items() if name != "strength")
    assert size == eventcap.inspect(adapted)["adapter_parameters"] > 0
    assert str(work) not in "".join(file.read_text() for file in adapted.glob("model/*.json"))


def test_peft_alone_gives_the_same_caption(work, adapted):
    import peft
    import transformers

    base = transformers.AutoModelForImageTextToText.from_pretrained(work / "describer")
    model, processor = (
        peft.PeftModel.from_pretrained(base, adapted / "model"),
        load_processor(work / "describer", ""),
    )
    content = [{"type": "image"}, {"type": "text", "text": eventcap.inspect(adapted)["prompt"]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(images=[[Image.fromarray(frames(2)[0])]], text=[text], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(tokens, skip_special_tokens=True) == caption_of(2)


def test_a_stopped_run_resumes_and_encodes_each_picture_once(work, adapted, tmp_path, monkeypatch):
    from transformers import SmolVLMVisionTransformer as Encoder

    encoded, encode = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda *a, **k: encoded.append(1) or encode(*a, **k))
    with pytest.raises(RunStopped):
        adapt(work, tmp_path, stop_after_minutes=1e-9)
    assert_same_adapter(adapt(work, tmp_path), adapted)
    assert len(encoded) == len(COLOURS)


def test_shuffled_labels_leave_the_describer_as_it_was(work, tmp_path, capsys):
    captions = list(map(caption_of, range(CLIPS)))
    random.Random(0).shuffle(captions)
    write_json(tmp_path / "shuffled.json", [{"video": str(n), "caption": c} for n, c in enumerate(captions)])
    run = adapt(work, tmp_path / "run", tmp_path / "shuffled.json")
    assert "Adapting did not help" in capsys.readouterr().err
    last = records(run)[-1]
    assert last["val_loss"] < records(run)[0]["start_val_loss"]  # it did learn the wording
    assert [file.name for file in (run / "model").iterdir()] == ["config.json"]
    video = work / "videos/1.mp4"
    assert Captioner.load(run)(video) == Captioner.load(describer=work / "describer")(video)


@pytest.mark.parametrize("kind", ["smolvlm", "llava", "qwen2_vl", "blip"])
def test_each_kind_of_describer_trains_on_the_logits_that_it_decodes_from(tmp_path, kind):
    describer = AdaptedDescriber(str(save_describer(tmp_path / "describer", kind)))
    student = Student(describer, AdaptSettings(cache=tmp_path / "cache"), seed=0)
    for weight in student.adapter.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    model, pictures = student._adapted, [[jpeg(0, 60)], [jpeg(2, 120)]]  # Qwen2-VL pads the shorter prompt
    with torch.no_grad():
        plain = VisionLanguageModel.inputs(model, student._prompts(pictures, model))  # without the cache
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        decoded = model.model.generate(**plain, **options, suppress_tokens=list(range(10)))
    student.loss(rows := Rows("ab", pictures, decoded.sequences[:, -3:]))
    loss, logits = student.loss(rows)
    torch.testing.assert_close(logits, torch.stack(decoded.logits, 1).flatten(0, 1), atol=1e-3, rtol=0)
    loss.backward()
    assert all(weight.grad is not None for weight in student.adapter.parameters())
    assert len(list(tmp_path.glob("cache/*/*"))) == (0 if kind == "blip" else 2)


def test_an_adapter_is_refused_by_other_weights_of_the_same_shape(work, adapted, tmp_path):
    other, video = shutil.copytree(work / "describer", tmp_path / "other"), work / "videos/1.mp4"
    assert Captioner.load(adapted, describer=other)(video) == Captioner.load(adapted)(video)
    weights = safetensors.torch.load_file(file := other / "model.safetensors")
    safetensors.torch.save_file({name: each + 1 for name, each in weights.items()}, file)
    with pytest.raises(EventcapError, match="not the model that was adapted"):
        Captioner.load(adapted, describer=other)(video)


def test_a_caption_is_text_even_if_it_spells_a_control_token(work, tmp_path):
    student = Student(AdaptedDescriber(str(work / "describer")), AdaptSettings(cache=tmp_path), seed=0)
    rows = student.rows("a", [[jpeg(0, 32)]], ["word1 <image> <end> word2"])
    assert rows.answers[0].tolist().count(1) == 1 and student.loss(rows)[0].isfinite()


def test_the_detail_follows_the_users_boundaries(tmp_path, capsys):
    """The user has drafted at a high detail, and corrected only the sentences."""
    shots = [np.full((32, 32, 3), COLOURS[number // 3], np.uint8) for number in range(6)]
    for number, shot in enumerate(shots):
        shot[: 6 * (number % 3)] = COLOURS[2]
    for name in "ab":
        write_video(tmp_path / f"videos/{name}.mp4", [shot for shot in shots for _ in range(6)], rate=2)

    def prepared(spans):
        entry = {"duration": 18, "timestamps": spans, "sentences": ["word1"] * len(spans)}
        labels = write_json(tmp_path / "labels.json", dict.fromkeys("ab", entry))
        return Shards([eventcap.prepare(labels, videos=tmp_path / "videos", out=tmp_path / "shards")])

    cuts = prepared([[0, 18]]).cuts(0)
    assert len(cuts[8]) > len(cuts[1])
    fine = prepared(cuts[8])
    detail = learn_detail([(fine, 0)], [(fine, 1)])
    assert detail > 1 and cuts[detail] == cuts[8] and "held-out videos' events" in capsys.readouterr().err


def test_shards_hold_the_pictures_of_peoples_captions(work, tmp_path, capsys):
    write_video(tmp_path / "v/two.mp4", frames(0, 20) + frames(2, 20))
    events = {"duration": 4, "timestamps": [[2, 4], [0, 2], [1, 3]], "sentences": ["blue", "red", " "]}
    write_json(tmp_path / "labels.json", {"two": events, "draft": events | {"model_labelled": True}})
    shards = Shards(
        [eventcap.prepare(tmp_path / "labels.json", videos=tmp_path / "v", out=tmp_path / "shards")]
    )
    assert list(shards.ids()) == ["two"] and "Left out 1 video" in capsys.readouterr().err
    assert [event.captions for event in shards.references(0)[0].video.events] == [("red",), ("blue",)]
    colours = [Image.open(io.BytesIO(shards.pictures(0, event)[0])).getpixel((9, 9)) for event in (0, 1)]
    assert np.allclose(colours, [COLOURS[0], COLOURS[2]], atol=8)
    assert eventcap.inspect(tmp_path / "shards", verify=True)["with_pictures"] == 1


def test_an_unchecked_video_teaches_only_its_changed_sentences(work, tmp_path, capsys):
    entry = {
        "duration": 1,
        "timestamps": [[0, 0.5], [0.5, 1]],
        "sentences": ["mine", "draft"],
        "drafts": ["draft"],
    }
    labels = write_json(
        tmp_path / "labels.json", {"0": entry | {"checked": False}, "1": entry | {"checked": True}}
    )
    shards = Shards([eventcap.prepare(labels, videos=work / "videos", out=tmp_path / "shards")])
    found = {name: (shards.entries.events[n], bool(shards.cuts(n))) for n, name in enumerate(shards.ids())}
    assert found == {"0": (1, False), "1": (2, True)} and "1 unchanged draft" in capsys.readouterr().err


def test_two_versions_of_a_video_are_refused(work, tmp_path):
    files = [
        write_json(tmp_path / f"{text}.json", [{"video": "0", "caption": text}]) for text in ("old", "new")
    ]
    with pytest.raises(EventcapError, match=r"different labels for 0.*several-versions"):
        eventcap.prepare(files, videos=work / "videos", out=tmp_path / "shards")


def test_the_scenes_are_found_by_the_backbone_that_is_given(work, tmp_path):
    write_video(
        tmp_path / "v/a.mp4",
        list(np.random.default_rng(0).integers(0, 255, (20, 32, 32, 3), np.uint8)),
        rate=1,
    )
    (tmp_path / "a.csv").write_text("video,start,end,caption\na,0,10,word1\na,10,20,word2\n")
    inputs = [tmp_path / "a.csv", "--videos", tmp_path / "v", "--describer", work / "describer"]
    with pytest.raises(EventcapError, match=r"\./absent is neither a folder.*--backbone"):
        run_command(["adapt", *map(str, inputs), "--backbone", "./absent", "--out", str(tmp_path / "run")])


def test_mistakes_show_before_any_video_is_decoded(work, tmp_path):
    for flag, value in [("describer", "./absent"), ("val", work / "labels.csv")]:
        with pytest.raises(EventcapError, match=r"absent|labels\.csv"):
            adapt(work, tmp_path / "run", **{flag: value})
    assert not list(tmp_path.rglob("*.tar"))


def test_the_step_that_was_skipped_is_named(work, adapted, tmp_path):
    with pytest.raises(EventcapError, match="so it comes first"):
        eventcap.caption(work / "videos/0.mp4", describer=adapted, out=tmp_path)
    eventcap.caption(adapted, work / "videos/0.mp4", out=tmp_path)
    (file := tmp_path / "captions.json").write_text(file.read_text().replace("word9", "word8"))
    with pytest.raises(EventcapError, match="Run `eventcap caption --out"):
        adapt(work, tmp_path / "run", file)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"0": {"model_labelled": True}}, "only uncorrected drafts"),
        ({"0": {}, "absent": {}}, "files of 1 of 2 videos are missing"),
        ({"0": {"duration": 60}}, "are for 60 seconds"),
        ({"0": {}}, "too few"),
    ],
)
def test_unfit_labels_are_refused(work, tmp_path, entry, cause):
    event = {"duration": 1, "timestamps": [[0, 1]], "sentences": ["word1"]}
    write_json(tmp_path / "labels.json", {name: event | changes for name, changes in entry.items()})
    with pytest.raises(EventcapError, match=cause):
        adapt(work, tmp_path / "run", tmp_path / "labels.json")


def test_other_inputs_are_refused_and_the_run_stays(work, adapted, toy, tmp_path):
    with pytest.raises(EventcapError, match="has no pictures"):
        run_command(["adapt", "--train", str(toy / "train"), "--out", str(tmp_path)])
    with pytest.raises(EventcapError, match="LABELS with --videos"):
        run_command(["adapt", str(work / "labels.csv"), "--out", str(tmp_path)])
    (tmp_path / "other.csv").write_text("video,caption\n0,word1\n1,word2\n")
    with pytest.raises(EventcapError, match="differs in train"):
        adapt(work, adapted, tmp_path / "other.csv")
    assert eventcap.adapt(out=adapted) == adapted / "model"


@given(st.lists(st.integers(1, 300), min_size=1, max_size=30).filter(lambda events: sum(events) > 1))
def test_some_events_are_held_out_and_some_are_left(events):
    class Fake(list):
        entries = type("Entries", (), {"events": np.array(events)})

        def ids(self):
            return map(str, range(len(events)))

    held = held_out(Fake(events))
    assert (held <= events).all() and 0 < held.sum() < sum(events)
    if len(events) >= 5 and len(set(events)) == 1:
        assert set(held) == {0, events[0]}


def test_the_verdict_sees_invention_behind_better_wording():
    labels = [f"the man is seen doing thing{n}" for n in range(24)]

    class Things(Words):
        def embed(self, texts):
            return super().embed([text.split()[-1] for text in texts])

    scores = Judge([[each] for each in labels], [], Things()).scores
    before, invented = scores([f"photo of thing{n}" for n in range(24)]), scores(labels[:14] + labels[:10])
    assert invented["rouge_l"].mean() > before["rouge_l"].mean()
    assert "clearly worse in meaning" in objection(before, invented)
    assert objection(before, scores(labels)) is None
    assert "no better" in objection(before, before)


@pytest.mark.parametrize(("learned", "strength"), [(0, 1), (6, 1), (18, 0.4)])
def test_a_weaker_adapter_is_kept_if_it_has_most_of_the_gain(learned, strength):
    labels, drafts = ([f"{start} thing{n}" for n in range(24)] for start in ("the man does", "photo of"))
    scores = Judge([[each] for each in labels], [], Words()).scores
    tried = {0.4: scores(labels[:learned] + drafts[learned:]), 1: scores(labels)}
    assert weakest_that_will_do(scores(drafts), tried) == strength


def test_the_adapter_is_saved_at_the_strength_that_was_judged(work, tmp_path, monkeypatch):
    """Each video has two events, and so few labels that the default epochs would be over too soon."""
    entries = {
        str(n): {"duration": 1, "timestamps": [[0, 0.5], [0.5, 1]], "sentences": [caption_of(n)] * 2}
        for n in range(12)
    }
    labels, adapters = write_json(tmp_path / "labels.json", entries), {}
    monkeypatch.setattr("eventcap.finetune.adapt.task.merit", lambda *_: 1.0)
    for choose in (min, max):
        monkeypatch.setattr("eventcap.finetune.adapt.task.weakest_that_will_do", lambda _, s, f=choose: f(s))
        out = tmp_path / choose.__name__
        eventcap.adapt(labels, videos=work / "videos", describer=work / "describer", out=out)
        adapters[records(out)[-1]["val_strength"]] = adapter(out)
    assert records(out)[-1]["step"] == 30
    weakened = {name: weight * (0.4 if "lora_B" in name else 1) for name, weight in adapters[1].items()}
    torch.testing.assert_close(adapters[0.4], weakened)


def test_a_served_describer_takes_only_a_videos_bytes(work, adapted, monkeypatch):
    served, file = ServedModel(adapted / "model"), work / "videos/3.mp4"
    content = file.read_bytes()
    answers = served([Video(video=content), Video(video=content, spans=[[0, 0.5]]), served.example()])
    assert [each.events[0].sentence for each in answers[:2]] == [caption_of(3)] * 2
    assert answers[1].events[0].timestamp == [0, 0.5] and {"av", "transformers"} <= {*served.requirements}
    playlist = f"#EXTM3U\n#EXTINF:1,\n{file}\n".encode()
    for request, cause in [
        ({"video": str(file)}, "never a path"),
        ({"video": "http://127.0.0.1:9/a.mp4"}, "never a path"),
        ({"video": playlist}, "video that was sent: it is damaged, or is no video"),
        ({"video": content, "duration": 3}, "without"),
        ({"features": [[0.0]], "duration": 3}, 'give "video"'),
    ]:
        with pytest.raises(EventcapError, match=cause):
            served([Video(**request)])
    for limit in ("MOST_HOURS", "MOST_MEGABYTES"):
        monkeypatch.setattr(serving, limit, 0)
        with pytest.raises(EventcapError, match="over 0 MB" if "BYTES" in limit else "over 0 hours"):
            served([Video(video=content)])


def test_an_unadapted_describer_is_registered_with_what_it_imports(work, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the version's code on it
    run_command(["register", "--describer", str(work / "describer"), "--name", "plain"])
    address, video = capsys.readouterr().out.strip(), work / "videos/1.mp4"
    assert eventcap.register(name="plain", describer=work / "describer") == address
    [answer] = mlflow.pyfunc.load_model(address).predict([{"video": video.read_bytes()}])
    assert answer["events"][0]["sentence"] == Captioner.load(describer=work / "describer")(video)[0].sentence
    assert "wordfreq==" in Path(mlflow.pyfunc.get_model_dependencies(address)).read_text()
    with pytest.raises(EventcapError, match="either a MODEL, or --describer"):
        eventcap.register(name="plain")


def test_a_served_model_that_knows_its_backbone_takes_a_video(work, tmp_path):
    eventcap.extract(work / "videos", backbone="builtin", out=tmp_path / "features.h5")
    shards = eventcap.prepare(work / "labels.csv", features=tmp_path / "features.h5", out=tmp_path / "shards")
    model, file = eventcap.run_finetuning(tiny(shards, 2), tmp_path / "run"), work / "videos/1.mp4"
    [answer] = ServedModel(model)([Video(video=file.read_bytes(), clip=True)])
    [expected] = Captioner.load(model)(file, clip=True)
    assert (answer.events[0].sentence, answer.events[0].confidence) == (
        expected.sentence,
        expected.confidence,
    )


def command(work, out, *flags):
    inputs = [work / "labels.csv", "--videos", work / "videos", "--describer", work / "describer"]
    return ["adapt", *inputs, *FLAGS, "--best-by", "loss", "--out", out, *flags]


@pytest.mark.slow
def test_two_ranks_match_one(work, adapted, tmp_path):
    launcher = [BIN / "python", "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "eventcap"]
    run(*launcher, *command(work, tmp_path, "--zero-stage", 3))
    assert_same_adapter(tmp_path, adapted, atol=1e-3)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_adapter(work, adapted, tmp_path):
    words = [BIN / "eventcap", *command(work, tmp_path, "--checkpoint-every", 2)]
    with subprocess.Popen(list(map(str, words))) as job:
        while job.poll() is None and not (tmp_path / "checkpoints/step-00000002").exists():
            time.sleep(0.005)
        job.kill()
    assert "Resuming" in run(*words).stderr and job.returncode < 0
    assert_same_adapter(tmp_path, adapted, atol=1e-5)


@pytest.mark.slow
def test_a_sweep_over_shards_with_pictures(work, tmp_path):
    shards = eventcap.prepare(work / "labels.csv", videos=work / "videos", out=tmp_path / "shards")
    sweep = write_json(
        tmp_path / "sweep.json", {"command": "adapt", "space": {"adapt.learning_rate": [1e-7, 0.03]}}
    )
    flags = [word for word in FLAGS if "learning_rate" not in word] + [f"adapt.describer={work}/describer"]
    run(BIN / "eventcap", "tune", sweep, "--train", shards, "--out", tmp_path / "sweep", *flags)
    assert Captioner.load(tmp_path / "sweep")(work / "videos/1.mp4")[0].sentence == caption_of(1)


@pytest.mark.slow
def test_a_registered_describer_captions_a_video_over_http(work, adapted, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the version's code on it
    address = eventcap.register(adapted, "adapted")
    [answer] = mlflow.pyfunc.load_model(address).predict([{"video": (work / "videos/1.mp4").read_bytes()}])
    assert answer["events"][0]["sentence"] == caption_of(1)
    words = ("models", "serve", "--model-uri", address, "--env-manager", "local")
    env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    with mlflow_server(*words, folder=tmp_path / "serving", env=env) as url:
        file = work / "videos/2.mp4"
        good, bad = (
            requests.post(f"{url}/invocations", json={"inputs": [{"video": video}]}, timeout=300)
            for video in (base64.b64encode(file.read_bytes()).decode(), str(file))
        )
    assert good.json()["predictions"][0]["events"][0]["sentence"] == caption_of(2)
    assert bad.status_code == 400 and "never a path" in json.dumps(bad.json())
