"""Do chapters start where the topic changes, and do their titles name it?

    python benchmarks/chapters.py joins TRANSCRIPTS ANNOTATIONS --out FOLDER
    python benchmarks/chapters.py talks --out FOLDER

joins  Twenty still videos, each joined from three to six of YouCook2's timed validation transcripts. The
       describer is a toy, since the picture says nothing. The settings were chosen on training transcripts.
talks  A talk on five topics, spoken by espeak-ng in English and German, over its slides and over one picture.
"""

import json
import random
import sys
from itertools import accumulate
from pathlib import Path
from subprocess import run

import av
import numpy as np
import tyro
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

import eventcap
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.cues import read_cues
from eventcap.inference.subtitles import to_vtt
from eventcap.video.io import MP4_SAMPLE_RATE, encode_mp4

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from describer_cases import save_describer

_VIDEOS, _TOLERANCE = 20, 20.0
_TALKS = {
    "en": {
        "The Moon": "We start with the moon. The moon goes around the earth once a month. Its gravity makes "
        "the tides of the sea. Twelve astronauts have walked on the moon and brought back rocks.",
        "Coffee": "My second topic is coffee. Coffee beans grow on farms in Brazil and Ethiopia. They are "
        "roasted, ground and brewed with hot water. A cup of coffee has enough caffeine to keep you awake.",
        "Football": "Now let us talk about football. Two teams of eleven players try to score goals. A match "
        "lasts ninety minutes, and the referee punishes fouls. The best teams play in the world cup.",
        "Elephants": "Next we come to elephants. They are the largest animals on land. An elephant drinks "
        "with its trunk and eats grass all day. The herd is led by the oldest female.",
        "Passwords": "The last topic is passwords. A good password is long and hard to guess. Never use the "
        "same password for two accounts. A password manager on your computer can remember them all.",
    },
    "de": {
        "Der Mond": "Wir beginnen mit dem Mond. Der Mond kreist einmal im Monat um die Erde. Seine "
        "Schwerkraft macht Ebbe und Flut. Zwölf Astronauten sind auf dem Mond gelandet.",
        "Kaffee": "Mein zweites Thema ist der Kaffee. Die Bohnen wachsen in Brasilien und Äthiopien. Man "
        "röstet sie und kocht sie mit heißem Wasser. Eine Tasse Kaffee macht am Morgen wach.",
        "Fußball": "Jetzt sprechen wir über Fußball. Zwei Mannschaften mit elf Spielern wollen Tore "
        "schießen. Ein Spiel dauert neunzig Minuten. Die besten spielen bei der Weltmeisterschaft.",
        "Elefanten": "Nun kommen wir zu den Elefanten. Sie sind die größten Tiere an Land. Ein Elefant "
        "trinkt mit dem Rüssel und frisst den ganzen Tag Gras. Die älteste Kuh führt die Herde.",
        "Passwörter": "Das letzte Thema sind Passwörter. Ein gutes Passwort ist lang und schwer zu erraten. "
        "Jedes Konto braucht ein eigenes Passwort. Ein Programm auf dem Computer kann sie speichern.",
    },
}


def joins(transcripts: Path, annotations: Path, /, *, out: Path, pauses: bool = True) -> None:
    """--no-pauses cuts the silence before each transcript's first phrase, so that none marks a join."""
    speech, annotated = json.loads(transcripts.read_text()), json.loads(annotations.read_text())["database"]
    names = sorted(name for name in speech if annotated[name]["subset"] == "validation")
    (videos := out / "videos").mkdir(parents=True, exist_ok=True)
    draw, truth = random.Random(0), {}
    for number in range(_VIDEOS):
        parts = [speech[name] for name in draw.sample(names, draw.randint(3, 6))]
        phrases, starts, end = [], [], 0.0
        for part in parts:
            starts.append(end)
            zero = end if pauses else end - part[0]["start"]
            phrases += [Prediction(zero + each["start"], zero + each["end"], each["text"]) for each in part]
            end = phrases[-1].end
        (videos / f"{number}.vtt").write_text(to_vtt(phrases), "utf-8")
        (videos / f"{number}.mp4").write_bytes(encode_mp4([Image.new("RGB", (32, 18), "teal")] * int(end), 1))
        truth[str(number)] = starts[1:], end
    eventcap.caption(videos, transcripts=videos, describer=save_describer(out / "toy"), out=out / "captions")

    def equal_pieces(count: int | None) -> dict[str, list[float]]:
        return {
            name: np.linspace(0, end, (count or len(starts) + 1) + 1)[1:-1].tolist()
            for name, (starts, end) in truth.items()
        }

    answers = {
        "chapters": {
            name: [cue.start for cue in read_cues((out / f"captions/chapters/{name}.vtt").read_text())][1:]
            for name in truth
        },
        "equal pieces, as many as there are transcripts": equal_pieces(None),
    } | {f"{count} equal pieces": equal_pieces(count) for count in range(3, 7)}
    for title, found in answers.items():
        right = sum(_matches(found[name], starts) for name, (starts, _) in truth.items())
        given, wanted = sum(map(len, found.values())), sum(len(starts) for starts, _ in truth.values())
        print(f"{title}: F1 {200 * right / (given + wanted):.1f} ({right} of {given}, for {wanted} joins)")


def _matches(found: list[float], true: list[float]) -> int:
    """How many found times lie near a true one, each of which counts once."""
    left = list(true)
    for time in found:
        if near := [each for each in left if abs(each - time) <= _TOLERANCE]:
            left.remove(near[0])
    return len(true) - len(left)


def talks(*, out: Path) -> None:
    (videos := out / "videos").mkdir(parents=True, exist_ok=True)
    for language, talk in _TALKS.items():
        sounds = [_spoken(text, language, out / "speech.wav") for text in talk.values()]
        seconds = [sound.shape[1] // MP4_SAMPLE_RATE for sound in sounds]
        slides = [_slide(title, text) for title, text in talk.items()]
        for kind, pictures in (("slides", slides), ("still", [_slide("Evening lecture", "")] * len(talk))):
            frames = [picture for picture, count in zip(pictures, seconds, strict=True) for _ in range(count)]
            (videos / f"{language}-{kind}.mp4").write_bytes(encode_mp4(frames, 1, sound=np.hstack(sounds)))
        print(f"The topics in {language} start at", *accumulate(seconds[:-1], initial=0))
    for name in eventcap.caption(videos, speech=True, out=out / "captions"):
        print(name, (out / f"captions/chapters/{name}.txt").read_text("utf-8"), sep="\n")


def _spoken(text: str, language: str, file: Path) -> np.ndarray:
    """The sound, with silence up to the next whole second."""
    run(["espeak-ng", "-v", language, "-s", "140", "-w", file, text], check=True)
    resampler = av.AudioResampler("fltp", "stereo", MP4_SAMPLE_RATE)
    with av.open(file) as container:
        frames = [*container.decode(audio=0), None]
    sound = np.hstack([piece.to_ndarray() for frame in frames for piece in resampler.resample(frame)])
    return np.pad(sound, ((0, 0), (0, -sound.shape[1] % MP4_SAMPLE_RATE)))


def _slide(title: str, text: str) -> Image.Image:
    slide, font = Image.new("RGB", (640, 360), "white"), findfont("DejaVu Sans")
    ImageDraw.Draw(slide).text((40, 30), title, "black", ImageFont.truetype(font, 40))
    bullets = "\n\n".join(f"• {sentence}" for sentence in text.split(". ")[1:])
    ImageDraw.Draw(slide).text((40, 130), bullets, "black", ImageFont.truetype(font, 16))
    return slide


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"joins": joins, "talks": talks}, description=__doc__)
