"""Every reader, under the name that command lines use."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vireid._files import StrPath
from vireid.data.benchmarks import read_llcm, read_regdb, read_sysu, read_vcm
from vireid.data.own import read_csv, read_folder
from vireid.data.records import Dataset

__all__ = ["READERS"]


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
