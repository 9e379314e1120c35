"""Features with their labels."""

import json
import os
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import as_labels, as_matrix
from vireid._files import StrPath, atomic_write
from vireid._labels import as_modalities

__all__ = ["FeatureSet"]

FORMAT_VERSION = 2
MASKS = ("is_query", "trained", "unnamed", "synced")
PER_ITEM = ("identities", "cameras", "modalities", "paths", "digests", *MASKS)
PER_SET = {"model": str, "dataset": str, "flip": bool, "settings": dict}


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSet:
    """One feature per image or tracklet, and what is known about each.

    Any usual container may be given. Each is held as a NumPy array, features in their own type
    (bfloat16 as float32) and without a copy. Indexing selects items and gives another set.

    Attributes:
        features: (N, D).
        identities: (N,) numbers or strings.
        cameras: (N,) numbers or strings.
        modalities: (N,) ``"visible"`` or ``"infrared"``.
        paths: (N,) image files.
        model: A fingerprint of the model, by which a gallery refuses another model's features.
        dataset: The test set's name. A name in :data:`~vireid.protocols.BENCHMARKS` selects that
            protocol.
        flip: Whether mirrored images were averaged in, for reports.
        is_query: (N,) booleans, if the items are already split into queries and a gallery.
        trained: (N,) booleans, true for people whom the model trained on. They are not scored.
        settings: What else the dataset's protocol needs or reports, such as RegDB's split.
        digests: (N,) uint64, equal for the same picture, by which a gallery holds it only once.
        unnamed: (N,) booleans, true for a gallery's items whose identity is only a placeholder.
        synced: (N,) booleans, true for a gallery's items that its next ``sync`` replaces.

    Example:
        >>> people = FeatureSet([[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]], ["007", "ann", "007"])
        >>> people[people.identities == "007"]
        FeatureSet(2 × 2, with identities)
        >>> people.save("people.npz")
    """

    features: Any
    identities: Any = None
    cameras: Any = None
    modalities: Any = None
    paths: Any = None
    model: str | None = None
    dataset: str | None = None
    flip: bool | None = None
    is_query: Any = None
    trained: Any = None
    settings: dict[str, Any] | None = None
    digests: Any = None
    unnamed: Any = None
    synced: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", _as_features(self.features))
        for name in PER_ITEM:
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, _as_column(name, values, len(self)))
        for name, kind in PER_SET.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__} or None, got {value!r}")

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Any) -> "FeatureSet":
        if not isinstance(index, slice):
            index = np.atleast_1d(index.cpu().numpy() if isinstance(index, Tensor) else index)
        known = self._known()
        chosen = {name: known[name][index] for name in ("features", *PER_ITEM) if name in known}
        return replace(self, **chosen)

    def __repr__(self) -> str:
        known = ", ".join(name for name in self._known() if name != "features") or "no labels"
        return f"FeatureSet({len(self)} × {self.features.shape[1]}, with {known})"

    def save(self, path: StrPath) -> None:
        """Write a :doc:`feature file </formats>`. A failed save leaves the old file whole."""
        if os.fspath(path).lower().endswith(".mat"):
            raise ValueError(f"a feature file is a NumPy archive, not MATLAB's; name {path} .npz")
        content = self._known()
        if self.settings is not None:
            content["settings"] = json.dumps(self.settings)
        with atomic_write(path) as file:
            np.savez(file, version=FORMAT_VERSION, **content)

    def _known(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def needed(feature_set: FeatureSet, name: str, purpose: str) -> np.ndarray:
    """An optional field that ``purpose`` cannot do without."""
    if not isinstance(feature_set, FeatureSet):
        raise TypeError(f"{purpose} needs a FeatureSet, got {type(feature_set).__name__}")
    if (values := getattr(feature_set, name)) is None:
        raise ValueError(f"{purpose} needs {name}, which {feature_set} lacks")
    if name == "identities" and feature_set.unnamed is not None and feature_set.unnamed.any():
        raise ValueError(
            f"{purpose} needs identities, but {feature_set.unnamed.sum()} items have none"
        )
    return values


def _as_features(values: Any) -> np.ndarray:
    is_real_array = isinstance(values, np.ndarray) and values.dtype.kind in "fiub"
    if is_real_array and values.ndim == 2 and (values.size or not len(values)):
        return np.asarray(values)  # A memory map stays on disk.
    matrix = as_matrix("features", values).cpu()
    return (matrix.float() if matrix.dtype == torch.bfloat16 else matrix).numpy()


def _as_column(name: str, values: Any, length: int) -> np.ndarray:
    if name == "modalities":
        return as_modalities(values, length)
    if name == "paths" and not (isinstance(values, np.ndarray) and values.dtype.kind == "U"):
        values = [values] if isinstance(values, str | os.PathLike) else values
        values = [os.fsdecode(path) for path in values]
    column = as_labels(name, values, length)
    if name in MASKS and not length:
        return column.astype(bool)
    if name in MASKS and column.dtype != bool:
        raise TypeError(f"{name} must hold booleans, got dtype {column.dtype}")
    if name == "digests" and column.dtype != np.uint64:
        raise TypeError(f"digests must be uint64, got dtype {column.dtype}")
    return column
