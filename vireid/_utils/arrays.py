"""Users' arrays and tensors: checking them, and giving results back in kind."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vireid._utils import check_shape, check_type

type Array = Tensor | ArrayLike
# ImageNet's channel statistics, by which every model's input is normalised.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def working_device(device: torch.device | str) -> torch.device:
    """Where to rank features from ``device``. Apple's MPS lacks float64 and sparse products."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "mps" else device


def as_matrix(name: str, values: Array) -> Tensor:
    """A non-empty real matrix as a tensor. It may share the caller's memory: never write to it."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        values = torch.from_numpy(np.require(array, dtype, ["C", "W", "A"]))
    if values.is_complex():
        raise TypeError(f"{name} must hold real numbers, got dtype {values.dtype}")
    if values.ndim != 2 or values.numel() == 0:
        raise ValueError(f"{name} must be a non-empty 2-D array, got shape {tuple(values.shape)}")
    return values.detach().to(working_device(values.device))


def unit_rows(name: str, features: Array, numbers: Any = None) -> Tensor:
    """New float32 rows of unit length. A bad one is refused, by its place or its ``numbers``."""
    matrix = as_matrix(name, features)
    matrix = matrix if matrix.dtype == torch.float64 else matrix.float()
    lengths = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    if not torch.equal(lengths, lengths.clamp(1e-15, 1e15)):
        # Squares may have left the float range, so judge each row by its largest entry.
        peaks = matrix.abs().amax(dim=1, keepdim=True)
        for fault, rows in (("NaN or infinite", ~peaks.isfinite()), ("a zero vector", peaks == 0)):
            if rows.any():
                row = (range(len(rows)) if numbers is None else numbers)[int(rows.nonzero()[0, 0])]
                raise ValueError(f"{name} must hold finite, non-zero rows; row {row} is {fault}")
        matrix = matrix / peaks
        lengths = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return (matrix / lengths).float().contiguous()


def same_kind(result: Tensor, given: Array) -> Any:
    """``result`` as a tensor on the device of ``given`` if that is one, or else as an array."""
    return result.to(given.device) if isinstance(given, Tensor) else result.cpu().numpy()


def check_infrared(infrared: Tensor, batch_size: int) -> None:
    """Require one boolean per image. Integer codes are refused: code bases disagree on them."""
    if not isinstance(infrared, Tensor) or infrared.dtype != torch.bool:
        found = infrared.dtype if isinstance(infrared, Tensor) else type(infrared).__name__
        raise TypeError(f"infrared must be a bool tensor, True for infrared images, got {found}")
    check_shape("infrared", infrared, (batch_size,))


def as_map(name: str, features: Tensor, channels: int | None = None) -> Tensor:
    """View (B, N, C) tokens as a (B, C, N, 1) map; a map is returned as it is."""
    check_type(name, features, Tensor)
    maps = features.mT.unsqueeze(-1) if features.ndim == 3 else features
    width, fits = channels or "C", maps.ndim == 4 and channels in (None, maps.shape[1])
    check_shape(name, features, f"(B, {width}, H, W) or (B, N, {width})", fits)
    return maps


def normalize_(rows: Tensor) -> Tensor:
    """Scale each row to unit length, in place."""
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(1e-12))
