"""Pretrained models from the Hugging Face hub or a folder. Only safetensors load, and no remote code."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, name_some

DEFAULT_TRANSCRIBER = "openai/whisper-base"
LOCAL_AND_SAFE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}

_WEIGHTS = "model*.safetensors"
_FILES: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.txt", "*.jinja", "*.model", "model.safetensors", "model-*.safetensors"],
    "ignore_patterns": ["*/*"],  # subfolders hold copies for other runtimes
}


def find_pretrained(source: str, flag: str) -> Path:
    """The folder of a model. One from the hub is downloaded once, after a message that gives its size.

    `flag` is the option that named the model, for error messages.
    """
    if Path(source).is_dir():
        folder = Path(source)
    elif source.startswith(("/", ".", "~")) or source.count("/") > 1 or Path(source).exists():
        raise EventcapError(f"{flag} {source} is neither a folder nor a name on huggingface.co.")
    else:
        folder = _download(source, flag)
    if not _is_model(folder):
        raise EventcapError(
            f"{flag} {source} has no config.json or no {_WEIGHTS}. "
            "Choose a transformers model with safetensors weights."
        )
    return folder


def load_weights(auto_class: Any, folder: Path, device: torch.device | str, dtype: torch.dtype) -> Any:
    """A transformers model in evaluation mode."""
    model, loading = auto_class.from_pretrained(
        folder,
        use_safetensors=True,
        dtype=dtype,
        output_loading_info=True,
        **LOCAL_AND_SAFE,
    )
    if missing := sorted(loading["missing_keys"]):  # transformers has filled these at random
        raise ValueError(f"it has no weights for {name_some(missing, 2)}")
    return model.to(device).eval()


def weights_checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in [folder / "config.json", *sorted(folder.glob(_WEIGHTS))]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def first_line(error: Exception) -> str:
    return f"{str(error).strip() or type(error).__name__:.200}".splitlines()[0].rstrip(". ")


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' progress bars and advice, such as its list of the weights that it leaves unused."""
    from transformers import logging  # takes seconds

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _download(name: str, flag: str) -> Path:
    from huggingface_hub import constants, snapshot_download

    # A whole copy in the cache is used as it is, so that captions don't change when the hub's model does.
    with suppress(OSError, ValueError):
        if _is_model(folder := Path(snapshot_download(name, local_files_only=True, **_FILES))):
            return folder
    try:
        size = sum(
            file.file_size or 0
            for file in snapshot_download(name, dry_run=True, **_FILES)
            if file.will_download
        )
        say(f"Downloading {name} ({size / 1e6:,.0f} MB) from huggingface.co to {constants.HF_HUB_CACHE}.")
        return Path(snapshot_download(name, **_FILES))
    except Exception as error:  # the hub's, the network's and the disk's errors share no base class
        raise EventcapError(
            f"{name} is not a folder, and cannot be downloaded: {first_line(error)}. "
            f"Check the name, or give {flag} a folder that holds a copy."
        ) from None


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob(_WEIGHTS))
