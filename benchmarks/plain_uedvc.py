"""The speed baseline: UEDVC as one would first write it in PyTorch.

It has `nn.TransformerEncoderLayer`, one caption a row, padding, heads on every position, and no cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.tensors import send
from eventcap.datasets.text import MASK, PAD, START
from eventcap.models.uedvc.detection import first_to_last
from eventcap.models.uedvc.modalities import sinusoids
from eventcap.models.uedvc.rows import NO_TARGET, Rows, inside
from eventcap.models.uedvc.settings import ModelSettings


class PlainUEDVC(nn.Module):
    def __init__(self, settings: ModelSettings, feature_width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.settings, width = settings, settings.width

        def encoder(layers: int) -> nn.TransformerEncoder:
            sizes = (width, settings.heads, settings.feedforward, settings.dropout)
            layer = nn.TransformerEncoderLayer(*sizes, "gelu", batch_first=True, norm_first=True)
            return nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)

        self.frame_input, self.video_encoder = nn.Linear(feature_width, width), encoder(settings.video_layers)
        self.event_input = nn.Linear(settings.max_frames, width)
        self.event_encoder, self.event_head = (
            encoder(settings.event_layers),
            nn.Linear(width, settings.max_frames),
        )
        self.word_input, self.text_encoder = (
            nn.Embedding(vocabulary_size, width),
            encoder(settings.text_layers),
        )
        self.cross_encoder = encoder(settings.cross_layers)
        nn.init.normal_(self.word_input.weight, std=width**-0.5)

    def forward(self, features: Tensor, events: Tensor, words: Tensor | None, causal: bool) -> Tensor:
        """The last states of the frames, the events and the words. `causal` orders the last modality."""
        parts = [
            self.video_encoder(self.frame_input(features)),
            self._sequence(self.event_encoder, self.event_input(events), None, causal and words is None),
        ]
        padding = None
        if words is not None:
            embedded = self.word_input(words) * self.settings.width**0.5
            parts.append(self._sequence(self.text_encoder, embedded, words == PAD, causal))
            padding = F.pad(words == PAD, (features.shape[1] + events.shape[1], 0))
        states = torch.cat(parts, dim=1)
        mask = _future(states.shape[1], parts[-1].shape[1], states.device) if causal else None
        return self.cross_encoder(states, mask, padding)

    def loss(self, rows: Rows, causal: bool) -> Tensor:
        """MLM and MVFR, or with `causal`, captioning. The rows are the `paper` preset's."""
        assert rows.captions is not None
        slots, frames = rows.captions.words, rows.features.shape[1]
        layout = slots.token.clip(min=PAD), slots.target, rows.captions.events.span, rows.hidden
        words, targets, spans, hidden = (send(each, rows.features.device) for each in layout)
        events = inside(spans, self.settings.max_frames).float()
        states = self(rows.features.masked_fill(hidden[..., None], 0), events, words, causal)
        logits = F.linear(states, self.word_input.weight)[:, frames + 1 :]
        loss = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET, label_smoothing=0.1
        )
        if causal:
            return loss
        restored = (states @ self.frame_input.weight)[:, :frames]
        return loss + F.mse_loss(restored[hidden], rows.features[hidden])

    @torch.no_grad()
    def detect_and_describe(self, features: Tensor, event_count: int, word_count: int) -> Tensor:
        """Greedily. Returns the words, (videos × events, words)."""
        blank = features.new_zeros(len(features), 1, self.settings.max_frames)
        events = blank
        for _ in range(event_count):
            logits = self.event_head(self(features, torch.cat([events, blank], dim=1), None, causal=True))
            found = inside(first_to_last(logits[:, -1]), self.settings.max_frames)
            events = torch.cat([events, found[:, None].float()], dim=1)

        features, events = (
            features.repeat_interleave(event_count, dim=0),
            events[:, 1:].flatten(0, 1)[:, None],
        )
        words = torch.full((len(features), 1), START, device=features.device)
        for _ in range(word_count):
            states = self(features, events, F.pad(words, (0, 1), value=MASK), causal=True)
            words = torch.cat([words, F.linear(states[:, -1:], self.word_input.weight).argmax(dim=-1)], dim=1)
        return words[:, 1:]

    def _sequence(self, encoder: nn.Module, embedded: Tensor, padding: Tensor | None, causal: bool) -> Tensor:
        length, device = embedded.shape[1], embedded.device
        positioned = embedded + sinusoids(torch.arange(length, device=device), self.settings.width)
        return encoder(positioned, _future(length, length, device) if causal else None, padding)


def _future(slots: int, ordered: int, device: torch.device) -> Tensor:
    """True where a slot may not look: at the later ones among the last `ordered`."""
    rank = (torch.arange(slots, device=device) - (slots - ordered)).clamp(min=0)
    return rank[None, :] > rank[:, None]
