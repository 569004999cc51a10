"""Detect, then describe: from videos' features to predictions, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import to_frames, to_seconds, to_span
from eventcap.datasets.shards import Shards
from eventcap.inference import weak_pipeline
from eventcap.inference.captioning import describe
from eventcap.inference.consensus import describe_by_consensus
from eventcap.inference.detection import detect
from eventcap.inference.sequences import Description, Request, UedvcSpeaker
from eventcap.inference.settings import DecodingSettings
from eventcap.inference.video_input import VideoInput
from eventcap.inference.windows import Seconds
from eventcap.models.model import Model, Network, WeakModel
from eventcap.models.rows import Row, Rows
from eventcap.models.uedvc import UEDVC, EncodedVideo


class _Event(NamedTuple):
    number: int  # its place in its video's sequence, which the captioner is told
    prediction: Prediction


def predict_videos(
    model: Model | WeakModel,
    shards: Shards,
    videos: Sequence[int],
    settings: DecodingSettings,
    given_events: bool,
    as_clips: bool = False,
) -> Iterator[tuple[str, list[Prediction]]]:
    """Each video's id and events."""
    for first in range(0, len(videos), settings.batch_size):
        batch = videos[first : first + settings.batch_size]
        inputs = [_read(shards, video, given_events, as_clips) for video in batch]
        described = predict_batch(model, inputs, settings, shards.feature_space)
        yield from zip((shards.entries[video].id for video in batch), described, strict=True)


@torch.no_grad()
def predict_batch(
    model: Model | WeakModel,
    inputs: Sequence[VideoInput],
    settings: DecodingSettings,
    space: FeatureSpace | None = None,
) -> list[list[Prediction]]:
    """Each video's events. The features are from `space`, by default the model's main one."""
    if isinstance(model, WeakModel):
        return weak_pipeline.predict_events(model, inputs, settings)
    detector, captioner, space = model.detector, model.captioner, space or model.feature_space
    given = [_given_events(video) for video in inputs]
    events = [each or [] for each in given]
    encoded = None
    if None in given:
        assert detector is not None
        encoded = _encode(detector, inputs, space, for_events=True)
        for row, detections in enumerate(detect(detector.module, encoded, settings.max_events)):
            if given[row] is None:
                duration, frames = inputs[row].duration, int(encoded.present[row].sum())
                found = [
                    _Event(number, Prediction(*to_seconds(span, duration, frames), "", confidence))
                    for number, (span, confidence) in enumerate(detections)
                ]
                events[row] = sorted(found, key=lambda event: event.prediction.start)
    if captioner is None:
        return [[event.prediction for event in each] for each in events]

    if encoded is None or captioner is not detector:  # one network encodes a video once for both jobs
        encoded = _encode(captioner, inputs, space, for_events=False)
    frame_counts = encoded.present.sum(dim=1).tolist()
    requests = [
        Request(row, number, to_span(event.start, event.end, inputs[row].duration, frame_counts[row]))
        for row, each in enumerate(events)
        for number, event in each
    ]
    clips = [video.clip for video in inputs]
    descriptions = iter(_describe(captioner.module, encoded, requests, clips, settings))

    def captioned(event: Prediction) -> Prediction:
        description = next(descriptions)
        sentence = captioner.vocabulary.decode(description.words)
        return replace(event, sentence=sentence, confidence=event.confidence * description.confidence)

    return [[captioned(event.prediction) for event in each] for each in events]


def _describe(
    network: UEDVC,
    video: EncodedVideo,
    requests: list[Request],
    clips: list[bool],
    settings: DecodingSettings,
) -> list[Description]:
    """By consensus where the settings ask for it, or leave it to a model that does so for clips."""
    samples = settings.samples or (0 if settings.beam_size else network.settings.clip_samples)
    sampled = [request for request in requests if samples and (settings.samples or clips[request.row])]
    found: dict[Request, Description] = {}
    speaker = UedvcSpeaker(network, video)
    if sampled:
        agreed = describe_by_consensus(speaker, sampled, samples, settings)
        found |= dict(zip(sampled, agreed, strict=True))
    searched = [request for request in requests if request not in found]
    found |= dict(zip(searched, describe(speaker, searched, settings), strict=True))
    return [found[request] for request in requests]


def _encode(
    network: Network, inputs: Sequence[VideoInput], space: FeatureSpace, for_events: bool
) -> EncodedVideo:
    module = network.module
    rows = [Row(to_frames(video.features, module.settings.max_frames)) for video in inputs]
    stacked = Rows.stack(rows, network.input_for(space)).to(module.device)
    return module.encode_video(network.with_concepts(stacked), for_events)


def _given_events(video: VideoInput) -> list[_Event] | None:
    if (spans := video.given_spans) is None:
        return None
    numbers = video.numbers or _places_by_start(spans)
    return [_Event(number, Prediction(*span, "")) for number, span in zip(numbers, spans, strict=True)]


def _places_by_start(spans: Sequence[Seconds]) -> list[int]:
    by_start = sorted(range(len(spans)), key=lambda place: spans[place][0])
    return [by_start.index(place) for place in range(len(spans))]


def _read(shards: Shards, index: int, given_events: bool, as_clip: bool) -> VideoInput:
    references = shards.references(index)
    video = references[0].video
    # A video with untimed captions is stored as a clip, but has events to find.
    clip = as_clip or (video.clip and (given_events or not references[0].untimed))
    plain = VideoInput(shards.features(index), video.duration, clip=clip)
    if clip or not given_events:
        return plain

    # The spans go exactly as written. A later reference adds only those that are new.
    spans: list[Seconds] = []
    numbers: list[int] = []
    for reference in references:
        written = [(event.start, event.end) for event in reference.original.events]
        new = [place for place, span in enumerate(written) if span not in spans]
        places = _places_by_start(written)
        spans += [written[place] for place in new]
        numbers += [places[place] for place in new]
    return replace(plain, spans=spans, numbers=numbers)
