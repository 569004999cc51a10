"""An image model from the Hugging Face hub or a folder. Only safetensors load, and none of its code runs."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eventcap.core.distributed.world import default_device, share_cores
from eventcap.core.errors import EventcapError, name_some
from eventcap.core.files import read_json
from eventcap.core.memory import keep_freed_memory
from eventcap.datasets.frames import Features
from eventcap.models.decoding.precision import choose_dtype
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.models.hub import first_line, quiet, weights_checksum
from eventcap.video.ahead import working_ahead

_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_JOINT_PROCESSOR_FILE = "processor_config.json"  # of a model of images and text, as transformers 5 saves it
_FILES = ["config.json", _IMAGE_PROCESSOR_FILE, "model.safetensors*", "model-*.safetensors"]
_TRIAL_SEEDS = range(3)
# The share of their length by which two computations of the same features may differ.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_LARGE = 20e6  # bytes of weights, from which a backbone gains from bf16
_CPU_BATCH_SIZE = 8  # a larger batch outgrows a processor's caches, and is slower


class PretrainedBackbone:
    def __init__(
        self, source: str, batch_size: int, revision: str | None, precision: InferencePrecision
    ) -> None:
        share_cores()
        keep_freed_memory()
        self._device = default_device()
        self._batch_size = min(batch_size, _CPU_BATCH_SIZE) if self._device.type == "cpu" else batch_size
        local = Path(source).is_dir()
        self.source = str(Path(source).absolute()) if local else source
        folder = Path(source) if local else _download(source, revision)
        size = sum(file.stat().st_size for file in folder.glob("model*.safetensors") if file.is_file())
        self._dtype = choose_dtype(precision, self._device, is_large=size >= _LARGE)
        self._shrink_to: tuple[int, int] | None = None
        self._load(folder)
        self._refuse_random_features()
        self._shrink_to = self._plain_size()
        self.preprocessing: dict[str, Any] = {
            "model_type": self._model.config.model_type,
            "sha256": weights_checksum(folder),
            "image_processor": _image_settings(folder),
        }
        if not local:
            self.preprocessing["revision"] = folder.name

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

    def _plain_size(self) -> tuple[int, int] | None:
        """The processor's width and height, if shrinking a picture to them beforehand changes no pixel.

        The processor would copy a large picture several times first, which takes longer than shrinking it.
        """
        size, resample = (getattr(self._processor, name, None) for name in ("size", "resample"))
        if not (size and size.get("width") and size.get("height")) or resample is None:
            return None
        sides = size["width"], size["height"]
        noise = _noise(3 * sides[0], 2 * sides[1])
        return (
            sides
            if np.array_equal(self._pixels(noise), self._pixels(noise.resize(sides, resample)))
            else None
        )

    @torch.inference_mode()
    def _pool(self, pixels: Tensor) -> Tensor:
        """The model's own summary of each picture: (pictures, width)."""
        # A model of images and text, like SigLIP or CLIP, has a method for images alone.
        outputs = getattr(self._model, "get_image_features", self._model)(pixel_values=pixels)
        if self._has_pooler and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output.flatten(1)
        states = outputs.last_hidden_state
        return states.mean(dim=1) if states.ndim == 3 else states.flatten(2).mean(dim=2)

    def _load(self, folder: Path) -> None:
        processor_files = (_IMAGE_PROCESSOR_FILE, _JOINT_PROCESSOR_FILE)
        for patterns in (("config.json",), processor_files, ("model*.safetensors",)):
            if not any(path for pattern in patterns for path in folder.glob(pattern)):
                raise EventcapError(
                    f"The backbone {self.source} has no {' or '.join(patterns)}. "
                    "Choose a transformers image model with safetensors weights."
                )
        options = {"trust_remote_code": False, "local_files_only": True}
        try:
            with quiet():
                self._processor = transformers.AutoImageProcessor.from_pretrained(
                    folder, backend="pil", **options
                )
                model, loading = transformers.AutoModel.from_pretrained(
                    folder, use_safetensors=True, dtype=self._dtype, output_loading_info=True, **options
                )
            # transformers fills what a checkpoint lacks at random. A classifier's often lacks the pooler.
            missing = sorted(loading["missing_keys"])
            if untrained := [name for name in missing if not name.startswith("pooler.")]:
                raise ValueError(f"it has no weights for {name_some(untrained, 2)}")
            self._has_pooler = not missing
            if hasattr(model, "text_model"):
                del model.text_model
            self._model = model.to(self._device).eval()
            next(self.embed([Image.new("RGB", (64, 48))]))  # whatever is no image model fails here
        except Exception as error:  # each architecture raises its own
            raise EventcapError(f"Cannot use {self.source} as a backbone: {first_line(error)}.") from None

    def _refuse_random_features(self) -> None:
        """ViT-MAE, for one, hides most of a picture's patches at random, even in evaluation mode."""
        noise = _noise(64, 48)
        answers = []
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers go on undisturbed
            for seed in _TRIAL_SEEDS:
                torch.default_generator.manual_seed(seed)
                answers.append(next(self.embed([noise])))
        first, *others = answers
        if any(
            np.linalg.norm(other - first) > _ROUNDING[self._dtype] * np.linalg.norm(first) for other in others
        ):
            raise EventcapError(
                f"Cannot use {self.source} as a backbone: its output is random, so the same picture gives "
                "different features each time. Choose another, such as SigLIP or DINOv2."
            )


def _noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def _image_settings(folder: Path) -> Any:
    """The image processor's settings, as the folder states them. They are part of a feature space's name."""
    if (folder / _IMAGE_PROCESSOR_FILE).exists():
        return read_json(folder / _IMAGE_PROCESSOR_FILE)
    return read_json(folder / _JOINT_PROCESSOR_FILE)["image_processor"]


def _download(name: str, revision: str | None) -> Path:
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists():
        raise EventcapError(f"The backbone {name} is not a folder. Name its folder with --backbone.")
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_FILES))
        # Given both files, transformers would obey the joint one, while the other names the feature space.
        if not (folder / _IMAGE_PROCESSOR_FILE).exists():
            snapshot_download(name, revision=folder.name, allow_patterns=[_JOINT_PROCESSOR_FILE])
        return folder
    except Exception as error:  # the hub's, the network's and the disk's share no base
        raise EventcapError(
            f"The backbone {name} is not a folder, and cannot be downloaded: {first_line(error)}. "
            "Check the name, or give --backbone a folder that holds a copy."
        ) from None
