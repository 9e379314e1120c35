"""Users' arrays, tensors and labels: checking them, and giving results back in kind."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vireid._utils import check_choice, check_shape, check_type
from vireid._utils.benchmarks import MODALITIES

type Array = Tensor | ArrayLike
# ImageNet's channel statistics, by which every model's input is normalised.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The setting by which features say that nobody knows whether the model trained on their people.
MAY_BE_TRAINED = "may_be_trained"
SAME_PEOPLE_QUESTION = (
    "If these are the training people in other files, set same_people=True (--same-people). "
    "If they are other people, set same_people=False (--new-people)"
)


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


def as_labels(name: str, labels: Any, length: int) -> np.ndarray:
    """One number or string per item, from any usual container."""
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
        labels = torch.stack(labels).flatten()
    if isinstance(labels, Tensor):
        if labels.is_floating_point() and labels.numel():
            _check_exact(name, labels.dtype, torch.finfo(labels.dtype).eps, labels.abs().max())
        labels = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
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
        _check_exact(name, array.dtype, np.finfo(array.dtype).eps, np.abs(array).max(initial=0))
    return array


def _check_exact(name: str, dtype: object, epsilon: Any, largest: Any) -> None:
    """From 2 / epsilon on, a floating type rounds neighbouring whole numbers to one value."""
    if float(largest) >= (limit := 2 / float(epsilon)):
        raise ValueError(
            f"{name} must be integers or strings from the start: {dtype} cannot tell labels apart "
            f"from {limit:,.0f} on, got {float(largest):,.0f}"
        )


def as_modalities(modalities: Any, length: int) -> np.ndarray:
    """One of :data:`MODALITIES` per item. Integer codes are refused: code bases disagree."""
    array = as_labels("modalities", modalities, length)
    if len(others := array[~np.isin(array, MODALITIES)]):
        check_choice("each of modalities", others[:1].tolist()[0], MODALITIES)
    return array


def as_whole_numbers(name: str, labels: Any, length: int | None = None) -> np.ndarray:
    """Labels that a benchmark defines as numbers, whether they come as 6, 6.0 or "0006"."""
    if labels is None:
        raise ValueError(f"this protocol needs {name}, got None")
    array = as_labels(name, labels, len(labels) if length is None else length)
    try:
        numbers = array.astype(np.float64)
    except ValueError as error:
        raise ValueError(f"{name} must be the benchmark's own numbers: {error}") from error
    if not (np.isfinite(numbers) & (numbers == numbers.round())).all():
        raise ValueError(f"{name} must be the benchmark's own whole numbers, got {array}")
    return numbers.astype(np.int64)


def as_sysu_cameras(name: str, cameras: Any, length: int | None = None) -> np.ndarray:
    """SYSU-MM01's camera numbers. Counted from zero, they would exclude the wrong images."""
    numbers = as_whole_numbers(name, cameras, length)
    if ((numbers < 1) | (numbers > 6)).any():
        raise ValueError(f"{name} must be SYSU-MM01's numbers, 1 to 6; got {np.unique(numbers)}")
    return numbers


def check_same_kind(names: str, first: np.ndarray, second: np.ndarray) -> None:
    """Refuse numbers on one side and text on the other, which would never match."""
    a, b = ({"U": "text", "S": "bytes"}.get(x.dtype.kind, "numbers") for x in (first, second))
    if a != b:
        raise TypeError(f"{names} must be labels of one kind, got {a} and {b}")


def shared_codes(
    name: str, query: Any, gallery: Any, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Number the labels of both sides 0, 1, ..., so that equal labels get equal codes."""
    query = as_labels(f"query_{name}", query, shape[0])
    gallery = as_labels(f"gallery_{name}", gallery, shape[1])
    check_same_kind(f"query_{name} and gallery_{name}", query, gallery)
    codes = np.unique(np.concatenate([query, gallery]), return_inverse=True)[1].astype(np.int32)
    return codes[: shape[0]], codes[shape[0] :]


def camera_codes(
    query: Any, gallery: Any, shape: tuple[int, ...], rule: str
) -> tuple[np.ndarray, ...]:
    """Codes that are equal where the rule's camera condition holds; none without cameras."""
    if rule == "sysu":
        query = as_sysu_cameras("query_cameras", query, shape[0])
        gallery = as_sysu_cameras("gallery_cameras", gallery, shape[1])
        return np.where(query == 3, 2, 0).astype(np.int8), gallery.astype(np.int8)
    if (query is None) != (gallery is None):
        raise ValueError("give both query_cameras and gallery_cameras, or neither")
    return () if query is None else shared_codes("cameras", query, gallery, shape)


def correct_and_excluded(
    rows: Any, ids: tuple[Any, ...], cameras: tuple[Any, ...], rule: str
) -> tuple[Any, Any]:
    """For the queries ``rows``, masks of the correct items and of those that the rule excludes.

    The codes may be arrays or tensors. Without cameras the second mask is None.
    """
    same = ids[0][rows, None] == ids[1]
    if not cameras:
        return same, None
    excluded = cameras[0][rows, None] == cameras[1]
    if rule != "sysu":
        excluded &= same
    return same & ~excluded, excluded
