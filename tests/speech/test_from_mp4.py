"""From mp4 files to a model and back, with espeak-ng's voice and a real Whisper."""

import shutil
import subprocess
import wave
from fractions import Fraction

import av
import h5py
import numpy as np
import pytest
from helpers import write_json
from speech_cases import CAPTIONS, SAID, SECONDS, SHOWN, story, with_t5

import eventcap
from eventcap.core.types import Prediction
from eventcap.video import speech

RATE = 22_050  # espeak-ng's
TRAINING_ORDERS = ["0213", "1302", "2031", "3120", "1032", "2310", "3201", "0132"]


def write_mp4(path, shown, said=None):
    """A video that shows the events `shown`, and speaks the events `said`. Without those it has no sound."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        video = container.add_stream("h264", 1)
        video.height, video.width = 32, 48
        audio = container.add_stream("aac", RATE, layout="mono") if said else None
        for event in shown:
            pixels = np.full((32, 48, 3), SHOWN.get(event, 128), np.uint8)
            for _ in range(SECONDS):
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(video.encode())
        if audio:
            sound = np.concatenate([spoken(SAID.get(event), path.with_suffix(".wav")) for event in said])
            frame = av.AudioFrame.from_ndarray(sound[None], layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            container.mux(audio.encode(frame) + audio.encode())
    return path


def spoken(text, scratch):
    sound = np.zeros(SECONDS * RATE, np.int16)
    if text:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", scratch, text], check=True)
        with wave.open(str(scratch)) as file:
            voice = np.frombuffer(file.readframes(-1), np.int16)
        sound[RATE // 3 :][: len(voice)] = voice
        scratch.unlink()
    return sound


def test_extract_transcribes_each_video_once_and_prepare_takes_the_speech(tmp_path, t5, monkeypatch, capsys):
    heard = []

    class Parrot:
        """Stands in for Whisper, and says each video's name."""

        def __init__(self, source, precision, language):
            self.folder, self.name, self.checksum, self.language = t5, source, "0123", language

        def __call__(self, path):
            heard.append(path.stem)
            return [Prediction(1, 3, f"This is {path.stem}.")]

    monkeypatch.setattr(speech, "Transcriber", Parrot)
    videos, out = tmp_path / "videos", tmp_path / "features.h5"
    write_mp4(videos / "a.mp4", CAPTIONS)
    eventcap.extract(videos, out=out, backbone="builtin")
    eventcap.extract(videos, out=out, backbone="builtin", transcriber="some/whisper")
    write_mp4(videos / "b.mp4", CAPTIONS[::-1])
    for flags in ({"transcriber": "some/whisper"}, {"transcriber": "some/whisper"}, {}):
        eventcap.extract(videos, out=out, backbone="builtin", **flags)
    assert heard == ["a", "b"] and "replaces" not in capsys.readouterr().err

    shards = eventcap.prepare(features=out, out=tmp_path / "shards")
    assert eventcap.inspect(shards)["with_speech"] == 2
    model = eventcap.run_finetuning(with_t5(t5, shards, 1, finetune__task="captioning"), tmp_path / "run")
    assert "some/whisper" in (model / "config.json").read_text()
    from_video = eventcap.caption(model, videos / "a.mp4", out=tmp_path / "from-video", clip=True)
    assert heard == ["a", "b", "a"]
    assert eventcap.caption(model, out, out=tmp_path / "from-file", clip=True)["a"] == from_video["a"]

    for _ in range(2):
        eventcap.extract(videos / "b.mp4", out=out, backbone="builtin", spoken_language="de")
    assert heard == ["a", "b", "a", "b"]
    eventcap.extract(write_mp4(videos / "c.mp4", CAPTIONS), out=out, backbone="builtin")
    with pytest.raises(eventcap.EventcapError, match=r"c in .*features\.h5 has none"):
        eventcap.caption(model, out, out=tmp_path / "from-file", clip=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_one_model_gets_events_by_ear_and_by_eye_from_the_mp4(tmp_path, t5):
    orders = {name: [CAPTIONS[int(digit)] for digit in name] for name in TRAINING_ORDERS}
    for name, order in orders.items():
        write_mp4(tmp_path / "videos" / f"{name}.mp4", order, order)
    features = eventcap.extract(
        tmp_path / "videos",
        out=tmp_path / "features.h5",
        backbone="builtin",
        transcriber="openai/whisper-tiny",
    )
    with h5py.File(features) as file:
        print(*(f"{name}: {file[name].attrs['speech']}" for name in file), sep="\n")  # shown on a failure
    annotations = write_json(tmp_path / "a.json", {name: story(order)[0] for name, order in orders.items()})
    shards = eventcap.prepare(annotations, features=features, out=tmp_path / "shards")
    captioner = eventcap.Captioner.load(eventcap.run_finetuning(with_t5(t5, shards, 120), tmp_path / "run"))

    def captions(shown, said):
        return [event.sentence for event in captioner(write_mp4(tmp_path / "new.mp4", shown, said))]

    onions, water, red, blue = CAPTIONS
    order = [onions, blue, water, red]
    assert captions(order, order) == order
    assert captions(order, [water, blue, onions, red]) == [water, blue, onions, red]
    assert captions([onions, red, water, blue], order) == [onions, red, water, blue]
    assert {red, blue} <= set(captions(order, None))
