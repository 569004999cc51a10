"""Predictions files: the ActivityNet challenge's layout, and the near misses that other tools write."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.core.outputs import write_file
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.annotations.times import read_number

_LAYOUT = '{"results": {id: [{"sentence": text, "timestamp": [start, end]}, ...]}}'
_OPENING = b'{\n "version": "VERSION 1.0",\n "results": {'
_BYTES_CHECKED = 2**20  # at each end of a file, to tell whether eventcap wrote it
_HEADER = ("version", "external_data")
# The challenge's name for each field, then other tools'.
_ID = ("video_id", "image_id")
_SENTENCE = ("sentence", "caption")
_TIMESTAMP = ("timestamp", "segment")
_CONFIDENCE = ("confidence", "proposal_score", "score")


def is_own_predictions(path: Path) -> bool:
    """Whether eventcap wrote the file. Other tools share its layout, but not its fields and spacing."""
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

    write_file(Path(path), b"".join(chunks()))


def read_predictions(path: AnyPath, *, timed: bool = True, layout: Path | None = None) -> Predictions:
    """Read predictions in the file's order. Captions of clips need not be `timed`, and then span nothing."""
    content = read_json(Path(path))
    try:
        return {
            video_id: [_prediction(event, f"video {video_id}", timed) for event in _events(entry, video_id)]
            for video_id, entry in _by_video(content).items()
        }
    except EventcapError as error:
        raise EventcapError(f"{path}: {error}.") from None


def _by_video(content: Any) -> dict[str, Any]:
    if isinstance(content, dict):
        content = content.get("results", {key: content[key] for key in content if key not in _HEADER})
    if isinstance(content, list):
        records, content = content, {}
        for record in records:
            video_id = _first_of(record, _ID) if isinstance(record, dict) else None
            if not isinstance(video_id, str | int):
                raise EventcapError(f"an entry of its list has no 'video_id'. Expected {_LAYOUT}")
            content.setdefault(str(video_id), []).append(record)
    if not isinstance(content, dict):
        raise EventcapError(f"not a predictions file. Expected {_LAYOUT}")
    if not content:
        raise EventcapError("it lists no videos")
    return content


def _events(entry: Any, video_id: str) -> list[Any]:
    if isinstance(entry, list):
        return entry
    if not (isinstance(entry, dict) and "timestamps" in entry):
        return [entry]
    # An annotation file, scored as if it were predictions.
    timestamps, sentences = entry["timestamps"], entry.get("sentences")
    if (
        not isinstance(timestamps, list)
        or not isinstance(sentences, list)
        or len(timestamps) != len(sentences)
    ):
        raise EventcapError(f"the timestamps and sentences of video {video_id} should be lists of one length")
    return [{"timestamp": span, "sentence": text} for span, text in zip(timestamps, sentences, strict=True)]


def _prediction(event: Any, where: str, timed: bool) -> Prediction:
    if isinstance(event, str) and not timed:
        event = {"sentence": event}
    if not isinstance(event, dict):
        raise EventcapError(f"{where} has {event!r:.60} in place of an event. Expected {_LAYOUT}")

    sentence = _first_of(event, _SENTENCE)
    if not isinstance(sentence, str):
        raise EventcapError(f"an event of {where} has no 'sentence' that is text: {event!r:.100}")

    span = _first_of(event, _TIMESTAMP)
    if span is None and not timed:
        span = [0, 0]
    if not isinstance(span, list) or len(span) != 2:
        raise EventcapError(f"an event of {where} has no 'timestamp' of [start, end]: {event!r:.100}")
    start, end = (read_number(time, f"a time in {where}") for time in span)
    return Prediction(start, end, sentence, _confidence(_first_of(event, _CONFIDENCE), where))


def _confidence(value: Any, where: str) -> float:
    try:
        confidence = 1.0 if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        confidence = math.nan
    if math.isnan(confidence):
        raise EventcapError(f"a confidence in {where} should be a number, not {value!r:.60}")
    return confidence


def _first_of(entry: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if key in entry), None)
