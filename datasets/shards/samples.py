"""One sample of a shard: a video's annotations as JSON, its features as .npy, and perhaps JPEG pictures."""

import io
import json
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eventcap.core.types import Event, Video
from eventcap.datasets.frames import Features, Seconds
from eventcap.datasets.speech.phrases import Speech, as_speech, as_stored

BYTES_A_VALUE = 2  # features are stored as float16
_SIZE_FIELD = slice(124, 135)  # of a tar header, in octal

Cuts = dict[float, list[Seconds]]  # the describer's events in a video, at each of several details


@dataclass(frozen=True)
class Reference:
    """A video as one annotation file describes it."""

    file: int  # the number of that file, from 0
    video: Video  # repaired, for training
    original: Video  # as annotated, for scoring
    # The captions describe an untrimmed video's events in order, without times. It is stored as a clip.
    untimed: bool = False
    speech: Speech = ()  # the same in all the references of a video
    narrated: bool = False  # the events of `video` are its spoken sentences, and `original` has none


def pictured_events(references: list[Reference]) -> list[Event]:
    """The events of all the references, in the order of their pictures."""
    return sorted((event for each in references for event in each.video.events), key=lambda e: e.start)


class Footage(NamedTuple):
    """What `adapt` needs of a video file."""

    pictures: list[list[bytes]]  # the JPEG files of each of the video's `pictured_events`
    cuts: Cuts  # empty for a clip, and for a video whose boundaries nobody has checked

    def files(self) -> dict[str, bytes]:
        """Each file by its extension in the tar, such as 12-0.jpg for the first picture of event 12."""
        jpegs = {f"{event}-{n}.jpg": x for event, own in enumerate(self.pictures) for n, x in enumerate(own)}
        return jpegs | {"cuts.json": json.dumps(self.cuts).encode()}


def decode_pictures(sample: bytes, event: int) -> list[bytes]:
    return _files_in(sample, f".{event}-")


def decode_cuts(sample: bytes) -> Cuts:
    return {float(detail): spans for detail, spans in json.loads(*_files_in(sample, ".cuts.")).items()}


def _files_in(sample: bytes, part_of_name: str) -> list[bytes]:
    with tarfile.open(fileobj=io.BytesIO(sample), mode="r:") as tar:
        return [
            sample[each.offset_data : each.offset_data + each.size]
            for each in tar
            if part_of_name in each.name
        ]


def encode_references(references: list[Reference]) -> dict[str, Any]:
    first = references[0]
    return {
        "id": first.video.id,
        **({"speech": as_stored(first.speech), "narrated": first.narrated} if first.speech else {}),
        "references": [
            {
                "file": reference.file,
                "duration": reference.video.duration,
                "clip": reference.video.clip,
                "untimed": reference.untimed,
                "events": _encode_events(reference.video),
                "original_events": _encode_events(reference.original),
            }
            for reference in references
        ],
    }


def _encode_events(video: Video) -> list[dict[str, Any]]:
    return [{"start": event.start, "end": event.end, "captions": event.captions} for event in video.events]


def decode_references(content: bytes) -> list[Reference]:
    sample = json.loads(content)
    speech = as_speech(sample["speech"]) if "speech" in sample else ()

    def video(stored: dict[str, Any], events: Iterable[dict[str, Any]]) -> Video:
        parsed = [Event(event["start"], event["end"], tuple(event["captions"])) for event in events]
        return Video(sample["id"], stored["duration"], tuple(parsed), stored["clip"])

    def reference(stored: dict[str, Any]) -> Reference:
        repaired, events = video(stored, stored["events"]), stored["original_events"]
        original = repaired if events == stored["events"] else video(stored, events)
        return Reference(
            stored["file"], repaired, original, stored["untimed"], speech, sample.get("narrated", False)
        )

    return [reference(each) for each in sample["references"]]


def encode_features(features: Features) -> bytes:
    np.save(stream := io.BytesIO(), np.ascontiguousarray(features, "<f2"))
    return stream.getvalue()


def annotations_in(sample: bytes) -> bytes:
    """The JSON file of a sample, which follows its .npy file. Each has a tar header of one block."""
    block = tarfile.BLOCKSIZE
    header = block + -(-int(sample[_SIZE_FIELD], 8) // block) * block
    return sample[header + block :][: int(sample[header : header + block][_SIZE_FIELD], 8)]


def decode_features(sample: bytes) -> Features:
    """The features of a sample, whose first member in the tar is their .npy file."""
    content = memoryview(sample)[tarfile.BLOCKSIZE :]
    start = 10 + int.from_bytes(content[8:10], "little")  # after the magic string and the header
    rows, width = _shape(bytes(content[:start]))
    return np.frombuffer(content, "<f2", rows * width, start).reshape(rows, width).copy()


@lru_cache(maxsize=4096)
def _shape(header: bytes) -> tuple[int, ...]:
    """The shape in a .npy header. It is cached, since NumPy parses a header more slowly than we read rows."""
    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)[0]
