import shutil
import subprocess
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from video_cases import grey, write_video

from eventcap.core.errors import EventcapError
from eventcap.core.refusals import accepting
from eventcap.core.types import Prediction
from eventcap.video import speech as transcription
from eventcap.video.files import UnreadableVideo
from eventcap.video.sound import SAMPLE_RATE, read_sound
from eventcap.video.speech import Transcriber, language_code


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


def with_tracks(path, *tracks, start=lambda second: second):
    """Each track is a disposition and a level for each channel, which lasts three seconds."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mjpeg", 1, width=48, height=32, pix_fmt="yuvj420p")
        streams = [container.add_stream("pcm_s16le", SAMPLE_RATE, layout="stereo") for _ in tracks]
        for stream, (disposition, _) in zip(streams, tracks, strict=True):
            stream.disposition = disposition
        for second in range(3):
            picture = av.VideoFrame.from_ndarray(grey(9), "rgb24")
            picture.pts = start(second)
            container.mux(video.encode(picture))
            for stream, (_, levels) in zip(streams, tracks, strict=True):
                samples = np.tile(np.int16(np.multiply(levels, 2**15)), (1, SAMPLE_RATE))
                frame = av.AudioFrame.from_ndarray(samples, layout="stereo")
                frame.sample_rate, frame.pts = SAMPLE_RATE, start(second) * SAMPLE_RATE
                container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize(
    "tracks",
    [
        [(0, (0.5, 0.5)), (Disposition.default, (0.25, 0.25))],
        [(Disposition.comment, (0.5, 0.5)), (0, (0.25, 0.25)), (0, (0.5, 0.5))],
        [(0, (0.25, -0.25))],
        [(0, (0, 0.5))],
    ],
    ids=["default track", "commentary first", "inverted channel", "one channel"],
)
def test_the_sound_is_what_a_listener_hears(tmp_path, tracks):
    sound = np.concatenate(list(read_sound(with_tracks(tmp_path / "a.mkv", *tracks))))
    assert len(sound) == 3 * SAMPLE_RATE and np.allclose(sound, 0.25)


@pytest.mark.parametrize("jump", [1000, 36_000])
def test_sound_goes_on_with_the_pictures_where_the_clock_jumps(tmp_path, jump):
    video = with_tracks(tmp_path / "a.mkv", (0, (0.25, 0.25)), start=lambda n: n + jump * (n > 0))
    assert np.array_equal(np.concatenate(list(read_sound(video))), np.full(3 * SAMPLE_RATE, 0.25))


def test_a_sound_track_that_cannot_be_decoded_is_refused_and_a_missing_one_is_not(tmp_path, capsys):
    assert list(read_sound(write_video(tmp_path / "silent.mp4", [grey(9)]))) == []
    assert not capsys.readouterr().err
    video = with_sound(tmp_path / "a.mkv", np.full(SAMPLE_RATE, 8000))
    video.write_bytes(video.read_bytes().replace(b"A_PCM/INT/LIT", b"A_NEW/INT/LIT"))  # an unknown codec
    with pytest.raises(UnreadableVideo, match=r"a\.mkv: its sound .* --accept damaged-sound"):
        list(read_sound(video))
    with accepting("damaged-sound"):
        assert list(read_sound(video)) == []


def test_a_language_is_named_by_its_code_or_in_english():
    assert set(map(language_code, ["de", "DE", "de-DE", "de_AT", "German"])) == {"de"}
    assert [language_code(each) for each in ("zh-Hans", "nb", "Haitian Creole")] == ["zh", "no", "ht"]
    with pytest.raises(EventcapError, match=r"--spoken-language xx is no language.* de "):
        Transcriber("some/whisper", language="xx")


class Hasty(Transcriber):
    """Hears each beep as a word that gives its level and length, and has Whisper's faults.

    It stops after a few phrases, and starts each one where the one before ended.
    """

    def __init__(self, most):
        self._most, self._languages = most, {}

    def _decode(self, sound, votes):
        self._sound = sound
        return []

    def _phrases(self, tokens, seconds):
        beeps = np.flatnonzero(np.diff(np.abs(self._sound) > 0.05, prepend=False, append=False)).reshape(
            -1, 2
        )
        phrases, start = [], 0.0
        for first, last in beeps[: self._most]:
            word = f"{abs(self._sound[first]):.2f} {(last - first) // 1600}"
            phrases.append(Prediction(start, start := last / SAMPLE_RATE, word))
        return phrases


@settings(max_examples=10, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.integers(3, 250), st.integers(6, 60)), min_size=10, max_size=15), st.integers(1, 30)
)
def test_no_word_is_lost_cut_or_doubled_at_a_windows_edge_and_none_starts_early(tenths, most):
    pieces, starts, words = [], [], []
    for number, (pause, length) in enumerate(tenths):
        pieces.append(np.zeros(1600 * pause, np.float32))
        starts.append(sum(map(len, pieces)) / SAMPLE_RATE)
        pieces.append(np.tile(np.float32([1, -1]) * (level := 0.1 + number / 100), 800 * length))
        words.append(f"{level:.2f} {length}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transcription, "read_sound", lambda path: iter([*pieces, np.zeros(1600, np.float32)]))
        phrases = Hasty(most)(None)
    assert [phrase.sentence for phrase in phrases] == words
    assert np.allclose([phrase.start for phrase in phrases], starts, atol=0.1)


def test_a_scrap_that_fills_the_music_is_dropped_and_a_drill_is_not():
    def repeated(sentence):
        return [Prediction(start, start + 2, sentence) for start in range(0, 8, 2)]

    drill = repeated("One, two, three, four.")
    assert list(transcription._without_echoes(repeated("nd") + drill)) == drill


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
