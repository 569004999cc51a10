"""A run's checkpoints. Each is written atomically and unsharded, so any number of ranks can resume it."""

import json
import os
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes
from eventcap.core.migrations import NewerFormatError, current_version, migrated
from eventcap.core.outputs import delete, new_folder, writing
from eventcap.core.precision import LossScale
from eventcap.core.settings import Settings
from eventcap.core.tensors import write_tensors
from eventcap.training.engine import OptimizerState
from eventcap.training.run_folder import CHECKPOINT, set_aside

_STATE_FILE = "state.json"
_WEIGHTS_FILE = "weights.safetensors"
_MOMENTS_FILE = "optimizer.safetensors"


class RunState(Settings):
    """A run's progress, which together with the seed determines the rest of the run."""

    step: int = 0
    micro_batch_size: int | None = None
    best_step: int | None = None  # None until a step after 0 has been validated
    best_value: float | None = None  # step 0's score while `best_step` is None
    best_loss: float | None = None  # the same step's validation loss, which breaks a tie in `best_value`


class _Stored(Settings):
    format_version: int = current_version("checkpoint")
    state: RunState
    updates: int
    loss_scale: LossScale | None
    crc32: dict[str, int]  # the checksum of each tensor file, by name
    outdated_score: bool = False  # set by the migration from version 1, whose validation scored differently


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in a folder. Any rank may load them, but only rank 0 may call the other methods."""

    folder: Path
    keep: int

    def newest(self) -> RunState:
        """The state of the newest whole checkpoint, or that of a new run. Damaged ones are set aside."""
        damaged: list[Path] = []
        for path in reversed(self._existing()):
            if (stored := _verified(path)) is not None:
                for each in damaged:
                    warn(f"The checkpoint {each} is damaged, so {path.name} is used.")
                    set_aside(each, "damaged")  # so that it does not count towards `keep`
                self._link(stored.state)
                return stored.state
            damaged.append(path)
        if damaged:
            raise EventcapError(
                f"No checkpoint in {self.folder} is whole. Give --out a new folder to start again."
            )
        return RunState()

    def is_whole(self, step: int) -> bool:
        return _verified(self._path(step)) is not None

    def has_outdated_score(self, step: int) -> bool:
        return _read_state(self._path(step)).outdated_score

    def weights(self, step: int) -> dict[str, Tensor]:
        return _read_tensors(self._path(step) / _WEIGHTS_FILE)

    def load_weights(self, step: int, module: nn.Module) -> None:
        file = self._path(step) / _WEIGHTS_FILE
        try:
            module.load_state_dict(self.weights(step))
        except RuntimeError as error:
            raise EventcapError(
                f"{file} does not fit the network: {' '.join(str(error).split()):.200}"
            ) from None

    def load_optimizer(self, step: int) -> OptimizerState:
        path = self._path(step)
        moments = _read_tensors(path / _MOMENTS_FILE)
        stored = _read_state(path)
        return OptimizerState(stored.updates, stored.loss_scale, moments)

    def save(self, state: RunState, weights: dict[str, Tensor], optimizer: OptimizerState) -> None:
        """Write a checkpoint, and delete older ones only when the new one is safely on the disk."""
        with new_folder(self._path(state.step)) as staging:
            write_tensors(staging / _WEIGHTS_FILE, weights)
            write_tensors(staging / _MOMENTS_FILE, optimizer.moments)
            crc32 = {name: _crc32(staging / name) for name in (_WEIGHTS_FILE, _MOMENTS_FILE)}
            stored = _Stored(
                state=state, updates=optimizer.updates, loss_scale=optimizer.loss_scale, crc32=crc32
            )
            (staging / _STATE_FILE).write_bytes(json_bytes(stored.model_dump(), indent=2))
            _sync_folder(staging)
        _sync_folder(self.folder)
        self._link(state)
        for path in self._existing()[: -self.keep]:
            if path != self._path(state.best_step or 0):
                shutil.rmtree(path, ignore_errors=True)  # a failed deletion is retried after the next save

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _existing(self) -> list[Path]:
        return sorted(self.folder.glob(CHECKPOINT))

    def _link(self, state: RunState) -> None:
        for link, step in ((self.folder / "last", state.step), (self.folder / "best", state.best_step)):
            with writing(link):
                delete(link)  # copying a run may have turned the link into a folder
            if step is not None:
                with suppress(OSError):  # only people use the links, which Windows and some disks forbid
                    link.symlink_to(self._path(step).name)


def _read_state(path: Path) -> _Stored:
    file = path / _STATE_FILE
    return _Stored.parse(migrated("checkpoint", json.loads(file.read_bytes()), file), file)


def _verified(path: Path) -> _Stored | None:
    """Return a checkpoint's state, or None if it is damaged. A read error may be temporary, so it raises."""
    try:
        stored = _read_state(path)
        if stored.state.step != int(path.name.removeprefix("step-")):
            return None
        return stored if all(_crc32(path / name) == crc for name, crc in stored.crc32.items()) else None
    except NewerFormatError:
        raise
    except (EventcapError, FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise EventcapError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None


def _read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise EventcapError(
            f"Cannot read {file}: {error}. Every node must see the same run folder."
        ) from None


def _sync_folder(folder: Path) -> None:
    """Sync a folder's entries, so that a power cut cannot lose a new checkpoint yet delete the old ones."""
    with suppress(OSError):  # some file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
