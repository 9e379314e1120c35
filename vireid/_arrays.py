"""Users' arrays and labels in, checked tensors out, and back again."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Array: TypeAlias = Tensor | ArrayLike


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


def unit_rows(name: str, features: Array) -> Tensor:
    """Features as new float32 rows of unit length; NaN, infinity and zero rows are refused."""
    matrix = as_matrix(name, features)
    matrix = matrix if matrix.dtype == torch.float64 else matrix.float()
    lengths = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    if not torch.equal(lengths, lengths.clamp(1e-15, 1e15)):
        # Squares may have left the float range, so judge each row by its largest entry.
        peaks = matrix.abs().amax(dim=1, keepdim=True)
        for fault, rows in (("NaN or infinite", ~peaks.isfinite()), ("a zero vector", peaks == 0)):
            if rows.any():
                row = int(rows.nonzero()[0, 0])
                raise ValueError(f"{name} must hold finite, non-zero rows; row {row} is {fault}")
        matrix = matrix / peaks
        lengths = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return (matrix / lengths).float().contiguous()


def same_kind(result: Tensor, given: Array) -> Any:
    """``result`` as a tensor on the device of ``given`` if that is one, or else as an array."""
    return result.to(given.device) if isinstance(given, Tensor) else result.cpu().numpy()


def as_labels(name: str, labels: Any, length: int) -> np.ndarray:
    """One number or string per item, from any usual container."""
    if isinstance(labels, Tensor):
        labels = _label_array(name, labels)
    elif isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
        labels = [_label_array(name, label).item() for label in labels]
    array = np.asarray(labels)
    if array.dtype.kind in "OT":
        array = np.array(array.tolist())
    if array.ndim == 2 and 1 in array.shape:
        array = array.ravel()
    if array.shape != (length,):
        raise ValueError(f"{name} must hold {length} labels, one per item, got shape {array.shape}")
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise ValueError(f"{name} must hold numbers or strings, got a missing value or an object")
    if array.dtype.kind == "f":
        _check_exact(name, array, array.dtype, float(np.finfo(array.dtype).eps))
    return array


def _label_array(name: str, labels: Tensor) -> np.ndarray:
    labels = labels.detach().cpu()
    if not labels.is_floating_point():
        return labels.numpy()
    array = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy()
    _check_exact(name, array, labels.dtype, torch.finfo(labels.dtype).eps)
    return array


def _check_exact(name: str, labels: np.ndarray, dtype: object, epsilon: float) -> None:
    """From 2 / epsilon on, a floating type rounds neighbouring whole numbers to one value."""
    limit, largest = 2 / epsilon, float(np.abs(labels).max(initial=0))
    if largest >= limit:
        raise ValueError(
            f"{name} must be integers or strings from the start: {dtype} cannot tell labels apart "
            f"from {limit:,.0f} on, got {largest:,.0f}"
        )


def check_infrared(infrared: Tensor, batch_size: int) -> None:
    """Require one boolean per image. Integer codes are refused: code bases disagree on them."""
    if not isinstance(infrared, Tensor) or infrared.dtype != torch.bool:
        found = infrared.dtype if isinstance(infrared, Tensor) else type(infrared).__name__
        raise TypeError(f"infrared must be a bool tensor, True for infrared images, got {found}")
    if infrared.shape != (batch_size,):
        raise ValueError(f"infrared must have shape ({batch_size},), got {tuple(infrared.shape)}")
