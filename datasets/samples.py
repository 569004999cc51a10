"""One sample of a shard: a video's annotations as JSON, and its features as .npy."""

import io
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from eventcap.core.files import json_bytes
from eventcap.core.types import Event, Video
from eventcap.datasets.frames import Features


@dataclass(frozen=True)
class Reference:
    """One annotation file's account of a video."""

    file: int  # its place in the manifest's list of references
    video: Video  # repaired, for training
    original: Video  # as annotated, for scoring


def encode_references(references: list[Reference]) -> bytes:
    return json_bytes(
        {
            "id": references[0].video.id,
            "references": [
                {
                    "file": reference.file,
                    "duration": reference.video.duration,
                    "clip": reference.video.clip,
                    "events": [asdict(event) for event in reference.video.events],
                    "original_events": [asdict(event) for event in reference.original.events],
                }
                for reference in references
            ],
        }
    )


def decode_references(content: bytes) -> list[Reference]:
    sample = json.loads(content)

    def video(reference: dict[str, Any], events: Iterable[dict[str, Any]]) -> Video:
        parsed = tuple(Event(event["start"], event["end"], tuple(event["captions"])) for event in events)
        return Video(sample["id"], reference["duration"], parsed, reference["clip"])

    return [
        Reference(each["file"], video(each, each["events"]), video(each, each["original_events"]))
        for each in sample["references"]
    ]


def encode_features(features: Features) -> bytes:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(features, dtype="<f2"))
    return stream.getvalue()


def decode_features(content: bytes) -> Features:
    return np.load(io.BytesIO(content), allow_pickle=False)
