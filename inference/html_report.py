"""The report: one static page with each video's player, timeline and captions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2

from eventcap.core.files import read_text
from eventcap.core.types import Event, Prediction


@dataclass(frozen=True)
class Section:
    """One video of the report."""

    id: str
    duration: float
    events: Sequence[Prediction]
    references: Sequence[Sequence[Event]]  # by each annotation file that lists the video


def render_report(model: str, sections: Sequence[Section], addresses: Mapping[str, str]) -> str:
    """`addresses` has the URL of each video that can be played, relative to the page."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clock": _clock, "in_lanes": _in_lanes}
    template = (resources.files("eventcap.inference") / "report.html").read_text("utf-8")
    return environment.from_string(template).render(model=model, sections=sections, addresses=addresses)


def is_own_report(path: Path) -> bool:
    head = read_text(path)[:1000]
    return head.lstrip().startswith("<!doctype html>") and "<title>Captions by " in head


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * max(seconds, 0)), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _in_lanes(events: Sequence[Event | Prediction]) -> list[tuple[int, Event | Prediction]]:
    """The events by their starts, each with the first lane of the timeline where it hides no other."""
    placed, free_from = [], list[float]()
    for event in sorted(events, key=lambda event: event.start):
        lane = next((lane for lane, time in enumerate(free_from) if time <= event.start), len(free_from))
        free_from[lane : lane + 1] = [event.end]
        placed.append((lane, event))
    return placed
