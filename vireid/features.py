"""Features with their labels, and the files that hold them."""

import json
import os
import zipfile
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import StrPath
from vireid._utils.arrays import as_labels, as_matrix, as_modalities, as_whole_numbers
from vireid._utils.files import atomic_write, check_version, read_numbers
from vireid._utils.matlab import is_matlab, read_mat, read_mat_features
from vireid._utils.memory import check_fits

__all__ = ["FeatureSet", "load_features"]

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


def required(feature_set: FeatureSet, name: str, purpose: str) -> np.ndarray:
    """An optional field that ``purpose`` cannot do without."""
    if not isinstance(feature_set, FeatureSet):
        raise TypeError(f"{purpose} needs a FeatureSet, got {type(feature_set).__name__}")
    if (values := getattr(feature_set, name)) is None:
        raise ValueError(f"{purpose} needs {name}, which {feature_set} lacks")
    if name == "identities" and feature_set.unnamed is not None and feature_set.unnamed.any():
        count = feature_set.unnamed.sum()
        raise ValueError(f"{purpose} needs identities, but {count} items have none")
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


def load_features(path: StrPath, *, test_ids: Any = None) -> FeatureSet:
    """Open a :doc:`feature file </formats>`, or a ``.mat`` file in a common layout.

    The content tells them apart, not the name. Nothing is unpickled.

    Args:
        path: A file from :meth:`FeatureSet.save`; a ``.mat`` file with ``query_f`` and
            ``gallery_f``; or any one of SYSU-MM01's six official ``<name>_cam<n>.mat`` files.
        test_ids: Keep only these identities: their numbers, or the path of a ``test_id.txt`` or
            ``test_id.mat``. The official SYSU-MM01 files usually hold the training identities too.

    Example:
        >>> FeatureSet([[1.0, 0.0]], ["007"], model="mine").save("people.npz")
        >>> load_features("people.npz").identities.tolist()
        ['007']
    """
    content = read_mat_features(path) if is_matlab(path) else _read_fields(path)
    try:
        if "settings" in content:
            content["settings"] = json.loads(content["settings"])
        feature_set = FeatureSet(**content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    if test_ids is None:
        return feature_set
    if isinstance(file := test_ids, str | os.PathLike):
        test_ids = read_mat(file, "id")["id"].flat if is_matlab(file) else read_numbers(Path(file))
    if not len(wanted := as_whole_numbers("test_ids", list(test_ids))):
        raise ValueError(f"test_ids must list an identity, but {file} has none")
    identities = as_whole_numbers("identities", required(feature_set, "identities", "test_ids"))
    if absent := np.setdiff1d(wanted, identities).tolist():
        raise ValueError(f"{path} has no features of these test_ids: {absent}")
    return feature_set[np.isin(identities, wanted)]


def _read_fields(path: StrPath) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is neither a whole feature file (.npz) nor a MATLAB file")
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            check_fits("it", sum(member.file_size for member in archive.zip.infolist()))
            content = {name: np.asarray(values) for name, values in archive.items()}
    except Exception as error:  # Damage surfaces as any of a dozen exception types.
        raise ValueError(f"{path} is damaged, too large or holds pickles ({error})") from error
    if any(name.endswith("/data.pkl") for name in content):
        raise ValueError(f"{path} holds a model, not features; evaluate.py scores a model")
    if "version" in content:
        check_version(path, content["version"].tolist(), FORMAT_VERSION)
    if missing := [name for name in ("version", "features") if name not in content]:
        raise ValueError(f"{path} lacks {' and '.join(missing)}; it holds {', '.join(content)}")
    # A misspelt "cameras" would otherwise change the score without a word.
    if unknown := sorted(set(content) - {"version", "features", *PER_ITEM, *PER_SET}):
        raise ValueError(
            f"{path} holds unknown fields {unknown}; "
            f"the optional ones are {', '.join([*PER_ITEM, *PER_SET])}"
        )
    del content["version"]
    return {name: value.tolist() if name in PER_SET else value for name, value in content.items()}
