"""The demo's data: short videos of shapes that appear, move and change, with their annotations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from eventcap.core.console import track
from eventcap.core.files import json_bytes
from eventcap.core.outputs import publish_or_keep
from eventcap.video.io import encode_mp4

_FRAME_RATE = 6
_WIDTH, _HEIGHT = 192, 120
_BACKGROUND = (24, 26, 34)
_COLOURS = {
    "red": (235, 60, 60),
    "green": (50, 210, 60),
    "blue": (55, 125, 240),
    "yellow": (240, 215, 50),
    "purple": (200, 60, 225),
}
_CORNERS = {"circle": 0, "square": 4, "triangle": 3}
# What each action adds to a shape's x, y and radius, in pixels.
_ACTIONS = {
    "slides to the left": (-100, 0, 0),
    "slides to the right": (100, 0, 0),
    "rises": (0, -60, 0),
    "falls": (0, 60, 0),
    "grows": (0, 0, 26),
    "shrinks": (0, 0, -26),
}


@dataclass(frozen=True)
class Scene:
    """One event: a shape is on screen from frame `first` until frame `last`."""

    first: int
    last: int
    colour: str
    shape: str
    action: str
    place: tuple[float, float, float]  # the shape's x, y and radius half-way through the event

    @property
    def sentence(self) -> str:
        return f"a {self.colour} {self.shape} {self.action}"


def render_videos(
    folder: Path, videos: dict[str, int], seed: int = 0, events: range = range(1, 5), overwrite: bool = False
) -> None:
    """Write each split's number of videos to videos/, and its annotations in ActivityNet's layout."""
    rng = np.random.default_rng(seed)
    for split, count in videos.items():
        annotations = {}
        for number in track(range(count), f"render {split}", count):
            video_id = f"{split}_{number:04d}"
            scenes = list(_scenes(rng, int(rng.choice(events))))
            frames = scenes[-1].last + _frames(rng, 0, 3)
            pictures = (_draw(scenes, frame) for frame in range(frames))
            film = encode_mp4(pictures, _FRAME_RATE)
            publish_or_keep(folder / "videos" / f"{video_id}.mp4", film, overwrite=overwrite)
            annotations[video_id] = {
                "duration": frames / _FRAME_RATE,
                "timestamps": [[scene.first / _FRAME_RATE, scene.last / _FRAME_RATE] for scene in scenes],
                "sentences": [scene.sentence for scene in scenes],
            }
        publish_or_keep(folder / f"{split}.json", json_bytes(annotations), overwrite=overwrite)


def _scenes(rng: np.random.Generator, count: int) -> Iterator[Scene]:
    """Events one after another, most with an empty screen before them."""
    last = 0
    for _ in range(count):
        first = last + _frames(rng, 0, 2.5)
        last = first + _frames(rng, 2, 5)
        colour, shape, action = (str(rng.choice(list(words))) for words in (_COLOURS, _CORNERS, _ACTIONS))
        radius = rng.uniform(20, 27) + abs(_ACTIONS[action][2]) / 3
        reach = radius + (np.abs(_ACTIONS[action][:2]) + abs(_ACTIONS[action][2])) / 2
        x, y = rng.uniform(reach, (_WIDTH, _HEIGHT) - reach)
        yield Scene(first, last, colour, shape, action, (x, y, radius))


def _frames(rng: np.random.Generator, least: float, most: float) -> int:
    return round(rng.uniform(least, most) * _FRAME_RATE)


def _draw(scenes: list[Scene], frame: int) -> Image.Image:
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), _BACKGROUND)
    for scene in scenes:
        if scene.first <= frame < scene.last:
            progress = (frame - scene.first) / (scene.last - scene.first) - 0.5
            x, y, radius = np.add(scene.place, np.multiply(progress, _ACTIONS[scene.action])).tolist()
            pen, colour = ImageDraw.Draw(picture), _COLOURS[scene.colour]
            if corners := _CORNERS[scene.shape]:
                pen.regular_polygon((x, y, radius), corners, fill=colour)
            else:
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return picture
