"""The captioner's network: a transformers model, and projections that turn frames into its input tokens."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.tensors import Standardizing, send
from eventcap.models.language.rows import IGNORED, Rows

_LENGTH_GROUPS = 4


class Encoded(NamedTuple):
    states: Tensor  # (rows, frames + tokens, width)
    attention_mask: Tensor  # (rows, frames + tokens)


class FrameProjection(Standardizing):
    """Maps the frames of one feature space to vectors that the language model reads like word embeddings."""

    def __init__(self, feature_width: int, model_width: int) -> None:
        super().__init__(feature_width)
        self.linear = nn.Linear(feature_width, model_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.linear(self.standardize(frames)).float()


class LanguageNetwork(nn.Module):
    scale: Tensor  # the size of the word embeddings, far above 1 in T5, to which new inputs are scaled

    def __init__(self, pretrained: Any, projections: Sequence[FrameProjection]) -> None:
        """`pretrained` is a sequence-to-sequence model of transformers."""
        super().__init__()
        self.pretrained, self.projections = pretrained, nn.ModuleList(projections)
        words = self.embeddings()[0].detach()
        # Two vectors mark the speech before an event and after it. From positions alone, the model would take
        # long to tell that speech from the event's own.
        self.context = nn.Parameter(0.5 * torch.randn(2, words.shape[1]))
        self.register_buffer("scale", words.std())

    @property
    def device(self) -> torch.device:
        return self.pretrained.get_input_embeddings().weight.device

    def embeddings(self) -> list[nn.Parameter]:
        """The word embeddings and the output layer, which may be one weight."""
        tables = self.pretrained.get_input_embeddings(), self.pretrained.get_output_embeddings()
        return list(dict.fromkeys(table.weight for table in tables))

    def new_weights(self) -> list[nn.Parameter]:
        return [self.context, *self.projections.parameters()]

    def layers(self) -> list[nn.Module]:
        """The transformer layers of the encoder and of the decoder."""
        stacks = self.pretrained.get_encoder(), self.pretrained.get_decoder()
        lists = [child for stack in stacks for child in stack.children() if isinstance(child, nn.ModuleList)]
        return [layer for layers in lists for layer in layers]

    def encode(self, rows: Rows) -> Encoded:
        """Run the encoder on each row's frames, followed by its prompt.

        Most prompts are far shorter than the longest, and a CPU's time goes with the padded size. So there
        the rows are encoded in a few groups of similar length.
        """
        tokens, when = rows.prompts.unbind(dim=2)
        context = F.embedding(when, F.pad(self.context, (0, 0, 1, 0)))  # zeros for the event's own speech
        inputs = self.pretrained.get_input_embeddings()(tokens) + self.scale * context
        if rows.frames is not None:
            inputs = torch.cat([self.scale * self.projections[rows.projection](rows.frames), inputs], dim=1)
        size = inputs.shape[1]
        lengths = torch.tensor(rows.lengths) + size - rows.prompts.shape[1]
        attention_mask = send(torch.arange(size) < lengths[:, None], inputs.device)
        encoder = self.pretrained.get_encoder()
        if not inputs.is_cpu:
            return Encoded(encoder(inputs_embeds=inputs, attention_mask=attention_mask)[0], attention_mask)

        order, parts = lengths.argsort(stable=True), []
        for group in order.tensor_split(min(_LENGTH_GROUPS, len(order))):
            longest = int(lengths[group].max())
            states = encoder(
                inputs_embeds=inputs[group, :longest], attention_mask=attention_mask[group, :longest]
            )
            parts.append(F.pad(states[0], (0, 0, 0, size - longest)))
        return Encoded(torch.cat(parts)[order.argsort()], attention_mask)

    def caption_logits(self, encoded: Encoded, captions: Tensor) -> Tensor:
        """The logits of each token of the captions, given those before it: (rows, tokens, vocabulary)."""
        earlier = F.pad(captions[:, :-1], (1, 0), value=self.start)
        return self._decode(encoded, earlier.masked_fill(earlier == IGNORED, 0), use_cache=False).logits

    def next_logits(self, encoded: Encoded, newest: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits of the token after each row's `newest`, and the KV cache, which is None at first."""
        output = self._decode(encoded, newest[:, None], use_cache=True, **{self._cache_name: cache})
        return output.logits[:, 0], output[self._cache_name]

    @property
    def start(self) -> int:
        """The token that the decoder reads first."""
        config = self.pretrained.config
        start = getattr(config, "decoder_start_token_id", None)
        return config.pad_token_id if start is None else start

    def _decode(self, encoded: Encoded, tokens: Tensor, **options: Any) -> Any:
        states, attention_mask = encoded
        return self.pretrained(
            encoder_outputs=(states,), attention_mask=attention_mask, decoder_input_ids=tokens, **options
        )

    @cached_property
    def _cache_name(self) -> str:
        """transformers renamed this argument within the range of versions that eventcap supports."""
        return (
            "cache" if "cache" in inspect.signature(self.pretrained.forward).parameters else "past_key_values"
        )
