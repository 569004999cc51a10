"""Telling the model from the videos in `eventcap caption [MODEL] VIDEO...`."""

from collections.abc import Sequence
from pathlib import Path

from eventcap.core.errors import EventcapError
from eventcap.core.locations import Location
from eventcap.core.store.addresses import is_address
from eventcap.core.store.contents import CONFIG_FILE
from eventcap.datasets.features import unannotated
from eventcap.video import files
from eventcap.video.io import opened


def split_model(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The model, if the first word names one, and the videos.

    A first word that is not clearly one or the other is an error. Taken for a video, a mistyped model would
    start a download, and give captions by another model than the user meant.
    """
    if "" in words:
        raise EventcapError("A model's or a video's name is empty. Is a shell variable not set?")
    if not words:
        return None, []
    for word in words:
        if not is_address(word):
            Location(word).local("caption")
    first, *others = words
    if is_address(first) or _is_model(path := Path(first)):
        if not others:
            raise EventcapError(f"{first} is a model. Give at least one video after it, or a folder of them.")
        return first, others
    if others and path.suffix.lower() not in (*files.EXTENSIONS, *unannotated.EXTENSIONS):
        _require_videos(path)
    return None, list(words)


def _is_model(path: Path) -> bool:
    """Whether this is a model folder or a finished run, even a damaged one."""
    if any(path.glob("model/*.safetensors")) or (path / "model" / CONFIG_FILE).is_file():
        return True
    # A folder of videos may have a config.json of its own.
    return any(path.glob("*.safetensors")) or ((path / CONFIG_FILE).is_file() and not _holds_videos(path))


def _require_videos(path: Path) -> None:
    if not path.exists():
        hint = " To name a model on huggingface.co, use --describer." if len(path.parts) == 2 else ""
        raise EventcapError(
            f"{path} does not exist, as a model or as a video. Training writes a model to RUN/model.{hint}"
        )
    if not _holds_videos(path):
        raise EventcapError(
            f"{path} is not a model folder, since it has no {CONFIG_FILE}, and it holds no videos either."
        )
    if inner := next(filter(_is_model, sorted(path.glob("[!.]*/"))), None):
        raise EventcapError(
            f"{path} holds both videos and models, such as {inner}. "
            "Name the model's own folder, or to caption without a model, put another video first."
        )


def _holds_videos(path: Path) -> bool:
    if path.is_dir():
        return any(file.suffix.lower() in files.EXTENSIONS for file in path.rglob("*"))
    try:
        with opened(path):
            return True
    except files.UnreadableVideo:
        return False
