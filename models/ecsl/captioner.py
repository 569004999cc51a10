"""EC-SL's event captioner (section 3.3): two LSTMs that describe a proposal."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.core.precision import LSTM
from eventcap.datasets.text import PAD, START
from eventcap.models.ecsl.settings import PAPER_FRAMES, EcslSettings

LstmState = tuple[Tensor, Tensor]  # an LSTM's hidden state and cell

# Embeddings are stored small and multiplied by this. Adam's steps have a fixed size, so they learn faster.
EMBEDDING_GAIN = 10.0
_FAR_OUTSIDE = -30.0  # the floor of a mask's log. Lower values lead to denormal numbers, which are slow.


def log_mask(spans: Tensor, frames: int) -> Tensor:
    """The log of Eq. 9, from spans (..., 2) to (..., frames).

    Time is measured in 1/128 of the video, so the mask's edges are equally sharp at any number of frames.
    """
    centres = torch.arange(frames, device=spans.device) + 0.5
    start, end = ((centres - edge[..., None]) * (PAPER_FRAMES / frames) for edge in spans.unbind(-1))
    # σ(a) − σ(b) = σ(a) σ(−b) (1 − exp(b − a))
    exact = F.logsigmoid(start) + F.logsigmoid(-end) + torch.log1p(-(end - start).exp())
    return exact.clamp(min=_FAR_OUTSIDE)


class EventCaptioner(nn.Module):
    """Eq. 16. The attention LSTM reads no words, so it runs all its steps before the language LSTM starts."""

    def __init__(self, settings: EcslSettings, words: int) -> None:
        super().__init__()
        width, self._shortcuts = settings.width, settings.shortcuts
        self.key = nn.Linear(width, width // 4)
        self.query = nn.Linear(width, width // 4, bias=False)
        self.relevance = nn.Linear(width // 4, 1, bias=False)
        self.watcher = nn.LSTMCell(width, width)  # the attention LSTM, named as in stored weights
        self.embedding = nn.Embedding(words, width)
        nn.init.normal_(self.embedding.weight, std=1 / EMBEDDING_GAIN)
        self.speaker = LSTM(2 * width, width, batch_first=True)  # the language LSTM, named likewise
        self.output = nn.Linear(width, words)

    def embed(self, words: Tensor) -> Tensor:
        return EMBEDDING_GAIN * self.embedding(words)

    def attend(self, video: Tensor, log_masks: Tensor, steps: int) -> Tensor:
        """Run the attention LSTM, for all the proposals of a row together.

        (rows, frames, width) and (rows, proposals, frames) give (rows, proposals, steps, width).
        """
        rows, proposals, _ = log_masks.shape
        keys = self.key(video)[:, None]
        hidden = cell = video.new_zeros(rows * proposals, video.shape[2])
        contexts = []
        for _ in range(steps):
            queries = self.query(hidden).view(rows, proposals, 1, -1)
            logits = self.relevance((keys + queries).tanh_()).squeeze(3)
            attended = ((logits + log_masks).softmax(dim=2) @ video).flatten(0, 1)
            hidden, cell = self.watcher(attended, (hidden, cell))
            contexts.append(hidden + attended if self._shortcuts else hidden)
        return torch.stack(contexts, dim=1).unflatten(0, (rows, proposals))

    def decode(
        self, contexts: Tensor, previous: Tensor, state: LstmState | None = None
    ) -> tuple[Tensor, LstmState]:
        """Run the language LSTM on contexts, (rows, steps, width), and previous words, (rows, steps)."""
        states, after = self.speaker(torch.cat([self.embed(previous), contexts], dim=2), state)
        return states + contexts if self._shortcuts else states, after

    def forward(self, video: Tensor, log_masks: Tensor, words: Tensor) -> Tensor:
        """Teacher forcing of each row's sentence, (rows, words), to (rows, proposals, words, width)."""
        contexts = self.attend(video, log_masks, words.shape[1])
        previous = F.pad(words[:, :-1], (1, 0), value=START).repeat_interleave(log_masks.shape[1], dim=0)
        return self.decode(contexts.flatten(0, 1), previous)[0].view(contexts.shape)

    def log_probabilities(self, states: Tensor, words: Tensor) -> Tensor:
        """Each word's log-probability under `forward`'s states: (rows, proposals, words), 0 for padding."""
        words = words[:, None].expand(states.shape[:3])
        present = words != PAD
        losses = F.cross_entropy(self.output(states[present]).float(), words[present], reduction="none")
        return losses.new_zeros(words.shape).masked_scatter(present, -losses)


def confidence(log_probabilities: Tensor, words: Tensor) -> Tensor:
    """Eq. 17: the mean log-probability of the words and the end marker, (rows, proposals)."""
    return log_probabilities.sum(dim=2) / (words != PAD).sum(dim=1, keepdim=True)
