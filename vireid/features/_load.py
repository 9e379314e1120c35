"""Opening feature files."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vireid._files import StrPath, check_version
from vireid._labels import as_whole_numbers
from vireid._lists import read_numbers
from vireid._matlab import is_matlab
from vireid._memory import check_fits, naming_memory_errors
from vireid._npy import declared_size
from vireid.features._feature_set import FORMAT_VERSION, PER_ITEM, PER_SET, FeatureSet, needed
from vireid.features._mat_layouts import read_mat_fields, read_mat_identities

__all__ = ["load_features"]


def load_features(path: StrPath, *, test_ids: Any = None) -> FeatureSet:
    """Open a :doc:`feature file </formats>`, or a ``.mat`` file in a common layout.

    The content tells them apart, not the name. Nothing is unpickled.

    A ``.mat`` file may use other usual spellings, in any letter case: ``q`` or ``probe``, ``g`` or
    ``gall``, ``feat``, ``pid``, ``camid``, and plurals. Two spellings that disagree are refused,
    and so is any other variable that looks like cameras.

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
    with naming_memory_errors(path):
        content = read_mat_fields(path) if is_matlab(path) else _read_fields(path)
    try:
        if "settings" in content:
            content["settings"] = json.loads(content["settings"])
        feature_set = FeatureSet(**content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    if test_ids is None:
        return feature_set
    wanted = _as_identities(test_ids)
    identities = as_whole_numbers("identities", needed(feature_set, "identities", "test_ids"))
    if absent := np.setdiff1d(wanted, identities).tolist():
        raise ValueError(f"{path} has no features of these test_ids: {absent}")
    return feature_set[np.isin(identities, wanted)]


def _read_arrays(path: StrPath) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is neither a whole feature file (.npz) nor a MATLAB file")
    needed_bytes = 0
    with _naming_damage(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                needed_bytes += declared_size(file, member.file_size)[1]
    check_fits(path, needed_bytes)
    with _naming_damage(path), Path(path).open("rb") as file:
        return dict(np.load(file, allow_pickle=False))


@contextmanager
def _naming_damage(path: StrPath) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as any of a dozen exception types.
        raise ValueError(f"{path} is damaged or holds pickled objects ({error})") from error


def _read_fields(path: StrPath) -> dict[str, Any]:
    content = _read_arrays(path)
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


def _as_identities(test_ids: Any) -> np.ndarray:
    if not isinstance(test_ids, str | os.PathLike):
        return as_whole_numbers("test_ids", list(test_ids))
    if is_matlab(test_ids):
        return read_mat_identities(test_ids)
    return np.array(sorted(read_numbers(Path(test_ids))))
