"""The .mat layouts that other code bases write, as the fields of a feature set."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from vireid._arrays import as_labels, as_matrix
from vireid._files import StrPath
from vireid._labels import SYSU_INFRARED_CAMERAS, check_same_kind
from vireid._matlab import read_mat, require_variables

SIDES = ("query", "gallery")
JUNK = -1


def read_mat_fields(path: StrPath) -> dict[str, Any]:
    """Tell the layout from the file's variables, and read it."""
    variables = read_mat(path)
    if "feature" in variables and "query_f" not in variables:
        return _per_camera(Path(path))
    require_variables(path, variables, "query_f", "query_label", "gallery_f", "gallery_label")
    return _query_and_gallery(path, variables)


def _query_and_gallery(path: StrPath, variables: dict[str, np.ndarray]) -> dict[str, Any]:
    features = [as_matrix(f"{path}: {side}_f", variables[f"{side}_f"]).numpy() for side in SIDES]
    sizes = [len(side) for side in features]
    content = {"features": _stacked(path, features), "is_query": np.repeat([True, False], sizes)}
    for field, suffix in (("identities", "label"), ("cameras", "cam")):
        names = [f"{side}_{suffix}" for side in SIDES]
        if field == "identities" or any(np.size(variables.get(name, ())) for name in names):
            require_variables(path, variables, *names)
            query, gallery = (
                _labels(f"{path}: {name}", variables[name], size)
                for name, size in zip(names, sizes, strict=True)
            )
            check_same_kind(f"{path}: {' and '.join(names)}", query, gallery)
            content[field] = np.concatenate([query, gallery])
    identities = content["identities"]
    is_junk = identities == (str(JUNK) if identities.dtype.kind == "U" else JUNK)
    return {name: values[content["is_query"] | ~is_junk] for name, values in content.items()}


def _labels(name: str, values: np.ndarray, length: int) -> np.ndarray:
    if values.dtype == object:  # A cell array wraps each label in an array of its own.
        values = np.concatenate([np.ravel(cell) for cell in values.ravel()])
    labels = as_labels(name, values, length)
    # The rows of a MATLAB character matrix are padded with spaces.
    return np.char.rstrip(labels) if labels.dtype.kind == "U" else labels


def _per_camera(path: Path) -> dict[str, Any]:
    named = re.fullmatch(r"(.*cam)[1-6](\.mat)", path.name, re.IGNORECASE)
    if not named:
        raise ValueError(f"{path} holds 'feature', so it must be named <name>_cam<1 to 6>.mat")
    features, labels = [], []
    for camera in range(1, 7):
        file = path.with_name(f"{named[1]}{camera}{named[2]}")
        cells = read_mat(file, "feature")["feature"]
        if cells.dtype != object:
            raise ValueError(f"{file}: feature must be a cell array with one cell per identity")
        for identity, cell in enumerate(cells.ravel(), start=1):
            if np.size(cell):
                features.append(as_matrix(f"{file}: feature{{{identity}}}", cell).numpy())
                labels += [(identity, camera)] * len(cell)
    stacked = _stacked(path, features)
    identities, cameras = np.array(labels).T
    modalities = np.where(np.isin(cameras, SYSU_INFRARED_CAMERAS), "infrared", "visible")
    content = {"identities": identities, "cameras": cameras, "modalities": modalities}
    return {"features": stacked, "dataset": "sysu", **content}


def _stacked(path: StrPath, features: list[np.ndarray]) -> np.ndarray:
    widths = sorted({part.shape[1] for part in features})
    if len(widths) != 1:
        raise ValueError(f"{path} must hold rows of features of one width, got widths {widths}")
    return np.concatenate(features)
