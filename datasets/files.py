"""Listing a user's folder, and opening a video file, in the same way for every reader."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg goes by content, and without this list it would draw a text file or follow a playlist's links.
_FORMATS = "mov,matroska,avi,gif,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,dv"


def visible_files(folder: Path) -> dict[Path, Path]:
    """Each file in a folder and its subfolders, by its path from there.

    Hidden files are left out, such as macOS's "._" stubs, and so are the "~$" lock files of Excel.
    """
    return {
        name: file
        for file in sorted(folder.rglob("*"))
        for name in [file.relative_to(folder)]
        if not file.is_dir() and not any(part.startswith((".", "~$")) for part in name.parts)
    }


def open_container(path: Path) -> "InputContainer":
    import av  # slow to import, and most commands read no video

    # PyAV 18 must be told to open a file whose tags are not UTF-8. PyAV 19 does so, and lacks the argument.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    # An absolute path cannot be mistaken for a protocol, as "take:1.mp4" would be.
    return av.open(str(path.absolute()), "r", container_options={"format_whitelist": _FORMATS}, **tags)
