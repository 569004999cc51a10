"""Finding video files, naming them, and going through them without losing the rest to a bad one."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from eventcap.core.console import progress_bar, say, warn
from eventcap.core.errors import EventcapError, name_some
from eventcap.datasets.ids import VIDEO_EXTENSIONS

EXTENSIONS = VIDEO_EXTENSIONS
_FINGERPRINT_BYTES = 2**16

Result = TypeVar("Result")
OnProgress = Callable[[float], None]  # is told how many seconds of a video are done


class UnreadableVideo(EventcapError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the video {path}: {reason}.")


def find_videos(paths: Sequence[Path]) -> dict[str, Path]:
    """Each video by its id: the file's name, or its path inside a given folder, less the extension."""
    if not paths:
        raise EventcapError("Give at least one video, or a folder of them.")
    videos: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise EventcapError(f"The video {path} does not exist.")
        files = _videos_in(path) if path.is_dir() else {PurePosixPath(path.name): path}
        for name, file in files.items():
            # Ids go into HDF5, JSON and HTML, which a name in another encoding than UTF-8 would break.
            video_id = os.fsencode(name.with_suffix("")).decode(errors="backslashreplace")
            if videos.setdefault(video_id, file).resolve() != file.resolve():
                raise EventcapError(
                    f"{videos[video_id]} and {file} would share the id {video_id}. Rename one."
                )
    return videos


def fingerprint(path: Path) -> str:
    """A hash of a file's size and two ends, which shows that it was replaced without reading it all."""
    try:
        with path.open("rb") as file:
            head = file.read(_FINGERPRINT_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _FINGERPRINT_BYTES, 0))
            return hashlib.sha256(head + file.read() + str(size).encode()).hexdigest()[:16]
    except OSError as error:
        raise UnreadableVideo(path, str(error.strerror)) from None


def each_readable(
    videos: Mapping[str, Path], description: str, work: Callable[[str, OnProgress], Result]
) -> Iterator[tuple[str, Result]]:
    """Do `work` on each id, under a progress bar. Unreadable videos are listed, and left out."""
    faults: dict[str, UnreadableVideo] = {}
    with progress_bar() as bar:
        task = bar.add_task(description, total=len(videos), status="")

        def show(seconds: float) -> None:
            bar.update(task, status=f"{video_id:.30} {seconds // 60:.0f}:{int(seconds % 60):02d}")

        for video_id in videos:
            try:
                result = work(video_id, show)
            except UnreadableVideo as fault:
                if len(videos) == 1:
                    raise
                faults[video_id] = fault
                warn(str(fault))
            else:
                yield video_id, result
            bar.advance(task)
    if len(faults) == len(videos):
        raise EventcapError(f"None of the {len(videos):,} videos can be read.")
    if faults:
        warn(f"{len(faults):,} of {len(videos):,} videos are unreadable, and left out: {name_some(faults)}.")


def _videos_in(folder: Path) -> dict[PurePosixPath, Path]:
    # Hidden files include the "._" stubs that macOS leaves beside each video.
    files = {
        name: file
        for file in sorted(folder.rglob("*"))
        for name in [PurePosixPath(file.relative_to(folder).as_posix())]
        if not file.is_dir() and not any(part.startswith(".") for part in name.parts)
    }
    found = {name: file for name, file in files.items() if file.suffix.lower() in EXTENSIONS}
    if not found:
        raise EventcapError(f"{folder} holds no videos. They should end in {', '.join(EXTENSIONS)}.")
    if skipped := Counter(
        name.suffix.lower() or "without an extension" for name in files if name not in found
    ):
        kinds = name_some(f"{count:,} {kind}" for kind, count in skipped.most_common())
        say(f"Skipped {skipped.total():,} files in {folder} that are not named as videos: {kinds}.")
    return found
