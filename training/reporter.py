"""Reporting a run's progress to metrics.jsonl, to MLflow and to the terminal."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from itertools import groupby
from typing import Any

from eventcap.core.console import progress_bar, say
from eventcap.core.distributed.world import World
from eventcap.core.errors import RunStopped
from eventcap.core.numbers import format_score
from eventcap.training.run_folder import START, RunFolder
from eventcap.training.settings import LoopSettings
from eventcap.training.task import CaptionPair
from eventcap.training.tracking import Tracker

_SECONDS_BETWEEN_LINES = 30  # in a log file, where no bar can be drawn
_HEADLINE = ("loss", "f1", "cider", "meteor", "soda_c")
_VIDEOS_SHOWN = 4  # the terminal shows the first event of each, and MLflow gets all the captions

Record = dict[str, Any]
Report = Callable[[Record, Sequence[CaptionPair]], None]
_stage: ContextVar[tuple[str | None, int]] = ContextVar("stage", default=(None, 0))


class Pace:
    """The speed of training and the time that is left, with saves and validations counted.

    It averages over the whole job, since a window of recent steps would mostly miss the rare long ones.
    """

    def __init__(self, settings: LoopSettings, earlier: Sequence[Record]) -> None:
        """`earlier` holds the records of the run's earlier jobs, which tell how long a validation takes."""
        self._settings, self._records = settings, 0
        self._totals: Counter[str] = Counter()
        times = [record["validation_seconds"] for record in earlier if "validation_seconds" in record]
        self._validation_seconds: float = times[-1] if times else 0

    def add(self, record: Record) -> None:
        self._records += 1
        if self._records == 2:  # forget the first step, which also starts workers and compiles
            self._totals.clear()
        seconds = record["seconds"]
        self._validation_seconds = record.get("validation_seconds", self._validation_seconds)
        self._totals.update(
            rows=self._settings.batch_size,
            captions=record["captions_per_second"] * seconds,
            seconds=seconds,
            training_seconds=seconds - record.get("validation_seconds", 0),
        )

    def per_second(self, unit: str) -> float:
        """The "rows" or "captions" a second."""
        return self._totals[unit] / self._totals["seconds"]

    def seconds_left(self, step: int) -> float:
        """The time of the steps after `step`, and of their validations once one has been timed."""
        steps, every = self._settings.steps, self._settings.validate_every
        validations = -(-steps // every) - step // every if step < steps else 0
        a_row = self._totals["training_seconds"] / self._totals["rows"]
        return (steps - step) * self._settings.batch_size * a_row + validations * self._validation_seconds


@contextmanager
def as_stage(name: str, later_rows: int) -> Iterator[None]:
    """Report the run in this block as the stage `name` of a recipe that trains on `later_rows` after it."""
    token = _stage.set((name, later_rows))
    try:
        yield
    finally:
        _stage.reset(token)


@contextmanager
def reporting(run: RunFolder, done: int, settings: LoopSettings, world: World) -> Iterator[Report]:
    """Yield the function that reports a step's record. The function does nothing on ranks other than 0."""
    # Ranks wait for rank 0 to close the logs, since a launcher kills all ranks when the first one exits.
    try:
        with _reporting(run, done, settings) if world.leads else nullcontext(lambda *_: None) as report:
            yield report
    except RunStopped:
        world.wait_for_all()
        raise
    world.wait_for_all()


@contextmanager
def _reporting(run: RunFolder, done: int, settings: LoopSettings) -> Iterator[Report]:
    earlier = run.rewind(done)
    tracker, pace = Tracker(run, earlier), Pace(settings, earlier)
    name, later_rows = _stage.get()
    name, steps = name or run.stage, settings.steps
    bar = progress_bar(time_left=False)
    line = bar.add_task(name, total=steps, completed=done, status="")
    losses: deque[float] = deque(maxlen=50)  # batch types differ in their loss, so show an average
    said_at = -float("inf")

    def report(record: Record, captions: Sequence[CaptionPair]) -> None:
        nonlocal said_at
        run.log(record)
        tracker.log(record, captions)
        pace.add(record)
        losses.append(record["loss"])
        step = record["step"]
        status = f"loss {sum(losses) / len(losses):.3f}  {_speed(pace, step, later_rows)}"
        bar.update(line, completed=step, status=status)
        if bar.disable and (step == steps or time.monotonic() - said_at > _SECONDS_BETWEEN_LINES):
            say(f"{name} {step}/{steps}  {status}")
            said_at = time.monotonic()
        for validated, prefix in ((0, f"{START}val_"), (step, "val_")):
            known = [key for key in _HEADLINE if prefix + key in record]
            if figures := [f"{key} {format_score(record[prefix + key])}" for key in known]:
                say(f"{name} {validated}/{steps}  validation: {', '.join(figures)}")
        for pair in [next(pairs) for _, pairs in groupby(captions, lambda pair: pair.video)][:_VIDEOS_SHOWN]:
            say(f"  {pair.video}  true       {pair.true_span:>13}  {pair.true_caption}")
            say(f"  {'':{len(pair.video)}}  predicted  {pair.predicted_span:>13}  {pair.predicted_caption}")

    with tracker, bar:
        yield report


def _speed(pace: Pace, step: int, later_rows: int) -> str:
    rows, captions = pace.per_second("rows"), pace.per_second("captions")
    left = timedelta(seconds=round(pace.seconds_left(step)))
    # Later stages train the same network, so their rows are taken to cost what this stage's do.
    later = timedelta(seconds=round(later_rows / rows))
    overall = f"  (about {left + later} for all stages)" if later_rows else ""
    digits = 2 if rows < 10 else 0
    return f"{rows:,.{digits}f} rows/s  {captions:,.{digits}f} captions/s  {left} left{overall}"
