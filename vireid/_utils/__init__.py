"""What several packages share. This file checks plain arguments and extras, and loads no torch."""

import importlib
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from importlib.util import find_spec
from numbers import Integral, Real
from types import ModuleType
from typing import Any

StrPath = str | os.PathLike[str]


class TrainingError(RuntimeError):
    """Training cannot usefully go on: a loss or weight is not finite, or features collapsed."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Require a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_number(name: str, value: Any, low: float, high: float) -> None:
    """Require a real number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of ``choices``."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_type(name: str, value: object, kind: type) -> None:
    """Require an instance of ``kind``."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_shape(name: str, array: Any, expected: object, fits: bool | None = None) -> None:
    """Require the ``expected`` shape; if that is only a description, ``fits`` gives the verdict."""
    if not (array.shape == expected if fits is None else fits):
        raise ValueError(f"{name} must have shape {expected}, got {tuple(array.shape)}")


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few of ``items``, for a message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or say how to install the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} is needed for this and could not be imported ({error}). "
            f'Run: pip install "vireid[{extra}]"'
        ) from error


def track[T](items: Iterable[T], label: str, total: int, show: bool | None) -> Iterable[T]:
    """Wrap ``items`` in a progress bar; with None, only a long job, and only if tqdm is there."""
    if show is None:
        show = total > 1 and find_spec("tqdm") is not None
    if not show:
        return items
    # A log file keeps every update, so it gets only a long job's quarters.
    seldom = {"miniters": total // 4 + 1, "delay": 30, "maxinterval": 1e9}
    options = {} if sys.stderr.isatty() or "ipykernel" in sys.modules else seldom
    return require("tqdm.auto", "progress").tqdm(items, label, total, leave=False, **options)
