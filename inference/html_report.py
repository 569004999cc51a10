"""The report: one static page on which people watch the videos and correct their captions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from eventcap.core.files import read_text
from eventcap.core.types import Event, Prediction

# Browsers do not let a page on disk import modules, so these become one script. Each uses those before it.
_SCRIPTS = ("basics.js", "corrections.js", "player.js", "timeline.js", "editor.js", "library.js", "page.js")


@dataclass(frozen=True)
class Section:
    """One video of the report."""

    id: str
    duration: float
    events: Sequence[Prediction]
    references: Sequence[Sequence[Event]]  # the events of each annotation file that lists the video
    status: str = "draft"  # "edited" or "checked" if the events are a person's
    written: Sequence[str] = ()  # the sentences that a person has written or checked


def render_report(
    model: str, sections: Sequence[Section], addresses: Mapping[str, str], project: str = ""
) -> str:
    """Return the page's HTML. `addresses` has the URL of each playable video, relative to the page.

    Browsers store corrections by the page's address and the `project`.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_source("page.html")).render(
        model=model,
        project=project,
        videos=[_video(section, addresses.get(section.id)) for section in sections],
        style=_source("page.css"),
        script="\n".join(map(_source, _SCRIPTS)),
    )


def is_own_report(path: Path) -> bool:
    """Whether some version of eventcap wrote the page, so that `caption` may replace it."""
    head = read_text(path)[:1000]
    return head.lstrip().startswith("<!doctype html>") and "<title>Captions by " in head


def _source(name: str) -> str:
    return (resources.files("eventcap.inference.report") / name).read_text("utf-8")


def _video(section: Section, address: str | None) -> dict[str, Any]:
    """What the page's script knows of a video. The fingerprint tells it when the drafts have changed."""
    events = sorted(section.events, key=lambda event: event.start)
    drafts = [_event(event.start, event.end, event.sentence) for event in events]
    return {
        "id": section.id,
        "duration": section.duration,
        "address": address,
        "status": section.status,
        "written": list(section.written),
        "fingerprint": hashlib.sha256(json.dumps(drafts).encode()).hexdigest()[:16],
        "drafts": [
            draft | {"confidence": round(event.confidence, 3)}
            for draft, event in zip(drafts, events, strict=True)
        ],
        "references": [
            [_event(event.start, event.end, " / ".join(event.captions)) for event in reference]
            for reference in section.references
        ],
    }


def _event(start: float, end: float, sentence: str) -> dict[str, Any]:
    return {"start": round(float(start), 3), "end": round(float(end), 3), "sentence": sentence}
