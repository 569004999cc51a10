"""Logging to MLflow: one MLflow run for each run folder, however often it resumes."""

import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from eventcap.core.console import say, warn
from eventcap.core.errors import EventcapError, RunStopped, hide_secrets
from eventcap.core.files import json_bytes
from eventcap.core.migrations import current_version
from eventcap.core.outputs import write_file
from eventcap.core.settings import flatten
from eventcap.core.store.client import NOTE_FILE, Store, find_run, read_note
from eventcap.training.run_folder import RunFolder
from eventcap.training.task import CaptionPair

CAPTIONS_TABLE = "validation_captions.json"
_PARENT_TAG = "mlflow.parentRunId"
_SECONDS_BETWEEN_SENDS = 10  # a request costs about as much as a small step
_METRICS_A_REQUEST = 1000  # MLflow's limit
_ILLEGAL_IN_NAMES = re.compile(r"[^\w./ -]")
_parent_run: ContextVar[str | None] = ContextVar("parent_run", default=None)


class Tracker:
    """Rank 0's MLflow logger. metrics.jsonl is the full record, so a failing store only causes a warning.

    A thread sends the steps, in order, so that training never waits for the store. `close` waits for it.
    """

    def __init__(self, run: RunFolder, records: list[dict[str, Any]], quiet: bool = False) -> None:
        """Open the folder's MLflow run, and send those `records` of earlier steps that the store missed."""
        self._store = Store.find(run.path)
        self.run_id: str | None = None  # None again once the store has failed
        self._waiting: list[dict[str, Any]] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="eventcap-mlflow")
        self._sending: Future[None] | None = None
        self._sent_step = 0
        with self._warning_on_failure():
            self._open(run)
            if not quiet:
                local = self._store.local_uri
                say(f"MLflow run {self.run_id}" + (f" in {local}" if local else ""))
        self._sent_at = time.monotonic()
        for record in records:
            self.log(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        stopped = isinstance(error, RunStopped | KeyboardInterrupt)
        self.close("FINISHED" if error is None else "KILLED" if stopped else "FAILED")

    def log(self, record: dict[str, Any], captions: Sequence[CaptionPair] = ()) -> None:
        """Log a step's figures, and add its validation's `captions` to the run's table of them."""
        # A resumed run repeats the steps since its checkpoint, and the store may have those already.
        if self.run_id is not None and record["step"] > self._sent_step:
            self._waiting.append({**record, "time": time.time()})
            idle = self._sending is None or self._sending.done()  # a slow store gets fewer, larger requests
            if captions or (idle and time.monotonic() - self._sent_at > _SECONDS_BETWEEN_SENDS):
                self._sending = self._thread.submit(self._send, self._waiting, list(captions))
                self._waiting, self._sent_at = [], time.monotonic()

    def sum_up(
        self, figures: Mapping[str, float], tags: Mapping[str, str], files: Sequence[Path] = ()
    ) -> None:
        """Log the figures, tags and files that describe the whole run rather than one step."""
        if self.run_id is not None:
            with self._warning_on_failure():
                from mlflow.entities import RunTag

                self._waiting.append({**figures, "step": 0, "time": time.time()})
                self._client.log_batch(self.run_id, tags=[RunTag(*tag) for tag in tags.items()])
                for file in files:
                    self._client.log_artifact(self.run_id, str(file))

    def close(self, status: str) -> None:
        self._thread.shutdown()
        self._send(self._waiting)
        if self.run_id is not None:
            with self._warning_on_failure():
                if status in ("SCHEDULED", "RUNNING"):
                    self._client.update_run(self.run_id, status)
                else:
                    self._client.set_terminated(self.run_id, status)

    def _open(self, run: RunFolder) -> None:
        note, earlier, local = run.path / NOTE_FILE, read_note(run.path), self._store.local_uri
        # Save a search key first, so that the MLflow run is found again if the job dies before saving its id.
        key = earlier.get("key") or uuid.uuid4().hex
        noted = {"format_version": current_version("mlflow note"), "key": key, "default_uri": local}
        write_file(note, json_bytes(earlier | noted, indent=2))
        self._client, experiment_id = self._store.open_for_runs()
        from mlflow.entities import Param, RunTag  # imported only after MLflow's environment is set

        found = find_run(self._client, earlier.get("run_id")) or self._keyed_run(run, experiment_id, key)
        run_id = found.info.run_id
        write_file(note, json_bytes({"run_id": run_id} | noted, indent=2))

        # A parameter can't be logged twice, so a value that a resume changed becomes a tag.
        logged = found.data.params
        settings = {key: hide_secrets(str(value)) for key, value in flatten(run.config).items()}
        self._client.log_batch(
            run_id,
            params=[Param(key, value) for key, value in settings.items() if key not in logged],
            tags=[
                RunTag(f"resumed.{key}", value)
                for key, value in settings.items()
                if logged.get(key, value) != value
            ],
        )
        if (parent := _parent_run.get()) and parent not in (run_id, found.data.tags.get(_PARENT_TAG)):
            self._client.set_tag(run_id, _PARENT_TAG, parent)
        self._client.update_run(run_id, status="RUNNING")
        self._sent_step = max((m.step for m in self._client.get_metric_history(run_id, "loss")), default=0)
        self.run_id = run_id

    def _keyed_run(self, run: RunFolder, experiment_id: str, key: str) -> Any:
        found = self._client.search_runs([experiment_id], f"tags.key = '{key}'")
        name, tags = "/".join(run.path.resolve().parts[-2:]), {"stage": run.stage, "key": key}
        return found[0] if found else self._client.create_run(experiment_id, run_name=name, tags=tags)

    def _send(self, records: list[dict[str, Any]], captions: Sequence[CaptionPair] = ()) -> None:
        """Send steps, and the last one's captions. After a failure nothing is sent, so no gap is left."""
        if self.run_id is not None:
            with self._warning_on_failure():
                self._add_metrics(records)
                if captions:
                    columns = {name: [getattr(p, name) for p in captions] for name in CaptionPair._fields}
                    steps = [records[-1]["step"]] * len(captions)
                    self._client.log_table(self.run_id, {"step": steps, **columns}, CAPTIONS_TABLE)

    def _add_metrics(self, records: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        # A request holds whole records, so that the store has all of a step or none of it.
        count = _METRICS_A_REQUEST // max(map(len, records), default=1)
        for first in range(0, len(records), count):
            metrics = [
                Metric(_ILLEGAL_IN_NAMES.sub("_", key), value, round(1000 * record["time"]), record["step"])
                for record in records[first : first + count]
                for key, value in record.items()
                if key not in ("step", "time") and isinstance(value, int | float)
            ]
            self._client.log_batch(self.run_id, metrics=metrics)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except EventcapError:
            raise
        except Exception as error:  # each kind of store raises its own exception types
            self.run_id = None
            warn(
                "MLflow failed, so this run is logged to metrics.jsonl alone: "
                f"{self._store.without_secrets(error):.200}\n"
                "Run the same command again later to send it what it missed."
            )


@contextmanager
def under_run(run_id: str | None) -> Iterator[None]:
    """MLflow runs that are made in this block are children of the given one."""
    token = _parent_run.set(run_id)
    try:
        yield
    finally:
        _parent_run.reset(token)
