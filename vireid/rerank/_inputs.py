"""The checks that every re-ranker makes of its arguments."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import Array, as_matrix, unit_rows
from vireid._checks import check_count
from vireid._labels import shared_codes
from vireid._memory import available_bytes

# A result of up to this many bytes is not checked: asking the system takes longer than a query.
ALWAYS_FITS = 2**26


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        check_count(name, count)


def check_number(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}")


def matching_rows(name: str, features: Array, other_name: str, other: Tensor) -> Tensor:
    """``features`` as unit rows that can be compared with ``other``."""
    rows = unit_rows(name, features)
    if rows.shape[1] != other.shape[1]:
        raise ValueError(
            f"{name} must have the width of {other_name}, {other.shape[1]}, got {rows.shape[1]}"
        )
    if isinstance(features, Tensor) and rows.device != other.device:
        raise ValueError(
            f"{name} must be on the device of {other_name}, {other.device}, got {rows.device}"
        )
    return rows.to(other.device)


def check_result_fits(queries: int, items: int, device: torch.device) -> None:
    needed = 4 * queries * items
    free = available_bytes(device) if needed > ALWAYS_FITS else None
    if free is not None and needed > free:
        raise MemoryError(
            f"the {queries:,} × {items:,} distances need {needed / 1e9:,.1f} GB and "
            f"{free / 1e9:,.1f} GB is free on {device}; hhcr_topk returns each query's best "
            "matches without that matrix"
        )


def unit_pair(query: Array, gallery: Array) -> tuple[Tensor, Tensor]:
    """Both sides as new unit rows, for a re-ranker that returns every distance."""
    queries = unit_rows("query", query)
    check_result_fits(len(queries), len(as_matrix("gallery", gallery)), queries.device)
    return queries, matching_rows("gallery", gallery, "query", queries)


def unit_pool(query: Array, gallery: Array) -> tuple[Tensor, int]:
    """The queries followed by the gallery, and the number of queries."""
    queries, items = unit_pair(query, gallery)
    return torch.cat([queries, items]), len(queries)


def pool_cameras(
    query_cameras: Any, gallery_cameras: Any, query: Tensor, gallery: Tensor
) -> Tensor:
    """One code per item of the pool, from 0; a label has the same code in both sets."""
    codes = shared_codes("cameras", query_cameras, gallery_cameras, (len(query), len(gallery)))
    return torch.from_numpy(np.concatenate(codes)).to(query.device, torch.long)
