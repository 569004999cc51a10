"""Other people's WebDataset tars: finding them, and reading their samples. `tar_text` reads the labels.

WebDataset's own reader runs a shell to open a URL, unpickles, and needs a sample's files to be neighbours.
So a remote tar is downloaded as remote shards are, and its members are grouped by name and stay bytes.
"""

import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from braceexpand import braceexpand

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.locations import Location
from eventcap.core.types import AnyPath
from eventcap.datasets.annotations.names import SUBTITLE_SUFFIXES, split_language
from eventcap.datasets.shards.read import open_folder

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXT_SUFFIXES = (".json", ".txt", *SUBTITLE_SUFFIXES)
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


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
            # tarfile takes a cut or a damaged header for the end of the tar, and raises no error.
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
