"""What the language model reads about one event: a few of its frames, and the speech in and around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eventcap.core.tensors import Tensors
from eventcap.datasets.frames import Features, Seconds, resample, to_span
from eventcap.datasets.speech.phrases import Speech, words_between
from eventcap.datasets.text import Tokenizer
from eventcap.models.language.settings import LanguageSettings

IGNORED = -100  # the target of padding
DURING, BEFORE, AFTER = range(3)  # when a token is spoken, relative to the event

Prompt = list[tuple[int, int]]  # each token, and when it is spoken


class Row(NamedTuple):
    frames: Features | None  # (frames, width)
    prompt: Prompt
    caption: Sequence[int] = ()  # in training, the tokens to write, with the end marker


@dataclass(frozen=True)
class Rows(Tensors):
    frames: Tensor | None  # (rows, frames, width)
    projection: int  # which of the network's frame projections reads them
    prompts: Tensor  # (rows, tokens, 2), padded with 0
    lengths: tuple[int, ...]  # of the prompts
    captions: Tensor  # (rows, tokens), padded with IGNORED
    video_ids: Sequence[str] = ()  # in training

    @classmethod
    def stack(cls, rows: Sequence[Row], projection: int) -> Self:
        def padded(sequences: list[Sequence[Any]], padding: int) -> Tensor:
            return pad_sequence([torch.tensor(each, dtype=torch.long) for each in sequences], True, padding)

        frames = [row.frames for row in rows if row.frames is not None]
        return cls(
            torch.from_numpy(np.stack(frames)) if frames else None,
            projection,
            padded([row.prompt for row in rows], 0),
            tuple(len(row.prompt) for row in rows),
            padded([row.caption for row in rows], IGNORED),
        )


def event_frames(features: Features, span: Seconds, duration: float, count: int) -> Features:
    first, last = to_span(*span, duration, len(features))
    return resample(features[first:last], count)


def event_prompt(speech: Speech, span: Seconds, tokenizer: Tokenizer, settings: LanguageSettings) -> Prompt:
    """The text "Describe the event. Before: ... During: ... After: ...", without its silent parts."""
    (start, end), reach, context = span, settings.context_seconds, settings.context_tokens

    def spoken(first: float, last: float) -> list[int]:
        return tokenizer.encode(words_between(speech, first, last))

    parts = [
        ("Before:", BEFORE, spoken(start - reach, start)[-context:] if context else []),
        ("During:", DURING, spoken(start, end)[: settings.speech_tokens]),
        ("After:", AFTER, spoken(end, end + reach)[:context]),
    ]
    prompt = [(token, DURING) for token in tokenizer.encode("Describe the event.")]
    for label, when, tokens in parts:
        prompt += [(token, when) for token in tokenizer.encode(label) + tokens if tokens]
    return [*prompt, (tokenizer.end, DURING)]
