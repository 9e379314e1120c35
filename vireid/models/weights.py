"""Reading weights without running pickled code."""

import argparse
import errno
import os
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vireid._utils import StrPath, require, some

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".t", ".tar")
WRAPPER_KEYS = ("state_dict", "model", "net")
# Other code bases save their flags, and their scores as NumPy values. Those carry the module name
# of the NumPy that wrote them.
HARMLESS = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
        for function in (np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0])
        for core in ("core", "_core")
    ),
]


def read_state(source: StrPath) -> dict[str, Tensor]:
    """The network's tensors in a file or a Hugging Face repository; see :func:`state_in`."""
    return state_in(read_weights(source), source)


def state_in(content: Mapping[str, Any], source: StrPath = "content") -> dict[str, Tensor]:
    """The network's tensors in a checkpoint, under the names that the bare network gives them.

    They may lie under ``"state_dict"``, ``"model"`` or ``"net"``, and carry DataParallel's
    ``module.`` and torch.compile's ``_orig_mod.``. ``source`` names the checkpoint in errors.
    """
    for key in WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping) and _holds_tensors(content[key]):
            return state_in(content[key], source)
    state = {
        re.sub(r"(?<![^.])_orig_mod\.", "", str(key)): value
        for key, value in content.items()
        if isinstance(value, Tensor)
    }
    if not state:
        raise ValueError(
            f"{source}: expected tensors, at the top or under one of {', '.join(WRAPPER_KEYS)}; "
            f"got {some(list(content), 3) or 'an empty dictionary'}"
        )
    # Only if all have it: one of a network's own layers may be called "module".
    while all(key.startswith("module.") for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}
    return state


def read_weights(source: StrPath) -> dict[str, Any]:
    """The dictionary in a PyTorch or safetensors file, or in a Hugging Face repository."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"weights must be a file or a Hugging Face name, got {source!r}")
    path = Path(source)
    named_repository = isinstance(source, str) and HUB_NAME.fullmatch(source)
    if named_repository and path.suffix not in FILE_SUFFIXES and not path.exists():
        path = _download(str(source))
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, "expected a file of weights, found none", str(path))
    safetensors = require("safetensors.torch", "hub") if is_safetensors(path) else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        # Leaving the context withdraws what it added, so leave out what the caller already allows.
        allowed = torch.serialization.get_safe_globals()
        values: list[Any] = [value for value in HARMLESS if value not in allowed]
        # Given a name, torch would judge by its suffix.
        with torch.serialization.safe_globals(values), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The readers raise a dozen types on damaged files.
        if tarfile.is_tarfile(path):
            raise ValueError(
                f"{path} is in PyTorch's old tar format, which cannot be read without running "
                "pickled code; for torchvision's resnet50-19c8e357.pth, the same weights are in "
                "resnet50-0676ba61.pth, or under the hub name timm/resnet50.tv_in1k"
            ) from error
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
    own = {key: one.shape for key, one in module.state_dict().items() if isinstance(one, Tensor)}
    misshapen = [
        f"{key} is {list(state[key].shape)}, not {list(shape)}"
        for key, shape in own.items()
        if key in state and state[key].shape != shape
    ]
    missing, unexpected = ([], []) if misshapen else module.load_state_dict(state, strict=False)
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]  # Old files.
    found = {"Missing": missing, "Unexpected": unexpected, "Of the wrong shape": misshapen}
    if faults := [f"{fault}: {some(keys, 3)}" for fault, keys in found.items() if keys]:
        raise ValueError(f"{source} does not fit this network. {'; '.join(faults)}")


def _holds_tensors(content: Mapping[str, Any]) -> bool:
    return any(
        _holds_tensors(value) if isinstance(value, Mapping) else isinstance(value, Tensor)
        for value in content.values()
    )


def _download(repository: str) -> Path:
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub and its HTTP client share no base class.
        raise FileNotFoundError(
            f"{repository} is not a file, and no model.safetensors could be downloaded under that "
            f"Hugging Face name ({type(error).__name__}); check the name and the connection, or "
            "give a file of weights"
        ) from error
