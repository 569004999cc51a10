"""A run's folder: its settings, its log of steps, and the check that a resumed run is the same run."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from filelock import FileLock, Timeout

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError, check_format_version, name_some
from eventcap.core.files import json_bytes, read_json, read_records, write_file
from eventcap.core.settings import differences
from eventcap.core.stopping import stop_requests
from eventcap.core.world import World

FORMAT_VERSION = 1
_RUN_FILE = "run.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    stage: str  # "pretrain", say
    config: dict[str, Any]  # complete, and reusable with --config
    identity: dict[str, Any]  # what must not change when the run resumes
    versions: dict[str, str] = field(default_factory=dict)  # what each alias of a model stood for

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @contextmanager
    def claimed(self, world: World) -> Iterator[None]:
        """Make the folder or check that it is this run's, and keep other jobs out of it.

        While a job holds a folder, a signal doesn't end it, but asks the loop to save and stop.
        """
        with stop_requests.heeded(), ExitStack() as held:
            world.on_leader(lambda: self._claim(held))
            yield

    def write_config(self) -> None:
        write_file(
            self.path / "config.yaml",
            yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True).encode(),
        )

    def log(self, record: dict[str, Any]) -> None:
        with self._open_log() as file:
            file.write(json_bytes(record))

    def flush_log(self) -> None:
        """The steps up to a checkpoint never run again, so their records must outlast this node."""
        with self._open_log() as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Drop the records after `step`, since those steps will run again, and return the rest."""
        records = [record for record in read_records(self.metrics) if record["step"] <= step]
        if len(records) < step:
            warn(f"{self.metrics} lacks {step - len(records):,} of the {step:,} steps done so far.")
        write_file(self.metrics, b"".join(map(json_bytes, records)))
        return records

    @contextmanager
    def _open_log(self) -> Iterator[BinaryIO]:
        try:
            with self.metrics.open("ab") as file:
                yield file
        except OSError as error:
            raise EventcapError(f"Cannot write {self.metrics}: {error.strerror}.") from None

    def _claim(self, held: ExitStack) -> None:
        file = self.path / _RUN_FILE
        if self.path.exists() and not file.exists() and not self._holds_nothing_of_ours():
            raise EventcapError(
                f"{self.path} holds files that a run would overwrite. Give --out a new folder."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            raise EventcapError(
                f"Another job is writing to {self.path}. Wait, or choose another --out."
            ) from None
        except OSError as error:
            raise EventcapError(f"Cannot write {self.path}: {error.strerror}.") from None

        identity = {"stage": self.stage, **self.identity}
        stored = stored_identity(self.path)
        if stored and (changes := differences(stored, identity)):
            raise EventcapError(
                f"{self.path} holds a run that differs in {name_some(changes, most=4)}. "
                "Resume it with its own settings, or give --out a new folder."
            )
        self._clear_unfinished()
        content = {"format_version": FORMAT_VERSION, "identity": identity}
        if versions := stored_versions(self.path) | self.versions:
            content["versions"] = versions
        write_file(file, json_bytes(content, indent=2))

    def _clear_unfinished(self) -> None:
        """Delete what a killed job was in the middle of writing."""
        for folder in (self.path, self.checkpoints):
            for path in folder.glob(".*." + "[0-9a-f]" * 8 + ".*"):
                if path.suffix in (".partial", ".replaced"):
                    delete = shutil.rmtree if path.is_dir() else os.unlink
                    delete(path)

    def _holds_nothing_of_ours(self) -> bool:
        ours = (self.checkpoints, self.model, self.metrics, self.path / "config.yaml")
        return self.path.is_dir() and not any(path.exists() for path in ours)


def stored_identity(folder: Path) -> dict[str, Any] | None:
    """None for a run that ended before its first checkpoint too: it has nothing to resume or protect."""
    file = folder / _RUN_FILE
    work = chain(
        folder.glob("**/checkpoints/step-*"), folder.glob("trials/*/model")
    )  # the second, of a sweep
    if not file.exists() or not any(work):
        return None
    stored = read_json(file)
    check_format_version(stored, FORMAT_VERSION, file)
    return stored["identity"]


def set_aside(folder: Path) -> Path:
    """Make way for a run that has to start again, and lose nothing."""
    names = (folder.with_name(f"{folder.name}.earlier-{number}") for number in count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def stored_versions(folder: Path) -> dict[str, str]:
    """The fixed address that each alias stood for when the run began."""
    return read_json(folder / _RUN_FILE).get("versions", {}) if stored_identity(folder) else {}
