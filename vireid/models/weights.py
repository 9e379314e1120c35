"""Reading weights without running pickled code."""

import copy
import errno
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vireid._extras import require
from vireid._files import StrPath

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".t", ".tar")
WRAPPER_KEYS = ("state_dict", "model", "net")
# How torch's load_state_dict words each fault, under the name that we give it.
FAULTS = {
    "Missing": r"Missing key\(s\) in state_dict: (.*)",
    "Unexpected": r"Unexpected key\(s\) in state_dict: (.*)",
}
WRONG_SHAPE = r"size mismatch for (\S+): .*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)"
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


def read_state(source: StrPath) -> dict[str, Tensor]:
    """The network's tensors in a file or a Hugging Face repository; see :func:`state_in`.

    >>> import torch
    >>> torch.save({"net": {"module.bias": torch.ones(1)}, "epoch": 7}, "best.t")
    >>> read_state("best.t")
    {'bias': tensor([1.])}
    """
    return state_in(read_weights(source), source)


def state_in(content: Mapping[str, Any], source: StrPath = "content") -> dict[str, Tensor]:
    """The network's tensors in a checkpoint, under the names that the bare network gives them.

    They may lie under ``"state_dict"``, ``"model"`` or ``"net"``, and carry DataParallel's
    ``module.`` and torch.compile's ``_orig_mod.``. ``source`` names the checkpoint in errors.

    >>> import torch
    >>> state_in({"state_dict": {"_orig_mod.module.bias": torch.ones(1)}})
    {'bias': tensor([1.])}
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
            f"got {_first_few(list(map(str, content))) or 'an empty dictionary'}"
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
        values: list[Any] = [value for value in NUMPY_VALUES if value not in allowed]
        # Given a name, torch would judge by its suffix.
        with torch.serialization.safe_globals(values), path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The readers raise a dozen types on damaged files.
        if _is_old_tar(path):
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
    # Old files lack BN's step counters. A copy, unlike dict(), keeps the layers' versions.
    complete = copy.copy(state) if isinstance(state, dict) else dict(state)
    for key, value in module.state_dict().items():
        if key.endswith("num_batches_tracked"):
            complete.setdefault(key, value)
    with must_fit(source):
        module.load_state_dict(complete)


@contextmanager
def must_fit(source: StrPath) -> Iterator[None]:
    """Name the file whose state does not load, and say why in one line."""
    try:
        yield
    except RuntimeError as error:
        # Not chained, or a traceback would list every key after all.
        raise ValueError(f"{source} does not fit this network. {_faults(str(error))}") from None


def _faults(message: str) -> str:
    found = {
        fault: re.findall(r'"(.*?)"', "".join(re.findall(pattern, message)))
        for fault, pattern in FAULTS.items()
    }
    found["Of the wrong shape"] = [
        f"{key} is {theirs}, not {ours}" for key, theirs, ours in re.findall(WRONG_SHAPE, message)
    ]
    faults = [f"{name} ({len(keys)}): {_first_few(keys)}" for name, keys in found.items() if keys]
    return "; ".join(faults) or _clipped(message, 240)


def _first_few(names: list[str]) -> str:
    """Up to three, and fewer if they are long."""
    shown = next((names[:n] for n in (3, 2) if len("".join(names[:n])) <= 100), names[:1])
    return _clipped(", ".join(shown), 120) + (", ..." if len(names) > len(shown) else "")


def _clipped(text: str, length: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= length else f"{line[:length]}..."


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


def _is_old_tar(path: Path) -> bool:
    with suppress(tarfile.TarError, OSError), tarfile.open(path, "r:") as archive:
        return any(member.name in ("sys_info", "storages") for member in archive)
    return False
