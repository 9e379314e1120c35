"""Every reader, under the name that command lines use."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vireid._checks import check_choice
from vireid._files import StrPath
from vireid.data.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.dataset import Dataset
from vireid.data.own import read_csv, read_folder
from vireid.data.synthetic import synthetic_dataset

__all__ = ["READERS", "read_dataset"]


def _read_folder_or_csv(root: StrPath, shapes: StrPath | None = None, **split: Any) -> Dataset:
    reader = read_csv if Path(root).expanduser().is_file() else read_folder
    return reader(root, shapes, **split)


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
    check_choice("dataset", name, [*READERS, "synthetic"])
    options = {}
    for option, value, owner in (
        ("split", split, "regdb"),
        ("test_fraction", test_fraction, "folder"),
    ):
        if value is not None and name != owner:
            raise ValueError(f"{option} is for the dataset {owner!r}, got {name!r}")
        if value is not None:
            options[option] = value
    if name == "synthetic":
        if root or shapes:
            raise ValueError("the synthetic dataset is generated; name the dataset of your root")
        return synthetic_dataset()
    if root is None:
        raise ValueError(f"the dataset {name!r} needs a root, got none")
    return READERS[name](root, shapes, **options)
