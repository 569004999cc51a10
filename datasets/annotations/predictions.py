"""Files of a model's events: written in ActivityNet's two layouts, and read in any layout."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import json_bytes
from eventcap.core.outputs import publish
from eventcap.core.types import AnyPath, Prediction, Predictions
from eventcap.datasets.annotations.read import Request, read_whole
from eventcap.datasets.annotations.record import RawVideo
from eventcap.datasets.ids import match_ids

_OPENING = b'{\n "version": "VERSION 1.0",\n "results": '
_ALIGNMENT_FIELDS = ("duration", "timestamps", "sentences", "confidences")


def is_own_predictions(path: Path) -> bool:
    """Whether eventcap wrote the file. Other tools share its layout, but not its fields and spacing."""
    head, tail = _ends(path, 2**20)
    sections = set(re.findall(rb'\n "(.*?)": ', head + tail))
    fields = set(re.findall(rb'\n    "(.*?)": ', head.partition(b'\n "external_data": ')[0]))
    return (
        head.startswith(_OPENING)
        and tail.endswith(b"}\n}\n")
        and sections <= {b"version", b"results", b"external_data", b"durations", b"model_labelled", b"drafts"}
        and fields in (set(), {b"sentence", b"timestamp", b"confidence"})
    )


def write_predictions(
    predictions: Predictions | Iterable[tuple[str, Sequence[Prediction]]],
    path: AnyPath,
    external_data: dict[str, Any] | None = None,
    durations: Mapping[str, float] | None = None,
    model_labelled: Mapping[str, bool] | None = None,
    drafts: Mapping[str, Sequence[str]] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a file that the challenge's own evaluator accepts. (id, events) pairs are streamed.

    With each video's length in `durations`, the file also serves as annotations. All videos count as
    the model's, unless `model_labelled` says of each whether it is. `drafts` are as in `RawVideo`.
    """
    pairs = predictions.items() if isinstance(predictions, dict) else predictions
    closing: dict[str, Any] = {"external_data": external_data or {"used": False, "details": ""}}
    if durations is not None:
        closing["durations"] = dict(durations)
    if model_labelled is not None:
        closing["model_labelled"] = dict(model_labelled)
    if drafts:
        closing["drafts"] = dict(drafts)

    def entry(event: Prediction) -> dict[str, Any]:
        times = [event.start, event.end]
        return {"sentence": event.sentence, "timestamp": times, "confidence": event.confidence}

    results = _streamed_object((video_id, list(map(entry, events))) for video_id, events in pairs)
    indented = (chunk.replace(b"\n", b"\n ") for chunk in results)
    chunks = chain([_OPENING], indented, [b"," + json_bytes(closing, indent=1).removeprefix(b"{")])
    publish(Path(path), chunks, is_own_predictions, overwrite=overwrite)


def write_alignment(
    videos: Iterable[tuple[str, Sequence[Prediction]]],
    durations: Iterable[float],
    path: Path,
    overwrite: bool,
) -> None:
    """Write timed captions in the layout of ActivityNet's annotations, with their confidences."""

    def entry(duration: float, events: Sequence[Prediction]) -> dict[str, Any]:
        times = [[event.start, event.end] for event in events]
        sentences, confidences = [each.sentence for each in events], [each.confidence for each in events]
        return dict(zip(_ALIGNMENT_FIELDS, (duration, times, sentences, confidences), strict=True))

    pairs = zip(videos, durations, strict=True)
    chunks = _streamed_object((video_id, entry(duration, events)) for (video_id, events), duration in pairs)
    publish(path, chain(chunks, [b"\n"]), is_own_alignment, overwrite=overwrite)


def is_own_alignment(path: Path) -> bool:
    """People's annotations share the layout, but have no confidences, or are spaced otherwise."""
    head, tail = _ends(path, 2**24)
    fields = [name.decode(errors="replace") for name in re.findall(rb'\n  "(.*?)": ', head)]
    in_turn = len(fields) >= len(_ALIGNMENT_FIELDS) and all(map(str.__eq__, fields, cycle(_ALIGNMENT_FIELDS)))
    return head.startswith(b'{\n "') and tail.endswith(b"]\n }\n}\n") and in_turn


def _streamed_object(members: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """A JSON object with an indent of 1, one member at a time."""
    before = b"{"
    for name, value in members:
        yield before + json_bytes({name: value}, indent=1).removeprefix(b"{").removesuffix(b"\n}\n")
        before = b","
    yield b"{}" if before == b"{" else b"\n}"


def _ends(path: Path, size: int) -> tuple[bytes, bytes]:
    """The first and the last `size` bytes of a file, which are empty if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(size)
        file.seek(max(path.stat().st_size - size, 0))
        return head, file.read()
    return b"", b""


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
    uncaptioned = [video.id for video in videos if not all(event.captions for event in video.events)]
    if uncaptioned and any(event.captions for video in videos for event in video.events):
        raise EventcapError(
            f"{path}: an event of video {uncaptioned[0]} has no 'sentence', though others do."
        )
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
