import json
import re
import runpy
import shutil
import sys
from functools import partial

import h5py
import numpy as np
import pytest
from helpers import ROOT, entry, make_shards, run, tiny, write_hdf5, write_json
from video_cases import ramp, save_backbone, write_video

import eventcap
from eventcap import Captioner, EventcapError
from eventcap.datasets.annotations.predictions import read_predictions
from eventcap.inference.serving import ServedModel, Video
from eventcap.launch.cli import main
from eventcap.launch.demo.videos import render_videos
from eventcap.models.folder import load_model, save_model
from eventcap.models.uedvc.model import UedvcModel
from eventcap.video.io import SampledVideo


def caption(*words, out):
    main(["caption", *map(str, words), "--out", str(out)])
    return read_predictions(out / "captions.json")


def train(folder, steps, backbone="builtin", **settings):
    """On the videos/ and train.json of `folder`."""
    features = eventcap.extract(folder / "videos", out=folder / "features.h5", backbone=backbone)
    shards = eventcap.prepare(folder / "train.json", features=features, out=folder / "shards")
    return eventcap.run_finetuning(tiny(shards, steps, **settings), folder / "run")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Four videos of two events, and `shapes / "run"`, which knows them by heart."""
    folder = tmp_path_factory.mktemp("shapes")
    render_videos(folder, {"train": 4}, events=range(2, 3))
    train(folder, 120, finetune__batch_size=4)
    return folder


@pytest.fixture(scope="module")
def captioner(shapes):
    return Captioner.load(shapes / "run")


def first_video(shapes):
    """Its file, features and annotation."""
    with h5py.File(shapes / "features.h5") as file:
        features = file["train_0000"][()]
    annotation = json.loads((shapes / "train.json").read_text())["train_0000"]
    return shapes / "videos/train_0000.mp4", features, annotation


def outline(events):
    return [(round(event.start, 3), round(event.end, 3), event.sentence) for event in events]


def test_videos_their_features_and_their_shards_give_the_same_events(shapes, tmp_path):
    expected = eventcap.predict(shapes / "run", shapes / "shards")
    for source in ("videos", "features.h5"):
        found = caption(shapes / "run", shapes / source, out=tmp_path / source)
        assert {name: outline(found[name]) for name in found} == {
            name: outline(expected[name]) for name in expected
        }
    sentences = first_video(shapes)[2]["sentences"]
    assert [event.sentence for event in found["train_0000"]] == sentences
    for file in ("train_0000.vtt", "train_0000.srt", "report.html"):
        assert all(sentence in (tmp_path / "videos" / file).read_text() for sentence in sentences)


def test_awkward_videos_are_captioned_and_a_broken_one_is_listed(shapes, tmp_path, capsys):
    folder = tmp_path / "videos"
    write_video(folder / "silent.mp4", ramp())
    write_video(folder / "opus.webm", ramp(), sound=2)
    write_video(folder / "variable.mkv", ramp(6), times=[0, 0.1, 0.2, 1.2, 1.8, 1.9])
    write_video(folder / "turned.mov", ramp(), tag=(90,))
    write_video(folder / "inner/short.gif", ramp(3))
    (folder / "broken.avi").write_bytes(b"RIFF")
    durations = {"silent": 2, "opus": 2, "variable": 2, "turned": 2, "inner/short": 0.3}

    detected = caption(
        shapes / "run", folder, *(accept := ("--accept", "unreadable-videos")), out=tmp_path / "detected"
    )
    assert detected.keys() == durations.keys() and "left out: broken" in capsys.readouterr().err
    for name, [event] in caption(shapes / "run", folder, "--clip", *accept, out=tmp_path / "clips").items():
        assert (event.start, event.end) == pytest.approx((0, durations[name]), abs=0.05)
        assert all(0 <= each.start < each.end <= event.end for each in detected[name])
        assert all(re.fullmatch("[a-z ]+", each.sentence) for each in [event, *detected[name]])
        assert event.sentence in (tmp_path / "clips" / f"{name}.srt").read_text()


def test_a_trained_model_skips_videos_until_it_changes(shapes, tmp_path, capsys):
    model, out = shutil.copytree(shapes / "run/model", tmp_path / "model"), tmp_path / "out"
    for source in ("videos", "features.h5"):
        first = caption(model, shapes / source, out=out)
        assert "already" not in capsys.readouterr().err
        assert caption(model, shapes / source, out=out) == first
        assert "4 of 4 videos had these captions already" in capsys.readouterr().err
    changed = load_model(model)
    changed.detector.module.scorer.span_head.bias.data[:] = -100  # it now finds no event
    save_model(changed, model)
    assert caption(model, shapes / "features.h5", out=out) != first
    assert "already" not in capsys.readouterr().err


def test_a_span_is_described_as_given(shapes, tmp_path):
    video, _, annotation = first_video(shapes)
    start, end = annotation["timestamps"][0]
    [event] = caption(shapes / "run", video, "--span", start, end, out=tmp_path)["train_0000"]
    assert (event.start, event.end, event.sentence) == (start, end, annotation["sentences"][0])


def test_python_takes_a_file_its_frames_or_its_features(shapes, captioner):
    video, features, annotation = first_video(shapes)
    frames = np.stack(list(SampledVideo(video, 6)))
    events = captioner(str(video))
    assert [event.sentence for event in events] == annotation["sentences"]
    assert all(isinstance(event, eventcap.Prediction) and 0 < event.confidence <= 1 for event in events)
    for array in (frames, features):
        assert outline(captioner(array, duration=annotation["duration"])) == outline(events)


def test_the_example_prints_a_videos_events(shapes, monkeypatch, capsys):
    video, _, annotation = first_video(shapes)
    monkeypatch.setattr(sys, "argv", ["example", str(shapes / "run"), str(video)])
    runpy.run_path(ROOT / "examples/caption_video.py", run_name="__main__")
    assert [line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines()] == annotation["sentences"]


def test_a_long_video_reaches_the_model_in_windows(shapes, captioner, monkeypatch):
    seen, original = [], UedvcModel.predict
    monkeypatch.setattr(
        UedvcModel,
        "predict",
        lambda model, inputs, *rest: seen.extend(inputs) or original(model, inputs, *rest),
    )
    _, features, _ = first_video(shapes)
    long = np.tile(features, (40, 1))
    duration = len(long) / 2
    events = captioner(long, duration=duration)
    assert len(seen) > 32 and max(window.duration for window in seen) < 20
    assert events[0].start < 20 and duration - 20 < events[-1].end <= duration

    [event] = captioner(long, duration=duration, span=(200, 203))
    [(start, end)] = seen[-1].spans
    assert (event.start, event.end) == (200, 203) and end - start == pytest.approx(3)
    assert np.array_equal(seen[-1].features[round(2 * start) : round(2 * end)], long[400:406])


def test_predict_serving_and_caption_treat_a_long_video_alike(shapes, tmp_path):
    _, features, true = first_video(shapes)
    long = np.tile(features, (8, 1))
    duration, spans = len(long) / 2, [(1.0, 4.0), (40.0, 43.0)]
    annotation = entry(duration, [(*span, "a shape") for span in spans])
    shards = make_shards(tmp_path, {"long": annotation}, {"long": long})

    def predicted(**options):
        return eventcap.predict(shapes / "run", shards, ignore_feature_space=True, **options)["long"]

    def served(**request):
        [answer] = ServedModel(shapes / "run/model")([Video(features=long, duration=duration, **request)])
        return [
            eventcap.Prediction(*event.timestamp, event.sentence, event.confidence) for event in answer.events
        ]

    for windows in (None, False):
        captioned = Captioner.load(shapes / "run", windows=windows)(long, duration=duration)
        assert predicted(windows=windows) == served(windows=windows) == captioned
    assert predicted() != predicted(windows=False)
    found = np.array([(event.start, event.end) for event in predicted()])
    for repeated in (np.add(span, copy * duration / 8) for copy in range(8) for span in true["timestamps"]):
        assert np.abs(found - repeated).max(axis=1).min() < 1.5, repeated
    assert predicted(given_events=True) == served(spans=spans) != served(spans=spans, windows=False)


def test_finding_no_event_is_said_and_can_be_scored(shapes, tmp_path, capsys):
    model, silent = tmp_path / "model", load_model(shapes / "run")
    silent.detector.module.scorer.span_head.bias.data[:] = -100  # no span is likely, and no event expected
    save_model(silent, model)

    out = tmp_path / "out"
    assert not any(caption(model, shapes / "videos", out=out).values())
    assert "found no event in 4 of 4 videos" in capsys.readouterr().err
    assert (out / "train_0000.vtt").read_text() == "WEBVTT\n"
    assert "No event was found" in (out / "report.html").read_text()
    assert (
        eventcap.evaluate(out / "captions.json", references=shapes / "train.json", meteor=False).scores["f1"]
        == 0
    )


def test_other_tools_features_take_their_duration_from_a_flag_or_the_references(shapes, captioner, tmp_path):
    video, features, annotation = first_video(shapes)
    np.save(tmp_path / "clip.npy", features[None])
    grouped = write_hdf5(tmp_path / "c3d.h5", {"v_clip/c3d_features": features})
    truth = write_json(tmp_path / "truth.json", {"clip": entry(annotation["duration"])})
    run = shapes / "run"
    by_flag = caption(run, tmp_path / "clip.npy", "--duration", annotation["duration"], out=tmp_path / "a")
    by_truth = caption(run, grouped, "--references", truth, out=tmp_path / "b")
    assert outline(by_flag["clip"]) == outline(by_truth["v_clip"]) == outline(captioner(video))
    assert "a dog sits" in (tmp_path / "b/report.html").read_text()


def test_feature_files_keep_their_videos_and_their_parts_settings_apart(shapes, tmp_path):
    _, features, _ = first_video(shapes)
    first, second = (
        write_hdf5(tmp_path / f"day{day}.h5", {"a": features[day:], "b": features}) for day in (1, 2)
    )
    caption = partial(eventcap.caption, shapes / "run", out=tmp_path / "out")
    caption(first, duration=9, part="1/2")
    with pytest.raises(EventcapError, match="differs in: --duration"):
        caption(first, duration=90, part="2/2")
    caption(first, duration=9, part="2/2")
    with pytest.raises(EventcapError, match="replaced-videos"):
        caption(second, duration=9)


def test_no_id_leads_out_of_the_folder(shapes, tmp_path):
    _, features, _ = first_video(shapes)
    file = write_hdf5(tmp_path / "f.h5", {"../z": features, "a.b": features, "a.c": features})
    assert caption(shapes / "run", file, "--duration", 9, out=tmp_path / "out").keys() == {
        "../z",
        "a.b",
        "a.c",
    }
    assert len(list((tmp_path / "out").rglob("*.vtt"))) == 2 * 3  # subtitles and chapters
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f.h5", "out"]


def test_a_moved_model_gives_the_same_captions_without_the_training_stack(shapes, captioner, tmp_path):
    video, *_ = first_video(shapes)
    shutil.copytree(shapes / "run/model", tmp_path / "moved")
    script = (
        "import sys; from eventcap import Captioner; print(Captioner.load('moved')(sys.argv[1])); "
        "print(sorted({'deepspeed', 'ray', 'mlflow', 'transformers'} & sys.modules.keys()))"
    )
    events, imported = run(sys.executable, "-c", script, video, cwd=tmp_path).stdout.splitlines()
    assert outline(eval(events, {"Prediction": eventcap.Prediction})) == outline(captioner(video))
    assert imported == "[]"


def test_help_imports_no_video_library():
    imports = run(sys.executable, "-X", "importtime", "-m", "eventcap", "caption", "--help")
    assert "--span" in imports.stdout
    assert not re.search(r"\| +(av|transformers|torch|PIL|jinja2)$", imports.stderr, re.MULTILINE)


def test_a_backbone_may_move_but_not_change(tmp_path):
    video = write_video(tmp_path / "videos/a.mp4", ramp())
    write_json(tmp_path / "train.json", {"a": entry(2, [(0, 1, "it gets light")])})
    model = train(tmp_path, 1, save_backbone(tmp_path / "backbone"), finetune__task="captioning")
    events = Captioner.load(model)(video, clip=True)
    moved = shutil.move(tmp_path / "backbone", tmp_path / "moved")
    assert Captioner.load(model, backbone=moved)(video, clip=True) == events
    with pytest.raises(EventcapError, match="Give --backbone a copy"):
        Captioner.load(model)(video, clip=True)
    with pytest.raises(EventcapError, match="differs in its weights"):
        Captioner.load(model, backbone=save_backbone(moved, seed=1))(video, clip=True)
    with pytest.raises(EventcapError, match="only captions"):
        Captioner.load(model)(video)


@pytest.fixture(scope="module")
def mistakes(shapes, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    video, features, _ = first_video(shapes)
    eventcap.run_finetuning(tiny(toy / "train", 1), folder / "foreign")
    eventcap.extract(video, out=folder / "slow.h5", backbone="builtin", frame_rate=1)
    write_hdf5(folder / "narrow.h5", {"a": features[:, :5]})
    write_hdf5(folder / "shifted.h5", {"a": features + 50})
    write_json(folder / "endless.json", {"a": {"timestamps": [[0, 1]], "sentences": ["a dog sits"]}})
    write_json(folder / "others.json", {"other": entry()})
    return {"run": shapes / "run", "video": video, "here": folder}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{here}/foreign {video}", "cannot compute from video"),
        ("{run} nowhere.mp4", "does not exist"),
        ("{run} {here}/others.json", "Cannot read the video"),
        ("{run} {here}", "holds no videos"),
        ("{run} {here}/slow.h5", "--ignore-feature-space"),
        ("{run} {here}/slow.h5 {video}", "Give each video once"),
        ("{run} {here}/narrow.h5", "--duration"),
        ("{run} {here}/narrow.h5 --duration 5", "width 5"),
        ("{run} {here}/shifted.h5 --duration 5", "unfamiliar-features"),
        ("{run} {here}/shifted.h5 --references {here}/endless.json", "--duration"),
        ("{run} {video} --duration 5", "for feature files"),
        ("{run} {video} --span 3 2", "--span 3 2"),
        ("{run} {video} --span 3 200", "goes past"),
        ("{run} {video} --span 0 1 --clip", "either"),
        ("{run} {video} --references {here}/others.json", "No video of"),
        ("{run} {video} --spoken-language de", "--spoken-language is for a model that uses speech"),
        ("{run} {video} --detail 2", "--detail is for captions without a model"),
        ("{run} {video} --beam-size 0", "beam_size"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(mistakes, tmp_path, capsys, words, cause):
    with pytest.raises(SystemExit):
        caption(*words.format(**mistakes).split(), out=tmp_path / "out")
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("error: ") and cause in line and list(tmp_path.iterdir()) == []


def test_another_feature_space_can_be_accepted(mistakes, tmp_path):
    words = (mistakes["run"], mistakes["here"] / "slow.h5", "--ignore-feature-space", "--clip")
    assert len(caption(*words, out=tmp_path)["train_0000"]) == 1


@pytest.mark.parametrize(
    ("change", "duration", "cause"),
    [
        (lambda rows: rows, None, "needs a duration"),
        (lambda rows: rows[:0], 5, "of shape"),
        (lambda rows: rows.T, 5, "of shape"),
        (lambda rows: rows * np.nan, 5, "NaN"),
        (lambda rows: np.zeros((4, 8, 8, 3)), 5, "uint8 frames"),
    ],
)
def test_a_wrong_array_is_refused(shapes, captioner, change, duration, cause):
    with pytest.raises(EventcapError, match=cause):
        captioner(change(first_video(shapes)[1]), duration=duration)


@pytest.mark.real_data
def test_a_real_video_is_given_back_through_a_hub_backbone(real_data, tmp_path):
    video = real_data / "videos/v_GGSY1Qvo990.mp4"
    annotation = json.loads((real_data / "activitynet/val_1.json").read_text())[video.stem]
    features = eventcap.extract(video, out=tmp_path / "f.h5", backbone="facebook/dinov2-small", frame_rate=1)
    truth = write_json(tmp_path / "train.json", {video.stem: annotation})
    shards = eventcap.prepare(truth, features=features, out=tmp_path / "shards")
    events = Captioner.load(
        eventcap.run_finetuning(tiny(shards, 120, finetune__batch_size=1), tmp_path / "run")
    )(video)
    assert [event.sentence for event in events] == [
        text.strip(" .").lower() for text in annotation["sentences"]
    ]
    times = np.array([(event.start, event.end) for event in events])
    assert times == pytest.approx(np.array(annotation["timestamps"]), abs=0.51)  # half a row
