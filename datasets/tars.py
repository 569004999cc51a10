"""Other people's WebDataset tars: finding them, reading their samples, and the text beside each video.

WebDataset's own reader runs a shell to open a URL, unpickles, and needs a sample's files to be neighbours.
So a remote tar is downloaded as remote shards are, and its members are grouped by name and stay bytes.
"""

import gzip
import html
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from braceexpand import braceexpand

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import decode, parse_json
from eventcap.core.locations import Location
from eventcap.core.settings import Settings
from eventcap.core.types import AnyPath, Event
from eventcap.datasets.annotations.cues import has_cues
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES, choose_language, split_language
from eventcap.datasets.annotations.read import read_content, read_videos
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.annotations.times import read_seconds
from eventcap.datasets.shards.locations import open_folder

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXT_SUFFIXES = (".json", ".txt", *SUBTITLE_SUFFIXES)
_STARTS_WITH_TIME = re.compile(r"\d+:\d\d|[\d.]+\t[\d.]+\t")  # as chapters and Audacity's labels do
_CAPTION_KEYS = ("caption", "captions", "sentence", "sentences", "events")
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_SCROLL, _LONGEST_LINE = 0.02, 5.0  # seconds

Cue = tuple[float, float, str]


class Member(NamedTuple):
    """Where a file lies in a tar."""

    offset: int
    size: int

    def read(self, tar: Path) -> bytes:
        with tar.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


@dataclass(frozen=True)
class TarSample:
    id: str  # the member's path in the tar, without its extension
    suffix: str
    texts: dict[str, bytes]  # the text files beside it, by what follows the id in their names
    tar: Path
    member: Member

    @property
    def content(self) -> bytes:
        return self.member.read(self.tar)


class Text(Settings):
    """What a tar says about a video. Times are seconds from the start of the video that the tar holds."""

    events: tuple[tuple[float, float | None, tuple[str, ...]], ...] = ()  # an end may be left open
    captions: tuple[str, ...] = ()
    subtitles: tuple[Cue, ...] = ()
    duration: float | None = None

    def as_annotations(self, video_id: str, measured: float | None = None) -> RawVideo:
        """Timed events win over a clip's captions, and both over subtitles."""
        duration = measured or self.duration
        if self.events:
            events = (Event(start, inf if end is None else end, texts) for start, end, texts in self.events)
            return RawVideo(video_id, duration, tuple(events))
        if self.captions:
            return RawVideo(video_id, duration, captions=self.captions)
        # Subtitles often run past the end, and a clip may carry those of the whole video that it is cut from.
        spans = [(max(start, 0), min(end, duration or end), text) for start, end, text in self.subtitles]
        events = (Event(start, end, (text,)) for start, end, text in spans if start < end)
        return RawVideo(video_id, duration, tuple(events), unannotated=True)


def find_tars(location: AnyPath, unless: Collection[str] = ()) -> list[str]:
    """The tars that a path, a URL or a brace pattern names, or none if it names something else.

    A folder stands for the tars in it, unless it holds files with one of the suffixes `unless`.
    """
    text, is_url = os.fspath(location), Location(location).is_url
    if os.path.isdir(text):  # noqa: PTH112 - Path.is_dir raises on a bad name
        tars = [str(file) for file in sorted(Path(text).glob("[!.]*")) if file.name.endswith(_TAR_SUFFIXES)]
        return [] if tars and any(file.suffix.lower() in unless for file in Path(text).rglob("*")) else tars
    pattern, mark, query = text.partition("?") if is_url else (text, "", "")
    if not pattern.endswith(_TAR_SUFFIXES):
        return []
    try:
        names = [text] if os.path.lexists(text) else braceexpand(pattern, escape=False)
        tars = [name + mark + query for name in names]
    except ValueError:
        raise EventcapError(f"The braces in {text} do not match. Write {{000..099}}.") from None
    if absent := next((tar for tar in tars if not is_url and not Path(tar).is_file()), None):
        raise EventcapError(f"The tar {absent} does not exist.")
    return tars


@contextmanager
def local_tar(place: AnyPath, scratch: Path | None = None) -> Iterator[Path]:
    """The tar as a plain file on this machine. One that is remote or compressed is copied first.

    The copy goes into `scratch`, or else into a temporary folder that ends with the block.
    """
    location = Location(place)
    with tempfile.TemporaryDirectory(prefix="eventcap-") as temporary:
        path, folder = Path(location), scratch or Path(temporary)
        try:
            if location.is_url:
                parent, _, name = location.url.path.rpartition("/")
                with (path := folder / name).open("wb") as copy:
                    open_folder(location.url._replace(path=parent).geturl()).stream(name, copy.write)
            if not path.name.endswith(".tar"):
                with gzip.open(path) as packed, (path := folder / f"{path.name}.tar").open("wb") as copy:
                    shutil.copyfileobj(packed, copy)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise _damaged(location, error) from None
        except OSError as error:
            raise EventcapError(
                f"Cannot read or copy {location}: {error.strerror}. Copies go to TMPDIR."
            ) from None
        yield path


def list_members(path: Path, label: str) -> dict[tuple[str, str], Member]:
    """The files in a local tar, which must be whole, by id and suffix. Only their headers are read."""
    members = {}
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for each in tar:
                if each.issparse():
                    raise EventcapError(f"{label} holds a sparse file. Pack it again without --sparse.")
                if each.isreg():
                    members[_split_name(each.name)] = Member(each.offset_data, each.size)
                elif each.islnk() and (target := members.get(_split_name(each.linkname))):
                    members[_split_name(each.name)] = target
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
    members = list_members(path, label)
    texts, unused = group_texts(members, suffixes)
    if unused:
        files = counted(len(unused), "text file")
        say(f"Skipped {files} in {label}, named after no video: {name_some(unused)}.")
    for (name, suffix), member in members.items():
        if suffix in suffixes:
            beside = {ending: text.read(path) for ending, text in texts.get(name, {}).items()}
            yield TarSample(name, suffix, beside, path, member)


def group_texts(
    members: Mapping[tuple[str, str], Member], suffixes: Collection[str]
) -> tuple[dict[str, dict[str, Member]], list[str]]:
    """Each video's text files, by what follows its id in their names, and the names of all other text files.

    a.en.vtt belongs to the video a, and a.1.txt to a.1. So does a.txt, if no other video shares the key a.
    """
    ids = [name for name, suffix in members if suffix in suffixes]
    keys = Counter(map(_key, ids))
    owners = {_key(name): name for name in ids if keys[_key(name)] == 1} | {name: name for name in ids}
    texts, unused = defaultdict[str, dict[str, Member]](dict), []
    for (name, suffix), member in members.items():
        if suffix in _TEXT_SUFFIXES:
            stem = name if name in owners or suffix not in SUBTITLE_SUFFIXES else split_language(name).video
            if stem in owners:
                texts[owners[stem]][name.removeprefix(stem) + suffix] = member
            else:
                unused.append(name + suffix)
    return texts, unused


def read_text_files(texts: Mapping[str, bytes], where: str) -> Text:
    """Read a sample's .txt, its .json as video2dataset and Panda-70M write it, and its subtitle files."""
    with _facts_in(texts.get(".json", b"{}"), where) as facts:
        labels, duration = _labels(texts.get(".txt", b""), facts, where), _duration(facts, where)
        if timed := next((each.events for each in labels if each.events), None):
            events = tuple(
                (each.start, None if each.end == inf else each.end, each.captions) for each in timed
            )
            return Text(events=events, duration=duration)
        captions, cut = next((each.captions for each in labels if each.captions), ()), _cut(facts, where)
        of_upload = (facts.get("yt_meta_dict") or {}).get("subtitles")
        if captions and (cut or not of_upload):  # the caption of an uncut upload is only its title
            return Text(captions=captions, duration=duration)
        cues = facts.get("clip_subtitles") or facts.get("subtitles") or of_upload or []
        subtitles = _json_subtitles(cues, cut[0] if cut else 0, where) or _subtitle_file(texts, where)
        return Text(captions=() if subtitles else captions, subtitles=tuple(subtitles), duration=duration)


def read_duration(content: bytes, where: str) -> float | None:
    """The duration that a sample's .json gives."""
    with _facts_in(content, where) as facts:
        return Text(duration=_duration(facts, where)).duration


@contextmanager
def _facts_in(content: bytes, where: str) -> Iterator[dict[str, Any]]:
    """Parse a sample's .json, and blame it if the block finds a value of another type than it expects."""
    facts = parse_json(decode(content, name := f"The JSON of {where}"), name)
    try:
        yield {"captions": facts} if isinstance(facts, list) else facts
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EventcapError(f"{name} is not laid out as video2dataset's is. See docs/shards.md.") from None


def _cut(facts: dict[str, Any], where: str) -> list[float]:
    """A clip's start and end in the video that it was cut from. Panda-70M writes them as a string."""
    times = re.findall(r"\d[\d:.e-]*", str(facts.get("clips")))
    return [read_seconds(time, f"A time of {where}") for time in times] if len(times) == 2 else []


def _duration(facts: dict[str, Any], where: str) -> Any:
    if cut := _cut(facts, where):  # the other lengths are those of the uncut video
        return cut[1] - cut[0]
    lengths = (
        ((facts.get("video_metadata") or {}).get("format") or {}).get("duration"),
        facts.get("duration") if isinstance(facts.get("duration"), int | float) else None,
        ((facts.get("yt_meta_dict") or {}).get("info") or {}).get("duration"),
    )
    return next(filter(None, lengths), None)


def _labels(txt: bytes, facts: dict[str, Any], where: str) -> list[RawVideo]:
    """What the .txt says, and then what each key of the JSON does, lists first."""
    plain = decode(txt, name := f"The .txt of {where}").strip()
    lines = tuple(line.strip() for line in plain.split("\n") if line.strip())
    # video2dataset fills the .txt with Python's text of the caption, or of the clip's first subtitle.
    copies = (facts.get("caption"), (facts.get("clip_subtitles") or [{}])[0].get("lines"))
    if plain in map(str, filter(None, copies)):
        labels = []
    elif has_cues(plain) or (len(lines) > 1 and all(map(_STARTS_WITH_TIME.match, lines))):
        labels = read_content(txt, name, where)
    else:
        labels = [RawVideo(where, captions=lines)]
    for key in sorted(filter(facts.get, _CAPTION_KEYS), key=lambda key: isinstance(facts[key], str)):
        record = {"video": where, key: facts[key]}
        if "timestamps" in facts and not isinstance(facts[key], str):
            record["timestamps"] = facts["timestamps"]
        labels += read_videos([record])
    return labels


def _json_subtitles(cues: Any, origin: float, where: str) -> list[Cue]:
    """The cues keep the times of the video that a clip was cut from, in which it starts at `origin`."""
    if isinstance(cues, dict):
        cues = cues[choose_language(filter(cues.get, cues), where)] if any(cues.values()) else []
    cues = [cue for cue in cues if isinstance(cue, dict)]
    languages = {name for cue in cues if isinstance(cue.get("lines"), dict) for name in cue["lines"]}
    language, subtitles, latest = languages and choose_language(languages, where), [], 0.0
    for cue in cues:
        start, end = (read_seconds(cue[edge], f"A subtitle's time in {where}") for edge in ("start", "end"))
        # Of YouTube's automatic subtitles, video2dataset keeps only the instant at which a line scrolls up.
        start, latest = max(latest, end - _LONGEST_LINE) if end - start < _SCROLL else start, end
        lines = cue["lines"] if "lines" in cue else cue["text"]
        if lines := lines.get(language) if isinstance(lines, dict) else lines:
            text = lines if isinstance(lines, str) else " ".join(lines)
            subtitles.append((start - origin, end - origin, html.unescape(text)))
    return subtitles


def _subtitle_file(texts: Mapping[str, bytes], where: str) -> list[Cue]:
    files = (PurePosixPath(f"video{ending}") for ending in texts if ending.endswith(SUBTITLE_SUFFIXES))
    endings = {split_language(file.stem).language: file.name.removeprefix("video") for file in files}
    if not endings:
        return []
    ending = endings[choose_language(endings, where)]
    videos = read_content(texts[ending], f"The {ending} file of {where}", where)
    return [(each.start, each.end, " ".join(each.captions)) for video in videos for each in video.events]


def _split_name(member: str) -> tuple[str, str]:
    """A member's id and its suffix. A hidden file, such as one of macOS's "._" stubs, gets no suffix."""
    path = PurePosixPath(os.fsencode(member).decode(errors="backslashreplace").lstrip("/"))
    if not path.name or path.name.startswith("."):
        return member, ""
    return str(path).removesuffix(path.suffix), path.suffix.lower()


def _key(video_id: str) -> str:
    """WebDataset's key, which ends at the first dot of the file's name."""
    folder, slash, name = video_id.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _damaged(label: object, cause: object) -> EventcapError:
    return EventcapError(f"The tar {label} is damaged: {cause}. Copy it again.")
