"""Predictions files: written in the ActivityNet challenge's layout, and read in any layout."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import json_bytes
from eventcap.core.outputs import publish
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.annotations.read import Request, read_whole
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.ids import match_ids

_OPENING = b'{\n "version": "VERSION 1.0",\n "results": {'
_BYTES_CHECKED = 2**20  # at each end of a file, to tell whether eventcap wrote it


def is_own_predictions(path: Path) -> bool:
    """Whether it looks like eventcap's. Other tools share its layout, but not its fields and spacing."""
    try:
        with path.open("rb") as file:
            head = file.read(_BYTES_CHECKED)
            file.seek(max(path.stat().st_size - _BYTES_CHECKED, 0))
            tail = file.read()
    except OSError:
        return False
    sections = set(re.findall(rb'\n "(.*?)": ', head + tail))
    fields = set(re.findall(rb'\n    "(.*?)": ', head.partition(b'\n "external_data": ')[0]))
    return (
        head.startswith(_OPENING)
        and tail.endswith(b"}\n}\n")
        and sections <= {b"version", b"results", b"external_data", b"durations"}
        and fields in (set(), {b"sentence", b"timestamp", b"confidence"})
    )


def write_predictions(
    predictions: Predictions | Iterable[tuple[str, Sequence[Prediction]]],
    path: AnyPath,
    external_data: dict[str, Any] | None = None,
    durations: Mapping[str, float] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a file that the challenge's own evaluator accepts. (id, events) pairs are streamed.

    With each video's length in `durations`, the file also serves as annotations.
    """
    pairs = predictions.items() if isinstance(predictions, dict) else predictions
    closing: dict[str, Any] = {"external_data": external_data or {"used": False, "details": ""}}
    if durations is not None:
        closing["durations"] = dict(durations)

    def chunks() -> Iterator[bytes]:
        yield _OPENING
        separator = b""
        for video_id, events in pairs:
            entries = [
                {
                    "sentence": each.sentence,
                    "timestamp": [each.start, each.end],
                    "confidence": each.confidence,
                }
                for each in events
            ]
            member = json_bytes({video_id: entries}, indent=1).removeprefix(b"{").removesuffix(b"\n}\n")
            yield separator + member.replace(b"\n", b"\n ")
            separator = b","
        yield (b"\n }," if separator else b"},") + json_bytes(closing, indent=1).removeprefix(b"{")

    publish(Path(path), chunks(), is_own_predictions, overwrite=overwrite)


def read_predictions(
    path: AnyPath, *, timed: bool = True, layout: Path | None = None, durations: Mapping[str, float] = {}
) -> Predictions:
    """Read predictions in the file's order. Captions of clips need not be `timed`, and then span nothing.

    Where events have only starts, the last one ends at its video's length in `durations`.
    """
    request = Request(layout=layout, layout_is_optional=True, predictions=True, known_ids=durations.keys)
    videos = read_whole(Path(path), request)
    if timed and (untimed := [video.id for video in videos if video.captions]):
        raise EventcapError(f"{path}: video {name_some(untimed)} has no 'timestamp' of [start, end].")
    wordless = [video.id for video in videos if not all(event.captions for event in video.events)]
    if wordless and any(event.captions for video in videos for event in video.events):
        raise EventcapError(f"{path}: an event of video {wordless[0]} has no 'sentence', though others do.")
    for video in videos:
        if any(len(each.captions) > 1 and " " not in "".join(each.captions) for each in video.events):
            raise EventcapError(
                f"{path}: video {video.id} has no 'sentence' that is text, but lists of words."
            )
    matches = match_ids(
        (video.id for video in videos if any(each.end == math.inf for each in video.events)), durations
    )
    return {video.id: _predictions(video, durations.get(matches.get(video.id, ""))) for video in videos}


def _predictions(video: RawVideo, duration: float | None) -> list[Prediction]:
    if video.captions is not None:
        return [Prediction(0, 0, caption) for caption in video.captions]
    return [
        Prediction(event.start, event.end, caption, confidence)
        for event, confidence in zip(video.video(duration).events, video.confidences, strict=True)
        for caption in event.captions or ("",)
    ]
