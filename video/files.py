"""Finding video files, naming them, and going through them without losing the rest to a bad one."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from eventcap.core.console import progress_bar, say, warn
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import delete, write_file
from eventcap.core.refusals import refuse
from eventcap.datasets.files import visible_files
from eventcap.datasets.identity import Identity, identify
from eventcap.datasets.ids import VIDEO_EXTENSIONS

_UNREADABLE = ".unreadable"  # the suffix of the file in which a part lists its unreadable videos

OnProgress = Callable[[float], None]  # is called with how many seconds of a video are done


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
        files = _videos_in(path) if path.is_dir() else {Path(path.name): path}
        for name, file in files.items():
            # Ids go into HDF5, JSON and HTML, which a name in another encoding than UTF-8 would break.
            video_id = os.fsencode(name.with_suffix("").as_posix()).decode(errors="backslashreplace")
            if videos.setdefault(video_id, file).resolve() != file.resolve():
                raise EventcapError(
                    f"{videos[video_id]} and {file} would share the id {video_id}. Rename one."
                )
    return videos


def identify_video(file: Path, place: str, earlier: Identity | None = None) -> Identity:
    try:
        return identify(file, place, earlier)
    except OSError as error:
        raise UnreadableVideo(file, str(error.strerror)) from None


class Attempts:
    """A command's progress through its videos. An unreadable one is noted, and does not stop the others.

    The command fails for them only after it has written the rest. In parts, only the one that joins fails,
    since a launcher would stop all its ranks at the first failure.
    """

    def __init__(self, description: str, is_only_video: bool) -> None:
        self.unreadable: list[str] = []
        self._description, self._is_only_video = description, is_only_video
        self._show: Callable[[str], None] = lambda status: None

    def track(self, names: Sequence[str]) -> Iterator[str]:
        """Go through videos or tars under a progress bar."""
        with progress_bar() as bar:
            task = bar.add_task(self._description, total=len(names), status="")
            self._show = lambda status: bar.update(task, status=status)
            for name in names:
                yield name
                bar.advance(task)

    @contextmanager
    def at(self, video_id: str, file: Path, label: str | None = None) -> Iterator[OnProgress]:
        """The block reads one video. Messages call its file `label`."""
        try:
            yield lambda seconds: self._show(f"{video_id:.30} {seconds // 60:.0f}:{int(seconds % 60):02d}")
        except UnreadableVideo as fault:
            if self._is_only_video:
                raise
            self.unreadable.append(video_id)
            warn(str(fault).replace(str(file), label or str(file)))

    def save(self, part: Path) -> None:
        if self.unreadable:
            write_file(part.with_suffix(_UNREADABLE), json_bytes(self.unreadable))
        else:
            delete(part.with_suffix(_UNREADABLE))

    def load(self, parts: Sequence[Path]) -> None:
        files = (part.with_suffix(_UNREADABLE) for part in parts)
        self.unreadable = [video_id for file in files if file.exists() for video_id in read_json(file)]

    def none_readable(self) -> EventcapError:
        count = len(self.unreadable)
        return EventcapError(
            f"None of the {count:,} videos can be read." if count > 1 else "Found no readable video."
        )

    def refuse_unreadable(self, out: Path) -> None:
        if names := sorted(set(self.unreadable)):
            refuse(
                "unreadable-videos",
                f"{counted(len(names), 'unreadable video is', 'unreadable videos are')} left out: "
                f"{name_some(names)}. The others are in {out}.",
                "Repair or remove what is unreadable, and run the command again.",
            )


def _videos_in(folder: Path) -> dict[Path, Path]:
    files = visible_files(folder)
    found = {name: file for name, file in files.items() if file.suffix.lower() in VIDEO_EXTENSIONS}
    if not found:
        raise EventcapError(f"{folder} holds no videos. They should end in {', '.join(VIDEO_EXTENSIONS)}.")
    skipped = Counter(name.suffix.lower() or "without an extension" for name in files if name not in found)
    if skipped:
        kinds = name_some(f"{count:,} {kind}" for kind, count in skipped.most_common())
        say(f"Skipped {counted(skipped.total(), 'file')} in {folder} without a video's extension: {kinds}.")
    return found
