"""Detect, then describe: from the videos of shards to predictions, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from eventcap.core.types import Prediction, Video
from eventcap.datasets.frames import Features, to_frames, to_seconds, to_span
from eventcap.datasets.samples import Reference
from eventcap.datasets.shards import Shards
from eventcap.inference.captioning import Request, describe
from eventcap.inference.detection import detect
from eventcap.inference.settings import DecodingSettings
from eventcap.models.folder import Model, Network
from eventcap.models.rows import Row, Rows
from eventcap.models.uedvc import EncodedVideo


class _Event(NamedTuple):
    number: int  # its place in its video's sequence, which the captioner is told
    prediction: Prediction


def predict_videos(
    model: Model, shards: Shards, videos: Sequence[int], settings: DecodingSettings, given_events: bool
) -> Iterator[tuple[str, list[Prediction]]]:
    """Each video's id and events. A clip is one event, so it is always given."""
    for first in range(0, len(videos), settings.batch_size):
        batch = videos[first : first + settings.batch_size]
        references = [shards.references(video) for video in batch]
        given = [_annotated(each) if given_events or each[0].video.clip else None for each in references]
        described = _predict_batch(
            model,
            [each[0].video for each in references],
            [shards.features(video) for video in batch],
            given,
            settings,
        )
        yield from zip((shards.entries[video].id for video in batch), described, strict=True)


@torch.no_grad()
def _predict_batch(
    model: Model,
    videos: list[Video],
    features: list[Features],
    given: list[list[_Event] | None],
    settings: DecodingSettings,
) -> list[list[Prediction]]:
    detector, captioner = model.detector, model.captioner
    events = [each or [] for each in given]
    encoded = None
    if None in given:
        assert detector is not None
        encoded = _encode(detector, features, for_events=True)
        for row, detections in enumerate(detect(detector.module, encoded, settings.max_events)):
            if given[row] is None:
                frames = int(encoded.present[row].sum())
                found = [
                    _Event(
                        number, Prediction(*to_seconds(span, videos[row].duration, frames), "", confidence)
                    )
                    for number, (span, confidence) in enumerate(detections)
                ]
                events[row] = sorted(found, key=lambda event: event.prediction.start)
    if captioner is None:
        return [[event.prediction for event in each] for each in events]

    if encoded is None or captioner is not detector:  # one network encodes a video once for both jobs
        encoded = _encode(captioner, features, for_events=False)
    frame_counts = encoded.present.sum(dim=1).tolist()
    requests = [
        Request(row, number, to_span(event.start, event.end, videos[row].duration, frame_counts[row]))
        for row, each in enumerate(events)
        for number, event in each
    ]
    descriptions = iter(describe(captioner.module, encoded, requests, settings))

    def captioned(event: Prediction) -> Prediction:
        description = next(descriptions)
        sentence = captioner.vocabulary.decode(description.words)
        return replace(event, sentence=sentence, confidence=event.confidence * description.confidence)

    return [[captioned(event.prediction) for event in each] for each in events]


def _encode(network: Network, features: list[Features], for_events: bool) -> EncodedVideo:
    module = network.module
    rows = Rows.stack([Row(to_frames(each, module.settings.max_frames)) for each in features])
    return module.encode_video(rows.to(module.device), for_events)


def _annotated(references: list[Reference]) -> list[_Event]:
    """The annotated spans, exactly as written. A later reference adds only the spans that are new."""
    events: list[_Event] = []
    for reference in references:
        known = {(event.prediction.start, event.prediction.end) for event in events}
        spans = [(event.start, event.end) for event in reference.original.events]
        by_start = sorted(range(len(spans)), key=lambda place: spans[place][0])
        events += [
            _Event(by_start.index(place), Prediction(*span, ""))
            for place, span in enumerate(spans)
            if span not in known
        ]
    return events
