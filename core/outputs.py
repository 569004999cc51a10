"""Writing results atomically. A result replaces only what eventcap itself wrote earlier.

A command calls `check_file` or `check_folder` before it starts work, and then writes with `write_file` or
`new_folder`. A file that a person may edit is written with `publish`, which first records its checksum in a
hidden file beside it. It is replaced later only if it still matches.
"""

import errno
import glob
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import file_checksum
from eventcap.core.locations import Location

_WRITER_LOCK = ".writing"
# NFS and FUSE show a deleted file under a hidden name for as long as a process has it open.
_SYSTEM_FILES = ("lost+found", ".DS_Store", ".nfs*", ".fuse_hidden*", ".*.partial", ".*.checksum")
_NAME_IN_STAGING = 50  # characters kept of a name: each takes up to 4 of the 255 bytes that a name may have

OwnFiles = Callable[[Path], Iterable[Path]]  # lists what eventcap itself wrote in a folder
LooksOurs = Callable[[Path], bool]  # whether a file with no recorded checksum is of the kind that we write


def check_file(
    path: Path, is_ours: LooksOurs, *, inputs: Iterable[Path] = (), overwrite: bool = False
) -> None:
    """Refuse a path that cannot be written, or that holds an input, an edit, or someone else's file."""
    with writing(Location(path).local("--out")):
        if path.is_dir():
            raise EventcapError(f"Cannot write the file {path}: it is a folder. Choose another --out.")
        if path.exists():
            if not path.is_file():
                raise EventcapError(f"Cannot write {path}: it is a pipe or a device. Give --out a file.")
            refuse_inputs([path], inputs)
            if not overwrite:
                _refuse_to_lose(path, is_ours)
        _try_writing_in(_target(path).parent)


def check_folder(path: Path) -> None:
    """Refuse a path where no folder can be made or written to."""
    with writing(Location(path).local("--out")):
        if path.exists() and not path.is_dir():
            raise EventcapError(f"Cannot write the folder {path}: it is a file. Choose another --out.")
        _try_writing_in(_target(path))


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse to replace an input, or a folder that holds one. Not even --overwrite allows that."""
    existing = {_inode(path): path for path in outputs if path.exists()}
    for source in filter(os.path.exists, inputs if existing else ()):
        for place in (source, *source.resolve().parents):
            if output := existing.get(_inode(place)):
                raise EventcapError(
                    f"Writing {output} would overwrite {source}, which this command reads. "
                    "Choose another --out."
                )


def user_files(folder: Path) -> set[Path]:
    """List a folder's entries, except system files and the partial files of killed writers."""
    found = set(folder.iterdir()) if folder.is_dir() else set()
    return {file for file in found if not any(map(file.match, _SYSTEM_FILES))}


def not_ours(paths: Iterable[Path]) -> EventcapError:
    return EventcapError(
        f"This command would replace {name_some(map(str, paths), 3)}, which it did not write. "
        "Choose another --out, or pass --overwrite."
    )


def write_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace the file in one step. If `path` is a link, the link stays and its target is replaced."""
    with writing(path), _staged(content, target := _target(path)) as staging:
        staging.replace(target)


def publish(
    path: Path, content: bytes | Iterable[bytes], is_ours: LooksOurs, *, overwrite: bool = False
) -> None:
    """Write a file that a person may edit, and refuse to replace their edits.

    A file that looks like ours but has no checksum, being older or copied, may hold edits. It is backed up.
    """
    with writing(path), _staged(content, target := _target(path)) as staging:
        new, old = _checksum(staging), _checksum(target)
        unedited = old in _recorded(target)
        if old and old != new and not unedited and not overwrite:
            _refuse_to_lose(path, is_ours)
            say(f"Nothing tells whether the earlier {path} was edited, so it is kept as {back_up(target)}.")
        # Record both checksums. If we are killed before the rename, the old file must not look edited.
        write_file(_record_of(target), f"{new}\n{old if unedited else ''}".encode())
        staging.replace(target)


def publish_or_keep(path: Path, content: bytes, *, earlier: bytes = b"", overwrite: bool = False) -> None:
    """Publish a file, unless a person's version is there. `earlier` is another content known to be ours."""
    with writing(path):
        if not (may_replace(path) or path.read_bytes() in (content, earlier)):
            if not overwrite:
                say(f"Kept your version of {path}. Delete it to have it written again.")
                return
            say(f"Your version of {path} is kept as {back_up(path)}.")
        publish(path, content, lambda _: True, overwrite=True)


def note_origin(path: Path, digest: str) -> None:
    """Record a digest of what made a published file. It lasts until the file is published again."""
    if recorded := _recorded(path):
        write_file(_record_of(_target(path)), "\n".join([*recorded, digest]).encode())


def has_origin(path: Path, digest: str) -> bool:
    return path.is_file() and digest in _recorded(path)


def back_up(file: Path) -> Path:
    """Copy a file to NAME.bak, or to a numbered name if that is taken. Returns the copy."""
    names = (file.with_name(f"{file.name}.bak{number or ''}") for number in count())
    with writing(backup := next(name for name in names if not os.path.lexists(name))):
        _flush(shutil.copyfile(file, backup))
    return backup


def was_published(path: Path) -> bool:
    """Whether eventcap wrote this file, even if a person has edited it since."""
    return bool(_recorded(path))


def may_replace(path: Path, is_ours: LooksOurs = lambda _: False) -> bool:
    """Whether the file is absent, empty, or as it was published. Without a checksum, `is_ours` decides."""
    if not (path.exists() and path.stat().st_size):
        return True
    if recorded := _recorded(path):
        return _checksum(path) in recorded
    try:
        return is_ours(path)
    except (EventcapError, LookupError, TypeError, AttributeError):  # it is not even laid out like ours
        return False


@contextmanager
def new_folder(path: Path, own_files: OwnFiles = Path.iterdir) -> Iterator[Path]:
    """Yield an empty folder to fill. If the block finishes, its files replace `own_files(path)`.

    Anything else in `path` stays there, also if it arrives while the block runs.
    """
    target = _target(path)
    with writing(path):
        _clear_abandoned(target, own_files)
        swappable = _can_be_swapped(target)
        with _staging_for(target if swappable else target / target.name) as staging:
            staging.mkdir()
            with FileLock(staging / _WRITER_LOCK):
                yield staging
            (staging / _WRITER_LOCK).unlink(missing_ok=True)
            for file in filter(Path.is_file, staging.rglob("*")):
                _flush(file)
            (_swap if swappable else _move_into)(staging, target, own_files)


def delete(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if os.path.isdir(path) and not path.is_symlink():  # noqa: PTH112 - Path.is_dir raises on a bad name
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _refuse_to_lose(path: Path, is_ours: LooksOurs) -> None:
    if may_replace(path, is_ours):
        return
    if not _recorded(path):
        raise not_ours([path])
    raise EventcapError(
        f"This command would replace {path}, which it did not write as it is now: it has been edited. "
        "Move it away or choose another --out, or pass --overwrite to discard the edits."
    )


def _recorded(path: Path) -> list[str]:
    record = _record_of(path)
    return record.read_text("ascii", errors="replace").split() if record.exists() else []


def _record_of(path: Path) -> Path:
    """The hidden file with the checksums of `path`. A long name is cut, and a digest keeps it unique."""
    name = (target := _target(path)).name
    if len(name) > _NAME_IN_STAGING:
        name = name[:_NAME_IN_STAGING] + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return target.with_name(f".{name}.checksum")


def _checksum(file: Path) -> str:
    """The file's SHA-256, or "" if it is missing or empty."""
    return file_checksum(file) if file.exists() and file.stat().st_size else ""


def _try_writing_in(folder: Path) -> None:
    """Test a folder by writing in it, since root passes every permission check even on a read-only disk."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    tempfile.TemporaryFile(dir=nearest).close()


def _can_be_swapped(folder: Path) -> bool:
    """Whether to rename the folder: a mount point can't be, and the current folder would strand a shell."""
    if not folder.exists():
        return True
    if folder.samefile(Path.cwd()):
        return False
    # A trial move out of the folder also detects a bind mount, which os.path.ismount misses.
    with _staging_for(folder / folder.name) as inside, suppress(OSError), _staging_for(folder) as beside:
        inside.mkdir()
        inside.rename(beside)
        return True
    return False


def _swap(staging: Path, path: Path, own_files: OwnFiles) -> None:
    """Rename `staging` to `path`. The earlier folder is deleted only once the new one is in place."""
    earlier = staging.with_suffix(".replaced")
    if path.exists():
        shutil.copymode(path, staging)
        path.rename(earlier)
    staging.rename(path)
    if earlier.exists():
        _retire(earlier, path, own_files)


def _move_into(staging: Path, path: Path, own_files: OwnFiles) -> None:
    for file in set(own_files(path)) - {staging}:
        delete(file)
    for file in list(staging.iterdir()):
        file.replace(path / file.name)


def _retire(earlier: Path, path: Path, own_files: OwnFiles) -> None:
    """Move the user's files from the earlier folder to the new one, and delete the rest."""
    for file in set(earlier.iterdir()) - set(own_files(earlier)):
        if not os.path.lexists(path / file.name):
            path.mkdir(exist_ok=True)
            file.rename(path / file.name)
    shutil.rmtree(earlier, ignore_errors=True)


def _clear_abandoned(path: Path, own_files: OwnFiles) -> None:
    """Delete what a killed writer of `path` left behind. A running writer is recognised by its lock."""
    pattern = f".{glob.escape(path.name[:_NAME_IN_STAGING])}.{'?' * 8}"
    for place in (path.parent, path):
        for lock in list(place.glob(f"{pattern}.partial/{_WRITER_LOCK}")):
            with suppress(OSError), FileLock(lock, blocking=False):
                shutil.rmtree(lock.parent)
    for earlier in list(path.parent.glob(f"{pattern}.replaced")):
        _retire(earlier, path, own_files)


@contextmanager
def _staged(content: bytes | Iterable[bytes], path: Path) -> Iterator[Path]:
    """Yield a file beside `path` that holds the content, ready to be renamed."""
    with _staging_for(path) as staging:
        with staging.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        _flush(staging)
        yield staging


@contextmanager
def _staging_for(path: Path) -> Iterator[Path]:
    """Yield an unused name beside `path`, and afterwards delete whatever is left under that name."""
    staging = path.with_name(f".{path.name[:_NAME_IN_STAGING]}.{uuid.uuid4().hex[:8]}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
    finally:
        delete(staging)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a system error in the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space, raise the limit, or choose another --out." if no_room else ""
        raise EventcapError(f"Cannot write {path}: {error.strerror or error}.{remedy}") from None


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _inode(path: Path) -> tuple[int, int]:
    """Identify a file by its device and inode, which are the same for every link and path to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
