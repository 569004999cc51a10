"""Splitting a command's work into parts that all write to the same --out.

A part is a task of a job array, a rank of a launcher, or a lone process, which is part 1 of 1. Parts never
talk to each other. Each keeps its work in a folder of its own, where it finds that work again after a kill,
and the part that finishes last joins all the folders into the output.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from eventcap.core.console import say, warn
from eventcap.core.distributed.environment import find_place
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import json_bytes, read_json
from eventcap.core.migrations import current_version, migrated
from eventcap.core.outputs import delete, has_origin, note_origin, user_files, write_file
from eventcap.core.refusals import refuse

PARTS = ".parts"  # the work folder: inside an output that is a folder, and beside one that is a file

_PLAN_FILE = "plan.json"  # the number of parts, and the settings that all of them must have
_HINTS = "hints"  # the plan's key for facts that later parts may use, and need not match
_TURN = "turn"  # the lock that a part holds while it starts, finishes or joins


@dataclass(frozen=True)
class Part:
    number: int = 1  # counts from 1
    count: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def owns(self, video_id: str) -> bool:
        """Whether the video is this part's. Only the id decides, so the order of the inputs is free."""
        digest = hashlib.sha256(video_id.encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:8]) % self.count == self.number - 1

    def share(self, total: int) -> range:
        """This part's stretch of `range(total)`. Joined in order, the parts keep the order of the inputs."""
        return range((self.number - 1) * total // self.count, self.number * total // self.count)


def find_part(flag: str | None) -> Part:
    """The part that `--part I/N` names. Under a launcher, each rank takes a share of that part.

    Without a flag the process does all the work, since a program may call a command on one rank only.
    The command line therefore passes 1/1 by default.
    """
    if flag is None:
        return Part()
    found = re.fullmatch(r"(\d+)/(\d+)", flag)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise EventcapError(f"--part should be I/N with I from 1 to N, such as 2/8, not '{flag}'.")
    place = find_place()
    return Part((int(found[1]) - 1) * place.size + place.rank + 1, int(found[2]) * place.size)


class _InUse(EventcapError):
    """Another process is working on the same part of the same output."""


class Work:
    """One part's work on an output. `working_on` makes it."""

    def __init__(self, out: Path, root: Path, part: Part, inputs: str) -> None:
        self.folder = root / f"part-{part.number}"  # holds whatever this part wrote before it was killed
        self._out, self._root, self._part, self._inputs = out, root, part, inputs
        self._lock = FileLock(
            root / (f"part-{part.number}.lock" if part.count > 1 else "lock"), blocking=False
        )
        self._awaits_others = False

    def finish(self, join: Callable[[list[Path]], object]) -> bool:
        """Mark this part as done. If it is the last, call `join` with all parts' folders, and return True."""
        with FileLock(self._root / _TURN):
            write_file(self.folder.with_suffix(".done"), self._inputs.encode())
            self._lock.release()
            if missing := _missing(self._root, self._part.count, self._inputs):
                needs = f"still needs {_name(missing, self._part.count)}"
                state = "was complete already" if _repeats(self._out, self._root) else needs
                say(f"Part {self._part} is done. {self._out} {state}.")
                self._awaits_others = True
                return False
            join([self._root / f"part-{number}" for number in range(1, self._part.count + 1)])
            if self._part.count > 1:
                note_origin(self._out, _digest(self._root))
            _clear(self._root)
        return True

    def _start(self, plan: dict[str, Any], overwrite: bool, keep_partial_work: bool) -> None:
        with FileLock(self._root / _TURN):
            self._make_way(plan, overwrite, keep_partial_work)
            try:
                self._lock.acquire()
            except Timeout:
                raise self._in_use() from None
            if _read_plan(self._root) != plan:
                write_file(self._root / _PLAN_FILE, json_bytes(plan))
            self.folder.mkdir(exist_ok=True)
            self.folder.with_suffix(".done").unlink(missing_ok=True)

    def _make_way(self, plan: dict[str, Any], overwrite: bool, keep_partial_work: bool) -> None:
        """Delete work that was done with other settings, or refuse to."""
        if (earlier := _read_plan(self._root)) is None:
            return
        names = earlier.get("compared", earlier | plan)  # a plan may limit which settings are compared
        differing = (name for name in names if earlier.get(name) != plan.get(name))
        if not (changed := name_some(name for name in differing if name not in ("format_version", _HINTS))):
            return
        lone = earlier["parts"] == plan["parts"] == 1 and not keep_partial_work
        # If only the number of parts has changed, a finished but empty part does not block the new split.
        has_results = _holds_work(self._root) if changed == "parts" else _has_results(self._root)
        running, has_results = _is_running(self._root), has_results and not _repeats(self._out, self._root)
        if running and lone:
            raise self._in_use()
        if running or (has_results and not (overwrite or lone)):
            raise EventcapError(
                f"There is unfinished work on {self._out}, which differs in: {changed}. "
                "Finish it with the earlier command, choose another --out, "
                "or pass --overwrite to start again once no part is running."
            )
        if has_results:
            say(f"Starting {self._out} again, since the unfinished work on it differs in: {changed}.")
        _clear(self._root)

    def _in_use(self) -> EventcapError:
        what = self._out if self._part.count == 1 else f"part {self._part} of {self._out}"
        return _InUse(f"Another job is writing to {what}. Wait, or choose another --out.")

    def _stop(self) -> None:
        """Leave the work folder behind only if there is something to resume, or to wait for."""
        if self._awaits_others:
            return
        with FileLock(self._root / _TURN):
            self._lock.release()
            if not (_has_results(self._root) or _is_running(self._root)):
                _clear(self._root)
                (self._root / _TURN).unlink(missing_ok=True)
        _remove_if_empty(self._root)


@contextmanager
def working_on(
    out: Path,
    part: Part,
    settings: Mapping[str, object],
    *,
    is_folder: bool = False,
    overwrite: bool = False,
    keep_partial_work: bool = False,
    inputs: str = "",
    hints: Mapping[str, object] | None = None,
) -> Iterator[Work]:
    """Start or resume one part of `out`. Call `finish` on the result before the block ends.

    `settings` holds, as JSON, everything that decides the result, under names that a user would know. Work
    that was done with other settings is never mixed in: it is refused, or deleted with `overwrite`. A lone
    process simply starts again, and may run beside another, unless `keep_partial_work` is set.

    `inputs` is for commands whose work stays valid when videos are added. It is a digest of the list of
    videos, and a part counts as done only for the list that it was given. `unfinished_hints` gives
    `hints` to the parts that start later.
    """
    root, plan = _work_folder(out, is_folder), _plan(part.count, {**settings, _HINTS: hints})
    made_out = is_folder and not out.exists()
    try:
        with ExitStack() as cleanup:
            if made_out:
                cleanup.callback(_remove_if_empty, out)
            root.mkdir(parents=True, exist_ok=True)
            work = Work(out, root, part, inputs)
            cleanup.callback(work._stop)
            try:
                work._start(plan, overwrite, keep_partial_work)
            except _InUse:
                if part.count > 1 or keep_partial_work:
                    raise
                # Another process is writing this output, so use a temporary folder. The last to finish wins.
                beside = tempfile.TemporaryDirectory(".partial", ".", root.parent, ignore_cleanup_errors=True)
                work = Work(out, Path(cleanup.enter_context(beside)), part, inputs)
                work._start(plan, overwrite, keep_partial_work)
            yield work
    except OSError as error:
        raise EventcapError(f"Cannot write {out}: {error.strerror or error}.") from None


def require_settings_of_parts(out: Path, settings: Mapping[str, object], overwrite: bool) -> None:
    """Keep a process that writes the file `out` by itself from mixing its settings with unfinished parts'."""
    if earlier := _read_plan(root := _work_folder(out, is_folder=False)):
        work = Work(out, root, Part(), "")
        with FileLock(root / _TURN):
            work._make_way(_plan(earlier["parts"], settings), overwrite, keep_partial_work=True)
        work._stop()


def unfinished_hints(out: Path) -> dict[str, Any]:
    return (_read_plan(_work_folder(out, is_folder=False)) or {}).get(_HINTS) or {}


def require_all_parts(out: Path) -> None:
    """Call this before reading an output. If parts of it are missing, the error names them.

    An earlier file is refused too, since it would pass for the new one. Earlier shards only draw a warning,
    so that a run which trains on them goes on while videos are appended.
    """
    root = _work_folder(out, is_folder=os.path.isdir(out))  # noqa: PTH112 - Path.is_dir raises on a bad name
    if (plan := _read_plan(root)) is None or _repeats(out, root):
        return
    count = plan["parts"]
    if count == 1:
        fault = "the command that writes it has not finished. Wait for it, or run it again to resume"
    elif missing := _missing(root, count):
        fault = f"it lacks {_name(missing, count)}. Wait, or run the same command for each missing part"
    else:
        fault = "its parts are not joined yet. Wait, or run the same command for any one part"
    if not (user_files(root.parent) - {root} if out.is_dir() else out.exists()):
        raise EventcapError(f"{out} is not complete: {fault}.")
    if _holds_work(root) or _is_running(root):
        fault = f"{out} is the earlier one, since the new one is not complete: {fault}."
        remedy = f"If you want no new one, delete {root} once no part is running."
        if out.is_dir():
            warn(f"{fault} {remedy}")
        else:
            refuse("unfinished-parts", fault, remedy)


def _work_folder(out: Path, is_folder: bool) -> Path:
    out = Path(os.path.realpath(out))
    return out / PARTS if is_folder else out.parent / (out.name + PARTS)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _plan(count: int, settings: Mapping[str, object]) -> dict[str, Any]:
    """The plan as it reads back from JSON."""
    plan = {"format_version": current_version("parts"), "parts": count, **settings}
    return json.loads(json.dumps(plan, default=str))


def _read_plan(root: Path) -> dict[str, Any] | None:
    if not os.path.isfile(file := root / _PLAN_FILE):  # noqa: PTH113 - Path.is_file raises on a bad name
        return None
    plan = migrated("parts", read_json(file), file)
    if not isinstance(plan.get("parts"), int):
        raise EventcapError(f"{file} is damaged. To start again, delete {root} once no part is running.")
    return plan


def _digest(root: Path) -> str:
    """A digest of the plan, and of the videos that its finished parts were given."""
    inputs = sorted({file.read_text() for file in root.glob("part-*.done")} - {""})
    return hashlib.sha256(json.dumps([_read_plan(root), inputs], sort_keys=True).encode()).hexdigest()


def _repeats(out: Path, root: Path) -> bool:
    """Whether the unfinished parts only repeat those that made `out`, as a requeued task does."""
    return has_origin(out, _digest(root))


def _missing(root: Path, count: int, inputs: str | None = None) -> list[int]:
    done = {file.name for file in root.glob("part-*.done") if inputs in (None, file.read_text())}
    return [number for number in range(1, count + 1) if f"part-{number}.done" not in done]


def _name(numbers: list[int], count: int) -> str:
    return f"part{'s' * (len(numbers) > 1)} {name_some((f'{number}/{count}' for number in numbers), 10)}"


def _holds_work(root: Path) -> bool:
    return any(file.stat().st_size for file in root.glob("part-*/*"))


def _has_results(root: Path) -> bool:
    """A part that has finished counts even if its folder is empty, since it may keep results elsewhere."""
    return _holds_work(root) or any(root.glob("part-*.done"))


def _is_running(root: Path) -> bool:
    """A part holds its lock while it runs, and the system releases the lock when the part is killed."""
    try:
        for lock in root.glob("*lock"):
            with FileLock(lock, blocking=False):
                pass
    except Timeout:
        return True
    return False


def _clear(root: Path) -> None:
    """Delete all parts' work. Folders are renamed first, so that a kill leaves none half emptied."""
    for mark in [*root.glob("part-*.*"), *root.glob("*lock"), *root.glob(".*.partial")]:
        delete(mark)
    folders = [folder.rename(root / f".{folder.name}.partial") for folder in list(root.glob("part-*"))]
    (root / _PLAN_FILE).unlink(missing_ok=True)
    for folder in folders:
        shutil.rmtree(folder)
