"""Optional dependencies."""

import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from types import ModuleType
from typing import TypeVar

Item = TypeVar("Item")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or say how to install the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is needed for this and could not be imported ({error}). "
            f'In the vireid checkout, run: pip install ".[{extra}]"'
        ) from error


def track(items: Iterable[Item], label: str, total: int, show: bool | None) -> Iterable[Item]:
    """Wrap ``items`` in a progress bar; with None, only a long job, and only if tqdm is there."""
    if show is None:
        show = total > 1 and find_spec("tqdm") is not None
    if not show:
        return items
    return require("tqdm.auto", "progress").tqdm(items, desc=label, total=total, leave=False)
