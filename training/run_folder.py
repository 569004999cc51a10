"""A run's folder: its settings, its log of steps, and the check that a resumed run is the same run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from eventcap.core.console import say, warn
from eventcap.core.distributed.stopping import stop_requests
from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.files import json_bytes, read_json, read_records
from eventcap.core.migrations import current_version, migrated, short_model_digest
from eventcap.core.outputs import (
    check_folder,
    delete,
    may_replace,
    not_ours,
    publish,
    refuse_inputs,
    write_file,
    writing,
)
from eventcap.core.settings import differences
from eventcap.core.store.client import NOTE_FILE, read_note
from eventcap.core.store.contents import CONFIG_FILE, content_checksum, model_files, replaceable_files

_RUN_FILE = "run.json"
_OUTPUTS = ("model", "checkpoints", "metrics.jsonl", "config.yaml", NOTE_FILE, _RUN_FILE)
CHECKPOINT = "step-" + "[0-9]" * 8  # the pattern of a checkpoint's name
START = "start_"  # step 0 has no record in the log, so its figures are in step 1's, under this prefix


@dataclass(frozen=True)
class RunFolder:
    path: Path
    stage: str  # such as "pretrain"
    config: dict[str, Any]  # complete, and reusable with --config
    identity: dict[str, Any]  # what must not change when the run resumes
    versions: dict[str, str] = field(default_factory=dict)  # the version that each model alias resolved to
    inputs: Sequence[Path] = ()  # the data and the models that the run reads
    more_outputs: Sequence[str] = ()  # what this kind of run writes, besides `_OUTPUTS`
    overwrite: bool = False  # whether to delete another run, or a user's files, that are in the way

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def has_model(self) -> bool:
        return (self.model / CONFIG_FILE).exists()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @contextmanager
    def claimed(self, world: World) -> Iterator[None]:
        """Make the folder or check that it is this run's, and keep other jobs out of it.

        While a job holds a folder, a signal does not end the job, but asks the loop to save and stop.
        """
        with stop_requests.heeded(), ExitStack() as held:
            world.on_leader(lambda: self._claim(held))
            yield

    def write_config(self) -> None:
        """Write the settings in force. A resumed run reads them, so an edited file is set aside."""
        file = self.path / "config.yaml"
        with writing(file):
            if not may_replace(file, Path.exists):
                say(f"Your edited {file} is kept as {set_aside(file, 'edited').name}.")
        publish(file, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True).encode(), Path.exists)

    def log(self, record: dict[str, Any]) -> None:
        with writing(self.metrics), self.metrics.open("ab") as file:
            file.write(json_bytes(record))

    def flush_log(self) -> None:
        """Sync the log to disk, since the steps up to a checkpoint are never run and logged again."""
        with writing(self.metrics), self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Drop the records after `step`, since those steps will run again, and return the rest."""
        records = [record for record in read_records(self.metrics) if record["step"] <= step]
        if len(records) < step:
            warn(f"{self.metrics} lacks {step - len(records):,} of the {counted(step, 'step')} done so far.")
        write_file(self.metrics, b"".join(map(json_bytes, records)))
        return records

    def _claim(self, held: ExitStack) -> None:
        check_folder(self.path)
        outputs = [self.path / name for name in (*self.more_outputs, *_OUTPUTS)]
        refuse_inputs(outputs, self.inputs)
        identity = {"stage": self.stage, **self.identity}
        if not (self.path / ".lock").exists():  # check before locking, so that a refusal leaves no lock file
            self._must_start_afresh(identity, outputs)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(self.path / ".lock", blocking=False))
            if self._must_start_afresh(identity, outputs):
                for path in outputs:
                    _delete_output(path)
            self._clear_unfinished()
        except Timeout:
            raise EventcapError(
                f"Another job is writing to {self.path}. Wait, or choose another --out."
            ) from None
        except OSError as error:
            raise EventcapError(f"Cannot write {self.path}: {error.strerror}.") from None
        content = {"format_version": current_version("run"), "identity": identity}
        if versions := stored_run(self.path).versions | self.versions:
            content["versions"] = versions
        write_file(self.path / _RUN_FILE, json_bytes(content, indent=2))

    def _must_start_afresh(self, identity: dict[str, Any], outputs: list[Path]) -> bool:
        """Whether the folder's contents must be deleted first. Without `overwrite`, that raises an error."""
        try:
            self._check_resumable(identity, outputs)
        except EventcapError:
            if self.overwrite:
                return True
            raise
        return False

    def _check_resumable(self, identity: dict[str, Any], outputs: list[Path]) -> None:
        if _read_run_file(self.path) is None:
            # A sweep notes its trial's MLflow run in the folder before the trial begins.
            ours = self.path / NOTE_FILE if read_note(self.path) else None
            if in_the_way := [path for path in outputs if os.path.lexists(path) and path != ours]:
                raise not_ours(in_the_way)
        elif not (stored := stored_run(self.path).identity):
            if self.has_model:
                raise EventcapError(
                    f"{self.path} holds a trained model, but no checkpoint to resume from. "
                    "Give --out a new folder, or pass --overwrite to train again."
                )
        elif changes := differences(stored, identity):
            raise EventcapError(
                f"{self.path} holds a run that differs in {name_some(changes, most=4)}. "
                "Resume it with its own settings, give --out a new folder, or pass --overwrite to delete it."
            )

    def _clear_unfinished(self) -> None:
        """Delete what a killed job was in the middle of writing."""
        staged = ".*." + "[0-9a-f]" * 8
        for path in [*self.path.glob(f"{staged}.partial"), *self.checkpoints.glob(f"{staged}.*")]:
            delete(path)


class StoredRun(NamedTuple):
    identity: dict[str, Any]
    versions: dict[str, str]  # the version that each model alias resolved to when the run began


def stored_run(folder: Path) -> StoredRun:
    """The run that can be resumed in `folder`. Both fields are empty if there is no checkpoint yet."""
    if (stored := _read_run_file(folder)) is None:
        return StoredRun({}, {})
    # Look only where this kind of run saves, since a user may keep another run inside the folder.
    stage, saved = stored["identity"]["stage"], f"checkpoints/{CHECKPOINT}"
    work = [f"*/{saved}" if stage == "train" else saved]
    if stage.startswith("tune "):  # a sweep also resumes from finished trials that have no checkpoints left
        work = [f"trials/**/{saved}", "trials/*/model"]
    if not any(any(folder.glob(pattern)) for pattern in work):
        return StoredRun({}, {})
    return StoredRun(stored["identity"], stored.get("versions", {}))


def model_identity(model: Path, stored: str | None) -> str:
    """The checksum of a run's starting model folder, of the same kind as `stored`, the one in run.json."""
    return short_model_digest(stored, model_files(model)) or content_checksum(model)


def refuse_as_config(file: Path, folder: Path) -> None:
    """Refuse a user's config file that a run in `folder` would write its own config.yaml over."""
    if file.resolve() == (folder / "config.yaml").resolve() and _read_run_file(folder) is None:
        raise EventcapError(f"The run would write its own settings over {file}. Rename that file.")


def _delete_output(path: Path) -> None:
    """Delete what a run writes under this name. In a folder, a user's other files stay."""
    if not path.is_dir():
        delete(path)
        return
    own = {
        "model": replaceable_files(path),
        "checkpoints": [*path.glob(f"{CHECKPOINT}*"), path / "last", path / "best"],
        "trials": list(path.glob("*,seed=*")),
    }
    for file in own.get(path.name, [path / ".lock"]):
        delete(file)
    for name in () if path.name in own else _OUTPUTS:  # any other folder is a stage's run
        _delete_output(path / name)
    with suppress(OSError):  # the folder holds a user's files, or is a link
        path.rmdir()


def _read_run_file(folder: Path) -> dict[str, Any] | None:
    """Read the folder's run.json. Returns None if there is none, or if another program wrote it."""
    file = folder / _RUN_FILE
    try:
        content = read_json(file)
    except EventcapError:
        if file.exists() and any(folder.glob("checkpoints/step-*/state.json")):  # our own file, but damaged
            raise
        return None
    if not (isinstance(content, dict) and "format_version" in content and "identity" in content):
        return None
    content = migrated("run", content, file)
    return content if isinstance(content["identity"], dict) and "stage" in content["identity"] else None


def validations(metrics: Path) -> list[dict[str, Any]]:
    """The records of a log's validations, beginning with that of step 0."""
    records = read_records(metrics)
    first = records[0] if records else {}
    start = {name.removeprefix(START): value for name, value in first.items() if name.startswith(START)}
    return [record for record in ({"step": 0} | start, *records) if "val_loss" in record]


def validation_scores(record: dict[str, Any]) -> dict[str, float]:
    """The validation scores in a step's record of the log, by their plain names."""
    names = [name for name in record if name.startswith("val_") and name != "val_videos"]
    return {name.removeprefix("val_"): record[name] for name in names}


def set_aside(folder: Path, label: str = "earlier") -> Path:
    """Rename a run, a checkpoint or a file that can no longer be used, so that nothing in it is lost."""
    names = (folder.with_name(f"{folder.name}.{label}-{number}") for number in count(1))
    return folder.rename(next(name for name in names if not name.exists()))
