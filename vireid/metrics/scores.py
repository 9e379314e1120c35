"""CMC, mAP and mINP under each benchmark's rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count
from vireid._utils.arrays import Array, as_matrix
from vireid._utils.benchmarks import BENCHMARKS, RULES, benchmark_with_cameras
from vireid._utils.labels import as_labels, camera_codes, correct_and_excluded, shared_codes
from vireid._utils.memory import row_blocks
from vireid.metrics._ranks import rank_with_numpy, rank_with_torch

CPU_BLOCK = 2**17  # Its sort keys stay in the cache.
GPU_BLOCK = 2**23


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

    ==============  ====================================================  ==================
    ``protocol``    Excluded                                              CMC counts
    ==============  ====================================================  ==================
    ``"standard"``  same identity and camera, if cameras are given        items
    ``"llcm"``      the same                                              each identity once
    ``"sysu"``      every camera-2 item, for a camera-3 query             each identity once
    ==============  ====================================================  ==================

    The work is done in blocks of rows, and on the GPU for a CUDA tensor.

    Args:
        distances: (Q, G), smaller is closer. Infinity is allowed; NaN is not.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.
        query_cameras: (Q,) numbers or strings. The SYSU rule needs its camera numbers, 1 to 6.
        gallery_cameras: (G,) likewise.
        protocol: The rule; by default ``"standard"``. With SYSU-MM01's or LLCM's cameras it must
            be named, since those benchmarks have rules of their own.
        max_rank: The length of the CMC curve, which stays level past the gallery's end.

    Example:
        >>> scores = evaluate([[0.1, 0.5, 0.6], [0.4, 0.3, 0.7]], ["a", "b"], ["a", "b", "b"])
        >>> float(scores.cmc[0]), round(scores.mean_ap, 4), scores.skipped
        (1.0, 0.9167, 0)
    """
    check_choice("protocol", protocol, (*RULES, None))
    check_count("max_rank", max_rank)
    matrix = _unconverted(distances)
    shape = tuple(matrix.shape)
    if protocol is None and query_cameras is not None and gallery_cameras is not None:
        query = as_labels("query_cameras", query_cameras, shape[0]).tolist()
        gallery = as_labels("gallery_cameras", gallery_cameras, shape[1]).tolist()
        if alike := benchmark_with_cameras(query, gallery):
            raise ValueError(
                f"these cameras are those of {BENCHMARKS[alike].title}, which has a rule of its "
                f"own; set protocol to {BENCHMARKS[alike].rule!r}, or else to 'standard'"
            )
    ids, cameras = (query_ids, gallery_ids), (query_cameras, gallery_cameras)
    scores = evaluate_rows([matrix], shape, ids, cameras, protocol or "standard", max_rank)
    if isinstance(distances, Tensor):
        # Apple's MPS has no float64.
        dtype = torch.float32 if distances.device.type == "mps" else torch.float64
        return replace(scores, cmc=torch.from_numpy(scores.cmc).to(distances.device, dtype))
    return scores


def evaluate_rows(
    blocks: Iterable[Tensor | np.ndarray],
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
        rows = slice(start, start := start + len(block))
        seen_by = (cameras[0][rows], cameras[1]) if cameras else ()
        parts.append(_per_query(block, (ids[0][rows], ids[1]), seen_by, rule, max_rank))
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
    return Scores(
        cmc,
        float(precision.mean()),
        float(penalty.mean()),
        scored=len(first),
        skipped=shape[0] - len(first),
    )


def _unconverted(distances: Array) -> Tensor | np.ndarray:
    """A large array is converted block by block, so that a memory map is never copied whole."""
    if isinstance(distances, np.ndarray) and distances.ndim == 2 and distances.size:
        return distances
    return as_matrix("distances", distances)


def _per_query(
    matrix: Tensor | np.ndarray,
    ids: tuple[Any, ...],
    cameras: tuple[Any, ...],
    rule: str,
    max_rank: int,
) -> np.ndarray:
    """(3, scored queries): the rank that CMC counts, AP and INP."""
    on_gpu = _is_on_gpu(matrix)
    if on_gpu:
        ids, cameras = (
            tuple(torch.from_numpy(side).to(matrix.device) for side in pair)
            for pair in (ids, cameras)
        )
    rank = rank_with_torch if on_gpu else rank_with_numpy
    parts = []
    for rows in row_blocks(len(matrix), matrix.shape[1], GPU_BLOCK if on_gpu else CPU_BLOCK):
        correct, excluded = correct_and_excluded(rows, ids, cameras, rule)
        block = as_matrix("distances", matrix[rows])
        parts.append(
            rank(block, correct, excluded, None if rule == "standard" else ids[1], max_rank)
        )
    return np.concatenate(parts, axis=1)


def _is_on_gpu(matrix: Tensor | np.ndarray) -> bool:
    return isinstance(matrix, Tensor) and matrix.is_cuda
