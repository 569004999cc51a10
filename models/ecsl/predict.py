"""Prediction with EC-SL (section 4.1): describing windows, and finding sentences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eventcap.core.types import Prediction
from eventcap.datasets.frames import Span, resample, to_seconds, to_span
from eventcap.datasets.text import START, Tokenizer, Vocabulary
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.consensus import describe_by_consensus
from eventcap.models.decoding.sequences import Decoder, Description, Request, Words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.ecsl.captioner import LstmState, log_mask
from eventcap.models.ecsl.grouping import Proposal, group, suppress, windows
from eventcap.models.ecsl.localiser import Match
from eventcap.models.ecsl.network import ECSL, Sentences, Videos
from eventcap.models.protocol import VideoInput

_WINDOWS = (3, 2, 1)  # thirds, halves and the whole
_SENTENCES_AT_ONCE = 512
_SAME_EVENT = 0.7  # the tIoU above which the less confident of two events is dropped


@torch.no_grad()
def predict_events(
    network: ECSL, vocabulary: Vocabulary, inputs: Sequence[VideoInput], settings: DecodingSettings
) -> list[list[Prediction]]:
    """Each video's events: those given, or else the most confident of its proposals."""
    frames, videos = network.settings.frames, _encode(network, inputs)
    decoder = _EcslDecoder(network, vocabulary, videos)
    proposed = _propose(
        network, decoder, videos, [row for row, video in enumerate(inputs) if video.given_spans is None]
    )
    spans = [
        proposed.get(row) or [to_span(*each, video.duration, frames) for each in video.given_spans or ()]
        for row, video in enumerate(inputs)
    ]
    requests = [Request(row, 0, span) for row, each in enumerate(spans) for span in dict.fromkeys(each)]
    described = dict(zip(requests, _describe(decoder, requests, settings), strict=True))

    def events(row: int, video: VideoInput) -> list[Prediction]:
        captions = {span: described[Request(row, 0, span)] for span in spans[row]}
        chosen, times = spans[row], video.given_spans
        if times is None:
            ranked = sorted(captions, key=lambda span: -captions[span].confidence)  # Eq. 17
            chosen = sorted(suppress(ranked, _SAME_EVENT, network.settings.events))
            times = [to_seconds(span, video.duration, frames) for span in chosen]
        return [
            Prediction(*time, vocabulary.decode(captions[span].words), captions[span].confidence)
            for span, time in zip(chosen, times, strict=True)
        ]

    return [events(row, video) for row, video in enumerate(inputs)]


@torch.no_grad()
def find_sentences(
    network: ECSL, vocabulary: Vocabulary, inputs: Sequence[VideoInput], texts: Sequence[Sequence[str]]
) -> list[list[Prediction]]:
    """Table 2: where each video shows each of its sentences. Their order plays no part."""
    settings = network.settings
    found: list[list[Prediction]] = [[] for _ in inputs]
    asked = [(row, text) for row, each in enumerate(texts) for text in each]
    videos = _encode(network, inputs)
    for first in range(0, len(asked), _SENTENCES_AT_ONCE):
        some = asked[first : first + _SENTENCES_AT_ONCE]
        words = [vocabulary.encode(text)[: settings.max_words] for _, text in some]
        match = network.match(videos, Sentences.stack([row for row, _ in some], words).to(network.device))
        cosines = (match.video * match.sentence).sum(dim=1).clamp(0, 1).tolist()
        for (row, text), [best], cosine in zip(some, regroup(network, match, 1), cosines, strict=True):
            start, end = to_seconds(best.span, inputs[row].duration, settings.frames)
            found[row].append(Prediction(start, end, text, cosine * best.overlap))
    return found


def regroup(network: ECSL, match: Match, most: int) -> list[list[Proposal]]:
    """Each sentence's proposals, the best first."""
    # A run that diverges must get as far as its loss, where the loop explains it.
    weights = match.frame_weights.detach().nan_to_num(1.0).cpu().numpy()
    return [group(each, most, network.settings.ranking) for each in weights]


def _encode(network: ECSL, inputs: Sequence[VideoInput]) -> Videos:
    features = np.stack([resample(video.features, network.settings.frames) for video in inputs])
    return network.encode(torch.from_numpy(features).to(network.device))


def _propose(network: ECSL, decoder: Decoder, videos: Videos, rows: Sequence[int]) -> dict[int, list[Span]]:
    """Caption the windows, find each caption in its video, and group the frames that it is found in."""
    requests = [Request(row, 0, span) for row in rows for span in windows(network.settings.frames, _WINDOWS)]
    if not requests:
        return {}
    captions = describe(decoder, requests, DecodingSettings())
    sentences = Sentences.stack([each.row for each in requests], [each.words for each in captions])
    sentences = sentences.to(network.device)
    spans = torch.tensor([[each.span] for each in requests], device=network.device)
    match = network.match(videos, sentences, network.read(videos, sentences, spans))
    proposed: dict[int, list[Span]] = {row: [] for row in rows}
    for request, proposals in zip(requests, regroup(network, match, network.settings.proposals), strict=True):
        proposed[request.row] += [each.span for each in proposals]
    return proposed


def _describe(decoder: Decoder, requests: Sequence[Request], settings: DecodingSettings) -> list[Description]:
    if settings.samples:
        return describe_by_consensus(decoder, requests, settings.samples, settings)
    return describe(decoder, requests, settings)


class _Cache(NamedTuple):
    contexts: Tensor  # the attention LSTM's outputs for the steps still to come: (beams, steps, width)
    state: LstmState | None  # the language LSTM's


class _EcslDecoder:
    def __init__(self, network: ECSL, tokenizer: Tokenizer, videos: Videos) -> None:
        self.tokenizer = tokenizer
        self._captioner, self._video = network.captioner, videos.states
        self.max_words = network.settings.max_words

    def next_logits(
        self, requests: Sequence[Request], prefixes: Sequence[Words], cache: _Cache | None
    ) -> tuple[Tensor, _Cache]:
        cache = cache or _Cache(self._attend(requests), None)
        previous = torch.tensor([words[-1:] or [START] for words in prefixes], device=self._video.device)
        states, after = self._captioner.decode(cache.contexts[:, :1], previous, cache.state)
        return self._captioner.output(states[:, 0]), _Cache(cache.contexts[:, 1:], after)

    def carry_on(self, cache: _Cache, parents: Tensor) -> _Cache:
        assert cache.state
        hidden, cell = cache.state
        return _Cache(cache.contexts[parents], (hidden[:, parents], cell[:, parents]))

    def _attend(self, requests: Sequence[Request]) -> Tensor:
        spans = torch.tensor([[each.span] for each in requests], device=self._video.device)
        video = self._video[[each.row for each in requests]]
        return self._captioner.attend(video, log_mask(spans, video.shape[1]), self.max_words + 1)[:, 0]
