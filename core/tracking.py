"""Logging to MLflow: one MLflow run for each run folder, however often it resumes."""

import glob
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json, write_file
from eventcap.core.run_folder import RunFolder
from eventcap.core.settings import flatten

_SQLITE = "sqlite:///"
_SECONDS_BETWEEN_SENDS = 10  # a request costs about as much as a small step
_METRICS_A_REQUEST = 1000  # MLflow's limit
_ILLEGAL_IN_NAMES = re.compile(r"[^\w./ -]")
_store_folder = ContextVar("store_folder", default=Path())


class Tracker:
    """Rank 0 alone has one. metrics.jsonl is the full record, so a store that fails only draws a warning."""

    def __init__(self, run: RunFolder, records: list[dict[str, Any]]) -> None:
        """`records` are those of the steps already done, of which the store may have missed the last."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
        # A silent server holds up all ranks, and MLflow's own limits would let it do so for many minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        self._run_id: str | None = None
        self._waiting: list[dict[str, Any]] = []
        self._sent_at = time.monotonic()
        self._sent_step = 0
        with self._tolerated():
            self._open(run)
            for record in records:
                self.log(record)

    def log(self, record: dict[str, Any]) -> None:
        # A resumed run repeats the steps since its checkpoint, and the store may have those already.
        if self._run_id is not None and record["step"] > self._sent_step:
            self._waiting.append({**record, "time": time.time()})
            if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_SENDS:
                with self._tolerated():
                    self._send()

    def close(self, status: str) -> None:
        if self._run_id is not None:
            with self._tolerated():
                self._send()
                self._client.set_terminated(self._run_id, status)

    def _open(self, run: RunFolder) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        note = run.path / "mlflow.json"
        earlier = read_json(note) if note.exists() else {}
        uri = os.environ.get("MLFLOW_TRACKING_URI") or earlier.get("default_uri") or _default_store()
        # A server's address may hold a password, so only a local store's is written down.
        local = uri if uri.startswith(_SQLITE) else None
        # The key goes first, so that a run is found again if the job dies before it has noted the run's id.
        key = earlier.get("key") or uuid.uuid4().hex
        noted = {"key": key, "default_uri": local}
        write_file(note, json_bytes(earlier | noted, indent=2))
        with _sqlite_store(Path(uri.removeprefix(_SQLITE))) if local else nullcontext():
            self._client = mlflow.MlflowClient(uri)
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "eventcap")
            experiment = self._client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)

        found = self._find_run(earlier.get("run_id")) or self._keyed_run(run, experiment_id, key)
        run_id = found.info.run_id
        write_file(note, json_bytes({"run_id": run_id} | noted, indent=2))

        # A parameter can't be logged twice, so a value that a resume changed becomes a tag.
        logged, settings = found.data.params, {key: str(value) for key, value in flatten(run.config).items()}
        self._client.log_batch(
            run_id,
            params=[Param(key, value) for key, value in settings.items() if key not in logged],
            tags=[
                RunTag(f"resumed.{key}", value)
                for key, value in settings.items()
                if logged.get(key, value) != value
            ],
        )
        self._client.update_run(run_id, status="RUNNING")
        self._sent_step = max((m.step for m in self._client.get_metric_history(run_id, "loss")), default=0)
        self._run_id = run_id
        say(f"MLflow run {run_id}" + (f" in {local}" if local else ""))

    def _find_run(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            found = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _keyed_run(self, run: RunFolder, experiment_id: str, key: str) -> Any:
        found = self._client.search_runs([experiment_id], f"tags.key = '{key}'")
        name, tags = "/".join(run.path.resolve().parts[-2:]), {"stage": run.stage, "key": key}
        return found[0] if found else self._client.create_run(experiment_id, run_name=name, tags=tags)

    def _send(self) -> None:
        from mlflow.entities import Metric

        assert self._run_id is not None
        # A request holds whole records, so that the store has all of a step or none of it.
        records = _METRICS_A_REQUEST // max(map(len, self._waiting), default=1)
        for first in range(0, len(self._waiting), records):
            metrics = [
                Metric(_ILLEGAL_IN_NAMES.sub("_", key), value, round(1000 * record["time"]), record["step"])
                for record in self._waiting[first : first + records]
                for key, value in record.items()
                if key not in ("step", "time") and isinstance(value, int | float)
            ]
            self._client.log_batch(self._run_id, metrics=metrics)
        self._waiting, self._sent_at = [], time.monotonic()

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except EventcapError:
            raise
        except Exception as error:  # each kind of store raises its own
            self._run_id = None
            warn(
                f"MLflow failed, so this run is logged to metrics.jsonl alone: {error!s:.200}\n"
                "Run the same command again later to send it what it missed."
            )


@contextmanager
def default_store_in(folder: Path) -> Iterator[None]:
    """Keep the default store in `folder` instead of the current one."""
    token = _store_folder.set(folder)
    try:
        yield
    finally:
        _store_folder.reset(token)


def _default_store() -> str:
    """The file that `mlflow ui` opens when it is started in the same folder."""
    return f"{_SQLITE}{_store_folder.get().resolve() / 'mlflow.db'}"


@contextmanager
def _sqlite_store(file: Path) -> Iterator[None]:
    """Make the store if it is new, and lock it.

    Processes that make one at the same time crash, and one that a kill leaves half made never opens again.
    """
    import mlflow

    with FileLock(f"{file}.lock"):
        if not file.exists():
            for abandoned in file.parent.glob(f"{glob.escape(file.name)}.*.partial*"):
                abandoned.unlink()
            staging = file.with_name(f"{file.name}.{uuid.uuid4().hex[:8]}.partial")
            mlflow.MlflowClient(f"{_SQLITE}{staging}").search_experiments()
            staging.rename(file)
        yield
