"""Whether the transcriber keeps every word and its time, on three minutes of steady speech from espeak-ng.

    python benchmarks/transcription.py [--transcriber NAME] [--pause SECONDS] [--speed WORDS] [--seed N]

A word is lost if the transcript has nothing in its place. A misheard word is counted apart.
"""

import argparse
import random
import re
import subprocess
import tempfile
from difflib import SequenceMatcher
from fractions import Fraction
from itertools import product
from pathlib import Path

import av
import numpy as np

from eventcap.models.hub import DEFAULT_TRANSCRIBER
from eventcap.video.sound import SAMPLE_RATE
from eventcap.video.speech import Transcriber

WHO = ("The teacher", "My brother", "A young woman", "The doctor", "Our neighbor", "The old farmer")
DOES = ("opens the window", "paints the table", "carries a basket", "finds a letter", "washes the dishes")
WHEN = ("in the morning", "after dinner", "every weekend", "before the meeting")


def speak(sentence, speed, file):
    subprocess.run(["espeak-ng", "-z", "-v", "en-us", "-s", str(speed), "-w", file, sentence], check=True)
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    with av.open(file) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([piece.to_ndarray()[0] for frame in frames for piece in resampler.resample(frame)])


def write_talk(path, seconds, pause, speed, seed):
    """Write a video, and return each word with its time. A sentence's words share its length evenly."""
    sentences = [" ".join(parts) + "." for parts in product(WHO, DOES, WHEN)]
    random.Random(seed).shuffle(sentences)
    sound, words = np.zeros(0, np.int16), []
    while len(sound) < seconds * SAMPLE_RATE:
        spoken = speak(sentence := sentences.pop(), speed, path.with_suffix(".wav"))
        times = np.linspace(len(sound), len(sound) + len(spoken), len(split(sentence)), endpoint=False)
        words += zip(split(sentence), times / SAMPLE_RATE, strict=True)
        sound = np.concatenate([sound, spoken, np.zeros(round(pause * SAMPLE_RATE), np.int16)])
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", 1, width=16, height=16)
        audio = container.add_stream("flac", SAMPLE_RATE, layout="mono")
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
        frame = av.AudioFrame.from_ndarray(sound[None], layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, 0, Fraction(1, SAMPLE_RATE)
        container.mux([*audio.encode(frame), *audio.encode()])
    return words


def split(text):
    return re.findall(r"\w+", text.lower())


def compare(spoken, phrases):
    """The lost, added and misheard words, and the furthest that a phrase starts from its first word."""
    heard = [
        (word, None if n else phrase.start)
        for phrase in phrases
        for n, word in enumerate(split(phrase.sentence))
    ]
    found = {"lost": [], "added": [], "misheard": [], "start_error": 0.0}
    matcher = SequenceMatcher(None, [word for word, _ in spoken], [word for word, _ in heard], autojunk=False)
    for kind, first, last, start, end in matcher.get_opcodes():
        said, written = spoken[first:last], heard[start:end]
        if kind != "equal":
            found["misheard"] += [word for word, _ in said[: len(written)]]
            found["lost"] += [f"{word} at {time:.0f} s" for word, time in said[len(written) :]]
            found["added"] += [word for word, _ in written[len(said) :]]
        for (_, truth), (_, time) in zip(said, written, strict=False):
            if time is not None:
                found["start_error"] = max(found["start_error"], abs(time - truth))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--transcriber", default=DEFAULT_TRANSCRIBER)
    parser.add_argument("--pause", type=float, default=0.4, help="seconds between sentences")
    parser.add_argument("--speed", type=int, default=150, help="words a minute")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        spoken = write_talk(talk := Path(folder, "talk.mkv"), 180, options.pause, options.speed, options.seed)
        phrases = Transcriber(options.transcriber)(talk)
    found = compare(spoken, phrases)
    print(f"{len(spoken)} words, {len(phrases)} phrases, which start within {found['start_error']:.2f} s")
    for name in ("lost", "added", "misheard"):
        print(f"{name}: {len(found[name])} {found[name]}")


if __name__ == "__main__":
    main()
