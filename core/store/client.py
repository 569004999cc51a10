"""Finding and opening the MLflow store, which tracking and the registry share."""

import glob
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from filelock import FileLock

from eventcap.core.errors import EventcapError
from eventcap.core.files import read_json
from eventcap.core.migrations import migrated

NOTE_FILE = "mlflow.json"  # the file in a run folder that records its MLflow run and store
_SQLITE = "sqlite:///"
_DEFAULT_FILE = "mlflow.db"  # the file that `mlflow ui` opens when it is started in the same folder
_default_file = ContextVar("default_file", default=Path(_DEFAULT_FILE))
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # An unresponsive server holds up all ranks, and MLflow's default limits would allow many minutes of that.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",  # keeps the current folder's project files out of a model
}


@dataclass(frozen=True, repr=False)  # a URI may hold a password
class Store:
    tracking_uri: str
    registry_uri: str

    @classmethod
    def find(cls, run: Path | None = None) -> Self:
        """Find the store: the environment's, else the one that the run folder has used, else the default."""
        file = (run and _noted_file(run)) or _default_file.get().resolve()
        tracking = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{file}"
        return cls(_absolute(tracking), _absolute(os.environ.get("MLFLOW_REGISTRY_URI") or tracking))

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(map(_shown, (self.tracking_uri, self.registry_uri))))

    @property
    def local_uri(self) -> str | None:
        """A local store's URI, which is safe to record. None for a server's, which may hold a password."""
        return self.tracking_uri if sqlite_file(self.tracking_uri) else None

    def open(self) -> Any:
        """Open a client for reading. A missing store is refused, where MLflow would create an empty one."""
        for file in filter(None, map(sqlite_file, (self.tracking_uri, self.registry_uri))):
            if not file.is_file():
                raise EventcapError(
                    f"There is no MLflow store at {file}. "
                    "Set MLFLOW_TRACKING_URI to the store that holds the model, or go to its folder."
                )
        return _mlflow().MlflowClient(self.tracking_uri, self.registry_uri)

    def open_for_runs(self) -> tuple[Any, str]:
        """Return a client and the id of the experiment to log to. A new store or experiment is created."""
        file = sqlite_file(self.tracking_uri)
        with _sqlite_store(file) if file else nullcontext():
            client = _mlflow().MlflowClient(self.tracking_uri, self.registry_uri)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "eventcap")
            if experiment := client.get_experiment_by_name(name):
                return client, experiment.experiment_id
            # Fix the artifacts' location, or MLflow would use ./mlruns of whichever folder is current now.
            return client, client.create_experiment(name, file and f"{file}.artifacts")

    def open_for_models(self) -> tuple[Any, str]:
        """Like `open_for_runs`, but also create the registry, which may be a separate store."""
        client, experiment_id = self.open_for_runs()
        file = sqlite_file(self.registry_uri)
        with _sqlite_store(file) if file else nullcontext():
            client.search_registered_models(max_results=1)
        return client, experiment_id

    def without_secrets(self, error: Exception) -> str:
        text = " ".join(str(error).split())
        for uri in (self.tracking_uri, self.registry_uri):
            text = text.replace(uri, _shown(uri))
            if password := uri.partition("://")[2].rpartition("@")[0].partition(":")[2]:
                text = text.replace(password, "***").replace(unquote(password), "***")
        return text

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn a failure to do `action` into one message."""
        try:
            yield
        except EventcapError:
            raise
        except Exception as error:  # each kind of store raises its own exception types
            text = self.without_secrets(error)
            if re.search("Max retries exceeded|timeout exception|Connection aborted", text):
                raise EventcapError(
                    f"Cannot {action}: the MLflow server {self.label} does not answer. "
                    "Check that it runs, and check MLFLOW_TRACKING_URI."
                ) from None
            raise EventcapError(f"Cannot {action} with the MLflow store {self.label}: {text:.300}") from None


def read_note(run: Path) -> dict[str, Any]:
    """Read the run folder's mlflow.json. It is empty if there is none, or if another program wrote it."""
    note = read_json(run / NOTE_FILE) if (run / NOTE_FILE).is_file() else None
    is_ours = isinstance(note, dict) and "default_uri" in note
    return migrated("mlflow note", note, run / NOTE_FILE) if is_ours else {}


def find_run(client: Any, run_id: str | None) -> Any:
    """Get an MLflow run by its id, or None if the store lacks it or it has been deleted."""
    found = run_id and if_exists(client.get_run, run_id)
    return found if found and found.info.lifecycle_stage == "active" else None


def if_exists(get: Any, *key: str) -> Any:
    """What a client's `get` returns, or None if the store has no such thing."""
    from mlflow.exceptions import MlflowException

    try:
        return get(*key)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def default_store_in(folder: Path) -> AbstractContextManager[None]:
    """Keep the default store in `folder` instead of the current one."""
    return _default(folder / _DEFAULT_FILE)


def default_store_of(run: Path | None) -> AbstractContextManager[None]:
    """Make the store that a run folder has used the default, so that the run resumes from any folder."""
    return _default((run and _noted_file(run)) or _default_file.get())


@contextmanager
def _default(file: Path) -> Iterator[None]:
    token = _default_file.set(file)
    try:
        yield
    finally:
        _default_file.reset(token)


def _mlflow() -> Any:
    """Import MLflow, once its variables are set. Those that the user has set stay."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return mlflow


def _noted_file(run: Path) -> Path | None:
    """The SQLite store that a run folder has used. A folder of `train` records it in its stages' folders."""
    stages = sorted(run.glob(f"*/{NOTE_FILE}")) if (run / "run.json").exists() else []
    uris = (read_note(folder).get("default_uri") for folder in (run, *(note.parent for note in stages)))
    return next((sqlite_file(uri) for uri in uris if uri), None)


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def _absolute(uri: str) -> str:
    file, (_, mark, options) = sqlite_file(uri), uri.partition("?")
    return f"{_SQLITE}{file.absolute()}{mark}{options}" if file else uri


def _shown(uri: str) -> str:
    """The URI as messages show it: without its user, password and query."""
    return str(sqlite_file(uri) or re.sub(r"(?<=://).*@|^[^/]*@", "", uri).partition("?")[0])


@contextmanager
def _sqlite_store(file: Path) -> Iterator[None]:
    """Make the store if it is new, and lock it.

    Concurrent creation crashes MLflow, and a store that a kill leaves half made never opens again.
    """
    with FileLock(f"{file}.lock"):
        if not file.exists():
            for abandoned in file.parent.glob(f"{glob.escape(file.name)}.*.partial*"):
                abandoned.unlink()
            staging = file.with_name(f"{file.name}.{uuid.uuid4().hex[:8]}.partial")
            _mlflow().MlflowClient(f"{_SQLITE}{staging}").search_experiments()
            staging.rename(file)
        yield
