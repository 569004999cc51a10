"""A pre-norm transformer encoder that skips padding, and can read keys and values computed earlier."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eventcap.models.rows import UNSEEN
from eventcap.models.settings import ModelSettings

_BLOCKED = -1e4  # a weight of exactly 0 after the softmax, and still finite in float16

KeysValues = tuple[Tensor, Tensor]  # each (blocks, heads, slots, head width)


@dataclass(frozen=True)
class Sight:
    """Who takes part and who sees whom, as rows.py describes. Each field is (blocks, slots)."""

    present: Tensor
    rank: Tensor
    horizon: Tensor
    sees_itself: Tensor

    @classmethod
    def of_frames(cls, present: Tensor) -> "Sight":
        return cls(
            present, torch.where(present, 0, UNSEEN), torch.zeros_like(present, dtype=torch.long), present
        )

    @classmethod
    def join(cls, parts: list["Sight"]) -> "Sight":
        columns = zip(*((p.present, p.rank, p.horizon, p.sees_itself) for p in parts), strict=True)
        return cls(*(torch.cat(column, dim=1) for column in columns))


@dataclass(frozen=True)
class Memory:
    """Each layer's keys and values for the slots read so far."""

    layers: list[KeysValues]
    rank: Tensor  # (blocks, slots)

    def select(self, blocks: Tensor) -> "Memory":
        layers = [
            (keys.index_select(0, blocks), values.index_select(0, blocks)) for keys, values in self.layers
        ]
        return Memory(layers, self.rank[blocks])

    def without_last(self) -> "Memory":
        return Memory(
            [(keys[:, :, :-1], values[:, :, :-1]) for keys, values in self.layers], self.rank[:, :-1]
        )


class _Packing:
    """Between a padded grid, which attention needs, and its chosen slots alone, which the rest works on."""

    def __init__(self, chosen: Tensor) -> None:
        self.shape = chosen.shape
        self.index = chosen.flatten().nonzero().squeeze(1)
        self._everything = len(self.index) == chosen.numel()

    def pack(self, grid: Tensor) -> Tensor:
        flat = grid.flatten(0, 1)
        return flat if self._everything else flat.index_select(0, self.index)

    def pad(self, packed: Tensor) -> Tensor:
        if not self._everything:
            packed = packed.new_zeros(self.shape.numel(), packed.shape[1]).index_copy_(0, self.index, packed)
        return packed.unflatten(0, self.shape)


class _Layer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, settings.feedforward),
            nn.GELU(),
            nn.Linear(settings.feedforward, width),
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(
        self, states: Tensor, given: _Packing, wanted: _Packing, bias: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        """`states` are those of the given slots, (slots, width), and the result those of the wanted ones."""
        projected = given.pad(self.query_key_value(self.attention_norm(states)))
        queries, keys, values = (
            part.transpose(1, 2) for part in projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        if past is not None:
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
        if wanted is not given:
            states = states.index_select(0, torch.searchsorted(given.index, wanted.index))
        if len(states):
            attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
            states = states + self.dropout(
                self.attention_out(wanted.pack(attended.transpose(1, 2).flatten(2)))
            )
            states = states + self.dropout(self.feedforward(states))
        return states, (keys, values)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(layers))

    def forward(
        self,
        grid: Tensor,
        sight: Sight,
        memory: Memory | None = None,
        *,
        wanted: Tensor | None = None,
        preference: Tensor | None = None,
    ) -> tuple[Tensor, Memory]:
        """Encode `grid`, (blocks, slots, width), whose slots also see those in `memory`.

        The last layer works only on the `wanted` slots, and the others come back as zeros.
        `preference`, (blocks, heads, some keys), is added to the attention logits of the first keys.
        """
        rank = sight.rank if memory is None else torch.cat([memory.rank, sight.rank], dim=1)
        bias = _attention_bias(sight, rank, preference).to(grid.dtype)
        given = _Packing(sight.present)
        at_end = given if wanted is None else _Packing(wanted)

        states, remembered = given.pack(grid), []
        for depth, layer in enumerate(self.layers):
            out = at_end if depth == len(self.layers) - 1 else given
            states, keys_values = layer(states, given, out, bias, memory.layers[depth] if memory else None)
            remembered.append(keys_values)
        return at_end.pad(states), Memory(remembered, rank)


def _attention_bias(sight: Sight, key_rank: Tensor, preference: Tensor | None) -> Tensor:
    """(blocks, 1 or heads, slots, keys), where the slots are the last of the keys."""
    slots, keys = sight.rank.shape[1], key_rank.shape[1]
    visible = key_rank[:, None, :] <= sight.horizon[:, :, None]
    visible.diagonal(keys - slots, dim1=1, dim2=2).logical_or_(sight.sees_itself)
    bias = torch.where(visible, 0.0, _BLOCKED)[:, None]
    if preference is None:
        return bias
    return bias + F.pad(preference, (0, keys - preference.shape[2]))[:, :, None]
