"""Prediction with UEDVC: detect the events, and then describe each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eventcap.core.precision import captioning_in
from eventcap.core.types import FeatureSpace, Prediction
from eventcap.datasets.frames import to_frames, to_seconds, to_span
from eventcap.datasets.sampling.examples import Timeline
from eventcap.datasets.text import END, MASK, START, Tokenizer
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.guided import describe_guided
from eventcap.models.decoding.sequences import Description, Request, Words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.protocol import VideoInput
from eventcap.models.uedvc.detection import detect_by_scoring, generate_events
from eventcap.models.uedvc.network import UedvcNetwork
from eventcap.models.uedvc.reader import DecodingCache, Reader
from eventcap.models.uedvc.rows import (
    Block,
    Blocks,
    Row,
    Rows,
    Slot,
    caption_event,
    left_to_right,
    mask_beside,
    predicting,
)

_GUIDED_EVENTS = 256  # decoded at a time, which bounds the size of the KV cache


class _Event(NamedTuple):
    number: int  # its place in its video's sequence, which the captioner is told
    prediction: Prediction
    calibrated: bool = False  # whether its confidence is a probability, which the caption's must not scale


@torch.no_grad()
def detect_and_describe(
    detector: UedvcNetwork | None,
    captioner: UedvcNetwork | None,
    inputs: Sequence[VideoInput],
    settings: DecodingSettings,
    space: FeatureSpace,
) -> list[list[Prediction]]:
    """Each video's events. Without a captioner their sentences are empty."""
    given = [_given_events(video) for video in inputs]
    events = [each or [] for each in given]
    reader = None
    if undetected := [row for row, each in enumerate(given) if each is None]:
        assert detector is not None
        if detector.module.scorer:
            found = _scored_events(detector, inputs, space, settings)
        else:
            reader = _reader(detector, inputs, space, for_events=True)
            found = _generated_events(reader, inputs, settings)
        for row in undetected:
            events[row] = found[row]
    if captioner is None:
        return [[event.prediction for event in each] for each in events]

    device = captioner.module.device
    with captioning_in(settings.precision, device, captioner.module.settings.width):
        # One network encodes a video once to detect and to caption, unless only captioning is in bf16.
        if reader is None or captioner is not detector or torch.is_autocast_enabled(device.type):
            reader = _reader(captioner, inputs, space, for_events=False)
        frame_counts = reader.rows.present.sum(dim=1).tolist()
        requests = [
            Request(row, number, to_span(event.start, event.end, inputs[row].duration, frame_counts[row]))
            for row, each in enumerate(events)
            for number, event, _ in each
        ]
        descriptions = iter(_describe(captioner, reader, requests, inputs, settings))

    def captioned(event: _Event) -> Prediction:
        description = next(descriptions)
        confidence = event.prediction.confidence * (1 if event.calibrated else description.confidence)
        sentence = captioner.vocabulary.decode(description.words)
        return replace(event.prediction, sentence=sentence, confidence=confidence)

    return [[captioned(event) for event in each] for each in events]


def _scored_events(
    network: UedvcNetwork, inputs: Sequence[VideoInput], space: FeatureSpace, settings: DecodingSettings
) -> list[list[_Event]]:
    found = detect_by_scoring(_reader(network, inputs, space, for_events=True), settings.max_events)
    return [
        [
            _Event(number, Prediction(start * video.duration, end * video.duration, "", confidence), True)
            for number, (start, end, confidence) in enumerate(found[row])
        ]
        for row, video in enumerate(inputs)
    ]


def _generated_events(
    reader: Reader, inputs: Sequence[VideoInput], settings: DecodingSettings
) -> list[list[_Event]]:
    found = generate_events(reader, settings.max_events)
    events = [
        [
            _Event(number, Prediction(*to_seconds(span, video.duration, frames), "", confidence))
            for number, (span, confidence) in enumerate(generated)
        ]
        for video, generated, frames in zip(
            inputs, found, reader.rows.present.sum(dim=1).tolist(), strict=True
        )
    ]
    return [sorted(each, key=lambda event: event.prediction.start) for each in events]


def _describe(
    network: UedvcNetwork,
    reader: Reader,
    requests: list[Request],
    inputs: Sequence[VideoInput],
    settings: DecodingSettings,
) -> list[Description]:
    """Describe as the settings ask. By default, clips get a consensus, and other events guided decoding."""
    decoder, found = UedvcDecoder(reader, network.vocabulary), dict[Request, Description]()
    if not (settings.samples or settings.beam_size):
        samples = network.module.settings.clip_samples
        if samples and (clips := [request for request in requests if inputs[request.row].clip]):
            agreed = describe(decoder, clips, settings.model_copy(update={"samples": samples}))
            found |= zip(clips, agreed, strict=True)
        phrases = network.phrases.get(reader.rows.space)
        if phrases and (events := [request for request in requests if not inputs[request.row].clip]):
            frames = [to_frames(video.features, network.module.settings.max_frames) for video in inputs]
            for first in range(0, len(events), _GUIDED_EVENTS):
                group = events[first : first + _GUIDED_EVENTS]
                expected = phrases.expected([(frames[request.row], request.span) for request in group])
                guided = describe_guided(decoder, group, phrases.known, expected, settings.no_repeat)
                found |= zip(group, guided, strict=True)
    searched = [request for request in requests if request not in found]
    found |= zip(searched, describe(decoder, searched, settings), strict=True)
    return [found[request] for request in requests]


def _reader(
    network: UedvcNetwork, inputs: Sequence[VideoInput], space: FeatureSpace, for_events: bool
) -> Reader:
    settings, timelines = network.module.settings, for_events and network.module.scorer is not None
    rows = [
        Row(
            to_frames(video.features, settings.max_frames),
            timeline=Timeline.of(video.features, settings.max_rows, (), video.duration)
            if timelines
            else None,
        )
        for video in inputs
    ]
    stacked = Rows.stack(rows, network.input_for(space)).to(network.module.device)
    return Reader(network.module, network.with_concepts(stacked), for_events)


def _given_events(video: VideoInput) -> list[_Event] | None:
    if (spans := video.given_spans) is None:
        return None
    return [
        _Event(number, Prediction(*span, "")) for number, span in zip(video.span_numbers, spans, strict=True)
    ]


@dataclass(frozen=True)
class UedvcDecoder:
    reader: Reader
    tokenizer: Tokenizer

    @property
    def max_words(self) -> int:
        return self.reader.network.settings.max_words

    def next_logits(
        self, requests: Sequence[Request], prefixes: Sequence[Words], cache: DecodingCache | None
    ) -> tuple[Tensor, DecodingCache | None]:
        blocks = Blocks.stack(
            [request.row for request in requests], list(map(self._next_block, requests, prefixes))
        )
        outputs, cache = self.reader.captions(blocks, cache)
        return outputs.word_logits, cache

    def reorder_cache(self, cache: DecodingCache, parents: Tensor) -> DecodingCache:
        return cache.reordered(parents)

    def _next_block(self, request: Request, words: Words) -> Block:
        """The slots that are not cached yet: the newest word, any [MASK] after it, and at first the event."""
        newest, position = words[-1] if words else START, len(words)
        if self.reader.network.settings.next_word:
            slots = predicting([newest], [END], first=position)
        else:
            slots = [left_to_right(Slot(newest, position)), mask_beside(Slot(END, position + 1), MASK)]
        return Block([] if words else [caption_event(request.number, request.span)], slots)
