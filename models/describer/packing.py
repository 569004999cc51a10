"""Speeding a model up on a CPU. On an x86 that computes in float32, its linear layers get narrower weights.

A picture encoder is limited by arithmetic, so it multiplies in int8. A language model writes one token at a
time and is limited by reading its weights, so those are kept in fp16, and its arithmetic stays in float32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from eventcap.models.describer.token_merging import MergingLayer

_LEAST_WIDTH = 256  # a narrower layer gains nothing
_MOST_WEIGHT = 63  # seven bits, since AVX2 adds two products in 16 bits, which eight would overflow
_MOST_INPUT, _ZERO = 127, 128


def pack(model: Any) -> None:
    """Replace the layers for good. It is done only to models for which the error has been measured."""
    if model.config.model_type == "smolvlm" and model.device.type == "cpu":
        encoder = model.model.vision_model.encoder
        encoder.layers = nn.ModuleList(map(MergingLayer, encoder.layers))
    has_kernels = "fbgemm" in torch.backends.quantized.supported_engines and torch.cpu._is_avx2_supported()
    if not has_kernels or (model.device.type, model.dtype) != ("cpu", torch.float32):
        return
    if model.config.model_type == "smolvlm":
        _replace(model.model.vision_model, Int8Linear)
        _replace(model, HalfLinear)
        # The weights that are left would keep their whole file in memory.
        for weight in model.parameters():
            weight.data = weight.data.clone()
    elif model.config.model_type == "siglip":  # for a query. The pictures' vectors are stored, so stay exact.
        _replace(model.text_model.encoder, Int8Linear)


class Int8Linear(nn.Module):
    """Each token has a scale of its own, since a few tokens' inputs are far larger than the others'."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = layer.weight.detach(), layer.bias
        self._scales = weight.abs().amax(dim=1).clamp(min=1e-8) / _MOST_WEIGHT
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        whole = (weight / self._scales[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(whole, None)

    def forward(self, inputs: Tensor) -> Tensor:
        largest = torch.maximum(inputs.amax(dim=-1, keepdim=True), -inputs.amin(dim=-1, keepdim=True))
        scales = largest.clamp(min=1e-8) / _MOST_INPUT
        whole = (inputs / scales).add_(_ZERO + 0.5).to(torch.uint8)  # the cast rounds down
        weights, as_float = (self._packed, self._scales, self._zeros, None), (1.0, 0, torch.float32)
        outputs = torch.ops.onednn.qlinear_pointwise(whole, 1.0, _ZERO, *weights, *as_float, "none", [], "")
        outputs *= scales
        return outputs if self.bias is None else outputs.add_(self.bias)


class HalfLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def _replace(network: nn.Module, kind: type[nn.Module]) -> None:
    for parent in [each for each in network.modules() if not isinstance(each, nn.Linear)]:
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _LEAST_WIDTH:
                setattr(parent, name, kind(layer))
