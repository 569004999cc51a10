"""Writing results atomically. A result replaces only what eventcap itself wrote earlier.

A command calls `check_file` or `check_folder` before it starts work, and then writes with `write_file` or
`new_folder`.
"""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from eventcap.core.errors import EventcapError, name_some

_WRITER_LOCK = ".writing"
# NFS and FUSE show a deleted file under a hidden name for as long as a process has it open.
_NOT_THE_USERS = ("lost+found", ".DS_Store", ".nfs*", ".fuse_hidden*", ".*.partial")
_NAME_IN_STAGING = 50  # characters kept of a name: each takes up to 4 of the 255 bytes that a name may have

OwnFiles = Callable[[Path], Iterable[Path]]  # lists what eventcap itself wrote in a folder


def check_file(
    path: Path, is_ours: Callable[[Path], bool], *, inputs: Iterable[Path] = (), overwrite: bool = False
) -> None:
    """Refuse a path that cannot be written, or that holds an input or a file that eventcap did not write."""
    with writing(path):
        if path.is_dir():
            raise EventcapError(f"Cannot write the file {path}: it is a folder. Choose another --out.")
        if path.exists():
            if not path.is_file():
                raise EventcapError(f"Cannot write {path}: it is a pipe or a device. Give --out a file.")
            refuse_inputs([path], inputs)
            if not overwrite and path.stat().st_size and not _recognised(path, is_ours):
                raise not_ours([path])
        _try_writing_in(_target(path).parent)


def check_folder(path: Path) -> None:
    """Refuse a path where no folder can be made or written to."""
    with writing(path):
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
    return {file for file in found if not any(map(file.match, _NOT_THE_USERS))}


def not_ours(paths: Iterable[Path]) -> EventcapError:
    return EventcapError(
        f"This command would replace {name_some(map(str, paths), 3)}, which it did not write. "
        "Choose another --out, or pass --overwrite."
    )


def write_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace the file in one step. If `path` is a link, the link stays and its target is replaced."""
    with writing(path), _staging_for(target := _target(path)) as staging:
        with staging.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        _flush(staging)
        staging.replace(target)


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


def _recognised(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Whether eventcap wrote the file. A file that makes `is_ours` raise an error is taken for a user's."""
    try:
        return is_ours(path)
    except (EventcapError, LookupError, TypeError, AttributeError):
        return False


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
        raise EventcapError(f"Cannot write {path}: {error.strerror or error}.") from None


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _inode(path: Path) -> tuple[int, int]:
    """Identify a file by its device and inode, which are the same for every link and path to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
