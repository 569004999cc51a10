"""A run's checkpoints. Each is whole or absent, and the last two and the best are kept."""

import shutil
import zlib
from pathlib import Path

from eventcap.core.console import warn
from eventcap.core.engine import Engine
from eventcap.core.errors import EventcapError, check_format_version
from eventcap.core.files import json_bytes, publish_folder, read_json
from eventcap.core.settings import Settings
from eventcap.core.world import World

FORMAT_VERSION = 1
_STATE_FILE = "state.json"


class RunState(Settings):
    """How far a run is. With the seed, that decides all that follows."""

    step: int = 0
    best_step: int | None = None
    best_value: float | None = None


class _Stored(Settings):
    format_version: int = FORMAT_VERSION
    state: RunState
    crc32: dict[str, int]  # of each of DeepSpeed's files


class Checkpoints:
    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world = folder, world

    def newest(self) -> RunState:
        """The state of the newest whole checkpoint, or that of a new run."""
        return self._world.on_leader(self._find_newest)

    def load(self, engine: Engine, state: RunState) -> None:
        engine.load(self._path(state.step))

    def save(self, engine: Engine, state: RunState) -> None:
        staging = self._folder / ".saving"
        self._world.on_leader(lambda: shutil.rmtree(staging, ignore_errors=True))
        try:
            engine.save(staging)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            shutil.rmtree(staging, ignore_errors=True)
            raise EventcapError(
                f"Cannot write a checkpoint to {self._folder}. Is the disk full? {error}"
            ) from None
        self._world.on_leader(lambda: self._publish(staging, state))

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def _existing(self) -> list[Path]:
        return sorted(self._folder.glob("step-" + "[0-9]" * 8))

    def _find_newest(self) -> RunState:
        existing = self._existing()
        for path in reversed(existing):
            if (state := _verified_state(path)) is not None:
                return state
            warn(f"The checkpoint {path} is damaged, and is passed over.")
        if existing:
            raise EventcapError(
                f"No checkpoint in {self._folder} is whole. Give --out a new folder to start again."
            )
        return RunState()

    def _publish(self, staging: Path, state: RunState) -> None:
        stored = _Stored(state=state, crc32={file.name: _crc32(file) for file in staging.iterdir()})
        (staging / _STATE_FILE).write_bytes(json_bytes(stored.model_dump(), indent=2))
        last = self._path(state.step)
        publish_folder(staging, last)

        kept = [path for path in self._existing() if path <= last][-2:]
        self._link("last", last)
        if state.best_step is not None:
            kept.append(self._path(state.best_step))
            self._link("best", kept[-1])
        for path in set(self._existing()) - set(kept):
            shutil.rmtree(path)

    def _link(self, name: str, checkpoint: Path) -> None:
        link = self._folder / name
        if link.is_dir() and not link.is_symlink():  # a copy of the run made it a folder
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        link.symlink_to(checkpoint.name)


def _verified_state(path: Path) -> RunState | None:
    try:
        content = read_json(path / _STATE_FILE)
    except EventcapError:
        return None
    check_format_version(content, FORMAT_VERSION, path / _STATE_FILE)
    stored = _Stored.parse(content, path / _STATE_FILE)
    whole = all((path / name).is_file() and _crc32(path / name) == crc for name, crc in stored.crc32.items())
    return stored.state if whole else None


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
