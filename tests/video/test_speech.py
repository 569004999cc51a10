import shutil
import subprocess
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from video_cases import grey, write_video

from eventcap.video.speech import SAMPLE_RATE, Transcriber, read_sound


def with_sound(path, sound, rate=SAMPLE_RATE, delay=0):
    """A still video whose sound track starts after `delay` seconds."""
    with av.open(str(path), "w") as container:
        video, audio = container.add_stream("h264", 1), container.add_stream("pcm_s16le", rate, layout="mono")
        video.height, video.width = 32, 48
        for _ in range(delay + len(sound) // rate):
            container.mux(video.encode(av.VideoFrame.from_ndarray(grey(9), "rgb24")))
        container.mux(video.encode())
        for first in range(0, len(sound), rate):
            frame = av.AudioFrame.from_ndarray(
                sound[None, first : first + rate].astype(np.int16), layout="mono"
            )
            frame.sample_rate, frame.pts, frame.time_base = rate, delay * rate + first, Fraction(1, rate)
            container.mux(audio.encode(frame))
    return path


def test_sound_keeps_the_videos_clock(tmp_path):
    sound = np.concatenate(list(read_sound(with_sound(tmp_path / "a.mkv", np.full(44100, 8000), 44100, 3))))
    assert len(sound) / SAMPLE_RATE == pytest.approx(4, abs=0.01)
    assert np.argmax(sound > 0.1) / SAMPLE_RATE == pytest.approx(3, abs=0.01)


def test_a_sound_track_that_cannot_be_decoded_draws_a_warning_and_a_missing_one_does_not(tmp_path, capsys):
    assert list(read_sound(write_video(tmp_path / "silent.mp4", [grey(9)]))) == []
    assert not capsys.readouterr().err
    video = with_sound(tmp_path / "a.mkv", np.full(SAMPLE_RATE, 8000))
    video.write_bytes(video.read_bytes().replace(b"A_PCM/INT/LIT", b"A_NEW/INT/LIT"))  # an unknown codec
    assert list(read_sound(video)) == []
    assert "a.mkv cannot be decoded" in capsys.readouterr().err


@pytest.mark.real_data
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
def test_whisper_writes_down_speech_and_nothing_for_music(real_data, tmp_path):
    words = "Now put the onions in the pan, and add some water."
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "a.wav", words], check=True)
    with wave.open(str(tmp_path / "a.wav")) as file:
        rate, speech = file.getframerate(), np.frombuffer(file.readframes(-1), np.int16)
    time = np.arange(rate // 2) / rate
    notes = [
        sum(np.sin(2 * np.pi * pitch * k * time) / k for k in (1, 1.5, 2)) for pitch in (262, 330, 392, 294)
    ]
    music = np.tile(np.concatenate(notes * np.exp(-4 * time)), 15) * 5000
    video = with_sound(tmp_path / "a.mkv", np.concatenate([music, np.zeros(30 * rate), speech]), rate)

    phrases = Transcriber()(video)
    assert "add some water" in " ".join(phrase.sentence for phrase in phrases)
    assert all(60 <= phrase.start < phrase.end <= 60 + len(speech) / rate + 0.01 for phrase in phrases)
