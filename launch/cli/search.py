"""`eventcap search`."""

from dataclasses import asdict, dataclass
from json import dumps
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Positional

import eventcap
from eventcap.launch.cli.shared import Flat, keywords


@dataclass(frozen=True, kw_only=True)
class SearchFlags:
    folder: Annotated[Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A folder that `caption` wrote."""
    text: Positional[str]
    """What to find, in quotes, such as "she flips the pancake"."""
    top: Annotated[int, tyro.conf.arg(metavar="N")] = 10
    """How many events to list."""
    cut: Annotated[Path | None, tyro.conf.arg(metavar="FOLDER")] = None
    """Also write these events as clips, with their sound."""
    json: bool = False
    """Print a JSON list of {video, start, end, sentence, score}."""
    backbone: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The name or folder of a SigLIP or CLIP model for the pictures, in place of SigLIP base."""
    embedder: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The same for captions and speech: a sentence-transformers model, in place of all-MiniLM-L6-v2."""


def search(flags: Flat[SearchFlags]) -> None:
    """Find the events of a caption folder that match a text, by their pictures, captions and speech."""
    options = keywords(flags)
    del options["json"]
    hits = eventcap.search(**options)
    if flags.json:
        print(dumps(list(map(asdict, hits)), indent=2))
        return
    for hit in hits:
        line = f"{hit.video}  {_clock(hit.start)}-{_clock(hit.end)}  {hit.sentence}"
        print("".join(letter if letter.isprintable() else " " for letter in line))


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return (
        f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else str(minutes)
    ) + f":{tenths / 10:04.1f}"
