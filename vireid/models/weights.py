"""Reading weights without running pickled code."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vireid._extras import require
from vireid._files import StrPath

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".t", ".tar")
# AGW and CAJ save scores as NumPy values, under the module name of the NumPy that wrote them.
NUMPY_VALUES = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
        for function in (np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0])
        for core in ("core", "_core")
    ),
]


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
    safetensors = require("safetensors.torch", "hub") if is_safetensors(path) else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        # Leaving the context withdraws what it added, so leave out what the caller already allows.
        allowed = torch.serialization.get_safe_globals()
        values: list[Any] = [value for value in NUMPY_VALUES if value not in allowed]
        # Given a name, torch would judge by its suffix.
        with torch.serialization.safe_globals(values), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The readers raise a dozen types on damaged files.
        raise ValueError(
            f"{path}: expected a whole file of tensors and plain values; this one is truncated, "
            f"of another kind, or needs pickled code, which is never run ({type(error).__name__})"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a dictionary, got {type(content).__name__}")
    return content


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of its header, which is JSON."""
    with path.open("rb") as file:
        return file.read(9)[5:] == b"\0\0\0{"


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], source: StrPath) -> None:
    """Load every weight, or say which are missing, unexpected or of the wrong shape."""
    with must_fit(source):
        module.load_state_dict(state)


@contextmanager
def must_fit(source: StrPath) -> Iterator[None]:
    """Name the file whose state does not load."""
    try:
        yield
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit this network. {error}") from error
