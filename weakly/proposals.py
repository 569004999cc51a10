"""Each training sentence's proposals: windows at first, and then the localiser's from its last visit."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from eventcap.datasets.frames import Span

_UNUSED = (0, 0)


class ProposalTable(nn.Module):
    """Stores each sentence's proposals from one epoch to the next."""

    spans: Tensor  # (sentences, places, 2), as a buffer so that checkpoints hold it

    def __init__(self, sentences: int, first: Sequence[Span], most: int) -> None:
        super().__init__()
        self.register_buffer("spans", _padded([first], max(most, len(first))).repeat(sentences, 1, 1))

    def look_up(self, keys: Tensor) -> Tensor:
        """The stored proposals, (sentences, proposals, 2), as `stack_spans` lays them out."""
        return _without_gaps(self.spans[keys])

    def renew(self, proposals: Mapping[int, Sequence[Span]]) -> None:
        self.spans[list(proposals)] = _padded(list(proposals.values()), self.spans.shape[1]).to(self.spans)


def stack_spans(proposals: Sequence[Sequence[Span]]) -> Tensor:
    """Stack proposals as (sentences, proposals, 2). A sentence with too few repeats its first."""
    return _without_gaps(_padded(proposals, max(map(len, proposals))))


def _padded(proposals: Sequence[Sequence[Span]], places: int) -> Tensor:
    return torch.tensor([[*each] + [_UNUSED] * (places - len(each)) for each in proposals], dtype=torch.int16)


def _without_gaps(spans: Tensor) -> Tensor:
    used = spans[..., 1:] > 0
    return torch.where(used, spans, spans[:, :1])[:, : int(used.sum(dim=1).max())].long()
