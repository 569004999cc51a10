"""Sentences as vectors, whose dot product says how near two sentences are in meaning."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from eventcap.core.distributed.world import default_device
from eventcap.datasets.frames import Features
from eventcap.models.hub import LOCAL_AND_SAFE, explained, find_pretrained, load_weights

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"

_BATCH_SIZE = 64
_MOST_TOKENS = 256  # the default model's own limit; the rest of a longer text is ignored


class TextEmbedder(Protocol):
    identity: str  # two embedders of the same identity give the same vectors

    def embed(self, texts: Sequence[str]) -> Features:
        """A float32 row of unit length for each text."""


class SentenceEmbedder:
    """The mean of a text encoder's last states, as in Sentence-BERT. The weights load on first use.

    `source` is a folder or a name on the hub, and `flag` the option that errors tell the user to change.
    """

    def __init__(self, source: str = DEFAULT_EMBEDDER, flag: str = "--embedder") -> None:
        self._found = find_pretrained(source, flag, check=lambda folder: None)
        self._failure = f"{flag} {source} cannot embed sentences", "Choose a sentence-transformers model."
        self.identity = self._found.record()

    def embed(self, texts: Sequence[str]) -> Features:
        with explained(*self._failure), torch.inference_mode():
            tokenizer, model = self._loaded
            vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
            by_length = np.argsort([len(text) for text in texts])  # so that a batch has little padding
            for first in range(0, len(texts), _BATCH_SIZE):
                rows = by_length[first : first + _BATCH_SIZE]
                batch = tokenizer(
                    [texts[row].encode(errors="replace").decode() for row in rows],  # no lone surrogates
                    padding=True,
                    truncation=True,
                    max_length=min(_MOST_TOKENS, tokenizer.model_max_length),
                    return_tensors="pt",
                ).to(model.device)
                states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
                vectors[rows] = torch.nn.functional.normalize(states.sum(dim=1)).cpu().numpy()
        return vectors

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoTokenizer  # takes seconds

        model = load_weights(AutoModel, self._found.folder, optional="pooler", dtype=torch.float32)
        return AutoTokenizer.from_pretrained(self._found.folder, **LOCAL_AND_SAFE), model.to(default_device())
