"""Identities, cameras and modalities: checking them, and comparing two sets of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice
from vireid._utils.benchmarks import MODALITIES

# The setting by which features say that nobody knows whether the model trained on their people.
MAY_BE_TRAINED = "may_be_trained"
SAME_PEOPLE_QUESTION = (
    "If these are the training people in other files, set same_people=True (--same-people). "
    "If they are other people, set same_people=False (--new-people)"
)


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
