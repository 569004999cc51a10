"""Reporting a run's progress to metrics.jsonl, to MLflow and to the terminal."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from eventcap.core.console import progress_bar, say
from eventcap.core.distributed.world import World
from eventcap.core.errors import RunStopped
from eventcap.training.run_folder import RunFolder
from eventcap.training.tracking import Tracker

_SECONDS_BETWEEN_LINES = 30  # in a log file, where no bar can be drawn
_HEADLINE = ("val_loss", "val_f1", "val_cider", "val_meteor", "val_soda_c")

Record = dict[str, Any]


@contextmanager
def reporting(run: RunFolder, done: int, steps: int, world: World) -> Iterator[Callable[[Record], None]]:
    """Yield the function that reports a step's record. The function does nothing on ranks other than 0."""
    # Ranks wait for rank 0 to close the logs, since a launcher kills all ranks when the first one exits.
    try:
        with _reporting(run, done, steps) if world.leads else nullcontext(lambda record: None) as report:
            yield report
    except RunStopped:
        world.wait_for_all()
        raise
    world.wait_for_all()


@contextmanager
def _reporting(run: RunFolder, done: int, steps: int) -> Iterator[Callable[[Record], None]]:
    tracker = Tracker(run, run.rewind(done))
    bar = progress_bar()
    line = bar.add_task(run.stage, total=steps, completed=done, status="")
    recent: deque[Record] = deque(maxlen=50)  # batch types differ in cost and loss, so show an average
    said_at = -float("inf")

    def report(record: Record) -> None:
        nonlocal said_at
        run.log(record)
        tracker.log(record)
        recent.append(record)
        step, status = record["step"], _status(recent)
        bar.update(line, completed=step, status=status)
        if bar.disable and (step == steps or time.monotonic() - said_at > _SECONDS_BETWEEN_LINES):
            left = (steps - step) * sum(past["seconds"] for past in recent) / len(recent)
            say(f"{run.stage} {step}/{steps}  {status}  {timedelta(seconds=round(left))} left")
            said_at = time.monotonic()
        if figures := [f"{key.removeprefix('val_')} {record[key]:.2f}" for key in _HEADLINE if key in record]:
            say(f"{run.stage} {step}/{steps}  validation: {', '.join(figures)}")

    status = "FAILED"
    try:
        with bar:
            yield report
        status = "FINISHED"
    except (RunStopped, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        tracker.close(status)


def _status(recent: deque[Record]) -> str:
    seconds = sum(record["seconds"] for record in recent)
    rows, captions = (
        sum(record[rate] * record["seconds"] for record in recent) / seconds
        for rate in ("rows_per_second", "captions_per_second")
    )
    loss = sum(record["loss"] for record in recent) / len(recent)
    return f"loss {loss:.3f}  {rows:,.0f} rows/s  {captions:,.0f} captions/s"
