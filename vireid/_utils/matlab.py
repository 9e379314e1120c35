"""MATLAB files, and the layouts in which other code bases save features to them."""

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vireid._utils import StrPath, some
from vireid._utils.arrays import as_labels, as_matrix, check_same_kind
from vireid._utils.benchmarks import SYSU_INFRARED_CAMERAS
from vireid._utils.memory import check_fits

Variables = dict[str, np.ndarray]
SIDES = ("query", "gallery")
JUNK = -1


def is_matlab(path: StrPath) -> bool:
    """Whether a file starts as MATLAB's do, whatever its name."""
    with Path(path).open("rb") as file:
        head = file.read(128)
    if head.startswith(b"PK") or len(head) < 20:
        return False
    # Version 4 has no signature: it starts with a type code, two sizes and a complex flag.
    headers = (struct.unpack_from(f"{order}4I", head) for order in "<>")
    is_v4 = any(code < 5000 and is_complex < 2 for code, _, _, is_complex in headers)
    return is_v4 or head.startswith(b"MATLAB") or head[124:] in (b"\0\1IM", b"\1\0MI")


def read_mat(path: StrPath, *required: str) -> Variables:
    """The variables of a .mat file, which must include ``required``."""
    from scipy.io import loadmat, whosmat  # Slow to import, and seldom needed.

    with Path(path).open("rb") as file:
        try:
            listed = whosmat(file)
            check_fits("it", 8 * sum(math.prod(map(int, shape)) for _, shape, _ in listed))
            content = loadmat(file)
        except NotImplementedError as error:
            raise ValueError(f"{path} is a MATLAB 7.3 file; save it again with -v7") from error
        except Exception as error:  # SciPy reports damage with a dozen exception types.
            raise ValueError(f"{path} cannot be read as a whole MATLAB file ({error})") from error
    variables = {name: value for name, value in content.items() if not name.startswith("__")}
    _require(path, variables, required)
    return variables


def read_mat_features(path: StrPath) -> dict[str, Any]:
    """The fields of a feature set, from a file in either layout."""
    variables = read_mat(path)
    if "feature" in variables and "query_f" not in variables:
        return _per_camera(Path(path))
    return _query_and_gallery(path, variables)


def _require(path: StrPath, variables: Variables, required: Iterable[str]) -> None:
    if missing := [name for name in required if name not in variables]:
        raise ValueError(f"{path} lacks {some(missing)}; it holds {some([*variables], 20)}")


def _query_and_gallery(path: StrPath, variables: Variables) -> dict[str, Any]:
    # Ignoring cameras that have another name would silently change the score.
    cameras = {name for name in variables if "cam" in name.lower() and np.size(variables[name])}
    if unread := sorted(cameras - {"query_cam", "gallery_cam"}):
        raise ValueError(
            f"{path}: {unread[0]} mentions cameras, but is not read; "
            "name the cameras query_cam and gallery_cam, or remove it"
        )
    kinds = {"identities": "label", "cameras": "cam"} if cameras else {"identities": "label"}
    _require(path, variables, [f"{s}_{kind}" for s in SIDES for kind in ("f", *kinds.values())])
    features = [as_matrix(f"{path}: {side}_f", variables[f"{side}_f"]).numpy() for side in SIDES]
    sizes = [len(side) for side in features]
    content = {"features": _stacked(path, features), "is_query": np.repeat([True, False], sizes)}
    for field, kind in kinds.items():
        query, gallery = (
            _labels(f"{path}: {side}_{kind}", variables[f"{side}_{kind}"], size)
            for side, size in zip(SIDES, sizes, strict=True)
        )
        check_same_kind(f"{path}: query_{kind} and gallery_{kind}", query, gallery)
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
    named = re.fullmatch(r"(.*cam)[1-6]((?:\.\w+)*)", path.name, re.IGNORECASE)
    if not named:
        raise ValueError(
            f"{path} holds features but no query_f, so it must be one of SYSU-MM01's six files, "
            "named <name>_cam<1 to 6>.mat"
        )
    features, labels = [], []
    for camera in range(1, 7):
        file = path.with_name(f"{named[1]}{camera}{named[2]}")
        if (cells := read_mat(file, "feature")["feature"]).dtype != object:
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
