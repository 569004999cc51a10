"""An LSTM that works under every precision."""

import torch
from torch import Tensor, nn

Memory = tuple[Tensor, Tensor]  # the hidden state and the cell


class LSTM(nn.LSTM):
    """It stays in float32, since under autocast torch picks a half-precision kernel that many CPUs lack."""

    def forward(self, inputs: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:  # type: ignore[override]
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float(), memory)
