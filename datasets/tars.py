"""Other people's WebDataset tars: finding them, reading their samples, and the text beside each video.

WebDataset's own way to open a URL runs a shell, and its decoders unpickle. Neither is used here: a remote
tar is downloaded as remote shards are, and the library only splits it into members, which stay bytes.
"""

import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from braceexpand import braceexpand

from eventcap.core.errors import EventcapError
from eventcap.core.files import parse_json
from eventcap.core.settings import Settings
from eventcap.core.types import AnyPath, Event
from eventcap.datasets.annotations.read import read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.shards.locations import is_url, open_folder, without_secrets

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXT_SUFFIXES = (".json", ".txt", ".vtt", ".srt")
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


class TarSample(NamedTuple):
    id: str  # the member's path in the tar, without its extension
    suffix: str
    content: bytes
    texts: dict[str, bytes]  # the text files beside it, by what follows the id in their names


class Text(Settings):
    """What a tar says about a video. Times are seconds from the start of the video that the tar holds."""

    captions: tuple[str, ...] = ()
    subtitles: tuple[tuple[float, float, str], ...] = ()
    duration: float | None = None

    def as_annotations(self, video_id: str, measured: float | None = None) -> RawVideo:
        """Subtitles become timed events. A video that has only captions is a clip."""
        duration = measured or self.duration
        # Subtitles often run past the end, and a clip may carry those of the whole video that it is cut from.
        spans = [(max(start, 0), min(end, duration or end), text) for start, end, text in self.subtitles]
        events = tuple(Event(start, end, (text,)) for start, end, text in spans if start < end)
        captions = None if events else self.captions or None
        return RawVideo(video_id, duration, events, captions, unannotated=captions is None)


def find_tars(location: AnyPath, unless: Collection[str] = ()) -> list[str]:
    """The tars that a path, a URL or a brace pattern names, or none if it names something else.

    A folder stands for the tars in it, unless it holds files with one of the suffixes `unless`.
    """
    text = str(location)
    if os.path.isdir(text):  # noqa: PTH112 - Path.is_dir raises on a bad name
        tars = [str(file) for file in sorted(Path(text).glob("[!.]*")) if file.name.endswith(_TAR_SUFFIXES)]
        return [] if tars and any(file.suffix.lower() in unless for file in Path(text).rglob("*")) else tars
    if not (text.partition("?")[0] if is_url(text) else text).endswith(_TAR_SUFFIXES):
        return []
    try:
        tars = [text] if os.path.lexists(text) else list(braceexpand(text, escape=False))
    except ValueError:
        raise EventcapError(
            f"The braces in {without_secrets(text)} do not match. Write {{000..099}}."
        ) from None
    if absent := next((tar for tar in tars if not is_url(tar) and not Path(tar).is_file()), None):
        raise EventcapError(f"The tar {absent} does not exist.")
    return tars


@contextmanager
def local_tar(location: str, scratch: Path | None = None) -> Iterator[Path]:
    """The tar as a plain file on this machine. One that is remote or compressed is copied first.

    The copy goes into `scratch`, or else into a temporary folder that ends with the block.
    """
    label = without_secrets(location)
    with tempfile.TemporaryDirectory(prefix="eventcap-") as temporary:
        path, folder = Path(location), scratch or Path(temporary)
        try:
            if is_url(location):
                url = urlsplit(location)
                parent, _, name = url.path.rpartition("/")
                with (path := folder / name).open("wb") as copy:
                    open_folder(url._replace(path=parent).geturl()).stream(name, copy.write)
            if not path.name.endswith(".tar"):
                with gzip.open(path) as packed, (path := folder / f"{path.name}.tar").open("wb") as copy:
                    shutil.copyfileobj(packed, copy)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise _damaged(label, error) from None
        except OSError as error:
            raise EventcapError(
                f"Cannot read or copy {label}: {error.strerror}. Copies go to TMPDIR."
            ) from None
        yield path


def list_members(path: Path, label: str) -> list[tarfile.TarInfo]:
    """The files in a local tar, which must be whole. Only their headers are read."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = [member for member in tar if member.isreg()]
            # tarfile takes a cut or a damaged header for the end of the tar, without a word.
            file.seek(tar.offset)
            if file.read(len(_END_OF_TAR)) != _END_OF_TAR:
                raise _damaged(label, f"it breaks off at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise _damaged(label, error) from None
    except OSError as error:
        raise EventcapError(f"Cannot read {label}: {error.strerror}.") from None
    return members


def read_samples(path: Path, label: str, suffixes: Collection[str]) -> Iterator[TarSample]:
    """Each member of a local tar that has one of the suffixes, with the text files that share its name."""
    from webdataset.tariterators import tar_file_iterator  # imported late, since it imports torch

    names = [member.name for member in list_members(path, label)]
    wanted = {name for name in names if split_name(name)[1] in (*suffixes, *_TEXT_SUFFIXES)}
    with path.open("rb") as file:
        members = tar_file_iterator(file, skip_meta=None, select_files=wanted.__contains__)
        # WebDataset's key ends at a name's first dot, so a.1.mp4 and a.2.mp4 share one. They stay apart here.
        for _, group in groupby(members, lambda each: _key(each["fname"])):
            files = {split_name(each["fname"]): each["data"] for each in group}
            ids = [name for name, suffix in files if suffix in suffixes]
            for (name, suffix), content in files.items():
                if suffix in suffixes:
                    yield TarSample(name, suffix, content, _texts_of(name, ids, files))


def split_name(member: str) -> tuple[str, str]:
    """A member's id and its suffix. A hidden file, such as one of macOS's "._" stubs, gets no suffix."""
    path = PurePosixPath(os.fsencode(member).decode(errors="backslashreplace").lstrip("/"))
    if not path.name or path.name.startswith("."):
        return member, ""
    return str(path).removesuffix(path.suffix), path.suffix.lower()


def read_text_files(texts: Mapping[str, bytes], where: str) -> Text:
    """Read a sample's .txt, its .json as video2dataset writes it, and any .vtt or .srt."""
    try:
        plain = texts.get(".txt", b"").decode("utf-8-sig").strip()
        facts = parse_json(texts.get(".json", b"{}").decode("utf-8-sig"), f"The JSON of {where}")
        caption = plain or facts.get("caption") or []
        youtube = facts.get("yt_meta_dict") or {}
        # A clip's subtitles keep the times of the video that it was cut from.
        [cut] = facts["clips"] if len(facts.get("clips") or ()) == 1 else [None]
        start, end = (read_seconds(time, f"A time of {where}") for time in cut) if cut else (0, None)
        cues = facts.get("clip_subtitles") or facts.get("subtitles") or youtube.get("subtitles") or []
        if isinstance(cues, dict):  # by language
            cues = cues.get("en") or next(iter(cues.values()))
        subtitles = [_subtitle(cue, start, where) for cue in cues if isinstance(cue, dict)]
        lengths = (
            ((facts.get("video_metadata") or {}).get("format") or {}).get("duration"),
            end and end - start,
            facts.get("duration") if isinstance(facts.get("duration"), int | float) else None,
            (youtube.get("info") or {}).get("duration"),
        )
        return Text(
            captions=(caption,) if isinstance(caption, str) else tuple(caption),
            subtitles=tuple(subtitles or _subtitle_file(texts, where)),
            duration=next(filter(None, lengths), None),
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EventcapError(
            f"The text of {where} is not UTF-8, or its JSON is not laid out as video2dataset's is."
        ) from None


def _subtitle(cue: dict[str, Any], origin: float, where: str) -> tuple[float, float, str]:
    start, end = (
        read_seconds(cue[edge], f"A subtitle's time in {where}") - origin for edge in ("start", "end")
    )
    lines = cue["lines"] if "lines" in cue else cue["text"]
    return start, end, lines if isinstance(lines, str) else " ".join(lines)


def _subtitle_file(texts: Mapping[str, bytes], where: str) -> list[tuple[float, float, str]]:
    """The cues of a sample's .vtt or .srt file. Of several languages, the English one is taken."""
    names = sorted(name for name in texts if name.endswith((".vtt", ".srt")))
    if not names:
        return []
    name = next((each for each in names if each.startswith(".en")), names[0])
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"subtitles{name[-4:]}")).write_bytes(texts[name])
        try:
            events = [event for video in read_videos(file) for event in video.events]
        except EventcapError as error:
            raise EventcapError(str(error).replace(str(file), f"The {name} file of {where}")) from None
    return [(event.start, event.end, " ".join(event.captions)) for event in events]


def _damaged(label: str, cause: object) -> EventcapError:
    return EventcapError(f"The tar {label} is damaged: {cause}. Copy it again.")


def _key(member: str) -> tuple[str, str]:
    folder, _, name = member.rpartition("/")
    return folder, name.partition(".")[0]


def _texts_of(video_id: str, ids: list[str], files: Mapping[tuple[str, str], bytes]) -> dict[str, bytes]:
    """a.en.vtt belongs to the video a, and a.1.txt to a.1 if there is such a video."""
    return {
        name.removeprefix(video_id) + suffix: content
        for (name, suffix), content in files.items()
        if suffix in _TEXT_SUFFIXES
        and video_id
        == max((each for each in ids if f"{name}.".startswith(f"{each}.")), key=len, default=None)
    }
