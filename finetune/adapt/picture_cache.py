"""Keeping the frozen picture encoder's tokens on disk, so that it sees each picture once."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from eventcap.core.outputs import write_file
from eventcap.models.describer.backend import Prompt
from eventcap.models.describer.vision_language import VisionLanguageModel


class CachingModel(VisionLanguageModel):
    """Hands the model cached tokens in place of pixels, unless its architecture cannot take them."""

    shares_context = False  # its batches mix videos
    _folder: Path | None = None

    def cache_in(self, folder: Path, weights: str) -> None:
        """`weights` identifies the encoder's, since several runs may share the folder."""
        model = self.model
        takes_tokens = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
        # DeepStack, as in Qwen3-VL, also feeds the encoder's inner states to the language model.
        needs_more = model.config.is_encoder_decoder or "deepstack" in model.config.to_json_string(False)
        if takes_tokens and hasattr(model.base_model, "get_image_features") and not needs_more:
            self._folder, self._weights = folder, weights

    def inputs(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        inputs = super().inputs(prompts)
        if self._folder is None or "pixel_values" not in inputs:
            return inputs
        tokens = [each for prompt in prompts for each in self._tokens(prompt, self._folder)]
        others = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
        return others | {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=tokens)}}

    def _tokens(self, prompt: Prompt, folder: Path) -> list[Tensor]:
        """A prompt is encoded alone and without autocast, so that its tokens never depend on the batch."""
        encode, device = self.model.base_model.get_image_features, self.model.device
        wanted = inspect.signature(encode).parameters
        inputs = {name: value for name, value in super().inputs([prompt]).items() if name in wanted}
        digest = hashlib.sha256(self._weights.encode() + _as_bytes(inputs)).hexdigest()
        file = folder / digest[:2] / f"{digest[2:34]}.safetensors"
        with suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load(file.read_bytes())
            return [stored[str(number)].to(device) for number in range(len(stored))]
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            tokens = list(encode(**inputs, return_dict=True).pooler_output)
        write_file(file, _as_bytes({str(number): each for number, each in enumerate(tokens)}))
        return tokens


def _as_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: each.to("cpu", copy=True).contiguous() for name, each in tensors.items()}
    )
