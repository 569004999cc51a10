"""Writing tensors to a safetensors file, for checkpoints and model folders alike."""

import os
import re
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write straight from the tensors. Making bytes of them first would hold the GIL, stalling training."""
    file.touch()
    mode = file.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from None
    with suppress(OSError):  # some file systems have no permissions to set
        file.chmod(mode)
