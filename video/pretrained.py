"""An image model from the Hugging Face hub or a folder. Only safetensors load, and none of its code runs."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eventcap.core.distributed.world import default_device, share_cores
from eventcap.core.errors import EventcapError
from eventcap.core.files import read_json
from eventcap.core.memory import keep_freed_memory
from eventcap.core.precision import choose_dtype
from eventcap.core.types import InferencePrecision
from eventcap.datasets.frames import Features
from eventcap.models.describer.packing import pack
from eventcap.models.hub import LOCAL_AND_SAFE, explained, find_pretrained, load_weights
from eventcap.video.ahead import working_ahead

_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_JOINT_PROCESSOR_FILE = "processor_config.json"  # of a model of images and text, as transformers 5 saves it
_TRIAL_SEEDS = range(3)
# The share of their length by which two computations of the same features may differ.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_LARGE = 20e6  # bytes of weights, from which a backbone gains from bf16
_CPU_BATCH_SIZE = 8  # a larger batch outgrows a processor's caches, and is slower


class PretrainedBackbone:
    _files: tuple[str, ...] = ("config.json", _IMAGE_PROCESSOR_FILE, _JOINT_PROCESSOR_FILE)

    def __init__(
        self, source: str, batch_size: int, revision: str | None, precision: InferencePrecision
    ) -> None:
        share_cores()
        keep_freed_memory()
        self._device = default_device()
        self._batch_size = min(batch_size, _CPU_BATCH_SIZE) if self._device.type == "cpu" else batch_size
        self._name = source
        found = find_pretrained(source, "--backbone", self._load_processor, revision, self._files)
        folder = found.folder
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors") if file.is_file())
        self._dtype = choose_dtype(precision, self._device, is_large=size >= _LARGE)
        self._shrink_to: tuple[int, int] | None = None
        self._load_processor(folder, is_from_hub=bool(found.revision))
        self._load_model(folder)
        self._shrink_to = self._early_resize()
        self.preprocessing: dict[str, Any] = {
            "model_type": self._model.config.model_type,
            "sha256": found.checksum,
            "image_processor": _image_settings(folder),
        }
        self.source = source if found.revision else found.record()
        if found.revision:
            self.preprocessing["revision"] = found.revision

    def embed(self, pictures: Iterable[Image.Image]) -> Iterator[Features]:
        # Each picture is shrunk at once, so a batch of 4K video takes no more memory than any other.
        with working_ahead(self._pixels, pictures, self._batch_size) as pixels:
            while batch := list(islice(pixels, self._batch_size)):
                try:
                    stacked = torch.from_numpy(np.concatenate(batch)).to(self._device, self._dtype)
                    yield self._pool(stacked).float().cpu().numpy()
                except torch.OutOfMemoryError:
                    raise EventcapError(
                        f"{len(batch)} frames at once don't fit the GPU's free memory. "
                        "Free some, or run extract with a lower --batch-size."
                    ) from None

    def _pixels(self, picture: Image.Image) -> NDArray[np.float32]:
        if self._shrink_to:
            picture = picture.resize(self._shrink_to, self._processor.resample)
        return self._processor(images=picture, return_tensors="np")["pixel_values"]

    def _early_resize(self) -> tuple[int, int] | None:
        """The processor's width and height, if shrinking a picture to them beforehand changes no pixel.

        The processor would copy a large picture several times first, which takes longer than shrinking it.
        """
        size, resample = (getattr(self._processor, name, None) for name in ("size", "resample"))
        if not (size and size.get("width") and size.get("height")) or resample is None:
            return None
        sides = size["width"], size["height"]
        noise = _noise(3 * sides[0], 2 * sides[1])
        is_same = np.array_equal(self._pixels(noise), self._pixels(noise.resize(sides, resample)))
        return sides if is_same else None

    @torch.inference_mode()
    def _pool(self, pixels: Tensor) -> Tensor:
        """The model's own summary of each picture: (pictures, width)."""
        # A model of images and text, like SigLIP or CLIP, has a method for images alone.
        outputs = getattr(self._model, "get_image_features", self._model)(pixel_values=pixels)
        if getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output.flatten(1)
        states = outputs.last_hidden_state
        return states.mean(dim=1) if states.ndim == 3 else states.flatten(2).mean(dim=2)

    def _load_processor(self, folder: Path, is_from_hub: bool = True) -> None:
        separate = folder / _IMAGE_PROCESSOR_FILE
        with self._explained():
            if not (separate.exists() or (folder / _JOINT_PROCESSOR_FILE).exists()):
                raise ValueError(f"it has no {_IMAGE_PROCESSOR_FILE} or {_JOINT_PROCESSOR_FILE}")
            # Given both files, transformers obeys the joint one, while the other names the feature space.
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                separate if is_from_hub and separate.exists() else folder,
                config=transformers.AutoConfig.from_pretrained(folder, **LOCAL_AND_SAFE),
                backend="pil",
                **LOCAL_AND_SAFE,
            )

    def _load_model(self, folder: Path) -> None:
        with self._explained():
            model = load_weights(transformers.AutoModel, folder, optional="pooler", dtype=self._dtype)
            if hasattr(model, "text_model"):
                del model.text_model
            self._model = model.to(self._device)
            if self._is_random():  # this first use also refuses a model that takes no pictures
                raise ValueError("its output is random, so a picture gives different features each time")

    def _explained(self) -> AbstractContextManager[None]:
        return explained(
            f"Cannot use {self._name} as a backbone", "Choose another, such as SigLIP or DINOv2."
        )

    def _is_random(self) -> bool:
        """ViT-MAE, for one, hides most of a picture's patches at random, even in evaluation mode."""
        noise = _noise(64, 48)
        answers = []
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on undisturbed
            for seed in _TRIAL_SEEDS:
                torch.default_generator.manual_seed(seed)
                answers.append(next(self.embed([noise])))
        first, *others = answers
        allowed = _ROUNDING[self._dtype] * np.linalg.norm(first)
        return any(np.linalg.norm(other - first) > allowed for other in others)


class ImageTextBackbone(PretrainedBackbone):
    """A model such as SigLIP or CLIP, which also embeds a text, near the pictures that it describes."""

    _files = (
        *PretrainedBackbone._files,
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    )

    @cached_property
    def identity(self) -> str:
        """Two backbones of the same identity give the same vectors."""
        return hashlib.sha256(ascii(self.preprocessing).encode()).hexdigest()

    @torch.inference_mode()
    def embed_text(self, text: str) -> Features:
        # SigLIP was trained on texts that are padded to one length, and reads the last position.
        length = self._model.config.text_config.max_position_embeddings
        ids = self._tokenizer(text, padding="max_length", truncation=True, max_length=length)["input_ids"]
        outputs = self._model.get_text_features(input_ids=torch.tensor([ids], device=self._device))
        return outputs.pooler_output[0].float().cpu().numpy()

    def _load_model(self, folder: Path) -> None:
        with explained(f"Cannot search with {self._name}", "Give --backbone a SigLIP or CLIP model."):
            self._model = load_weights(transformers.AutoModel, folder, dtype=self._dtype).to(self._device)
            if not hasattr(self._model, "get_text_features"):
                raise ValueError("it does not match pictures with text")
            pack(self._model)
            # This class reads tokenizer.json, where SigLIP's own would need the library sentencepiece.
            self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **LOCAL_AND_SAFE)


def _noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def _image_settings(folder: Path) -> Any:
    """The image processor's settings, as the folder states them. They are part of a feature space's name."""
    if (folder / _IMAGE_PROCESSOR_FILE).exists():
        return read_json(folder / _IMAGE_PROCESSOR_FILE)
    return read_json(folder / _JOINT_PROCESSOR_FILE)["image_processor"]
