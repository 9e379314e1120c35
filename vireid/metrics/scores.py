"""CMC, mAP and mINP under each benchmark's rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count
from vireid._utils.arrays import (
    Array,
    as_labels,
    as_matrix,
    camera_codes,
    correct_and_excluded,
    shared_codes,
)
from vireid._utils.benchmarks import RULES, refuse_benchmark_cameras
from vireid._utils.memory import row_blocks

CPU_BLOCK = 2**17  # Its sort keys stay in the cache.
GPU_BLOCK = 2**23
NAN_MESSAGE = "distances must not hold NaN"


@dataclass(frozen=True, eq=False)
class Scores:
    """Retrieval scores, as fractions.

    Attributes:
        cmc: (max_rank,) ``cmc[k - 1]`` is Rank-k. A tensor if the distances were one.
        mean_ap: Mean average precision.
        mean_inp: Mean inverse negative penalty.
        scored: The number of queries behind these means.
        skipped: The number of queries left out because no correct item remained for them.
    """

    cmc: Any
    mean_ap: float
    mean_inp: float
    scored: int
    skipped: int


def evaluate(
    distances: Array,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    protocol: str | None = None,
    max_rank: int = 20,
) -> Scores:
    r"""Score a distance matrix.

    Each query sorts the gallery by ascending distance, ties in gallery order, and drops the items
    that the rule excludes. With its :math:`n` correct items at ranks :math:`r_1 < \dots < r_n`,

    .. math::
        \mathrm{AP} = \frac{1}{n} \sum_{i=1}^{n} \frac{i}{r_i}, \qquad \mathrm{INP} = \frac{n}{r_n}.

    The work is done in blocks of rows, and on the GPU for a CUDA tensor.

    Args:
        distances: (Q, G), smaller is closer. Infinity is allowed; NaN is not.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.
        query_cameras, gallery_cameras: Likewise. The SYSU rule needs its camera numbers, 1 to 6.
        protocol: ``"standard"`` (the default), ``"llcm"`` or ``"sysu"``; see :doc:`/scoring`. With
            SYSU-MM01's or LLCM's cameras it must be named.
        max_rank: The length of the CMC curve, which stays level past the gallery's end.

    Example:
        >>> scores = evaluate([[0.1, 0.5, 0.6], [0.4, 0.3, 0.7]], ["a", "b"], ["a", "b", "b"])
        >>> float(scores.cmc[0]), round(scores.mean_ap, 4), scores.skipped
        (1.0, 0.9167, 0)
    """
    check_choice("protocol", protocol, (*RULES, None))
    check_count("max_rank", max_rank)
    # An array is converted block by block, so that a memory map is never copied whole.
    is_array = isinstance(distances, np.ndarray) and distances.ndim == 2 and distances.size
    matrix: Any = distances if is_array else as_matrix("distances", distances)
    shape = tuple(matrix.shape)
    if protocol is None and query_cameras is not None and gallery_cameras is not None:
        query = as_labels("query_cameras", query_cameras, shape[0]).tolist()
        gallery = as_labels("gallery_cameras", gallery_cameras, shape[1]).tolist()
        refuse_benchmark_cameras(query, gallery, "set protocol to {}, or else to 'standard'")
    ids, cameras = (query_ids, gallery_ids), (query_cameras, gallery_cameras)
    scores = evaluate_rows([matrix], shape, ids, cameras, protocol or "standard", max_rank)
    if isinstance(distances, Tensor):
        # Apple's MPS has no float64.
        dtype = torch.float32 if distances.device.type == "mps" else torch.float64
        return replace(scores, cmc=torch.from_numpy(scores.cmc).to(distances.device, dtype))
    return scores


def evaluate_rows(
    blocks: Iterable[Any],
    shape: tuple[int, ...],
    ids: tuple[Any, ...],
    cameras: tuple[Any, ...],
    rule: str,
    max_rank: int = 20,
) -> Scores:
    """Score a matrix that comes as runs of rows, and so need never exist whole."""
    ids = shared_codes("ids", ids[0], ids[1], shape)
    cameras = camera_codes(cameras[0], cameras[1], shape, rule)
    parts, start = [], 0
    for block in blocks:
        codes: tuple[Any, ...] = (*ids, *cameras)
        rank: Any = rank_with_numpy
        size = CPU_BLOCK
        if _is_on_gpu(block):
            rank, size = rank_with_torch, GPU_BLOCK
            codes = tuple(torch.from_numpy(side).to(block.device) for side in codes)
        counted_once = None if rule == "standard" else codes[1]  # The gallery's identities.
        for rows in row_blocks(len(block), shape[1], size):
            queries = slice(start + rows.start, start + rows.stop)
            masks = correct_and_excluded(queries, codes[:2], codes[2:], rule)
            parts.append(rank(as_matrix("distances", block[rows]), *masks, counted_once, max_rank))
        start += len(block)
    first, precision, penalty = np.concatenate(parts, axis=1)
    if len(first) == 0:
        raise ValueError(
            f"no query can be scored: the {rule!r} rule's camera filter removed every correct "
            "gallery item. If the cameras are placeholders, leave them out"
            if np.isin(*ids).any()
            else "no query can be scored: none of query_ids occurs in gallery_ids"
        )
    found_at = np.bincount(first.astype(np.int64), minlength=max_rank + 1)
    cmc = found_at[1 : max_rank + 1].cumsum() / len(first)
    mean_ap, mean_inp = float(precision.mean()), float(penalty.mean())
    return Scores(cmc, mean_ap, mean_inp, scored=len(first), skipped=shape[0] - len(first))


def _is_on_gpu(matrix: Tensor | np.ndarray) -> bool:
    return isinstance(matrix, Tensor) and matrix.is_cuda


def rank_with_torch(
    distances: Tensor, correct: Tensor, excluded: Tensor | None, ids: Tensor | None, max_rank: int
) -> np.ndarray:
    """The rank that CMC counts, AP and INP, as (3, B'), of the queries that have a correct item.

    ``ids`` are given if CMC counts each identity once. This plain form suits a GPU.
    """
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
