"""Prediction with UEDVC: detect the events, and then describe each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import to_frames, to_seconds, to_span
from eventcap.datasets.text import END, MASK, START, Tokenizer
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.consensus import describe_by_consensus
from eventcap.models.decoding.sequences import Description, Request, Words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.protocol import VideoInput
from eventcap.models.uedvc.detection import detect
from eventcap.models.uedvc.network import UEDVC, DecodingCache, EncodedVideo, Network
from eventcap.models.uedvc.rows import (
    Block,
    Blocks,
    Row,
    Rows,
    Slot,
    caption_event,
    left_to_right,
    mask_beside,
)


class _Event(NamedTuple):
    number: int  # its place in its video's sequence, which the captioner is told
    prediction: Prediction


@torch.no_grad()
def detect_and_describe(
    detector: Network | None,
    captioner: Network | None,
    inputs: Sequence[VideoInput],
    settings: DecodingSettings,
    space: FeatureSpace,
) -> list[list[Prediction]]:
    """Each video's events. Without a captioner their sentences are empty."""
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
    descriptions = iter(_describe(captioner, encoded, requests, clips, settings))

    def captioned(event: Prediction) -> Prediction:
        description = next(descriptions)
        sentence = captioner.vocabulary.decode(description.words)
        return replace(event, sentence=sentence, confidence=event.confidence * description.confidence)

    return [[captioned(event.prediction) for event in each] for each in events]


def _describe(
    network: Network,
    video: EncodedVideo,
    requests: list[Request],
    clips: list[bool],
    settings: DecodingSettings,
) -> list[Description]:
    """By consensus where the settings ask for it, or leave it to a model that does so for clips."""
    samples = settings.samples or (0 if settings.beam_size else network.module.settings.clip_samples)
    sampled = [request for request in requests if samples and (settings.samples or clips[request.row])]
    found: dict[Request, Description] = {}
    decoder = UedvcDecoder(network.module, network.vocabulary, video)
    if sampled:
        agreed = describe_by_consensus(decoder, sampled, samples, settings)
        found |= dict(zip(sampled, agreed, strict=True))
    searched = [request for request in requests if request not in found]
    found |= dict(zip(searched, describe(decoder, searched, settings), strict=True))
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
    return [
        _Event(number, Prediction(*span, "")) for number, span in zip(video.span_numbers, spans, strict=True)
    ]


@dataclass(frozen=True)
class UedvcDecoder:
    network: UEDVC
    tokenizer: Tokenizer
    video: EncodedVideo

    @property
    def max_words(self) -> int:
        return self.network.settings.max_words

    def next_logits(
        self, requests: Sequence[Request], said: Sequence[Words], memory: DecodingCache | None
    ) -> tuple[Tensor, DecodingCache | None]:
        blocks = Blocks.stack([request.row for request in requests], list(map(_next_block, requests, said)))
        outputs = self.network.read_captions(self.video, blocks, memory)
        return outputs.word_logits, outputs.cache

    def carry_on(self, memory: DecodingCache, parents: Tensor) -> DecodingCache:
        return memory.carry_on(parents)


def _next_block(request: Request, words: Words) -> Block:
    """What the cache lacks: the newest word and a [MASK] after it, and at the start the event too."""
    newest = left_to_right(Slot(words[-1] if words else START, len(words)))
    mask = mask_beside(Slot(END, len(words) + 1), MASK)
    return Block([] if words else [caption_event(request.number, request.span)], [newest, mask])
