"""Datasets on disk. This file has every reader, under the name that command lines use."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vireid._utils import StrPath, check_choice
from vireid.data.datasets.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.datasets.own import read_csv, read_folder
from vireid.data.datasets.records import Dataset
from vireid.data.datasets.synthetic import synthetic_dataset


def _read_folder_or_csv(root: StrPath, *shapes: Any, **options: Any) -> Dataset:
    reader = read_csv if Path(root).expanduser().is_file() else read_folder
    return reader(root, *shapes, **options)


READERS: dict[str, Callable[..., Dataset]] = {
    "sysu": read_sysu,
    "regdb": read_regdb,
    "llcm": read_llcm,
    "vcm": read_vcm,
    "folder": _read_folder_or_csv,
}


def read_dataset(
    name: str,
    root: StrPath | None = None,
    shapes: StrPath | None = None,
    *,
    split: int | None = None,
    test_fraction: float | None = None,
) -> Dataset:
    """Read a dataset by name. An argument that does not apply to it is refused.

    Args:
        name: A name in :data:`READERS`, or ``"synthetic"``, which takes no other argument.
        root: Its folder; for ``"folder"``, a folder tree or a CSV file.
        shapes: Its shape maps.
        split: RegDB's split.
        test_fraction: For ``"folder"``; see :func:`read_folder`.

    Example:
        >>> read_dataset("sysu", "SYSU-MM01", split=2)
        Traceback (most recent call last):
        ValueError: split is for the dataset 'regdb', got 'sysu'
    """
    check_choice("dataset, unless you pass a Dataset of your own,", name, [*READERS, "synthetic"])
    given = {"split": split, "test_fraction": test_fraction}
    options = {option: value for option, value in given.items() if value is not None}
    for option, owner in ("split", "regdb"), ("test_fraction", "folder"):
        if option in options and name != owner:
            raise ValueError(f"{option} is for the dataset {owner!r}, got {name!r}")
    if name == "synthetic":
        if root or shapes:
            raise ValueError("the synthetic dataset is generated; name the dataset of your root")
        return synthetic_dataset()
    if root is None:
        raise ValueError(f"the dataset {name!r} needs a root, got none")
    return READERS[name](root, shapes, **options)
