"""Where the correct items rank in one block of queries.

Both functions take (B, G) distances, masks of the correct and of the excluded items, and the
gallery's identity codes if CMC counts each identity once. Both return (3, B') for the queries that
have a correct item: the rank that CMC counts (exact up to ``max_rank``), AP and INP.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

NAN_MESSAGE = "distances must not hold NaN"


def rank_with_torch(
    distances: Tensor, correct: Tensor, excluded: Tensor | None, ids: Tensor | None, max_rank: int
) -> np.ndarray:
    """The definition as it stands, which suits a GPU."""
    values = _widened(distances) + 0.0  # A radix sort may tell -0.0 from 0.0.
    if values.isnan().any():
        raise ValueError(NAN_MESSAGE)
    if excluded is not None:
        values.masked_fill_(excluded, torch.nan)  # NaN sorts last, even after infinity.
    order = values.argsort(dim=1, stable=True)
    hits = correct.gather(1, order)
    size = hits.shape[1]
    ranks = torch.arange(1, size + 1, device=hits.device)
    counts = hits.sum(1)
    precision = (hits.cumsum(1, dtype=torch.float64).mul_(hits).div_(ranks)).sum(1) / counts
    penalty = counts.double() / (ranks * hits).amax(1)
    first = torch.where(hits, ranks, size).amin(1)
    if ids is not None:
        met = torch.where(ranks <= first[:, None], ids[order], ids[order[:, :1]])
        first = _count_distinct(met.sort(dim=1).values)
    return torch.stack([first.double(), precision, penalty])[:, counts > 0].cpu().numpy()


def rank_with_numpy(
    distances: Tensor,
    correct: np.ndarray,
    excluded: np.ndarray | None,
    ids: np.ndarray | None,
    max_rank: int,
) -> np.ndarray:
    """The same from one sort of integers, which NumPy does far faster than any argsort."""
    keys = _sorted_keys(distances.cpu(), correct, excluded)
    size = keys.shape[1]
    hits = np.flatnonzero((keys.astype(np.uint8) & 1).view(bool))
    bounds = np.searchsorted(hits, np.arange(len(keys) + 1) * size)
    rows = np.flatnonzero(np.diff(bounds))
    starts, counts = bounds[rows], np.diff(bounds)[rows]
    ranks = hits - np.repeat(rows * size - 1, counts)
    found = np.arange(1, len(hits) + 1) - np.repeat(starts, counts)
    precision = np.add.reduceat(found / ranks, starts) / counts
    first = ranks[starts]
    if ids is not None:
        first = _identity_ranks(keys, rows, first, ids, max_rank)
    return np.stack([first, precision, counts / ranks[starts + counts - 1]])


def _sorted_keys(distances: Tensor, correct: np.ndarray, excluded: np.ndarray | None) -> np.ndarray:
    """Each row's items in rank order, as integers.

    From high bits to low, a key holds the distance, the column and whether the item is correct. So
    ties stay in column order, and excluded items, given the highest distance of all, come last.
    """
    size = distances.shape[1]
    source = _widened(distances).numpy()
    lowest = source.min()
    if np.isnan(lowest):
        raise ValueError(NAN_MESSAGE)
    values = np.add(source, 0.0, dtype=np.float64, order="C")  # Also turns -0.0 into 0.0.
    if excluded is not None:
        np.putmask(values, excluded, np.nan)
    # Widening a float32 leaves 29 low bits empty, so its keys lose nothing.
    exact = source.dtype == np.float32 and size < 2**28
    keys = values.view(np.int64) if exact else values.view(np.int64) & ~_low_bits(size)
    if lowest < 0:  # Negative floats count backwards.
        keys ^= (keys >> 63) & (np.iinfo(np.int64).max - _low_bits(size))
    keys |= np.arange(0, 2 * size, 2)
    keys |= correct
    keys.sort(axis=1)
    if not exact:
        # Distances that differ only in the bits that were dropped may be out of order.
        ranked = values.take(_columns(keys, size) + np.arange(0, keys.size, size)[:, None])
        rows = np.flatnonzero((ranked[:, 1:] < ranked[:, :-1]).any(axis=1))
        mended = ranked[rows].argsort(axis=1, kind="stable")
        keys[rows] = np.take_along_axis(keys[rows], mended, axis=1)
    return keys


def _widened(distances: Tensor) -> Tensor:
    """As float32 where that loses nothing, and as float64 otherwise."""
    fits = distances.itemsize <= (4 if distances.is_floating_point() else 2)
    return distances.float() if fits else distances.double()


def _identity_ranks(
    keys: np.ndarray, rows: np.ndarray, first: np.ndarray, ids: np.ndarray, max_rank: int
) -> np.ndarray:
    """How many identities each of ``rows`` has met at its first hit, exact up to ``max_rank``."""
    ranks = first.copy()
    pending, depth = np.flatnonzero(first > 2), 2 * max_rank
    while len(pending):
        ends = first[pending]
        met = ids.take(_columns(keys[rows[pending], : min(depth, ends.max())], len(ids)))
        met = np.where(np.arange(met.shape[1]) < ends[:, None], met, met[:, :1])
        ranks[pending] = _count_distinct(np.sort(met, axis=1))
        pending, depth = pending[(ends > depth) & (ranks[pending] <= max_rank)], 8 * depth
    return ranks


def _count_distinct(sorted_rows: Any) -> Any:
    return (sorted_rows[:, 1:] != sorted_rows[:, :-1]).sum(1) + 1


def _low_bits(size: int) -> int:
    return (2 << size.bit_length()) - 1


def _columns(keys: np.ndarray, size: int) -> np.ndarray:
    return (keys & _low_bits(size)) >> 1
