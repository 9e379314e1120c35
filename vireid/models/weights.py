"""Reading weights without running pickled code."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vireid._extras import require
from vireid._files import StrPath

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".t", ".tar")


def read_weights(source: StrPath) -> dict[str, Any]:
    """The dictionary in a PyTorch or safetensors file, or in a Hugging Face repository."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"weights must be a file or a Hugging Face name, got {source!r}")
    path = Path(source)
    named_repository = isinstance(source, str) and HUB_NAME.fullmatch(source)
    if named_repository and path.suffix not in FILE_SUFFIXES and not path.exists():
        path = Path(require("huggingface_hub", "hub").hf_hub_download(source, "model.safetensors"))
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, "expected a file of weights, found none", str(path))
    safetensors = require("safetensors.torch", "hub") if path.suffix == ".safetensors" else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The readers raise a dozen types on damaged files.
        raise ValueError(
            f"{path}: expected a whole file of tensors and plain values; this one is truncated, "
            f"of another kind, or needs pickled code, which is never run ({type(error).__name__})"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a dictionary, got {type(content).__name__}")
    return content


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], source: StrPath) -> None:
    """Load every weight, or say which are missing, unexpected or of the wrong shape."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit this network. {error}") from error
