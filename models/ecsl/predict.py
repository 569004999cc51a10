"""Prediction with EC-SL (section 4.1): describing windows, and finding sentences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eventcap.core.precision import captioning_in
from eventcap.core.types import Prediction
from eventcap.datasets.frames import Span, resample, to_seconds, to_span
from eventcap.datasets.text import START, Tokenizer, Vocabulary
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.sequences import Decoder, Request, Words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.ecsl.captioner import LstmState, log_mask
from eventcap.models.ecsl.grouping import Proposal, group, suppress, windows
from eventcap.models.ecsl.localiser import Match
from eventcap.models.ecsl.network import ECSL, Sentences, Videos
from eventcap.models.ecsl.segments import Placement, Segments, cut, place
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
    times = {row: video.given_spans for row, video in enumerate(inputs) if video.given_spans is not None}
    undetected = [row for row in range(len(inputs)) if row not in times]
    if network.settings.change_points:
        proposed = {row: cut(inputs[row].features, network.settings) for row in undetected}
    else:
        proposed = _propose_by_grouping(network, decoder, videos, undetected)
    for row, spans in proposed.items():
        times[row] = [_in_seconds(network, inputs[row], span) for span in spans]
    requests = [
        [Request(row, 0, to_span(*time, video.duration, frames)) for time in times[row]]
        for row, video in enumerate(inputs)
    ]
    distinct = list(dict.fromkeys(request for each in requests for request in each))
    with captioning_in(settings.precision, network.device):
        described = dict(zip(distinct, describe(decoder, distinct, settings), strict=True))

    def events(row: int) -> list[Prediction]:
        captions = (described[request] for request in requests[row])
        found = [
            Prediction(*time, vocabulary.decode(caption.words), caption.confidence)  # Eq. 17
            for time, caption in zip(times[row], captions, strict=True)
        ]
        if row not in proposed:
            return found
        by_span = dict(zip(proposed[row], found, strict=True))
        ranked = sorted(by_span, key=lambda span: -by_span[span].confidence)
        return [by_span[span] for span in sorted(suppress(ranked, _SAME_EVENT, network.settings.events))]

    return [events(row) for row in range(len(inputs))]


@torch.no_grad()
def find_sentences(
    network: ECSL, vocabulary: Vocabulary, inputs: Sequence[VideoInput], texts: Sequence[Sequence[str]]
) -> list[list[Prediction]]:
    """Table 2: where each video shows each of its sentences. Their order plays no part."""
    settings, videos = network.settings, _encode(network, inputs)
    # A video's sentences are taken in alphabetical order, so that their own order cannot break a tie.
    asked = sorted((row, text, number) for row, each in enumerate(texts) for number, text in enumerate(each))
    if not asked:
        return [[] for _ in inputs]

    def matches() -> Iterator[Match]:
        for first in range(0, len(asked), _SENTENCES_AT_ONCE):
            rows, some, _ = zip(*asked[first : first + _SENTENCES_AT_ONCE], strict=True)
            words = [vocabulary.encode(text)[: settings.max_words] for text in some]
            yield network.match(videos, Sentences.stack(rows, words).to(network.device))

    answers: list[tuple[Span, float]] = []  # each sentence's span and confidence
    if settings.change_points:
        cuts = [
            Segments.of(video.features, cut(video.features, settings, len(each)))
            for video, each in zip(inputs, texts, strict=True)
        ]
        vectors = torch.cat([match.sentence for match in matches()])
        for [best] in place_sentences(network, cuts, vectors, [row for row, _, _ in asked], 1):
            answers.append((best.span, min(max(best.cosine, 0.0), 1.0)))
    else:
        for match in matches():
            cosines = (match.video * match.sentence).sum(dim=1).clamp(0, 1).tolist()
            for [proposal], cosine in zip(regroup(network, match, 1), cosines, strict=True):
                answers.append((proposal.span, cosine * proposal.overlap))

    found = {
        (row, number): Prediction(*_in_seconds(network, inputs[row], span), text, confidence)
        for (row, text, number), (span, confidence) in zip(asked, answers, strict=True)
    }
    return [[found[row, number] for number in range(len(each))] for row, each in enumerate(texts)]


def place_sentences(
    network: ECSL, cuts: Sequence[Segments], sentences: Tensor, rows: Sequence[int], most: int
) -> list[list[Placement]]:
    """Each sentence's placements among its video's segments, the best first.

    `sentences` holds their vectors, S̄, and `rows` the video of each, in ascending order.
    """
    means = torch.from_numpy(np.concatenate([each.means for each in cuts])).to(network.device)
    # Replace NaN, so that a diverging run goes on to its loss, where the loop reports it clearly.
    vectors, segments = (
        each.detach().nan_to_num(0.0).cpu().numpy() for each in (sentences, network.embed_segments(means))
    )
    by_video = np.split(segments, np.cumsum([len(each.spans) for each in cuts[:-1]], dtype=int))
    return [
        placements
        for row in dict.fromkeys(rows)
        for placements in place(vectors[np.equal(rows, row)] @ by_video[row].T, cuts[row].spans, most)
    ]


def regroup(network: ECSL, match: Match, most: int) -> list[list[Proposal]]:
    """Each sentence's proposals, the best first."""
    # Replace NaN, so that a diverging run goes on to its loss, where the loop reports it clearly.
    weights = match.frame_weights.detach().nan_to_num(1.0).cpu().numpy()
    return [group(each, most, network.settings.ranking) for each in weights]


def _in_seconds(network: ECSL, video: VideoInput, span: Span) -> tuple[float, float]:
    """Change points give spans in rows of features, and grouping gives them in the network's frames."""
    length = len(video.features) if network.settings.change_points else network.settings.frames
    return to_seconds(span, video.duration, length)


def _encode(network: ECSL, inputs: Sequence[VideoInput]) -> Videos:
    features = np.stack([resample(video.features, network.settings.frames) for video in inputs])
    return network.encode(torch.from_numpy(features).to(network.device))


def _propose_by_grouping(
    network: ECSL, decoder: Decoder, videos: Videos, rows: Sequence[int]
) -> dict[int, list[Span]]:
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

    def reorder_cache(self, cache: _Cache, parents: Tensor) -> _Cache:
        assert cache.state
        hidden, cell = cache.state
        return _Cache(cache.contexts[parents], (hidden[:, parents], cell[:, parents]))

    def _attend(self, requests: Sequence[Request]) -> Tensor:
        spans = torch.tensor([[each.span] for each in requests], device=self._video.device)
        video = self._video[[each.row for each in requests]]
        return self._captioner.attend(video, log_mask(spans, video.shape[1]), self.max_words + 1)[:, 0]
