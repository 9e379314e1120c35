"""The .mat layouts that other code bases write, as the fields of a feature set."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vireid._arrays import as_labels, as_matrix
from vireid._benchmarks import SYSU_INFRARED_CAMERAS
from vireid._files import StrPath
from vireid._labels import as_whole_numbers, check_same_kind
from vireid._matlab import read_mat, require_variables
from vireid._memory import check_fits

Variables = dict[str, np.ndarray]

# Patterns for the usual spellings, in lower case and without underscores.
SIDES = {"query": "query|queries|probe|q", "gallery": "gallery|gall?|g"}
KINDS = {
    "f": "f|fea|feats?|features?|embs?|embeds?|embeddings?",
    "label": "labels?|lbls?|p?ids?|personids?|identity|identities",
    "cam": "(?:cam|camera)(?:s|ids?|labels?|idx|index)?|cids?",
}
SPELLINGS = {
    f"{side}_{kind}": f"(?:{sides})(?:{kinds})|(?:{kinds})(?:{sides})"
    for side, sides in SIDES.items()
    for kind, kinds in KINDS.items()
} | {"feature": KINDS["f"], "id": f"(?:test)?(?:{KINDS['label']})"}
JUNK = -1
COPIES = 3  # Features are put in row order, stacked, and rid of junk.


def read_mat_fields(path: StrPath) -> dict[str, Any]:
    """Tell the layout from the file's variables, and read it."""
    variables = read_mat(path)
    if _spellings(variables, "feature") and not _spellings(variables, "query_f"):
        return _per_camera(Path(path))
    return _query_and_gallery(path, variables)


def read_mat_identities(path: StrPath) -> np.ndarray:
    """The numbers in a file such as SYSU-MM01's ``test_id.mat``."""
    identities = _read(path, read_mat(path), "id", _numbers)
    if not identities.size:
        raise ValueError(f"{path} lists no identity")
    return identities


def _spellings(variables: Variables, usual: str) -> list[str]:
    """The names under which the file holds the variable ``usual``."""
    pattern = SPELLINGS[usual]
    return [name for name in variables if re.fullmatch(pattern, name.lower().replace("_", ""))]


def _read(
    path: StrPath,
    variables: Variables,
    usual: str,
    convert: Callable[[str, np.ndarray], np.ndarray],
) -> np.ndarray:
    """One variable, on which all its spellings must agree."""
    names = _spellings(variables, usual) or [usual]
    require_variables(path, variables, *names)
    first, *others = [name for name in names if np.size(variables[name])] or names[:1]
    values = convert(f"{path}: {first}", variables[first])
    for other in others:
        if not _equal(values, convert(f"{path}: {other}", variables[other])):
            raise ValueError(f"{path}: {first} and {other} both mean {usual}, but differ; keep one")
    return values


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == object:  # Cells.
        return len(first) == len(second) and all(map(np.array_equal, first, second))
    return np.array_equal(first, second)


def _states_cameras(path: StrPath, variables: Variables, sizes: list[int]) -> bool:
    """Whether there are cameras. To pass over any would change the score without a word."""
    understood = [name for side in SIDES for name in _spellings(variables, f"{side}_cam")]
    stated = any(np.size(variables[name]) for name in understood)
    for name, values in variables.items():
        if name in understood or "cam" not in name.lower() or not np.size(values):
            continue
        words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1_\2", name).lower())
        has_side = any(re.match(f"(?:{'|'.join(SIDES.values())})(?:cam|$)", w) for w in words)
        one_per_item = np.size(values) > 1 and np.size(values) in (*sizes, sum(sizes))
        if has_side or (one_per_item and not stated):
            raise ValueError(
                f"{path}: {name} looks like cameras, but is not understood; "
                "name the cameras query_cam and gallery_cam, or remove it"
            )
    return stated


def _query_and_gallery(path: StrPath, variables: Variables) -> dict[str, Any]:
    stored = [variables[name] for side in SIDES for name in _spellings(variables, f"{side}_f")]
    check_fits(path, COPIES * sum(np.size(part) * max(4, part.dtype.itemsize) for part in stored))
    features = [_read(path, variables, f"{side}_f", _matrix) for side in SIDES]
    sizes = [len(side) for side in features]
    content = {"features": _stacked(path, features), "is_query": np.repeat([True, False], sizes)}
    for field, kind in (("identities", "label"), ("cameras", "cam")):
        if field == "identities" or _states_cameras(path, variables, sizes):
            names = [f"{side}_{kind}" for side in SIDES]
            query, gallery = (
                _read(path, variables, name, partial(_labels, length=size))
                for name, size in zip(names, sizes, strict=True)
            )
            check_same_kind(f"{path}: {' and '.join(names)}", query, gallery)
            content[field] = np.concatenate([query, gallery])
    identities = content["identities"]
    is_junk = identities == (str(JUNK) if identities.dtype.kind == "U" else JUNK)
    return {name: values[content["is_query"] | ~is_junk] for name, values in content.items()}


def _matrix(name: str, values: np.ndarray) -> np.ndarray:
    return as_matrix(name, values).numpy()


def _numbers(name: str, values: np.ndarray) -> np.ndarray:
    return as_whole_numbers(name, values.ravel())


def _cells(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        raise ValueError(f"{name} must be a cell array with one cell per identity")
    return values.ravel()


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
        for identity, cell in enumerate(_read(file, read_mat(file), "feature", _cells), start=1):
            if np.size(cell):
                features.append(_matrix(f"{file}: feature{{{identity}}}", cell))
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
    check_fits(path, sum(part.nbytes for part in features))
    return np.concatenate(features)
