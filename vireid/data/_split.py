"""Choosing test people by their names alone, so that nobody moves as others come and go."""

import hashlib
import math
import re
from collections.abc import Collection
from numbers import Real
from typing import Any

from vireid._checks import check_count

DEFAULT_TEST_FRACTION = 0.25
GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio


def check_split(test_fraction: float | None, seed: int) -> None:
    check_count("seed", seed, minimum=0)
    if test_fraction is not None and not (
        isinstance(test_fraction, Real) and 0 <= test_fraction <= 1
    ):
        raise ValueError(f"test_fraction must be a number from 0 to 1, got {test_fraction!r}")


def place(name: object, seed: int) -> float:
    """A person's place in [0, 1). Those below ``test_fraction`` are tested.

    Numbered people advance by the golden ratio, which spreads any run of them evenly, so even a
    small set splits close to the fraction that was asked for.

    >>> [number for number in range(1, 21) if place(number, 0) < 0.25]
    [1, 6, 11, 14, 19]
    """
    numbered = re.fullmatch(r"(.*?)([0-9]{1,18})", str(name))
    prefix, number = (numbered[1], int(numbered[2])) if numbered else (str(name), 1)
    start = int.from_bytes(_digest(prefix, seed)[:8])
    return ((start + (number - 1) * GOLDEN_STEP) % 2**64 >> 11) / 2**53


def choose_validation(people: Collection[Any], fraction: float) -> set[Any]:
    """That share of the training people. A run stores them, so they need not be stable."""
    if not (isinstance(fraction, Real) and 0 <= fraction < 1):
        raise ValueError(f"val_fraction must be a number from 0 to under 1, got {fraction!r}")
    ranked = sorted(people, key=lambda name: _digest(str(name), 0))
    return set(ranked[: round(fraction * len(ranked))])


def advice(paired: Collection[object], settings: dict[str, Any]) -> str:
    """How to get two test people, if a fraction chose them."""
    if "test_fraction" not in settings or len(paired) < 2:
        return ""
    second = sorted(place(name, settings["split_seed"]) for name in paired)[1]
    return (
        f"; a test fraction of {math.floor(100 * second + 1) / 100} would give two, "
        "and one of 0 trains on everyone with no score"
    )


def trained_in_version_1(paired: Collection[Any]) -> set[Any]:
    """The people whom a version 1 model trained on. Its exported weights record nothing else."""
    ranked = sorted(paired, key=lambda name: _digest(name, 0))
    return set(ranked[max(1, round(len(ranked) / 4)) :])


def _digest(name: str, seed: int) -> bytes:
    return hashlib.sha256(ascii((int(seed), name)).encode()).digest()
